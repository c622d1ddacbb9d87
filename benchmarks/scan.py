"""Time and peak memory of `turnward scan`, on a made-up log of Claude Code and on one ten times as long.

python -m benchmarks.scan [MEGABYTES]
"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RNG = random.Random(0)
WORDS = ["".join(RNG.choices(string.ascii_lowercase, k=RNG.randint(2, 9))) for _ in range(5_000)]


def prose(lines):
    return "\n".join(" ".join(RNG.choices(WORDS, k=8)) + "." for _ in range(lines))


def step(number):
    """About 10 kB. As in a real log, the result is there twice."""
    call = {"type": "tool_use", "id": f"t{number}", "name": "Bash", "input": {"command": prose(2)}}
    usage = {"input_tokens": 9_000, "output_tokens": 90}
    for block in ({"type": "text", "text": prose(4)}, call):
        yield {"type": "assistant", "message": {"id": f"m{number}", "content": [block], "usage": usage}}
    result = {"type": "tool_result", "tool_use_id": f"t{number}", "content": prose(85)}
    yield {"type": "user", "message": {"content": [result]}, "toolUseResult": result["content"]}


def measure(megabytes):
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "session.jsonl").open("w") as log:
            number = 0
            while log.tell() < megabytes * 10**6:
                log.writelines(json.dumps(record) + "\n" for record in step(number))
                number += 1
        began = time.monotonic()
        scan = subprocess.Popen([Path(sys.executable).with_name("turnward"), "scan", folder])
        _, status, usage = os.wait4(scan.pid, 0)
    assert status == 0
    print(f"{megabytes} MB, {number} steps: {time.monotonic() - began:.0f} s, {usage.ru_maxrss // 1024} MiB")
    return usage.ru_maxrss


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 1_000
    small = measure(size // 10)
    print(f"Ten times the log takes {measure(size) / small:.2f} times the memory.")
