"""The states that a turn goes through, as the engine moves it."""

import pytest

from tests.support import HANG
from turnward import open_runtime
from turnward.runtime.flows.states import Lifecycle, TurnState
from turnward.testing import ScriptedUpstream


@pytest.fixture
def moves(monkeypatch):
    made = []
    move_to = Lifecycle.move_to

    def noted(life, state):
        move_to(life, state)
        made.append(state.name)

    monkeypatch.setattr(Lifecycle, "move_to", noted)
    return made


@pytest.mark.parametrize(("reply", "outcome"), [("Fine.", "completed"), (HANG, "timed_out")])
async def test_a_turn_that_runs_takes_the_same_path_however_it_ends(autojump_clock, moves, reply, outcome):
    async with open_runtime(transport=ScriptedUpstream(reply)) as rt, rt.turn("Why?", deadline_ms=50) as turn:
        assert (await turn.result()).outcome == outcome
    assert moves == ["ENTERING", "RUNNING", "ENDING", "ENDED"]


async def test_a_turn_that_is_cancelled_at_once_never_runs(moves):
    upstream = ScriptedUpstream()
    async with open_runtime(transport=upstream) as rt, rt.turn("Why?") as turn:
        turn.cancel()
    assert moves == ["ENTERING", "ENDING", "ENDED"]
    assert not upstream.requests


def test_a_turn_cannot_end_without_its_ending():
    life = Lifecycle()
    with pytest.raises(RuntimeError, match="from QUEUED to ENDED"):
        life.move_to(TurnState.ENDED)
    assert life.state is TurnState.QUEUED
