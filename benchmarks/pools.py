"""How often `turnward select` picks a right candidate, on a real model.

    python -m benchmarks.pools FILE [--count 100] [--skip 0] [-- flags for turnward, such as --local]

A line of FILE has `problem`, `candidates` and `correct`, a list of booleans. With no flags it uses the
endpoint that the settings name. Candidates are shuffled, so that no position is favoured.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from statistics import fmean

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--skip", type=int, default=0)
    args, flags = parser.parse_known_args()
    rows = [json.loads(line) for line in args.file.read_text("utf-8-sig").split("\n") if line.strip()]
    rows = rows[args.skip : args.skip + args.count]
    requests = []
    for number, row in enumerate(rows):
        pool = list(zip(row["candidates"], row["correct"], strict=True))
        random.Random(number).shuffle(pool)
        candidates, row["correct"] = zip(*pool, strict=True)
        requests.append(json.dumps({"problem": row["problem"], "candidates": candidates}))
    command = [
        Path(sys.executable).with_name("turnward"),
        "select",
        "--jsonl",
        *(f for f in flags if f != "--"),
    ]
    printed = subprocess.run(command, input="\n".join(requests).encode(), stdout=subprocess.PIPE).stdout
    pairs = list(zip(rows, map(json.loads, printed.splitlines()), strict=True))
    graded = [(row, verdict) for row, verdict in pairs if verdict.get("grading", "none") != "none"]
    right = sum(row["correct"][verdict["index"]] for row, verdict in graded)
    chance, oracle = (fmean(how(row["correct"]) for row in rows) for how in (fmean, any))
    print(f"right in {right} of {len(rows)} pools; chance {chance:.0%}, best possible {oracle:.0%}")
    calls, failed = (sum(verdict[key] for _, verdict in graded) for key in ("calls", "failed_calls"))
    print(f"{calls} calls, {failed} failed; {len(rows) - len(graded)} pools not graded")
