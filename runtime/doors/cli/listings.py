"""`turnward criteria` and `turnward schema`, which print what ships with turnward and need no runtime."""

from argparse import ArgumentParser

import msgspec

from turnward.criteria import library
from turnward.criteria.library import parse_markdown
from turnward.protocol.commands import Authorize, Command, Ping
from turnward.protocol.events import Authorized, Error, Pong, TurnEvent
from turnward.protocol.message import ToolSpec
from turnward.protocol.settings import GuardSettings, TrackSettings, VerifySettings
from turnward.runtime.doors.cli.shell import Shell, inert, print_json


def add_arguments(parser: ArgumentParser, name: str) -> None:
    if name == "criteria":
        parser.add_argument("name", nargs="?", help="a name or a path")
        parser.add_argument("--json", action="store_true", help="print it as parsed")
        parser.set_defaults(run=show_criteria)
    else:
        parser.set_defaults(run=show_schema)


async def show_criteria(shell: Shell) -> int:
    if shell.args.name is None:
        _list_rubrics(as_json=shell.args.json)
        return 0
    text = library.source(shell.args.name, paths=True)
    rubric = parse_markdown(text)
    if shell.args.json:
        print_json(rubric)
    else:
        print(inert(text), end="")
    return 0


def _list_rubrics(*, as_json: bool) -> None:
    rubrics = {name: parse_markdown(text) for name, text in library.shipped().items()}
    if as_json:
        print_json(rubrics)
        return
    for name, rubric in rubrics.items():
        print(f"{name:22}{', '.join(criterion.id for criterion in rubric.criteria)}")


async def show_schema(shell: Shell) -> int:
    sent = Command | Ping | Authorize
    received = TurnEvent | Error | Pong | Authorized
    kinds = [sent, received, GuardSettings, VerifySettings, TrackSettings, ToolSpec]
    (command, event, *_), definitions = msgspec.json.schema_components(kinds)
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "turnward /v1/turns",
        "anyOf": [{"$ref": "#/$defs/Command"}, {"$ref": "#/$defs/Event"}],
        "$defs": {"Command": command, "Event": event, **definitions},
    }
    print(msgspec.json.format(msgspec.json.encode(schema)).decode())
    return 0
