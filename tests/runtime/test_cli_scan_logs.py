"""`turnward scan` on folders, and on the logs of coding agents."""

import json
import os
import sys
from pathlib import Path

import pytest
import trio

from tests.data_that_repeats import DATA
from tests.support import cli

FAILURE = "AssertionError: add is wrong"
STUCK = ["python check.py"] * 8
HEALTHY = [f"cat part_{n}.py" for n in range(7)] + [f"cat > t.py <<E\n{DATA['tests']}E"]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def claude_steps(commands, tokens=100, **fields):
    for n, command in enumerate(commands):
        usage = {"input_tokens": 10, "cache_read_input_tokens": tokens - 15, "output_tokens": 5}
        call = {"type": "tool_use", "id": f"t{n}", "name": "Bash", "input": {"command": command}}
        for block in ({"type": "text", "text": "Trying."}, call):
            yield {
                "type": "assistant",
                "message": {"id": f"m{n}", "content": [block], "usage": usage},
                **fields,
            }
        result = {
            "type": "tool_result",
            "tool_use_id": f"t{n}",
            "content": FAILURE if "check" in command else command,
        }
        yield {"type": "user", "message": {"role": "user", "content": [result]}, **fields}


def person(words):
    return {"type": "user", "message": {"role": "user", "content": words}}


def claude(commands, tokens=100):
    return lines([{"type": "summary", "summary": "x"}, person("Fix it."), *claude_steps(commands, tokens)])


def result_of(command):
    return FAILURE if "check" in command else command[:20]


def codex(commands):
    records = [{"type": "session_meta", "payload": {}}]
    for n, command in enumerate(commands):
        call = {"type": "function_call", "name": "exec_command", "call_id": f"c{n}"}
        output = f"Chunk ID: {n:06}\nWall time: 0.{n} seconds\nProcess exited with code 0\nOutput:\n"
        last = {"input_tokens": 95, "cached_input_tokens": 50, "output_tokens": 5}
        total = {"input_tokens": 95 * (n + 1), "output_tokens": 5 * (n + 1)}
        count = {"type": "token_count", "info": {"last_token_usage": last, "total_token_usage": total}}
        answer = {"type": "function_call_output", "call_id": f"c{n}", "output": output + result_of(command)}
        records += [
            {"type": "response_item", "payload": call | {"arguments": json.dumps({"cmd": command})}},
            {"type": "token_usage_record", "payload": {"usage": last, "thread_token_usage": total}},
            {"type": "response_item", "payload": answer},
            *[{"type": "event_msg", "payload": count}] * 2,
        ]
    return lines(records)


def opencode_parts(command):
    state = {"status": "completed", "input": {"command": command}, "output": result_of(command)}
    tokens = {"input": 10, "output": 5, "reasoning": 5, "cache": {"read": 70, "write": 10}}
    tool = {"type": "tool", "tool": "bash", "callID": "c", "state": state}
    return [{"type": "step-start"}, tool, {"type": "step-finish", "tokens": tokens}]


def opencode_run(commands):
    parts = [part for command in commands for part in opencode_parts(command)]
    return lines({"type": part["type"].replace("-", "_"), "part": part} for part in parts)


def opencode_export(commands):
    asked = {"info": {"role": "user"}, "parts": [{"type": "text", "text": "Fix it."}]}
    replies = [{"info": {"role": "assistant"}, "parts": opencode_parts(command)} for command in commands]
    return json.dumps({"info": {}, "messages": [asked, *replies]}, indent=1)


def mini(commands):
    messages = [{"role": "user", "content": "Fix it."}]
    for command in commands:
        call = {"id": "c", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
        extra = {"response": {"usage": {"prompt_tokens": 95, "completion_tokens": 5}}}
        output = json.dumps({"returncode": 0, "output": result_of(command)})
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call], "extra": extra},
            {"role": "tool", "tool_call_id": "c", "content": output},
        ]
    messages.append({"role": "exit", "content": "Submitted"})
    return json.dumps({"info": {"notes": "x " * 2**20}, "messages": messages, "trajectory_format": "mini"})


def atif(commands):
    steps = [
        {
            "source": "agent",
            "tool_calls": [{"function_name": "bash", "arguments": {"keystrokes": command, "duration": n}}],
            "observation": {"results": [{"content": result_of(command)}]},
            "metrics": {"prompt_tokens": 95, "completion_tokens": 5},
        }
        for n, command in enumerate(commands)
    ]
    return json.dumps({"reward": 0, "trajectory": {"schema_version": "ATIF-v1.2", "steps": steps}})


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8")


every_log = pytest.mark.parametrize("log", [claude, codex, opencode_run, opencode_export, mini, atif])


@every_log
async def test_it_says_what_was_repeated_and_what_was_spent_after(log):
    save("stuck.json", "\ufeff" + log(STUCK).replace("\n", "\r\n"))
    status, out, err = await cli("scan", "stuck.json")
    assert (status, err, "python check.py" in out, "at step 5 of 8" in out) == (1, "", True, True)
    assert "300 tokens were spent after that point, of 800" in out


@every_log
async def test_a_log_is_judged_by_the_profile_agent_unless_another_is_chosen(log):
    save("healthy.json", log(HEALTHY))
    assert await cli("scan", "healthy.json") == (0, "No loop in 8 steps.\n", "")
    assert (await cli("scan", "healthy.json", "--profile", "default"))[0] == 1


async def test_the_output_of_codex_exec_has_no_usage_to_tell():
    def ran(n):
        item = {"id": f"i{n}", "type": "command_execution", "command": "make", "exit_code": 2}
        return {"type": "item.completed", "item": item | {"aggregated_output": FAILURE}}

    def patched(n):
        return {
            "type": "item.completed",
            "item": {"id": f"i{n}", "type": "file_change", "changes": [{"path": "a"}]},
        }

    status, out, _ = await cli("scan", stdin=lines([{"type": "turn.started"}, *map(ran, range(6))]))
    assert (status, "make" in out, "tokens" in out) == (1, True, False)
    assert (await cli("scan", stdin=lines(map(patched, range(30)))))[0] == 0


async def test_folders_are_walked_and_the_worst_comes_first():
    save("claude/a/mild.jsonl", claude(STUCK))
    save("claude/a/fine.jsonl", claude(HEALTHY))
    save("claude/b/subagents/worst.jsonl", claude(STUCK, tokens=9_000))
    save("claude/b/subagents/worst.meta.json", '{"agentType": "helper"}')
    save("claude/b/tool-results/output.txt", "again and again " * 99)
    save("codex/2026/middle.jsonl", codex(STUCK * 2))
    save("codex/2026/old.jsonl.zst", "")
    os.mkfifo("codex/pipe.jsonl")
    status, out, err = await cli("scan", "claude", "codex")
    listed = [Path(line.partition(":")[0]).stem for line in out.splitlines() if not line.startswith(" ")]
    assert (status, listed) == (1, ["worst", "middle", "mild"])
    assert "3 of 4 would have been stopped" in err and "saved 28400 of 75200 tokens" in err
    assert "3 of the files" in err and "Compressed logs were not read: 1" in err


async def test_a_folder_with_nothing_stuck_exits_0():
    save("logs/fine.jsonl", claude(HEALTHY))
    status, out, err = await cli("scan", "logs")
    assert (status, out, "0 of 1 would" in err) == (0, "", True)


async def test_tokens_are_not_counted_once_a_person_has_stepped_in():
    save("log.jsonl", claude(STUCK) + lines([person("Read the parts."), *claude_steps(HEALTHY)]))
    assert "300 tokens were spent after that point, of 1600" in (await cli("scan", "log.jsonl"))[1]


async def test_a_loop_inside_one_reply_is_not_charged_with_the_work_that_followed():
    save("log.jsonl", claude(["echo " + "again and " * 900, *HEALTHY]))
    status, out, _ = await cli("scan", "log.jsonl")
    assert (status, "at step 1 of 9" in out, "no tokens are counted" in out) == (1, True, True)


async def test_each_file_is_read_once_whatever_leads_to_it():
    save(os.fsdecode(b"elsewhere/caf\xe9.jsonl"), "Reading the prompt...\n" + codex(STUCK))
    save("logs/fine.jsonl", claude(HEALTHY))
    Path("logs/link").symlink_to("../elsewhere")
    Path("logs/circle").symlink_to(".")
    status, out, err = await cli("scan", "logs", "logs/fine.jsonl", "logs/")
    assert (status, "caf\\xe9.jsonl: Loop" in out, "1 of 2 would" in err) == (1, True, True)


async def test_sub_agents_in_one_log_are_judged_apart():
    helpers = [claude_steps(STUCK[:3], parent_tool_use_id=name) for name in ("a", "b", "c")]
    interleaved = lines(record for records in zip(*helpers, strict=True) for record in records)
    assert (await cli("scan", stdin=interleaved))[0] == 0
    status, out, _ = await cli(
        "scan", stdin=interleaved + lines(claude_steps(STUCK, isSidechain=True, agentId="d"))
    )
    assert (status, out.startswith("d: Loop")) == (1, True)


@pytest.mark.parametrize("log", [claude, codex, opencode_run])
async def test_a_half_written_last_line_is_no_error_and_a_damaged_one_is_told_of(log):
    Path("log.jsonl").write_bytes(log(STUCK).encode() + '{"type": "user", "é'.encode()[:-1])
    assert (await cli("scan", "log.jsonl"))[::2] == (1, "")
    save("log.jsonl", '{"type": "us\n' + log(STUCK))
    status, _, err = await cli("scan", "log.jsonl")
    assert (status, "line 1" in err) == (1, True)


@pytest.mark.parametrize(
    "text", ['{"result": "fine"}', "[1, 2]", '{"a": 1}\n{"a": 2}\n', '{"input": ["a"]}', '{"messages": [{"ro']
)
async def test_json_that_is_read_as_plain_text_says_so(text):
    save("other.json", text)
    status, out, err = await cli("scan", "other.json")
    assert (status, out, "plain text" in err) == (0, f"No loop in {len(text)} characters.\n", True)


@every_log
async def test_half_of_an_emoji_loses_nothing(log):
    save("log.json", log(STUCK).replace(FAILURE, FAILURE + " \\ud83d \\ud83d\\ude00"))
    status, out, err = await cli("scan", "log.json")
    assert (status, "\ufffd \U0001f600" in out, err) == (1, True, "")


async def test_text_with_a_line_of_json_in_it_is_still_text():
    assert (await cli("scan", stdin='{"type": "user", "id": 3}\n' + "Let me check. " * 9))[0] == 1


MEASURED = """
import tracemalloc, turnward.runtime.doors.cli.scan
from turnward.runtime.doors.cli.main import main
tracemalloc.start()
assert main() == 0
print(tracemalloc.get_traced_memory()[1])
"""


async def test_memory_does_not_grow_with_a_log():
    peaks = []
    for steps in (300, 1_200):
        save(
            "log.jsonl", claude([f"cat {n}.py " + "word " * 20 for n in range(steps)]).replace("Trying.", "")
        )
        Path("log.jsonl").write_text(
            Path("log.jsonl").read_text().replace('"user", "m', f'"user", "x": "{"y" * 9_000}", "m')
        )
        done = await trio.run_process(
            [sys.executable, "-c", MEASURED, "scan", "log.jsonl"], capture_stdout=True
        )
        peaks.append(int(done.stdout.split()[-1]))
    assert peaks[1] < 1.5 * peaks[0]
