import gzip
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import trio

from tests import rig
from tests.runs import everywhere
from tests.support import LOOP, TURNWARD, cli, eventually, model_env, process, served, server_error, web
from turnward.testing import ScriptedUpstream

AGENT = """
import json, os, sys, urllib.request

def post(variable, path, **body):
    url = os.environ[variable] + path
    request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": "childs-key"})
    return json.load(urllib.request.urlopen(request))

ask = {"model": "theirs", "messages": [{"role": "user", "content": "Why?"}]}
print(post("ANTHROPIC_BASE_URL", "/v1/messages?beta=true", **ask)["content"][0]["text"].splitlines()[-1])
print(post("OPENAI_BASE_URL", "/chat/completions", **ask)["choices"][0]["message"]["content"])
print(post("ANTHROPIC_BASE_URL", "/v1/messages/count_tokens", **ask)["input_tokens"] > 0, input())
sys.exit(3)
"""
DEFAULT_SIGNALS = ["env", "--default-signal"]  # The tests themselves may be run under nohup.


@pytest.mark.parametrize("own_server", [False, True])
async def test_a_child_reaches_its_server_keeps_its_streams_and_status_and_shows_in_the_monitor(own_server):
    upstream = ScriptedUpstream(LOOP, LOOP, "Fine")
    async with upstream.serve() as url, served() as (_, monitor), web(monitor) as http:
        env = everywhere(url) | (model_env(url) | {"TURNWARD_API_KEY": "our-key"} if own_server else {})
        code, out, err = await cli("run", "--", sys.executable, "-c", AGENT, stdin="typed\n", **env)

        async def hits():
            return len((await http.get("/api/hits")).json()["hits"]) == 2

        await eventually(hits)
    notice, answer, last = out.splitlines()
    assert (code, "turnward cut" in notice, answer, last) == (3, True, "Fine", "True typed")
    lines = [
        *[r"Requests go to http://127\.0\.0\.1:\d+/v1, which is the base_url in environment\."] * own_server,
        r"requests: 2; loops found: 2 cycle; replies cut: 1; spent: 3 calls.*",
        r"theirs: \d+ tokens in \(0 read from the cache, 0 written to it\) and \d+ out, with no price\.",
        r'Stopped at [\d:]+ \(rule: cycle\)\. The answer repeated ".+"\.',
        r'The run "python[\d.]*" ended `finished` after \S+, with exit status 3\. .+ runs show \w+',
    ]
    assert re.fullmatch("".join(f"turnward: {line}\n" for line in lines), err), err
    assert [request.api for request in upstream.requests] == ["chat" if own_server else "messages"] * 2 + [
        "chat"
    ]
    assert all(("childs-key" in str(request.headers)) != own_server for request in upstream.requests)


async def test_a_warning_that_no_agent_would_show_is_printed_once_at_the_end():
    def server(request):
        return server_error("Unsupported parameter: temperature") if "temperature" in request.body else "Fine"

    async with ScriptedUpstream(server).serve() as url:
        env = everywhere(url) | model_env(url) | {"TURNWARD_TEMPERATURE": "0.5"}
        _, _, err = await cli("run", "--", sys.executable, "-c", AGENT, stdin="typed\n", **env)
    _destination, warning, summary, _model, _ending = err.splitlines()
    assert ("refused `temperature`" in warning, "requests: 2" in summary) == (True, True)
    assert err.count("refused `temperature`") == 1


WAITS = """
import os, signal, sys, time

def report(number, frame):
    os.write(1, f"got {number}\\n".encode())  # print() raises if the signal has interrupted another print().
    if number == signal.SIGTERM:
        sys.exit(7)

signal.signal(signal.SIGINT, report)
signal.signal(signal.SIGTERM, report)
os.write(1, f"up {sys.stdin.isatty()}\\n".encode())
for _ in range(600):  # A signal that comes just before a sleep is handled only after it.
    time.sleep(0.1)
"""


async def test_signals_reach_the_child_and_only_it_decides():
    async with process("run", "--", sys.executable, "-c", WAITS) as child:
        assert b"up" in await child.stdout.receive_some()
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
            child.send_signal(number)
            seen = b""
            while b"got %d" % number not in seen:
                seen += await child.stdout.receive_some()
        assert await child.wait() == 7
    assert (await cli("run", "--", "no-such-command"))[0] == 127


async def test_the_child_has_the_terminal_and_gets_one_ctrl_c():
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", TURNWARD, "run", "--", sys.executable, "-c", WAITS]
    screen = b""

    async def until(shown):
        nonlocal screen
        while shown not in screen:
            try:
                screen += await terminal.receive_some()
            except trio.BrokenResourceError:
                pytest.fail(f"The terminal closed before {shown}: {screen.decode()}")

    async with trio.lowlevel.FdStream(ours) as terminal, trio.open_nursery() as nursery:
        start = partial(trio.run_process, command, check=False, stdin=theirs, stdout=theirs, stderr=theirs)
        child = await nursery.start(start)
        os.close(theirs)
        await until(b"up True")
        await terminal.send_all(b"\x03")
        await until(b"got 2")
        child.terminate()
        await until(b"got 15")
    assert (child.returncode, screen.count(b"got 2")) == (7, 1)


@pytest.fixture
def run(model, tmp_path):
    """The command line's beginning, the options for subprocess, and the server that every variable names."""
    server = model(rig.status(200))
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "TURNWARD_HOME": str(tmp_path),
    }
    env |= {f"{vendor}_BASE_URL": server.url for vendor in ("OPENAI", "ANTHROPIC", "DEEPSEEK")}
    return [TURNWARD, "run", "--"], {"env": env, "cwd": tmp_path}, server


def test_run_passes_on_inherited_descriptors(run):
    prefix, options, _ = run
    done = subprocess.run(
        ["bash", "-c", '"$@" cat <(echo prompt)', "-", *prefix], capture_output=True, **options
    )
    assert done.stdout == b"prompt\n", done.stderr


@pytest.mark.parametrize("name", ["TERM", "HUP"])
def test_run_passes_on_a_signal_that_comes_as_the_child_starts(run, name):
    prefix, options, _ = run
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]  # So that the child tends to run first.
    child = f"trap 'exit 7' {name}; kill -{name} $PPID; for _ in $(seq 100); do sleep 0.1; done"
    command = [*DEFAULT_SIGNALS, *one_core, *prefix, "sh", "-c", child]
    assert subprocess.run(command, **options).returncode == 7


@pytest.mark.parametrize("name", ["INT", "QUIT", "HUP"])
def test_run_keeps_the_status_and_summary_when_its_whole_group_is_signalled(run, name):
    prefix, options, _ = run
    command = [*DEFAULT_SIGNALS, *prefix, "sh", "-c", f"trap 'exit 7' {name}; echo up; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        assert process.stdout.readline() == b"up\n"
        ours = psutil.Process(process.pid)
        [child] = ours.children()
        ours.suspend()  # So that the child has ended before we hear of the signal.
        os.killpg(process.pid, signal.Signals[f"SIG{name}"])
        process.stdin.close()
        assert rig.soon(lambda: child.status() == psutil.STATUS_ZOMBIE)
        ours.resume()
        assert b"no request came through" in process.stderr.read()
    assert process.returncode == 7


def test_run_under_nohup_leaves_its_child_deaf_to_a_hangup(run):
    prefix, options, _ = run
    done = subprocess.run(
        ["nohup", *prefix, "sh", "-c", "kill -HUP $PPID $$; echo alive"], capture_output=True, **options
    )
    assert (done.returncode, done.stdout) == (0, b"alive\n")


def test_run_passes_on_an_ignored_signal_to_a_child_that_listens_for_it(run):
    prefix, options, _ = run
    child = """
import os, signal, time
signal.signal(signal.SIGHUP, lambda *_: os._exit(7))
for _ in range(100):
    os.kill(os.getppid(), signal.SIGHUP)
    time.sleep(0.1)
"""
    done = subprocess.run(["nohup", *prefix, sys.executable, "-c", child], capture_output=True, **options)
    assert done.returncode == 7, done.stderr


def test_run_says_only_why_a_command_could_not_start(run):
    prefix, options, _ = run
    done = subprocess.run([*prefix, "no-such-command"], capture_output=True, **options)
    assert done.stderr == b"turnward: Cannot run no-such-command: No such file or directory.\n"


def test_run_keeps_its_summary_out_of_the_output_if_standard_error_is_closed(run):
    prefix, options, _ = run
    done = subprocess.run(["sh", "-c", '"$@" echo done 2>&-', "-", *prefix], capture_output=True, **options)
    assert (done.returncode, done.stdout) == (0, b"done\n")


def test_run_keeps_the_exit_status_if_the_summary_cannot_be_written(run):
    prefix, options, _ = run
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as nobody_reads:
        assert subprocess.run([*prefix, "true"], stderr=nobody_reads, **options).returncode == 0


@pytest.mark.slow
def test_run_delivers_one_ctrl_c_once_when_standard_input_is_not_the_terminal(run):
    prefix, options, _ = run
    child = (
        "import signal, time; n = []; signal.signal(2, lambda *_: n.append(1)); print('ready', flush=True)\n"
    )
    child += "time.sleep(3); print(f'got {len(n)}.', flush=True)"
    keyboard, terminal = pty.openpty()
    take_it = "import os, sys; os.open(os.ttyname(1), os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", take_it, *prefix, sys.executable, "-c", child]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=terminal, start_new_session=True, **options
    ) as process:
        os.close(terminal)
        assert b"ready" in os.read(keyboard, 999)
        time.sleep(0.5)
        (ours := psutil.Process(process.pid)).suspend()  # So that the kernel cannot merge the two signals.
        os.write(keyboard, b"\x03")
        time.sleep(0.5)
        ours.resume()
        shown = b""
        while b"." not in shown:
            shown += os.read(keyboard, 999)
    os.close(keyboard)
    assert b"got 1." in shown


def test_run_keeps_the_content_encoding_of_a_request_that_passes_through(run):
    prefix, options, server = run
    child = "import gzip, httpx, os; httpx.post(os.environ['OPENAI_BASE_URL'] + '/embeddings',"
    child += "content=gzip.compress(b'{}'), headers={'content-encoding': 'gzip'})"
    subprocess.run([*prefix, sys.executable, "-c", child], check=True, **options)
    [request] = server.requests
    assert (gzip.decompress(request["body"]), request["headers"]["content-encoding"]) == (b"{}", "gzip")


def test_run_opens_the_seals_in_a_request_that_passes_through(run):
    prefix, options, server = run
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "turnward.sealed.e30="}
    answer = {"type": "text", "text": "So."}
    body = {"messages": [{"role": "assistant", "content": [thought, answer]}]}
    child = "import httpx, os; url = os.environ['ANTHROPIC_BASE_URL'] + '/messages/count_tokens'\n"
    child += f"httpx.post(url, json={body})"
    subprocess.run([*prefix, sys.executable, "-c", child], check=True, **options)
    [request] = server.requests
    assert json.loads(request["body"])["messages"][0]["content"] == [answer]
