"""Questions for `turnward eval`, from GSM8K pools whose right candidates end in `A: answer`.

python -m benchmarks.gsm8k POOLS.jsonl > questions.jsonl
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    for pool in map(json.loads, Path(sys.argv[1]).read_bytes().splitlines()):
        if any(pool["correct"]):
            answer = pool["candidates"][pool["correct"].index(True)].rpartition("A:")[2].strip()
            question = f'{pool["problem"]}\nWork it out briefly, and end with "The answer is" and the number.'
            print(json.dumps({"id": pool["id"], "question": question, "answer": answer}))
