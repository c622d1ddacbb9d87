"""A model server that costs as little as possible. The last message's text is its orders, as JSON."""

import asyncio
import json
import random
import time
from functools import cache

LOOP = "LOOP, and then again. " * 6
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@cache
def deltas(count, seed):
    """Prose that does not repeat, in pieces of about four characters."""
    rng = random.Random(seed)
    words = ("".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 5))) for _ in range(count))
    return [rng.choices([" ", ", ", ". ", ".\n"], [85, 7, 6, 2])[0] + word for word in words]


def _chunk(delta, finish=None, tail=b""):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    event = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}
    data = b"data: %b\n\n%b" % (json.dumps(event).encode(), tail)
    return b"%x\r\n%b\r\n" % (len(data), data)


class Mock:
    def __init__(self):
        self.looped_at, self.closed = {}, {}
        self.streams = 0

    async def start(self):
        self._server = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=4_096)
        return f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"

    async def _connection(self, reader, writer):
        reply, orders = None, {}
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
                grading = b"purpose: verifier" in head
                orders = (
                    {"grade": True} if grading else json.loads(json.loads(body)["messages"][-1]["content"])
                )
                reply = asyncio.create_task(self._reply(writer, **orders))
        except (asyncio.IncompleteReadError, ConnectionError):
            if waiter := self.closed.pop(orders.get("name"), None):
                waiter.set_result(time.monotonic())
        finally:
            if reply:
                reply.cancel()
            writer.close()

    async def _reply(self, writer, count=0, gap=0, seed=0, then=None, name=None, status=200, grade=False):
        if status != 200:
            return writer.write(b"HTTP/1.1 %d No\r\nretry-after: 0\r\ncontent-length: 0\r\n\r\n" % status)
        self.streams += 1
        try:
            writer.write(_HEAD)
            await asyncio.sleep(random.random() * gap)
            for text in ["<score_1>T</score_1> <score_2>B</score_2> <score>T</score>"] * grade + deltas(
                count, seed
            ):
                writer.write(_chunk({"content": text}))
                await asyncio.sleep(gap)
            if then == "loop":
                self.looped_at[name] = time.monotonic()
                writer.write(_chunk({"content": LOOP}))
            if then:
                await asyncio.Future()
            writer.write(_chunk({}, "stop", b"data: [DONE]\n\n") + b"0\r\n\r\n")
        finally:
            self.streams -= 1
