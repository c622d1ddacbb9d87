"""A model server that costs as little as possible. The last message holds its orders."""

import asyncio
import json
import random
import re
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


def _framed(*events, tail=b""):
    data = b"".join(
        (b"event: %b\n" % event["type"].encode() if "type" in event else b"")
        + b"data: %b\n\n" % json.dumps(event).encode()
        for event in events
    )
    return b"%x\r\n%b\r\n" % (len(data + tail), data + tail) if data else b""


def _chat(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}


_ITEM = {"type": "message", "id": "m", "role": "assistant", "content": []}
_PLACE = {"item_id": "m", "output_index": 0, "content_index": 0}
_USAGE = {"input_tokens": 9, "output_tokens": 9}
_OPENING = {
    "chat": _framed(_chat({"role": "assistant"})),
    "tool": _framed(_chat({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "write"}}]})),
    "messages": _framed(
        {
            "type": "message_start",
            "message": {"id": "m", "role": "assistant", "content": [], "usage": _USAGE},
        },
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    ),
    "responses": _framed(
        {"type": "response.created", "response": {"id": "r", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": _ITEM},
        {"type": "response.content_part.added", **_PLACE, "part": {"type": "output_text", "text": ""}},
    ),
}
_CLOSING = {
    "chat": _framed(_chat({}, "stop"), tail=b"data: [DONE]\n\n"),
    "tool": _framed(_chat({}, "tool_calls"), tail=b"data: [DONE]\n\n"),
    "messages": _framed(
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": _USAGE},
        {"type": "message_stop"},
    ),
    "responses": _framed(
        {"type": "response.completed", "response": {"id": "r", "status": "completed", "output": []}}
    ),
}


@cache
def _chunk(api, text):
    return _framed(
        {
            "chat": _chat({"content": text}),
            "tool": _chat({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
            "messages": {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "text_delta", "text": text},
            },
            "responses": {"type": "response.output_text.delta", **_PLACE, "delta": text},
        }[api]
    )


def _orders(head, body):
    api = next((name for name in ("messages", "responses") if name.encode() in head.split()[1]), "chat")
    if b"purpose: verifier" in head:
        return {"grade": True, "api": api}
    return {"api": api} | json.loads(re.findall(rb"ORDERS(.*?)END", body[-4_096:])[-1].replace(b"'", b'"'))


def ordered(**orders):
    return "ORDERS{}END".format(json.dumps(orders).replace('"', "'"))


class Mock:
    def __init__(self):
        self.looped_at = {}
        self.closed = {}
        self.asked_at = {}
        self.streams = 0

    async def start(self):
        self._server = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=4_096)
        return f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"

    async def _connection(self, reader, writer):
        reply = None
        orders = {}
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                if not head.startswith(b"post"):
                    return
                body = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
                orders = _orders(head, body)
                self.asked_at[orders.get("name")] = time.monotonic()
                del body
                reply = asyncio.create_task(self._reply(writer, **orders))
        except (asyncio.IncompleteReadError, ConnectionError):
            if waiter := self.closed.pop(orders.get("name"), None):
                waiter.set_result(time.monotonic())
        finally:
            if reply:
                reply.cancel()
            writer.close()

    async def _reply(
        self, writer, api, count=0, gap=0, seed=0, then=None, name=None, status=200, grade=False
    ):
        if status != 200:
            return writer.write(b"HTTP/1.1 %d No\r\nretry-after: 0\r\ncontent-length: 0\r\n\r\n" % status)
        self.streams += 1
        try:
            writer.write(_HEAD + _OPENING[api])
            await asyncio.sleep(random.random() * gap)
            texts = ["<score_1>T</score_1> <score_2>B</score_2> <score>T</score>"] * grade + deltas(
                count, seed
            )
            began = time.monotonic()
            sent = 0
            while sent < len(texts):  # By the clock, so that a busy moment here does not lighten the load.
                due = int((time.monotonic() - began) / gap) + 1 if gap else len(texts)
                writer.write(b"".join([_chunk(api, text) for text in texts[sent:due]]))
                sent = max(sent, due)
                await asyncio.sleep(began + sent * gap - time.monotonic())
            if then == "loop":
                self.looped_at[name] = time.monotonic()
                writer.write(_chunk(api, LOOP))
            if then:
                await asyncio.Future()
            writer.write(_CLOSING[api] + b"0\r\n\r\n")
        finally:
            self.streams -= 1
