import json
from pathlib import Path

from tests.support import cli, process

LOOPING = "Fine. " + "再确认一遍这个结果。" * 9


async def test_it_shows_the_rule_the_unit_and_the_start_and_exits_1():
    Path("log.txt").write_text(LOOPING, "utf-8-sig")
    code, out, _ = await cli("scan", "log.txt")
    assert (code, "cycle" in out, "'再确认一遍这个结果。'" in out, "character 16" in out) == (
        1,
        True,
        True,
        True,
    )
    assert (await cli("scan", "log.txt", "--set", "guard.repeats=20"))[0] == 0
    assert (await cli("scan", "missing.txt"))[0] == 2


async def test_a_live_pipe_is_reported_before_it_closes():
    async with process("scan") as child:
        await child.stdin.send_all(LOOPING.encode())
        assert await child.wait() == 1


async def test_in_a_batch_a_bad_line_fails_alone():
    rows = [
        {"id": 1, "text": LOOPING},
        {"id": 2},
        {"id": 3, "text": "a\u2028b", "stream": "tool", "label": "x"},
    ]
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    code, out, err = await cli("scan", "--jsonl", stdin=lines)
    first, second, third = map(json.loads, out.splitlines())
    assert (first["hit"]["offset"], second["id"], third) == (56, 2, {"id": 3, "hit": None})
    assert (code, "line 3" in err, "text" in second["error"]["message"]) == (2, True, True)


async def test_line_ends_do_not_change_the_result():
    steps = [f"Step {number}: look again" for number in range(15)]
    unix, windows = [await cli("scan", stdin=end.join(steps)) for end in ("\n", "\r\n")]
    assert unix == windows
    assert "numbered" in unix[1]


async def test_a_json_array_is_named_as_one():
    code, out, err = await cli("scan", "--jsonl", stdin=json.dumps([{"text": "a"}], indent=1))
    assert (code, out, "JSON array" in err) == (2, "", True)
