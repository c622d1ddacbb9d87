"""Questions with `choices` for `turnward eval`, from pools that have one right candidate each.

python -m benchmarks.arc POOLS.jsonl > questions.jsonl
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    for pool in map(json.loads, Path(sys.argv[1]).read_bytes().splitlines()):
        answer = "ABCDE"[pool["correct"].index(True)]
        row = {"id": pool["id"], "question": pool["problem"], "choices": pool["candidates"], "answer": answer}
        print(json.dumps(row))
