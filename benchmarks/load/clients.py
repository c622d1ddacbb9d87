"""A server in a process of its own, and clients of it."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
import psutil
from websockets.asyncio.client import connect

from benchmarks.load.mock import deltas, ordered
from benchmarks.load.servers import KEY


@dataclass
class Reply:
    began: float
    first: float = 0
    events: int = 0
    head: bytes = b""
    tail: bytes = b""

    @property
    def status(self):
        return int(self.head[9:12] or 0)


class Server:
    events = 0

    def __init__(self, url, pid):
        self.url = url
        self.process = psutil.Process(pid)

    def cpu(self):
        return sum(sum(one.cpu_times()[:2]) for one in [self.process, *self.process.children()])

    def memory(self):
        return self.process.memory_info().rss

    def connect(self, **options):
        url = self.url.replace("http", "ws") + "/v1/turns"
        options.setdefault("additional_headers", {"authorization": f"Bearer {KEY}"})
        return connect(
            url, compression=None, proxy=None, max_size=None, open_timeout=60, ping_interval=None, **options
        )

    def metric(self, name):
        request = urllib.request.Request(self.url + "/metrics", headers={"authorization": f"Bearer {KEY}"})
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
        lines = text.decode().splitlines()
        return round(sum(float(line.split()[-1]) for line in lines if line.startswith(f"turnward_{name}")))

    async def request(self, path, body=b"", headers="", *, leave_after=None):
        """On a bare socket, which costs little. `leave_after` is a number of deltas."""
        reply = Reply(time.monotonic())
        reader, writer = await asyncio.open_connection("127.0.0.1", int(self.url.rpartition(":")[2]))
        head = (
            f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: "
            f"close\r\n{headers}"
        )
        head += "" if "authorization" in headers else f"authorization: Bearer {KEY}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        try:
            while data := await reader.read(2**18):
                reply.head = reply.head or data[:2_000]
                reply.tail = (reply.tail + data)[-4_000:]
                reply.first = reply.first or time.monotonic() - reply.began
                events = data.count(b"data: ")
                reply.events = reply.events + events
                self.events = self.events + events
                if leave_after and reply.events >= leave_after:
                    break
        finally:
            writer.transport.abort()
        return reply

    async def proxied(self, format="chat", history=(), fields=(), headers="", leave_after=None, **orders):
        last = history[-1] if history else {"role": "user", "content": ""}
        messages = [*history[:-1], last | {"content": last["content"] + ordered(**orders)}]
        body = {
            "model": "m",
            "stream": True,
            "input" if format == "responses" else "messages": messages,
            **dict(fields),
        }
        path = "/v1/chat/completions" if format == "chat" else f"/v1/{format}"
        return await self.request(path, msgspec.json.encode(body), headers, leave_after=leave_after)

    async def turn(self, count, gap, seed=0):
        """One whole turn on a connection of its own. Raises if any text is lost."""
        async with self.connect() as ws:
            await ws.send(start("t", count=count, gap=gap, seed=seed))
            text = "".join(event["text"] for event in await until(ws, "ended") if event["type"] == "delta")
        assert text == "".join(deltas(count, seed))


@asynccontextmanager
async def running(kind, base_url, *args, **settings):
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("TURNWARD_")}
        env |= {"TURNWARD_BASE_URL": base_url, "TURNWARD_MODEL": "m", "TURNWARD_HOME": home}
        env["TURNWARD_IDLE_TIMEOUT_MS"] = "1000" if kind == "crashing" else "120000"
        env |= {f"TURNWARD_{name.upper()}": value for name, value in {"api": "client", **settings}.items()}
        command = [sys.executable, "-m", "benchmarks.load.servers", kind, *args]
        child = await asyncio.create_subprocess_exec(
            *command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            server = Server((await child.stdout.readline()).split()[-1].decode(), child.pid)
            await (server.proxied(count=5) if kind in ("relay", "litellm") else server.turn(5, 0))
            yield server
        finally:
            for worker in psutil.Process(child.pid).children():
                worker.kill()
            child.kill()
            await child.wait()


def start(turn, options=(), **orders):
    messages = [{"role": "user", "content": ordered(**orders)}]
    return json.dumps({"type": "start", "turn": turn, "messages": messages, **dict(options)})


def cancel(turn):
    return json.dumps({"type": "cancel", "turn": turn})


async def until(ws, kind):
    events = [json.loads(await ws.recv())]
    while events[-1]["type"] != kind:
        assert events[-1]["type"] not in ("ended", "error"), events[-1]
        events.append(json.loads(await ws.recv()))
    return events
