"""A body that arrives after its head is read past h11, and the connection goes on as before."""

import json

import trio

from tests.support import asking, gateway
from turnward.testing import ScriptedUpstream


def request_of(text, headers=b""):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    return head + headers + b"content-length: %d\r\n\r\n" % len(body) + body


async def answers_to(door, data):
    async with await trio.open_tcp_stream("127.0.0.1", int(door.url.rpartition(":")[2])) as stream:
        await stream.send_all(data)
        return b"".join([piece async for piece in stream])


async def test_a_long_body_arrives_whole_and_the_next_request_follows_it():
    text = "".join(f"{n} " for n in range(300_000))
    upstream = ScriptedUpstream("Fine.")
    async with gateway(upstream) as door:
        answers = await answers_to(door, request_of(text) + request_of("Why?", b"connection: close\r\n"))
    assert (answers.count(b"200 OK"), [request.prompt for request in upstream.requests]) == (
        2,
        [text, "Why?"],
    )


async def test_a_long_body_that_ends_early_is_refused():
    async with asking(ScriptedUpstream()) as ask:
        async with await trio.open_tcp_stream("127.0.0.1", int(ask.door.url.rpartition(":")[2])) as stream:
            await stream.send_all(request_of("x" * 10**6)[:-9])
            await stream.send_eof()
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 400")
        assert ask.upstream.requests == []
