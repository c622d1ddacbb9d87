"""How a run ends, what is left of its processes, and what is on record."""

import json
import os
import pty
import signal
import stat
import subprocess
import termios
from functools import partial
from pathlib import Path

import psutil
import pytest
import trio

from tests.runs import FOR_EVER, agent, alive, costing, family_of, records, run, running, script, until
from tests.support import HANG, LOOP, TURNWARD, cli, eventually, served, web
from turnward.testing import ScriptedUpstream

slow = pytest.mark.slow
STUCK = (LOOP,)
HIDERS = """
deaf = ["sh", "-c", "trap '' TERM; while :; do sleep 0.1; done"]
subprocess.Popen(deaf, start_new_session=True)
subprocess.Popen(["sleep", "100"], process_group=0)
subprocess.run(["sh", "-c", "setsid sleep 100 &"])
"""
SHORT_GRACE = "--set limits.grace_ms=300"


@pytest.mark.parametrize(
    ("replies", "flags", "code", "ending"),
    [
        (STUCK, "--strict", "ask()", ("stuck", 81)),
        (STUCK, "--check false", "ask()", ("checks_failed", 83)),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (["Fine"], "--strict --max-stops 1", "ask(); sys.exit(3)", ("finished", 3)),
                (STUCK, "", "ask(); sys.exit(3)", ("stuck", 3)),
                (STUCK, "--max-stops 5", "ask()", ("stuck", 81)),
                (STUCK, "--max-stops 2", FOR_EVER, ("stuck", 81)),
                ([LOOP, "Fine"], "--strict --max-stops 1", "ask()", ("finished", 0)),
                ([LOOP, LOOP, "Fine"], "--strict", "ask(); ask()", ("finished", 0)),
                ([LOOP, LOOP, "A title"], "--strict", "ask(tools=TOOLS); ask()", ("stuck", 81)),
                ([], "", "sys.exit(3)", ("unguarded", 3)),
                ([], "--check true", "sys.exit(137)", ("finished", 0)),
                ([], "--strict", "pass", ("unguarded", 84)),
                ([], "--strict --check true", "sys.exit(3)", ("finished", 0)),
                (STUCK, "--max-stops 1 --check true", FOR_EVER, ("finished", 0)),
                (["Fine"], "--check true --check false --check true", "ask()", ("checks_failed", 83)),
                (["Fine"], "--max-requests 1 --check true", FOR_EVER, ("over_budget", 82)),
                (["Fine"], "--check true", "os.kill(os.getpid(), 15)", ("cancelled", 143)),
            ]
        ),
    ],
)
async def test_each_outcome_and_its_status(replies, flags, code, ending):
    done = await run(ScriptedUpstream(*replies), flags, code)
    assert done.ending == ending
    assert f"ended `{ending[0]}`" in done.err.splitlines()[-1]


@slow
async def test_a_command_that_cannot_start_is_not_checked():
    done = await run(ScriptedUpstream(), "--check true", ["no-such-agent 'the secret prompt'"])
    assert (done.ending, done.record["checks"]) == (("unguarded", 127), [])
    assert "secret" not in json.dumps(done.record)


@slow
@pytest.mark.parametrize(
    ("flags", "ending"),
    [("--max-time 1.5s", ("over_budget", 82)), ("--set check_timeout_ms=300", ("checks_failed", 83))],
)
async def test_a_check_that_hangs_is_ended_and_its_output_is_kept(flags, ending):
    done = await run(ScriptedUpstream(), [*flags.split(), "--check", "echo $$; sleep 100"], ["true"])
    [check] = done.record["checks"]
    assert (done.ending, check["passed"], check["exit_status"]) == (ending, False, None)
    assert not psutil.pid_exists(int(check["output"].split()[0]))


async def test_the_record_says_what_happened_and_holds_no_prompt_reply_or_key():
    cached = costing(1_000, 20, "A secret reply", prompt_tokens_details={"cached_tokens": 600})
    check = "seq 5000; echo $MY_API_KEY the-agents-own-key; printf '\\033[2J\\377'; exit 4"
    flags = ["--name", "nightly", "--report", "out/run.json", "--check", check, "--set", "prices.input=2"]
    code = "ask('A secret prompt', 'big'); ask('A secret prompt', 'small')"
    done = await run(ScriptedUpstream(cached, LOOP), flags, code, MY_API_KEY="in-a-variable")
    record = done.record
    assert json.loads(Path("out/run.json").read_text()) == record | {
        name: pytest.approx(record[name], abs=1) for name in ("updated", "kept_until")
    }
    assert (record["name"], record["folder"], record["requests"]) == ("nightly", os.getcwd(), 3)
    assert record["program"].startswith("python")
    big = record["models"]["big"]
    assert (big["input_tokens"], big["cached_tokens"], big["cost"], record["currency"]) == (
        1_000,
        600,
        0.002,
        "USD",
    )
    assert [(hit["retried"], "check the file" in 2 * hit["unit"]) for hit in record["hits"]] == [
        (True, True),
        (False, True),
    ]
    [result] = record["checks"]
    assert (result["exit_status"], len(result["output"]), "5000\n[key] [key]" in result["output"]) == (
        4,
        4_000,
        True,
    )
    for secret in ("secret", "in-a-variable", "the-agents-own-key", "urllib", "\x1b"):
        assert secret not in json.dumps(record) + done.err
    for words in (
        "big: 1000 tokens in (600 read",
        "Stopped at",
        "failed with status 4",
        "| 5000",
        record["id"],
    ):
        assert words in done.err
    [kept] = Path(os.environ["XDG_STATE_HOME"]).glob("turnward/runs/*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (kept, kept / "record.json")] == [0o700, 0o600]


@slow
async def test_records_are_listed_newest_first_and_shown_by_id_or_name():
    assert "No run is on record" in (await cli("runs"))[1]
    first = (await run(ScriptedUpstream(), ["--name", "one\x1b[2J"], "ask()")).record
    second = (await run(ScriptedUpstream(), "--name two --strict", ["true"])).record
    assert json.loads((await cli("runs", "--json"))[1]) == [second, first]
    _, newer, older = (await cli("runs"))[1].splitlines()
    assert (newer.split()[4:6], older.split()[-1]) == (["unguarded", "84"], "one\\x1b[2J")
    for name in (second["id"], second["id"][:6].upper(), "two"):
        assert json.loads((await cli("runs", "show", name))[1]) == second
    status, _, err = await cli("runs", "show", "../nothing")
    assert (status, "No run ../nothing is on record" in err) == (2, True)


@slow
async def test_an_expired_record_goes_and_a_damaged_one_is_named_and_left():
    damaged = (await run(ScriptedUpstream(), "", ["true"])).record
    path = Path(os.environ["XDG_STATE_HOME"], "turnward/runs", damaged["id"], "record.json")
    await run(ScriptedUpstream(), "--set records_ttl_s=1", ["true"])
    path.write_text("{")
    await trio.sleep(1)
    assert (await cli("run", "--", "sleep", "0.3"))[0] == 0
    status, out, err = await cli("runs", "--json")
    assert (status, len(json.loads(out)), str(path) in err) == (0, 1, True)
    assert len(list(path.parent.parent.iterdir())) == 2


@slow
async def test_a_report_that_cannot_be_written_is_refused_and_a_home_that_cannot_is_only_told_of():
    Path("file").touch()
    status, out, err = await cli("run", "--report", "file/run.json", "--", "echo", "started")
    assert (status, out, "Cannot write the report" in err) == (2, "", True)
    status, out, err = await cli("run", "--report", "/dev/stdout", "--", "true", TURNWARD_HOME="file/home")
    assert (status, json.loads(out)["outcome"], "record could not be kept" in err) == (0, "unguarded", True)


async def test_after_kill_9_the_record_is_there_and_no_process_is():
    code = f"{HIDERS}\nask(); ask(); up(); time.sleep(100)"
    async with running(ScriptedUpstream(costing()), f"--report run.json {SHORT_GRACE}", code) as child:
        family = family_of(child)
        await until(lambda: json.loads(Path("run.json").read_text())["turns"] == 2)
        assert json.loads((await cli("runs", "--json"))[1])[0]["outcome"] is None
        os.killpg(child.pid, signal.SIGKILL)
        await until(lambda: not alive(family))
    [record] = json.loads((await cli("runs", "--json"))[1])
    assert len(family) >= 5
    assert (record["outcome"], record["requests"], "killed" in record["reason"]) == ("cancelled", 2, True)


@slow
@pytest.mark.parametrize(
    ("flags", "last", "act", "ending"),
    [
        ("--max-requests 1", "ask(); ask(); time.sleep(100)", None, ("over_budget", 82)),
        ("", "ask()", None, ("finished", 0)),
        ("", "ask()", signal.SIGTERM, ("cancelled", 143)),
        ("", "ask()", signal.SIGHUP, ("cancelled", 129)),
        ("", "ask()", signal.SIGKILL, None),
    ],
)
async def test_however_it_ends_no_process_is_left(flags, last, act, ending):
    async with running(
        ScriptedUpstream(), f"{flags} {SHORT_GRACE}", f"{HIDERS}\nup(); input(); {last}"
    ) as child:
        family = family_of(child)
        if act:
            child.send_signal(act)
        else:
            await child.stdin.send_all(b"\n")
        status = await child.wait()
        if not ending:
            await until(lambda: not alive(family))
        assert (len(family) >= 5, alive(family)) == (True, [])
    assert not ending or (records()[0]["outcome"], status) == ending


@slow
async def test_a_command_has_its_grace_in_which_nothing_more_is_sent_and_then_it_is_killed():
    upstream = ScriptedUpstream(HANG)
    code = """
def tidy_up(*_):
    time.sleep(0.3)
    print(ask()["error"]["code"], flush=True)
signal.signal(signal.SIGTERM, tidy_up)
threading.Thread(target=ask).start()
time.sleep(100)
"""
    done = await run(upstream, "--max-time 1.5s --set limits.grace_ms=1500", code)
    assert (done.out, done.record["command_status"], len(upstream.requests)) == ("run_ended\n", 137, 1)


@slow
async def test_an_interrupt_that_the_agent_works_on_after_does_not_cancel_the_run():
    code = "signal.signal(2, lambda *_: (ask(), os._exit(0))); up(); time.sleep(100)"
    async with running(ScriptedUpstream(), "", code) as child:
        child.send_signal(signal.SIGINT)
        assert (await child.wait(), records()[0]["outcome"]) == (0, "finished")


@slow
async def test_if_the_warden_is_killed_the_command_goes_too_and_that_is_said():
    async with running(ScriptedUpstream(), "", "up(); time.sleep(100)", stderr=subprocess.PIPE) as child:
        warden, command = family_of(child)
        warden.kill()
        assert (await child.wait(), b"warden was killed" in await child.stderr.receive_some()) == (137, True)
        await until(lambda: not alive([command]))


@slow
async def test_a_terminal_that_a_killed_agent_left_raw_is_put_back():
    ours, theirs = pty.openpty()
    code = "import tty; tty.setraw(0); signal.signal(15, signal.SIG_IGN); time.sleep(100)"
    command = ["setsid", "--ctty", TURNWARD, "run", "--max-time=2s", *SHORT_GRACE.split(), "--", *agent(code)]
    with open(ours, "rb", buffering=0) as screen, open(theirs, "rb"):
        async with trio.open_nursery() as nursery:
            child = await nursery.start(partial(trio.run_process, command, check=False, stdin=theirs))
            await until(lambda: not termios.tcgetattr(theirs)[3] & termios.ICANON)
        assert (child.returncode, bool(termios.tcgetattr(theirs)[3] & termios.ICANON)) == (82, True)
        assert b"\x1b[?1047l" in screen.read(999)


@slow
@pytest.mark.parametrize("reply", ["Fine", HANG], ids=["between two requests", "during one"])
async def test_stop_on_the_page_ends_the_whole_run(reply):
    code = "threading.Thread(target=ask).start(); up(); time.sleep(100)"
    async with served() as (_, url), web(url) as http, running(ScriptedUpstream(reply), "", code) as child:

        async def busy_sessions():
            return [one for one in (await http.get("/api/state")).json()["sessions"] if one["running"]]

        [session] = await eventually(busy_sessions)
        await http.post("/api/cancel", json={"session": session["session"], "turn": session["running"][0]})
        assert (await child.wait(), records()[0]["outcome"]) == (143, "cancelled")
        [turn] = (await http.get("/api/search/turns")).json()["rows"]
        assert turn["run"] == records()[0]["id"]
        await http.post("/api/hits/clear", json={})  # Any change has the gateway read the store.
        assert await busy_sessions() == []


@slow
@pytest.mark.parametrize(
    ("flags", "number", "status"),
    [("", signal.SIGTERM, 0), ("--check true", signal.SIGTERM, 143), ("--strict", signal.SIGINT, 130)],
)
async def test_a_cancelled_run_does_not_pass_for_one_that_was_checked(flags, number, status):
    code = f"signal.signal({int(number)}, lambda *_: os._exit(0)); up(); time.sleep(100)"
    async with running(ScriptedUpstream(), flags, code) as child:
        child.send_signal(number)
        assert (await child.wait(), records()[0]["outcome"]) == (status, "cancelled")


@slow
async def test_an_empty_program_is_refused():
    status, _, err = await cli("run", "--", "")
    assert (status, "Give a command" in err) == (2, True)


@slow
async def test_a_report_that_nobody_reads_does_not_cost_the_record_its_outcome():
    os.mkfifo("report")
    done = await run(ScriptedUpstream(), "--report report", "ask()")
    assert (done.ending, "Cannot write the report" in done.err) == (("finished", 0), True)


@slow
async def test_the_record_has_its_outcome_while_a_report_waits_for_a_reader():
    os.mkfifo("report")
    async with running(ScriptedUpstream(), "--report report", "up(); input()") as child:
        await trio.sleep(0.3)
        await child.stdin.send_all(b"\n")
        await until(lambda: records()[0]["outcome"])
        assert child.poll() is None
        with open("report", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as report:
            await child.wait()
            assert json.load(report)["outcome"] == "unguarded"


@slow
async def test_a_record_with_an_impossible_time_does_not_hide_the_others():
    for name in ("damaged", "whole"):
        await run(ScriptedUpstream(), ["--name", name], ["true"])
    damaged = records()[0]
    path = Path(os.environ["XDG_STATE_HOME"], "turnward/runs", damaged["id"], "record.json")
    path.write_text(json.dumps(damaged | {"started": 1e18}))
    status, out, err = await cli("runs")
    assert (status, "whole" in out, damaged["id"] in err) == (0, True, True)


@slow
async def test_a_limit_in_a_variable_that_does_not_exist_is_not_passed_over_in_silence():
    done = await run(ScriptedUpstream(), "", ["true"], TURNWARD_MAX_COST="5")
    assert done.err.startswith("turnward: TURNWARD_MAX_COST is not a setting")
    assert "is ignored. Use --max-cost.\n" in done.err


@slow
async def test_a_check_that_lacks_its_quotes_does_not_become_the_command():
    done = await run(ScriptedUpstream(), "--check make touch made", ["true"])
    assert (done.status, "Quote a check" in done.err, Path("made").exists()) == (2, True, False)


@slow
async def test_a_run_that_is_cut_short_says_that_it_was_not_checked():
    done = await run(ScriptedUpstream(), "--max-requests 1 --check true", FOR_EVER)
    assert done.record["reason"].endswith(". It was not checked.")


@slow
async def test_the_keys_in_claude_codes_settings_are_hidden_as_those_in_dotenv_are():
    script(".claude/settings.local.json", json.dumps({"env": {"MY_TOKEN": "sk-0123456789abcdef"}}))
    done = await run(ScriptedUpstream(), ["--check", "cat .claude/settings.local.json"], ["true"])
    assert done.record["checks"][0]["output"] == '{"env": {"MY_TOKEN": "[key]"}}'
