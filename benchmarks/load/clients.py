"""A server in a process of its own, and clients of it."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import asynccontextmanager

import psutil
from websockets.asyncio.client import connect

from benchmarks.load.mock import deltas


class Server:
    def __init__(self, url, pid):
        self.url, self.process = url, psutil.Process(pid)

    def cpu(self):
        return sum(self.process.cpu_times()[:2])

    def memory(self):
        return self.process.memory_info().rss

    def connect(self):
        url = self.url.replace("http", "ws") + "/v1/turns"
        return connect(url, compression=None, proxy=None, max_size=None, open_timeout=60, ping_interval=None)

    def metric(self, name):
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + "/metrics").read()
        lines = text.decode().splitlines()
        return round(sum(float(line.split()[-1]) for line in lines if line.startswith(f"turnward_{name}")))

    async def turn(self, count, gap, seed=0):
        """One whole turn on a connection of its own. Raises if any text is lost."""
        async with self.connect() as ws:
            await ws.send(start("t", count=count, gap=gap, seed=seed))
            text = "".join(event["text"] for event in await until(ws, "ended") if event["type"] == "delta")
        assert text == "".join(deltas(count, seed))


@asynccontextmanager
async def running(kind, base_url):
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("TURNWARD_")}
        env |= {"TURNWARD_BASE_URL": base_url, "TURNWARD_MODEL": "m", "TURNWARD_HOME": home}
        env["TURNWARD_IDLE_TIMEOUT_MS"] = "1000" if kind == "crashing" else "120000"
        command = [sys.executable, "-m", "benchmarks.load.servers", kind]
        child = await asyncio.create_subprocess_exec(
            *command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            server = Server((await child.stdout.readline()).split()[-1].decode(), child.pid)
            await server.turn(5, 0)
            yield server
        finally:
            child.kill()
            await child.wait()


def start(turn, options=(), **orders):
    messages = [{"role": "user", "content": json.dumps(orders)}]
    return json.dumps({"type": "start", "turn": turn, "messages": messages, **dict(options)})


def cancel(turn):
    return json.dumps({"type": "cancel", "turn": turn})


async def until(ws, kind):
    events = [json.loads(await ws.recv())]
    while events[-1]["type"] != kind:
        assert events[-1]["type"] not in ("ended", "error"), events[-1]
        events.append(json.loads(await ws.recv()))
    return events
