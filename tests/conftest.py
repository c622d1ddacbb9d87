import gc
import os
import shutil
import signal
import socket
from contextlib import ExitStack, closing
from functools import wraps

import pytest

from tests import rig
from tests.repositories import new_repository
from tests.support import unavailable
from turnward.testing import ScriptedUpstream

_FOREIGN = ("TURNWARD_", "OPENAI_", "ANTHROPIC_", "DEEPSEEK_", "RESEARCH_VERIFIER_")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks every library that any test imports.


@pytest.fixture(autouse=True, scope="session")
def _signals_reach_commands():
    """Under nohup, or in a script's background, commands would inherit that these are ignored."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # A handler is not inherited.


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test sees the developer's own settings, keys or store."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TURNWARD_PRICE_TABLE", "false")  # Each process would take 0.3 s to load it.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or each command compiles us afresh.
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide what buffering does to a command.
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    """Every scripted server is strict, and a refusal fails the test even if turnward went on to mend it.

    A test that means to be refused takes the reasons with `refusals_of`.
    """
    servers = []
    make = ScriptedUpstream.__init__

    @wraps(make)
    def make_strict(self, *replies, strict=True, **options):
        make(self, *replies, strict=strict, **options)
        servers.append(self)

    monkeypatch.setattr(ScriptedUpstream, "__init__", make_strict)
    yield
    assert [why for server in servers for why in server.refusals] == []


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def model(stack):
    return lambda handle=rig.answers: stack.enter_context(closing(rig.Model(handle)))


@pytest.fixture
def serve(stack, tmp_path):
    return lambda model, **options: rig.Gateway(stack, tmp_path, model, **options)


@pytest.fixture
def confined():
    if [name for _, name in socket.if_nameindex() if name != "lo"]:
        unavailable("real agents run only where there is nothing but loopback: use .ci/agents")
    if not (shutil.which("claude") and shutil.which("codex")):
        unavailable("claude or codex is not installed: use .ci/agents")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    return new_repository(tmp_path, monkeypatch)
