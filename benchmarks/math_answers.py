"""How `turnward eval` marks the test cases of Math-Verify, with `--answer auto` and with `--answer math`.

    python -m benchmarks.math_answers FOLDER

FOLDER is that library's source distribution, unpacked. A scripted model gives each case's reply.
"""

import ast
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import trio

from turnward.testing import ScriptedUpstream


def cases_in(folder):
    """Each is the known answer, a reply, and whether the library's authors take the reply for right."""
    for node in ast.walk(ast.parse(Path(folder, "tests/test_all.py").read_bytes())):
        match node:
            case ast.Call(args=[ast.Constant(str(names)), ast.List() as cases]):
                if names.replace(" ", "") == "gold,pred,expected":
                    for case in cases.elts:
                        with suppress(ValueError):  # A few are computed, and the file is not run.
                            yield ast.literal_eval(case)


async def marks_of(cases, kind, scratch):
    rows = [{"question": str(number), "answer": known} for number, (known, _, _) in enumerate(cases)]
    questions = Path(scratch, "questions.jsonl")
    questions.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    output = Path(scratch, f"{kind}.jsonl")
    async with ScriptedUpstream(lambda request: cases[int(request.prompt)][1]).serve() as url:
        command = [Path(sys.executable).with_name("turnward"), "eval", questions, "-n", "1", "--answer", kind]
        command += ["--skip", "judge", "--skip", "accept", "--set", "guard.enabled=false"]
        command += ["--base-url", url, "--model", "scripted", "--output", output]
        await trio.run_process(command, capture_stdout=True, check=False)
    return [
        row["ok"] and row["samples"][0]["right"] for row in map(json.loads, output.read_bytes().splitlines())
    ]


async def main(folder):
    cases = list(cases_in(folder))
    for kind in ("auto", "math"):
        with tempfile.TemporaryDirectory() as scratch:
            marks = await marks_of(cases, kind, scratch)
        of_the_right = [mark for mark, case in zip(marks, cases, strict=True) if case[2]]
        of_the_wrong = [mark for mark, case in zip(marks, cases, strict=True) if not case[2]]
        right = f"{sum(of_the_right)} of {len(of_the_right)} right answers"
        print(f"{kind}: accepts {right}, and {sum(of_the_wrong)} of {len(of_the_wrong)} wrong ones")


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
