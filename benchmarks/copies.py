"""What it costs to copy a repository for an attempt, against `git worktree add` in the same run.

    uv run python -m benchmarks.copies [--files 20000] [--rounds 5]

The repository is made here: packed, with files of 0.2 to 20 kB, of which some are changed and some untracked.
The first copy includes the snapshot. Removing a copy is left out, as it is for the work tree.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import trio

from turnward.runtime.copies.snapshot import open_snapshot

WORDS = [f"word{number}" for number in range(2_000)]


def git(folder, *words):
    settings = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com", "-c", "gc.auto=0"]
    subprocess.run(["git", *settings, *words], cwd=folder, check=True, capture_output=True)


def make_repository(root, count):
    rng = Random(0)
    files = [root / f"part{number % 40}/unit{number % 1_000}/file{number}.txt" for number in range(count)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(" ".join(rng.choices(WORDS, k=int(22 * 100 ** rng.random()))))
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "All")
    git(root, "gc")
    for file in rng.sample(files, 50):
        file.write_text("changed")
        file.with_suffix(".new").write_text("untracked")


def time_a_work_tree(root):
    began = time.perf_counter()
    git(root, "worktree", "add", "--detach", "../linked")
    took = time.perf_counter() - began
    git(root, "worktree", "remove", "../linked")
    return took


async def time_copies(root):
    """The first, with the snapshot, and a further one."""
    began = time.perf_counter()
    async with open_snapshot(root, copies=2) as snapshot, snapshot.place_for_a_copy() as first:
        await snapshot.copy_to(first)
        between = time.perf_counter()
        async with snapshot.place_for_a_copy() as second:
            await snapshot.copy_to(second)
            return between - began, time.perf_counter() - between


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "repository").resolve()
        make_repository(root, args.files)
        rounds = [(time_a_work_tree(root), *trio.run(time_copies, root)) for _ in range(args.rounds)]
    for theirs, first, further in rounds:
        print(
            f"git worktree add {theirs:5.2f} s   first copy {first:5.2f} s   a further one {further:5.2f} s"
        )
    first, further = (median(one[place] / one[0] for one in rounds) for place in (1, 2))
    print(f"median ratio: first copy {first:.2f} (target 2), a further one {further:.2f}")
