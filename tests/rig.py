"""A model that writes raw bytes, and `turnward serve` with its workers, for tests that need no Trio."""

import itertools
import json
import os
import socket
import sqlite3
import subprocess
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from websockets.sync.client import connect

from tests.support import MASTER, PLAIN_HTTP, TURNWARD

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
LAST = b"0\r\n\r\n"
AT = {"output_index": 0, "content_index": 0}


# A model server that writes raw bytes. A handler returns True to keep its connection.


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(kind=None, **fields):
    name = f"event: {kind}\n" if kind else ""
    return chunk(f"{name}data: {json.dumps(({'type': kind} if kind else {}) | fields)}\n\n".encode())


def delta(text, finish=None):
    return event(id="c", choices=[{"index": 0, "delta": {"content": text}, "finish_reason": finish}])


FINISH = delta("", "stop") + event(choices=[], usage={"prompt_tokens": 10, "completion_tokens": 5})
FINISH += chunk(b"data: [DONE]\n\n")


def answers(sock, request):
    """'slow N' in the last message gives N words, 20 a second."""
    words = str(json.loads(request["body"])["messages"][-1]["content"]).split()
    sock.sendall(HEAD + delta("Hello. "))
    for n in range(int(words[1]) if words[0] == "slow" else 0):
        sock.sendall(delta(f"w{n * 7919 % 10007} "))
        time.sleep(0.05)
    sock.sendall(FINISH + LAST)
    return True


def says(data, *, then_waits=False):
    def handle(sock, request):
        sock.sendall(data)
        if then_waits:
            sock.recv(1)

    return handle


def in_turn(*handlers):
    """The last one serves all later requests."""
    each = itertools.chain(handlers, itertools.repeat(handlers[-1]))
    return lambda sock, request: next(each)(sock, request)


def status(code, body=b"{}"):
    return says(
        b"HTTP/1.1 %d X\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s" % (code, len(body), body)
    )


class Model:
    def __init__(self, handle):
        self.handle = handle
        self.requests = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self.listener.accept()[0]], daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError), sock, sock.makefile("rb") as incoming:
            while incoming.readline():
                lines = iter(lambda: incoming.readline().decode("latin-1").strip(), "")
                headers = {name.lower(): value for name, _, value in (ln.partition(": ") for ln in lines)}
                request = {"headers": headers, "body": incoming.read(int(headers.get("content-length", 0)))}
                self.requests.append(request)
                if not self.handle(sock, request):
                    return

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


# `turnward serve`, as an operator starts it.


class Gateway:
    def __init__(self, stack, folder, model, workers=1, toml="", env=None, **settings):
        self.stack = stack
        self.home = folder / "home"
        self.log = Path(tempfile.mkstemp(dir=folder)[1])
        (folder / "turnward.toml").write_text(toml)
        settings = {"home": self.home, "base_url": model.url, "model": "m", "token": MASTER} | settings
        variables = {f"TURNWARD_{key.upper()}": str(value) for key, value in settings.items()}
        self.process = subprocess.Popen(
            [TURNWARD, "serve", "--port", "0", "--workers", str(workers)],
            env={"PATH": os.environ["PATH"], "HOME": str(folder)} | variables | (env or {}),
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self.log.open("w")),
        )
        self.ps = psutil.Process(self.process.pid)
        stack.callback(self.kill)
        self.url = self.process.stdout.readline().decode().split()[-1]
        self.workers = self.ps.children()

    def kill(self):
        with suppress(psutil.Error):
            kill_all([self.ps, *self.ps.children(recursive=True)])
        self.process.wait()
        self.process.stdout.close()

    def http(self, token=MASTER):
        """It stays on one connection, and so on one worker."""
        headers = {"authorization": f"Bearer {token}"}
        client = httpx.Client(
            base_url=self.url, headers=headers, timeout=30, trust_env=False, verify=PLAIN_HTTP
        )
        self.stack.callback(client.close)
        client.get("/api/health")
        return client

    def ws(self, token=MASTER):
        url = self.url.replace("http", "ws") + "/v1/turns"
        headers = {"authorization": f"Bearer {token}"}
        options = {"proxy": None, "ping_interval": None, "max_queue": None, "close_timeout": 0.5}
        return self.stack.enter_context(connect(url, additional_headers=headers, **options))

    def on_worker(self, number, door, token=MASTER):
        """The other worker is paused while the connection is made."""
        (other := self.workers[1 - number]).suspend()
        try:
            time.sleep(0.1)
            return door(token)
        finally:
            other.resume()

    def mint(self, tenant, **fields):
        return self.http().post("/api/tokens", json={"tenant": tenant} | fields).json()["token"]

    def complaints(self):
        return [line for line in self.log.read_text().splitlines() if '"level": "info"' not in line]


def kill_all(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def send(ws, kind, turn="t", **fields):
    ws.send(json.dumps({"type": kind, "turn": turn} | fields))


def until(ws, *kinds, seconds=30):
    """None if no such event comes in time."""
    end = time.monotonic() + seconds
    with suppress(TimeoutError):
        while True:
            heard = json.loads(ws.recv(max(0.001, end - time.monotonic())))
            if heard["type"] in (kinds or ("ended", "error")):
                return heard


def turn(ws, name="t", message="hi", **fields):
    send(ws, "start", name, message=message, **fields)
    return until(ws)


def chat(http, text="hi", headers=None, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]} | fields
    return http.post("/v1/chat/completions", json=body, headers=headers)


@contextmanager
def locked(path, how="EXCLUSIVE"):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(f"BEGIN {how}")
        db.execute("SELECT * FROM sqlite_master").fetchall()
        yield


def spare(model, api="chat"):
    return f'fallbacks = ["spare"]\n[routes.spare]\nbase_url = "{model.url}"\napi = "{api}"\n'


MESSAGE_BEGINS = (
    HEAD
    + event(
        "message_start", message={"id": "m", "role": "assistant", "content": [], "usage": {"input_tokens": 1}}
    )
    + event("content_block_start", index=0, content_block={"type": "text", "text": ""})
)
MESSAGE_ENDS = (
    event("content_block_delta", index=0, delta={"type": "text_delta", "text": "Hello."})
    + event("content_block_stop", index=0)
    + event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 1})
    + event("message_stop")
    + LAST
)


def soon(probe, seconds=20):
    """For what happens in another process, where there is no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.03)
    return value


def health(http):
    return http.get("/api/health").json()
