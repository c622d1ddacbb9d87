"""Seeded properties of the three formats, with the vendors' own SDKs as the readers of what we write."""

import json
import random
from contextlib import suppress
from itertools import pairwise, product

import anthropic
import httpx2
import openai
import pytest

import turnward
from tests.support import ASK, mutated, sse
from turnward.protocol.conversation import Original
from turnward.protocol.draft import Assembler
from turnward.protocol.formats import FORMATS
from turnward.protocol.formats.base import Closing, Frame, Part
from turnward.protocol.settings import Target
from turnward.testing import Reply, Request

PAIRS = list(product(FORMATS, FORMATS))
REPLY = Reply(
    "Mercury\u2028is 最近 🙂.", reasoning="Let me think.", tool_calls=[("a", {"x": 1}), ("b", {"y": "é"})]
)


def wire_of(api):
    request = Request({"messages": [], "input": []}, {}, path=FORMATS[api].path)
    return b"".join(REPLY.chunks(request))


def read(api, pieces):
    reader = FORMATS[api].reader(Target(base_url="", model=""))
    frames = [frame for piece in pieces for frame in reader.feed(piece)] + reader.flush()
    assert reader.error is None
    return reader.reply, frames


def folded(reply, frames):
    assembler = Assembler(reply, 10_000)
    for frame in frames:
        assembler.add(frame.parts)
    return assembler.reply()


def as_the_sdk_reads(api, stream):
    """The text, the calls' inputs, and whether it stopped normally."""
    answer = httpx2.MockTransport(
        lambda r: httpx2.Response(200, content=stream, headers={"content-type": "text/event-stream"})
    )
    options = {
        "base_url": "http://127.0.0.1:1",
        "api_key": "k",
        "http_client": httpx2.Client(transport=answer),
    }
    if api == "messages":
        with anthropic.Anthropic(**options).messages.stream(model="m", max_tokens=9, messages=ASK) as events:
            final = events.get_final_message()
        text = "".join(block.text for block in final.content if block.type == "text")
        return (
            text,
            [block.input for block in final.content if block.type == "tool_use"],
            final.stop_reason != "max_tokens",
        )
    if api == "chat":
        with openai.OpenAI(**options).chat.completions.stream(model="m", messages=ASK) as events:
            [choice] = events.get_final_completion().choices
        calls = [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content, calls, choice.finish_reason != "length"
    with openai.OpenAI(**options).responses.stream(model="m", input="?") as events:
        seen = list(events)
        final = events.get_final_response()
    done = [event.item for event in seen if event.type == "response.output_item.done"]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert (
        "".join(event.delta for event in seen if event.type == "response.output_text.delta")
        == final.output_text
    )
    assert (
        "".join(part.text for item in done if item.type == "message" for part in item.content)
        == final.output_text
    )
    calls = [json.loads(item.arguments) for item in final.output if item.type == "function_call"]
    assert len(calls) == sum(item.type == "function_call" for item in done)
    return final.output_text, calls, final.status == "completed"


@pytest.mark.parametrize("api", FORMATS)
def test_any_chunking_gives_the_same_reply(api):
    whole = folded(*read(api, [wire_of(api)]))
    assert (whole.text, [call.name for call in whole.calls], whole.spend.input_tokens) == (
        REPLY.text,
        ["a", "b"],
        10,
    )
    for rng in map(random.Random, range(40)):
        wire = wire_of(api).replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        cuts = [0, *sorted(rng.sample(range(len(wire)), rng.randint(1, 400))), len(wire)]
        assert folded(*read(api, [wire[a:b] for a, b in pairwise(cuts)])) == whole


@pytest.mark.parametrize("api", FORMATS)
def test_no_mangled_stream_crashes_a_reader_or_a_writer(api):
    rng = random.Random(api)
    events = [json.loads(line[6:]) for line in wire_of(api).split(b"\n") if line.startswith(b"data: {")]
    outcomes = set()
    for _ in range(600):
        mangled = list(events)
        at = rng.randrange(len(mangled))
        mangled[at : at + 1] = rng.choice(
            [[], [mutated(mangled[at], rng)], [mutated(mangled[at], rng)], [mangled[at]] * 2]
        )
        reader = FORMATS[api].reader(Target(base_url="", model=""))
        frames = reader.feed(b"".join(sse(*mangled))) + reader.flush()
        outcomes.add(reader.error is None)
        writer = FORMATS[rng.choice([api, api, *FORMATS])].writer(Original(api, {}, {}), "t", "m")
        with suppress(turnward.TurnwardError):
            writer.relay(frames, folded(reader.reply, frames))
            writer.end(Closing(reader.reply, turnward.Usage(), {}, rng.choice(["", "notice"])))
    assert outcomes == {True, False}


@pytest.mark.parametrize(("client", "server"), PAIRS)
@pytest.mark.parametrize("live", [True, False])
def test_a_whole_reply_reaches_the_sdk(client, server, live):
    reply, frames = read(server, [wire_of(server)])
    writer = FORMATS[client].writer(Original(client, {}, {}), "t", "m")
    stream = writer.relay(frames, reply) if live else writer.keep_alive()
    stream += writer.end(Closing(folded(reply, frames), turnward.Usage(calls=1), {}))
    assert as_the_sdk_reads(client, stream) == (REPLY.text, [{"x": 1}, {"y": "é"}], True)


@pytest.mark.parametrize(("client", "server"), PAIRS)
def test_a_cut_at_any_offset_leaves_a_stream_that_the_sdk_accepts(client, server):
    rng = random.Random(client + server)
    for at in range(len(read(server, [wire_of(server)])[1])):
        writer = FORMATS[client].writer(Original(client, {}, {}), "t", "m")
        stream = b""
        for attempts_left in reversed(range(rng.randint(1, 2))):
            reply, frames = read(server, [wire_of(server)])
            *passed, last = frames[: (rng.randrange(4) if attempts_left else at) + 1]
            passed.append(
                Frame([Part(block, text[: rng.randint(1, 4)]) for block, text in last.parts if text])
            )
            stream += writer.relay(passed, reply)
            if writer.committed:
                break
        reply.finish = None
        stream += writer.end(Closing(folded(reply, passed), turnward.Usage(), {}, "[notice]"))
        assert as_the_sdk_reads(client, stream) == (reply.text + "[notice]", [], True)
