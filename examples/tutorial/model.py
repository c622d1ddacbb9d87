"""A pretend model for docs/tutorial.md. It misbehaves on purpose, and knows only the tutorial's prompts.

It listens on a free loopback port, and names that port in ./turnward.toml for as long as it runs.
"""

import signal
import sys
from itertools import cycle

import trio

from turnward.testing import Reply, Request, ScriptedUpstream

SETTINGS = trio.Path("turnward.toml")
HEADING = "# Written by model.py, which removes this file when it stops.\n"
PAUSE = 0.02
"""Seconds between the pieces of a reply, so that you can watch it arrive."""

PLANETS = cycle([Reply("Venus."), Reply("Hmm. ", forever="Let me think. ", delay=PAUSE), Reply("Mercury.")])
FUNCTIONS = cycle(
    [
        "def is_leap(year): return year % 4 == 0",
        "def is_leap(year): return year % 4 == 0 and year % 100 != 0",
        "def is_leap(year): return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)",
    ]
)


def answer(request: Request) -> str | Reply:
    prompt = request.prompt.lower()
    if "repeat yourself" in prompt:  # turnward has cut a loop, and asks again.
        goes_on = any(message.role == "assistant" for message in request.messages)
        return Reply("It has two moons." if goes_on else "Mars has two moons.", delay=PAUSE)
    if "mars" in prompt:
        return Reply("Mars is the fourth planet. ", forever="It is red. ", delay=PAUSE)
    if "closest" in prompt:
        return next(PLANETS)
    if "is_leap" in prompt:
        return next(FUNCTIONS)
    if "build" in prompt:
        return Reply(tool_calls=[("build", {})])
    if "manual" in prompt:
        pages_read = len([message for message in request.messages if message.role == "tool"])
        return Reply(tool_calls=[("read_page", {"number": pages_read + 1})])
    return "I am only a pretend model. Ask me about Mars, or which planet is closest to the Sun."


def judge(candidate: str) -> float:
    """The score that it gives as a verifier."""
    return 0.95 if "Mercury" in candidate or "two moons" in candidate else 0.1


async def main() -> None:
    if await SETTINGS.exists() and not (await SETTINGS.read_text()).startswith(HEADING):
        sys.exit(f"This folder already has a {SETTINGS} of yours. Run model.py in examples/tutorial.")
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with ScriptedUpstream(answer, judge=judge).serve() as url:
            await SETTINGS.write_text(f'{HEADING}base_url = "{url}"\nmodel = "pretend"\n')
            print(f"The pretend model is at {url}. Ctrl-C stops it.", flush=True)
            await anext(signals)
            await SETTINGS.unlink(missing_ok=True)


if __name__ == "__main__":
    trio.run(main)
