"""Input that could cost the gateway far more than its size."""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.load.clients import running, until
from benchmarks.load.mock import deltas
from benchmarks.load.team import cpu_of

PROMPT = "x y " * 2_500_000
CHAT = "/v1/chat/completions"


def event(delta, finish=None):
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


@asynccontextmanager
async def model(reply):
    """A server that forgets each request as it reads it, and answers with `reply()`."""
    warm_up = [event({"content": "".join(deltas(5, 0))}, "stop")]  # What `running` asks for first.

    async def serve(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        unread = int(head.partition(b"content-length: ")[2].split()[0])
        while unread and (data := await reader.read(min(unread, 2**20))):
            unread -= len(data)
        body = warm_up.pop() if warm_up else reply()
        writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n" + body + b"data: [DONE]\n\n")
        await writer.drain()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


def asking(text="?", **fields):
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": text}], **fields}).encode()


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def best_of(server, door, n):
    verify = {"n": n}
    if door == "proxy":
        assert (await server.request(CHAT, asking(PROMPT, turnward={"verify": verify}))).status == 200
        return
    async with server.connect() as ws:
        messages = [{"role": "user", "content": PROMPT}]
        await ws.send(json.dumps({"type": "start", "turn": "t", "messages": messages, "verify": verify}))
        assert (await until(ws, "ended"))[-1]["outcome"] == "completed"


async def prompts():
    for door in ("proxy", "websocket"):
        grown = {}
        for n in (1, 64):
            async with (
                model(lambda: event({"content": "Yes."}, "stop")) as url,
                running("turnward", url) as server,
            ):
                before = peak_mib(server)
                await best_of(server, door, n)
                grown[n] = peak_mib(server) - before
        print(f"best of 64, 10 MB prompt, {door}: {grown[64]:.0f} MiB, {grown[64] / grown[1]:.2f}x best of 1")


async def fragments():
    """With no index, and with the name repeated, any fragment that ends in a brace might end the call."""

    def fragment(text, **fields):
        return event({"tool_calls": [{"function": {"name": "f", "arguments": text}, **fields}]})

    def reply():
        code = b"".join(fragment(f"{{{os.urandom(32).hex()}}}") for _ in range(count))
        return fragment('{"a": "', id="c") + code + fragment('"}') + event({}, "tool_calls")

    each = []
    async with model(reply) as url, running("turnward", url) as server:
        for count in (2_000, 20_000):
            each.append(await cpu_of(server, server.request(CHAT, asking())) / count)
    print(f"tool arguments with no index, ten times as long: each fragment costs {each[1] / each[0]:.2f}x")


async def options():
    tagged = asking(turnward={"tags": {f"tag{n}": "a" for n in range(300_000)}})
    async with model(lambda: event({"content": "Yes."}, "stop")) as url, running("turnward", url) as server:
        text = await cpu_of(server, *(server.request(CHAT, asking("x" * len(tagged))) for _ in range(5)))
        before = server.cpu()
        for _ in range(5):
            assert (await server.request(CHAT, tagged)).status in (400, 413)
        print(
            f"refusing 300,000 tags costs {(server.cpu() - before) / text:.2f}x serving a text of that size"
        )


async def costly(mock, url):
    await prompts()
    await fragments()
    await options()
