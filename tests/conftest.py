import os
from contextlib import ExitStack, closing

import pytest

from tests import rig

_FOREIGN = ("TURNWARD_", "OPENAI_", "ANTHROPIC_", "DEEPSEEK_", "RESEARCH_VERIFIER_")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test sees the developer's own settings, keys or store."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or each command compiles us afresh.
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide what buffering does to a command.
    monkeypatch.chdir(tmp_path)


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
