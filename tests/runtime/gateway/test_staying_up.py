"""Whatever one client does, the gateway goes on, and says why it refuses."""

import json
import random
import signal
import struct
from socket import SO_RCVBUF, SOL_SOCKET

import httpx
import pytest
import trio
from msgspec import msgpack
from trio_websocket import ConnectionClosed

from tests.support import (
    ASK,
    HANG,
    eventually,
    exchange,
    gateway,
    model_env,
    served,
    served_before,
    socket,
    tcp,
    web,
)
from turnward.testing import Reply, ScriptedUpstream

UPGRADE = (
    b"GET /v1/turns HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
TEXT = 1
CLOSE = 8
PING = 9
FIREHOSE = Reply(forever="x" * 16_384, chunk=16_384)


def frame(opcode, payload=b""):
    size = len(payload)
    length = bytes([0x80 | size]) if size < 126 else struct.pack("!BH", 0xFE, size)
    return bytes([0x80 | opcode]) + length + bytes(4) + payload


def start(**fields):
    return frame(TEXT, json.dumps({"type": "start", "turn": "t", "messages": ASK, **fields}).encode())


def upgrade_with(header):
    return UPGRADE[:-2] + header + b"\r\n\r\n"


async def bare_socket(url):
    """A WebSocket that reads nothing and answers no ping unless the test does."""
    stream = await tcp(url)
    await stream.send_all(UPGRADE)
    assert b" 101 " in await stream.receive_some()
    return stream


async def still_serves(door):
    async with socket(door.url) as ws:
        await ws.start()
        return (await ws.last())["outcome"] == "completed"


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (UPGRADE.replace(b"localhost", b"localhost:\xe9"), 400),
        (upgrade_with(b"Sec-WebSocket-Protocol: \xe9"), 400),
        (upgrade_with(b"Sec-WebSocket-Extensions: \xe9"), 400),
        (UPGRADE.replace(b"Version: 13", b"Version: 7"), 426),
        (UPGRADE.replace(b"Sec-WebSocket-Key", b"X-Other"), 400),
        (UPGRADE.replace(b"/v1/turns", b"/elsewhere"), 404),
        (UPGRADE[:40], 408),
        (b"POST /api/config HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{", 408),
        (b"POST /api/config HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n", 413),
        (b"GET / HTTP/1.1\r\nX: " + b"a" * 200_000, 431),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
    ],
    ids=range(11),
)
async def test_a_bad_handshake_is_refused_with_a_status(request_bytes, status, caplog):
    async with gateway(ScriptedUpstream(), limits={"handshake_ms": 400}) as door:
        assert (await exchange(door.url, request_bytes)).startswith(b"HTTP/1.1 %d " % status)
        assert await still_serves(door)
    assert not caplog.records


@pytest.mark.parametrize(
    "frames",
    [
        frame(TEXT, b"x" * 5_000) + frame(PING),
        frame(CLOSE, b"\x03\xe8") + frame(PING),
        frame(TEXT, b"\xff\xfe") + frame(PING),
        frame(3) + frame(PING),
    ],
    ids=["oversize then ping", "ping across a close", "bad UTF-8", "unknown opcode"],
)
async def test_bad_frames_end_only_their_connection_and_its_turns(frames, caplog):
    upstream = ScriptedUpstream(HANG, "fine")
    async with gateway(upstream, limits={"message_bytes": 1_000}) as door:
        async with await bare_socket(door.url) as stream:
            await stream.send_all(start())
            await upstream.until(lambda: upstream.open)
            await stream.send_all(frames)
            await upstream.until(lambda: not upstream.open)
        assert await still_serves(door)
    assert not caplog.records


@pytest.mark.parametrize(
    ("sent", "code"),
    [(frame(TEXT, b"\xff"), 1007), (b"\x81\x01a", 1002), (frame(3), 1002), (b"", 1011)],
    ids=["bad UTF-8", "unmasked", "unknown opcode", "silence"],
)
async def test_a_connection_that_is_failed_gets_a_close_frame_first(sent, code):
    async with (
        gateway(ScriptedUpstream(), limits={"heartbeat_ms": 100}) as door,
        await bare_socket(door.url) as stream,
    ):
        await stream.send_all(sent)
        assert b"".join([part async for part in stream]).endswith(b"\x88\x02" + code.to_bytes(2))


async def test_the_message_limit_counts_bytes():
    async with gateway(ScriptedUpstream(), limits={"message_bytes": 1_000}) as door, socket(door.url) as ws:
        command = {"type": "start", "turn": "t", "message": "语" * 400}
        await ws.raw.send_message(json.dumps(command, ensure_ascii=False))
        assert (await ws.last())["code"] == "too_large"
        await ws.raw.send_message("x" * 2_000)
        with pytest.raises(ConnectionClosed) as closed:
            await ws.last()
    assert closed.value.reason.code == 1009


async def test_each_limit_refuses_by_name():
    limits = {"connections": 2, "turns": 3, "turns_per_connection": 2}
    async with (
        gateway(ScriptedUpstream(HANG), limits=limits) as door,
        socket(door.url) as one,
        socket(door.url) as two,
    ):
        for ws, names, limit in [(one, "abc", "limits.turns_per_connection"), (two, "de", "limits.turns)")]:
            for name in names:
                await ws.start(name)
            error = await ws.last()
            assert (error["code"], error["turn"], limit in error["message"]) == ("busy", names[-1], True)
        assert b"limits.connections" in await exchange(door.url, UPGRADE)


async def test_heartbeats_find_a_dead_peer_and_spare_an_idle_one():
    upstream = ScriptedUpstream(HANG)
    async with gateway(upstream, limits={"heartbeat_ms": 150}) as door, socket(door.url) as idle:
        await idle.start()
        await idle.until("delta")
        async with await bare_socket(door.url) as dead:
            await dead.send_all(start())
            await upstream.until(lambda: upstream.open == 2)
            await upstream.until(lambda: upstream.open == 1)
        assert [request.closed for request in upstream.requests] == [False, True]


async def test_a_stalled_reader_is_stopped_and_delays_nobody():
    upstream = ScriptedUpstream(FIREHOSE, "fine")
    limits = {"stall_ms": 500, "reply_chars": 2**30}
    async with gateway(upstream, limits=limits) as door, await bare_socket(door.url) as stalled:
        await stalled.send_all(start(guard=False))
        await upstream.until(lambda: upstream.open)
        [job] = door.turns.live.values()
        assert await still_serves(door)
        await job.life.wait_for_the_end()
    assert job.ended.error.code == "stalled"
    assert len(job.ended.text) < 16 * 2**20  # What the kernel's socket buffers took, and the outlet's limit.


async def test_a_slow_reader_loses_no_text_even_as_other_turns_are_cancelled_mid_send():
    text = random.Random(0).randbytes(2 * 2**20).hex()
    upstream = ScriptedUpstream(Reply(text, chunk=8_192), FIREHOSE)
    async with gateway(upstream, limits={"unread_chars": 50_000}) as door, socket(door.url) as ws:
        await ws.start(guard=False)
        events = await ws.until("delta")
        await ws.start("other", guard=False)
        await upstream.until(lambda: len(upstream.requests) == 2)
        await trio.sleep(0.3)
        await ws.send("cancel", "other")
        events += await ws.until("ended") + await ws.until("ended")
    mine = [event for event in events if event["turn"] == "t"]
    assert [event["seq"] for event in mine] == list(range(len(mine)))
    assert "".join(event["text"] for event in mine[1:-1]) == mine[-1]["text"] == text


@pytest.mark.slow
async def test_sigterm_lets_short_turns_finish_and_ends_the_rest():
    upstream = ScriptedUpstream(HANG, Reply("done", delay=0.2))
    async with (
        upstream.serve() as base_url,
        served("--set", "limits.drain_ms=2500", **model_env(base_url)) as (child, url),
        socket(url) as ws,
        web(url) as http,
    ):
        for name in ("long", "short"):
            await ws.start(name)
            await ws.until("started")
            await upstream.until(lambda name=name: upstream.open == 1 + (name == "short"))
        child.send_signal(signal.SIGTERM)
        assert (await ws.last())["text"] == "done"
        assert (await http.get("/api/health")).status_code == 503
        await ws.start("late")
        assert (await ws.last())["code"] == "shutdown"
        ended = await ws.last()
        assert (ended["turn"], ended["outcome"], ended["error"]["code"]) == ("long", "cancelled", "shutdown")
        assert await child.wait() == 0


async def test_the_door_speaks_keep_alive_head_chunks_and_100_continue():
    requests = (
        b"HEAD /api/health HTTP/1.1\r\nHost: localhost\r\n\r\n"
        b"POST /api/config HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        b'5\r\n{"aut\r\nf\r\no_verify":true}\r\n0\r\n\r\n'
        b"GET /nowhere HTTP/1.0\r\nHost: localhost\r\n\r\n"
    )
    async with gateway(ScriptedUpstream()) as door:
        replies = (await exchange(door.url, requests)).split(b"HTTP/1.1 ")[1:]
        assert [reply[:3] for reply in replies] == [b"200", b"200", b"404"]
        assert replies[0].endswith(b"\r\n\r\n") and door.node.settings.auto_verify
        async with await tcp(door.url) as stream:
            head = b"POST /api/config HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n"
            await stream.send_all(head + b"Expect: 100-continue\r\n\r\n")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 100")


async def test_no_mangled_request_crashes_the_door(caplog):
    rng = random.Random(6)
    posts = [("/api/config", '{"guard":{"repeats":7}}'), ("/api/monitor", '{"session":"s","watched":true}')]
    posts += [("/v1/chat/completions", json.dumps({"model": "m", "stream": True, "messages": ASK}))]
    post = "POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{}"
    seeds = [post.format(path, len(body), body).encode() for path, body in posts]
    seeds += [
        UPGRADE + start(),
        b"GET /page/main.js?a=%41 HTTP/1.1\r\nHost: localhost\r\nCookie: a=b\r\n\r\n",
    ]
    async with gateway(ScriptedUpstream(), limits={"handshake_ms": 50}) as door:
        for _ in range(500):
            data = bytearray(rng.choice(seeds))
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(data))
                data[at : at + rng.choice([0, 1, 1, 1])] = rng.choice(
                    [rng.randbytes(1), b"\r\n", b"[", b"-", b""]
                )
            async with await tcp(door.url) as stream:
                await stream.send_all(data)
                assert not (await stream.receive_some()).startswith(b"HTTP/1.1 500"), data
        assert await eventually(lambda: still_serves(door))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_values_that_only_one_encoding_can_say_fail_their_turn_and_crash_no_actor(caplog):
    messages = [{"role": "user", "content": [{"x": {None: 1}}]}]
    async with gateway(ScriptedUpstream()) as door, web(door.url) as http:
        async with socket(door.url, subprotocols=["turnward.v1.msgpack"]) as ws:
            await ws.raw.send_message(msgpack.encode({"type": "start", "turn": "t", "messages": messages}))
            _, ended = [msgpack.decode(await ws.raw.get_message()) for _ in range(2)]
        assert ended["error"]["code"] == "bad_message"
        reply = await http.post("/v1/chat/completions", json={"model": "m", "messages": ASK, "seed": 2**64})
        assert reply.status_code == 200
    assert not caplog.records


async def test_a_graceful_shutdown_lets_a_finished_reply_go_out_whole():
    text = "x" * 6_000_000  # More than the sockets' buffers hold.
    body = {"model": "m", "messages": ASK, "turnward": {"guard": False}}
    narrow = httpx.AsyncHTTPTransport(socket_options=[(SOL_SOCKET, SO_RCVBUF, 2**16)])
    async with (
        served_before(ScriptedUpstream(Reply(text, chunk=2**16))) as (url, child),
        httpx.AsyncClient(transport=narrow, timeout=30) as http,
        http.stream("POST", f"{url}/v1/chat/completions", json=body) as response,
    ):
        child.terminate()
        await trio.sleep(0.5)
        await response.aread()
    assert len(response.json()["choices"][0]["message"]["content"]) == len(text)
