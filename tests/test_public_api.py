"""The names in `turnward` and `turnward.testing`, as a program and its type checker see them."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_origin, get_type_hints
from unittest import mock

import pytest

import turnward
from tests.support import ROOT, scripted, server_error
from turnward.protocol.errors import CODES

PUBLIC = {name: getattr(module, name) for module in (turnward, turnward.testing) for name in module.__all__}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
for class_name, kind in CLASSES.items():
    for name, member in inspect.getmembers(kind):
        member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if (
            not name.startswith("_")
            and inspect.isfunction(member)
            and member.__module__.startswith("turnward")
        ):
            FUNCTIONS[f"{class_name}.{name}"] = member


def ours_in(hint):
    if isinstance(hint, list):  # The parameters of a Callable.
        return [kind for part in hint for kind in ours_in(part)]
    kind = get_origin(hint) or hint
    own = [kind] if inspect.isclass(kind) and kind.__module__.startswith("turnward") else []
    return own + ours_in(list(get_args(hint)))


def test_every_type_in_a_public_signature_can_be_imported():
    used = {
        kind: name
        for name, value in (CLASSES | FUNCTIONS).items()
        for field, hint in get_type_hints(value).items()
        if not field.startswith("_")
        for kind in ours_in(hint)
    }
    assert len(used) > 40
    assert {kind: name for kind, name in used.items() if kind not in CLASSES.values()} == {}


def test_every_public_class_and_call_has_a_docstring_of_its_own():
    def is_documented(name, value):
        return value.__doc__ and not value.__doc__.startswith(f"{name}(")  # A dataclass makes one up.

    assert [name for name, value in (CLASSES | FUNCTIONS).items() if not is_documented(name, value)] == []


BY_BLAME = {
    "caller": turnward.CallerError,
    "operator": turnward.OperatorError,
    "server": turnward.ServerError,
    "model": turnward.ModelError,
    "turnward": turnward.InternalError,
}


def test_every_code_makes_the_error_of_its_blame():
    for code, consequences in CODES.items():
        error = pickle.loads(pickle.dumps(turnward.TurnwardError(code=code, message="Why.")))
        assert (type(error), error.code, str(error)) == (BY_BLAME[consequences.blame], code, "Why.")


def test_a_programs_own_subclass_stays_what_it_is():
    class Mine(turnward.TurnwardError):
        def __init__(self):
            super().__init__("rate_limited", "Mine.")

    assert type(Mine()) is Mine


def test_a_mock_of_a_public_name_stays_until_it_is_taken_away():
    with mock.patch("turnward.connect_sync") as mocked:
        assert not hasattr(turnward, "__version__")
        assert turnward.connect_sync is mocked
    assert turnward.connect_sync is FUNCTIONS["connect_sync"]


async def test_errors_can_be_caught_by_whose_fault_they_are():
    async with scripted(server_error("No such key.", 401), "") as (rt, _):
        with pytest.raises(turnward.CallerError):
            await rt.select("Which?", [])
        with pytest.raises(turnward.ServerError):
            await rt.verify("Why?", n=1)
        with pytest.raises(turnward.ModelError):
            await rt.verify("Why?", n=1)
    async with turnward.open_runtime() as rt:
        with pytest.raises(turnward.OperatorError):
            await rt.verify("Why?", n=1)


PROGRAM = """\
from dataclasses import dataclass
from typing import Any, assert_type

import turnward


@dataclass
class Ticket:
    title: str


def plain(rt: turnward.SyncRuntime, options: turnward.TurnOptions) -> None:
    assert_type(rt.verify("Why?", n=2, strategy="race", output=Ticket).output, Ticket)
    with rt.turn("Why?", output=list[Ticket], params={"top_p": 1}) as turn:
        assert_type(turn.result().output, list[Ticket])
        turn.cancel(keep="all")  # wrong
    with rt.turn("Why?", output={"type": "object"}) as other:
        assert_type(other.result().output, Any)
    rt.turn("Why?", **options)
    rt.verify("Why?", dedline_ms=5)  # wrong
    rt.verify("Why?", accept=[0.9])  # wrong
    rt.turn("Why?", guard={"repaets": 8})  # wrong
    rt.configure(max_steps="many")  # wrong


async def awaited(rt: turnward.AsyncioRuntime) -> None:
    assert_type(await rt.hits(), list[turnward.HitRecord])
    await rt.messages(5)  # wrong
    async with rt.turn("Why?", output=Ticket) as turn:
        async for event in turn:
            seen: turnward.TurnEvent = event
            if isinstance(event, turnward.Ended):
                print(event.output.title)
                print(event.output.titel)  # wrong
    print(turnward.Tickets)  # wrong
"""


@pytest.mark.service
def test_mypy_knows_the_type_of_an_output_and_refuses_a_wrong_option():
    Path("mine.py").write_text(PROGRAM)
    checking = [sys.executable, "-m", "mypy", "--cache-dir", ROOT / ".mypy_cache", Path("mine.py").resolve()]
    said = subprocess.run(checking, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {str(number) for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(re.findall(r"mine.py:(\d+): error", said)) == wrong, said
