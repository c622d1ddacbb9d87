"""`turnward schema`: the protocol's JSON Schema."""

from argparse import ArgumentParser
from collections.abc import Callable

import msgspec

from turnward.protocol.commands import Command, Ping
from turnward.protocol.events import Error, Pong, TurnEvent
from turnward.protocol.message import ToolSpec
from turnward.protocol.settings import GuardSettings, TrackSettings, VerifySettings
from turnward.runtime.doors.cli.shell import Shell


def register(add: Callable[..., ArgumentParser]) -> None:
    add("schema", help="print the JSON Schema of the WebSocket protocol").set_defaults(run=run)


async def run(shell: Shell) -> int:
    kinds = [Command | Ping, TurnEvent | Error | Pong, GuardSettings, VerifySettings, TrackSettings, ToolSpec]
    (command, event, *_), definitions = msgspec.json.schema_components(kinds)
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "turnward /v1/turns",
        "anyOf": [{"$ref": "#/$defs/Command"}, {"$ref": "#/$defs/Event"}],
        "$defs": {"Command": command, "Event": event, **definitions},
    }
    print(msgspec.json.format(msgspec.json.encode(schema)).decode())
    return 0
