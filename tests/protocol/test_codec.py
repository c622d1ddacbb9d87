import json
import random

import jsonschema
import msgspec
import pytest

from tests.support import ASK, LOOP, cli, gateway, mutated, socket
from turnward import TurnwardError
from turnward.protocol import codec
from turnward.protocol.commands import Command
from turnward.testing import ScriptedUpstream

COMMANDS = [
    {"type": "start", "turn": "t", "messages": ASK, "verify": {"n": 2}, "guard": {"repeats": 4}},
    {"type": "start", "turn": "t", "message": "hi", "tools": [{"name": "f"}], "track": True},
    {"type": "select", "turn": "t", "problem": "p", "candidates": ["a", "b"], "criteria": {"x": "y"}},
    {"type": "track", "turn": "t", "problem": "p", "steps": ["a", "b"], "checkpoint_steps": [2]},
    {"type": "tool_result", "turn": "t", "id": "c", "content": {"a": [1]}},
    {"type": "resume", "turn": "t", "session": "s", "after": 3},
]


@pytest.mark.parametrize("binary", [False, True])
def test_any_bytes_decode_to_a_command_that_round_trips_or_to_bad_message(binary):
    rng = random.Random(1)
    accepted = 0
    for _ in range(5_000):
        data = bytearray((msgspec.msgpack if binary else msgspec.json).encode(rng.choice(COMMANDS)))
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 2)] = rng.choice([rng.randbytes(1), b"[" * 5_000, b"\x91" * 5_000])
        try:
            command = codec.decode(bytes(data), Command, binary=binary)
        except TurnwardError as error:
            assert error.code == "bad_message"
        else:
            accepted += 1
            assert codec.decode(codec.encode(command, binary=binary), Command, binary=binary) == command
    assert accepted


async def test_any_odd_command_is_refused_or_ends_and_crashes_nothing(caplog):
    rng = random.Random(2)
    async with gateway(ScriptedUpstream()) as door, socket(door.url) as ws:
        for _ in range(400):
            await ws.raw.send_message(json.dumps(mutated(rng.choice(COMMANDS[:4]), rng)))
            last = await ws.last()
            assert last.get("error", last).get("code") not in ("internal", "actor_crashed")
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_the_printed_schema_describes_real_traffic():
    validator = jsonschema.Draft202012Validator(json.loads((await cli("schema"))[1]))
    async with gateway(ScriptedUpstream(LOOP, "a", "b")) as door, socket(door.url) as ws:
        await ws.start(verify={"n": 3})
        events = await ws.until("ended")
    for message in COMMANDS + events:
        validator.validate(message)
    assert not validator.is_valid({"type": "cancel", "turn": "t", "unknown": 1})


def test_values_are_counted_to_the_end_of_a_message():
    with pytest.raises(TurnwardError, match="values"):
        codec.require_few_values(b'["' + b"x" * 2**16 + b'",' + b"[]," * 210_000 + b"0]")
