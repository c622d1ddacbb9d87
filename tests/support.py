"""Real parts for tests: the gateway on a socket, the command in a process."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest
import trio
from trio_websocket import wrap_client_stream

import turnward
from turnward.actors.kernel.tasks import background
from turnward.runtime.core.node import open_node
from turnward.runtime.doors.gateway.server import open_gateway
from turnward.runtime.settings import sources
from turnward.testing import Reply, ScriptedUpstream

ROOT = Path(__file__).parent.parent
TURNWARD = str(Path(sys.executable).with_name("turnward"))
LOOP = Reply("Let me think. ", forever="I should check the file again. ")
HANG = Reply("Thinking", hang=True)
MASTER = "the-master-token"
PLAIN_HTTP = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""It trusts nobody. Without it, each client would spend 20 ms on loading certificates that it never uses."""
LOOK = {"name": "look"}
ASK = [{"role": "user", "content": "Why?"}]


def examples(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def seeds(count):
    """A fifth of them are always run, and the rest with the slow tests."""
    return [pytest.param(seed, marks=pytest.mark.slow if seed >= count / 5 else ()) for seed in range(count)]


def unavailable(what):
    """CI installs everything, so there a missing part is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


@asynccontextmanager
async def scripted(*replies, judge=lambda text: 0.9, verifier_replies=None, **settings):
    upstream = ScriptedUpstream(*replies, judge=judge, verifier=verifier_replies)
    async with turnward.open_runtime(transport=upstream, **settings) as rt:
        yield rt, upstream


async def run(rt, prompt="Why?", **options):
    async with rt.turn(prompt, **options) as turn:
        return [event async for event in turn]


def refusals_of(upstream):
    """Take the reasons for which a strict server refused, so that they do not fail the test."""
    reasons = list(upstream.refusals)
    upstream.refusals.clear()
    return reasons


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def text_of(events, stream="answer", candidate=None):
    """What a client that follows `delta` and `discard` ends up with."""
    text = ""
    for event in of((turnward.Delta, turnward.Discard), events):
        if (event.stream, event.candidate) == (stream, candidate):
            text = text + event.text if isinstance(event, turnward.Delta) else text[: event.keep]
    return text


def sse(*chunks):
    return [b"data: %b\n\n" % (c if isinstance(c, bytes) else json.dumps(c).encode()) for c in chunks]


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@asynccontextmanager
async def gateway(upstream, **settings):
    async with upstream.serve() as base_url:
        loaded = sources.load({"base_url": base_url, "model": "m", **settings})
        async with open_node(loaded.settings) as node, open_gateway(node, "127.0.0.1", 0) as door:
            door.node = node
            door.turns = node.turns
            yield door


class Socket:
    def __init__(self, raw):
        self.raw = raw

    async def send(self, kind, turn="t", **fields):
        await self.raw.send_message(json.dumps({"type": kind, "turn": turn, **fields}))

    async def start(self, turn="t", **fields):
        await self.send("start", turn, **{"messages": ASK, **fields})

    async def until(self, *kinds):
        seen = [json.loads(await self.raw.get_message())]
        while seen[-1]["type"] not in kinds:
            seen.append(json.loads(await self.raw.get_message()))
        return seen

    async def last(self, *kinds):
        return (await self.until(*kinds or ("ended", "error")))[-1]


@asynccontextmanager
async def socket(url, **options):
    options.setdefault("max_message_size", 2**26)
    async with await tcp(url) as stream, background() as nursery:
        yield Socket(await wrap_client_stream(nursery, stream, url.split("/")[2], "/v1/turns", **options))


def web(url, **options):
    return httpx.AsyncClient(base_url=url, trust_env=False, timeout=30, verify=PLAIN_HTTP, **options)


async def tcp(url):
    return await trio.open_tcp_stream("127.0.0.1", int(url.rpartition(":")[2]))


async def exchange(url, data):
    """Send bytes, and read until the gateway hangs up."""
    async with await tcp(url) as stream:
        await stream.send_all(data)
        return b"".join([part async for part in stream])


async def cli(*args, stdin=b"", **env):
    done = await trio.run_process(
        [TURNWARD, *args],
        stdin=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        env={**os.environ, **env},
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def model_env(base_url):
    return {"TURNWARD_BASE_URL": base_url, "TURNWARD_MODEL": "m"}


@asynccontextmanager
async def process(*args, stdout=subprocess.PIPE, stderr=None, **env):
    child = await trio.lowlevel.open_process(
        [TURNWARD, *args],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env={**os.environ, **env},
        start_new_session=True,  # Away from the terminal that the tests may be run in.
    )
    try:
        yield child
    finally:
        child.kill()
        with trio.CancelScope(shield=True):
            await child.wait()
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                await pipe.aclose()


@asynccontextmanager
async def served(*args, stderr=None, **env):
    """`turnward serve` in a process of its own."""
    async with process("serve", "--port", "0", *args, stderr=stderr, **env) as child:
        yield child, (await child.stdout.receive_some()).decode().split()[-1]


async def eventually(probe):
    """For what happens in another process, where there is no event to wait on."""
    with trio.fail_after(20):
        while not (value := await probe()):
            await trio.sleep(0.03)
    return value


class Broker:
    """On a Unix socket, so that after a restart the address is still ours. It saves only when told to."""

    def __init__(self, folder):
        self.program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not self.program:
            unavailable("neither valkey-server nor redis-server is installed")
        self.path = trio.Path(folder, "broker")
        self.url = f"unix://default:p%40ss%2F@{self.path}"

    async def start(self):
        command = [self.program, "--port", "0", "--unixsocket", self.path, "--save", ""]
        command += ["--dir", self.path.parent, "--requirepass", "p@ss/"]
        self.process = await trio.lowlevel.open_process(command, stdout=subprocess.DEVNULL)
        await eventually(self.path.exists)

    async def kill(self):
        self.process.kill()
        with trio.CancelScope(shield=True):
            await self.process.wait()
            await self.path.unlink(missing_ok=True)


@asynccontextmanager
async def broker():
    with tempfile.TemporaryDirectory() as folder:
        server = Broker(folder)
        await server.start()
        try:
            yield server
        finally:
            await server.kill()


async def ending(rt, *prompt, **options):
    async with rt.turn(*prompt, **options) as turn:
        return await turn.result()


def streamed(*deltas, finish="stop"):
    """A reply made of exactly these deltas."""
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    events = [*(json.dumps({"choices": [{"index": 0, **choice}]}) for choice in choices), "[DONE]"]
    return Reply(raw=[f"data: {event}\n\n".encode() for event in events])


def calls_look(**fields):
    call = {"index": 0, "id": "call_0", "type": "function", "function": {**LOOK, "arguments": "{}"}}
    return streamed({"tool_calls": [call | fields]}, finish="tool_calls")


def last_conversation(upstream):
    return [message["content"] for message in upstream.requests[-1].body["messages"]]


@asynccontextmanager
async def served_before(upstream, *args):
    """`turnward serve` in front of `upstream`. Yields its URL and its process."""
    async with upstream.serve() as base_url, served(*args, **model_env(base_url)) as (child, url):
        yield url, child


@asynccontextmanager
async def listening(handler):
    """A bare TCP server on loopback. Yields its URL."""
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with background() as nursery:
        await nursery.start(trio.serve_listeners, handler, listeners)
        yield f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"


ODD = [None, True, -1, 0, 2**63, 1e308, "", "\0", "x" * 300, [], [[]], [None], {}, {"": {}}, {"function": 1}]


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutated(value[key], rng)
    return copy


PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


@asynccontextmanager
async def asking(upstream, **settings):
    """Yields a function that posts to the proxy, in any format."""
    async with gateway(upstream, **settings) as door, web(door.url) as http:

        async def ask(api, headers=None, **fields):
            least = {"model": "m", "input" if api == "responses" else "messages": ASK}
            return await http.post(PATHS[api], json=least | fields, headers=headers)

        ask.door = door
        ask.http = http
        ask.upstream = upstream
        yield ask


def said(response):
    """The text of a whole reply in any format, and `stop` or `length`."""
    match response.json():
        case {"choices": [choice]}:
            return choice["message"]["content"], choice["finish_reason"]
        case {"content": blocks, "stop_reason": reason}:
            return "".join(b.get("text", "") for b in blocks), {"end_turn": "stop", "max_tokens": "length"}[
                reason
            ]
        case {"output": items, "status": status}:
            text = "".join(
                part["text"] for item in items if item["type"] == "message" for part in item["content"]
            )
            return text, {"completed": "stop", "incomplete": "length"}[status]
    raise AssertionError(response.text)


def continued(api, response):
    """The next request of a client that sends the reply back."""
    reply = response.json()
    more = {"role": "user", "content": "Go on."}
    if api == "responses":
        return {"input": [*ASK, *reply["output"], more]}
    content = reply["content"] if api == "messages" else reply["choices"][0]["message"]["content"]
    return {"messages": [*ASK, {"role": "assistant", "content": content}, more]}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


async def mint(door, tenant, **fields):
    async with web(door.url, headers=bearer(MASTER)) as http:
        return (await http.post("/api/tokens", json={"tenant": tenant, **fields})).json()["token"]


@asynccontextmanager
async def tenant(door, name, **fields):
    token = await mint(door, name, **fields)
    async with (
        web(door.url, headers=bearer(token)) as http,
        socket(door.url, extra_headers=[*bearer(token).items()]) as client,
    ):
        client.http = http
        client.token = token
        yield client


def messages_reply(*blocks, stop="end_turn", input_tokens=10):
    """A stream in the format of Messages, of whole blocks. With no `stop` it stays open."""
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": input_tokens}}}]
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    if stop:
        events.append(
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 1}}
        )
        events.append({"type": "message_stop"})
    return Reply(raw=sse(*events), hang=not stop)


def server_error(message, status=400):
    return Reply(json.dumps({"error": {"message": message}}), status=status)
