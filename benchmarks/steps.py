"""How many stuck agents the guard stops, and how many that were doing well, beside two other projects' rules.

    python -m benchmarks.steps FILE... [--part held-out|tuning]

A line has `id`, `messages` as in Chat Completions, and `label`: `stuck`, `healthy` or `unclear`. A run
with an `onset` was healthy until that step, so a stop before it is a wrong one. A file may be gzipped. The
third that is held out is the runs whose id has a CRC-32 that divides by 3.
"""

import argparse
import re
from collections import Counter
from pathlib import Path
from zlib import crc32

from benchmarks.guard import GeminiCli, rows_of
from turnward import Guard

FENCED = re.compile(r"```.*?```", re.DOTALL)
ERROR = re.compile(r"\W*(?:output: )?error", re.IGNORECASE)


def histories(messages):
    """After each step: its number, its text, and each action and result since a person last spoke.

    A command in a code fence counts as a call, and the user's next message as its result.
    """
    steps = []
    number = 0
    text = ""
    actions = []
    for message in messages:
        content = message.get("content") or ""
        if message["role"] == "assistant":
            number += 1
            text = content
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            actions = [(call["name"], call["arguments"]) for call in calls] or FENCED.findall(content)[-1:]
            yield number, text, steps
        elif actions and message["role"] in ("tool", "user"):
            steps.append((actions.pop(0), content))
            yield number, "", steps
        elif message["role"] == "user":
            steps = []


def gemini_cli(messages):
    """A cycle of 1 to 5 calls comes 5 times, whatever they give, or its rule for text fires."""
    for number, text, steps in histories(messages):
        calls = [action for action, _ in steps[-25:]]
        cycles = calls and any(calls[-5 * period :] == calls[-period:] * 5 for period in range(1, 6))
        if cycles or GeminiCli("answer").feed(text):
            return number
    return None


def openhands(messages):
    """One action and result 4 times, one action and an error 3 times, or two steps in turn for 6."""
    for number, _, steps in histories(messages):
        three = steps[-3:]
        one_action = len(three) == 3 and len({action for action, _ in three}) == 1
        keeps_failing = one_action and all(ERROR.match(result) for _, result in three)
        if keeps_failing or (steps and (steps[-4:] == steps[-1:] * 4 or steps[-6:] == steps[-2:] * 3)):
            return number
    return None


def turnward(profile):
    def stops(messages):
        hit = Guard(profile=profile).feed(messages)
        return hit and hit.step

    return stops


GUARDS = {
    "gemini-cli": gemini_cli,
    "OpenHands": openhands,
    "default": turnward("default"),
    "agent": turnward("agent"),
}
PARTS = {"held-out": lambda rest: rest == 0, "tuning": lambda rest: rest != 0, "all": lambda rest: True}


def outcome_of(run, step):
    if not step:
        return None
    if run["label"] == "healthy" or step < run.get("onset", 0):
        return "wrong stops"
    return f"{run['label']} stopped"


def report(runs):
    print(
        "  " + ", ".join(f"{count} {label}" for label, count in Counter(run["label"] for run in runs).items())
    )
    print(f"  {'':20}" + "".join(f"{name:>12}" for name in GUARDS))
    counts = [Counter(outcome_of(run, stops(run["messages"])) for run in runs) for stops in GUARDS.values()]
    for row in ("stuck stopped", "wrong stops", "unclear stopped"):
        print(f"  {row:20}" + "".join(f"{count[row]:>12}" for count in counts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--part", choices=PARTS, default="all")
    args = parser.parse_args()
    for path in args.files:
        print(path.name)
        report([run for run in rows_of(path) if PARTS[args.part](crc32(run["id"].encode()) % 3)])
