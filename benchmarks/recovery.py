"""What a retry should change, on a real model that loops.

    python -m benchmarks.recovery [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--loops 40]

Each prompt is answered greedily with no guard. Where the guard would have cut, each way of retrying goes on
from that cut. A retry has finished if the model stops by itself, with no hit, within the limit.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import trio

import turnward
from turnward.actors.guard.watch import Watch
from turnward.protocol.settings import GuardSettings
from turnward.runtime.local.model import SLOTS, local_model

LIMIT = 400
NUDGE = "You began to repeat yourself. Go on from where you were, without repeating, and finish."
WRAP_UP = "You began to repeat yourself. Do not repeat anything. Finish your answer now, briefly."
WAYS = {
    "go on": (NUDGE, {}),
    "wrap up": (WRAP_UP, {}),
    "go on, temperature 0.8": (NUDGE, {"temperature": 0.8}),
    "wrap up, temperature 0.8": (WRAP_UP, {"temperature": 0.8}),
    "wrap up, penalty 0.5": (WRAP_UP, {"params": {"frequency_penalty": 0.5}}),
    "start again, temperature 0.8": (None, {"temperature": 0.8}),
}
FORMS = ["List 30 {}.", "Write a rap about {}.", "Write a long poem about {}.", "Give 25 names for {}."]
TOPICS = "birds rivers cheeses dogs boats planets trees robots shoes cakes horses bands cafes dragons".split()  # noqa: SIM905


def prompts():
    rows = map(
        json.loads, (Path(__file__).parent.parent / "tests/actors/smollm2.jsonl").read_bytes().splitlines()
    )
    yield from dict.fromkeys(row["prompt"] for row in rows if row["label"] == "loop")
    yield from (form.format(topic) for topic in TOPICS for form in FORMS)


async def answer(rt, messages, **options):
    async with rt.turn(messages, max_output_tokens=LIMIT, **{"temperature": 0, **options}) as turn:
        return await turn.result()


async def main(model, wanted):
    unguarded = []
    results = {name: [] for name in WAYS}
    queue = prompts()

    async def work(rt):
        for prompt in queue:
            if len(unguarded) >= wanted:
                return
            asked = [turnward.Message("user", prompt)]
            whole = await answer(rt, asked, guard=False)
            if not (hit := Watch(GuardSettings(), "answer").feed(whole.text)):
                continue
            unguarded.append((whole.finish_reason == "stop", whole.usage.output_tokens))
            before_the_cut = whole.usage.output_tokens * hit.offset / len(whole.text)
            for name, (nudge, options) in WAYS.items():
                more = [
                    turnward.Message("assistant", whole.text[: hit.start]),
                    turnward.Message("user", nudge),
                ]
                again = await answer(rt, asked + more if nudge else asked, **options)
                finished = again.outcome == "completed" and again.finish_reason == "stop"
                results[name].append((finished, before_the_cut + again.usage.output_tokens))

    async with (
        local_model(model) as route,
        turnward.open_runtime(**route) as rt,
        trio.open_nursery() as nursery,
    ):
        for _ in range(SLOTS):
            nursery.start_soon(work, rt)
    print(f"{len(unguarded)} prompts that loop; output tokens, with a limit of {LIMIT} for each request")
    for name, rows in {"no guard": unguarded, **results}.items():
        print(
            f"  {name:32}finished {sum(done for done, _ in rows):3}   tokens {fmean(n for _, n in rows):4.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loops", type=int, default=40)
    args = parser.parse_args()
    trio.run(main, args.model, args.loops)
