"""What a turn does: answer, choose the best of several answers, or judge. Each of these is a `Flow`."""

from typing import Any, Protocol

from msgspec import Struct

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.conversation import Completion, Entry
from turnward.protocol.draft import Draft
from turnward.protocol.errors import Stop
from turnward.protocol.events import Hit
from turnward.protocol.exchanges import UNREVISED, Revision
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Verdict


class Conclusion(Struct, kw_only=True):
    """What a turn has to show."""

    text: str = ""
    reply: Completion | None = None
    hit: Hit | None = None
    result: Verdict | Comparison | Curve | CriteriaListing | None = None
    output: Any = None
    exchange: list[Entry] = []
    """What it adds to the conversation."""
    revision: Revision = UNREVISED
    """What must be done to the history before it."""

    @classmethod
    def of(cls, draft: Draft) -> "Conclusion":
        reply = draft.reply()
        return cls(text=reply.text, reply=reply, hit=draft.hit)


class Flow(Protocol):
    """What a turn does while it runs. It holds its drafts, so that a stop does not lose what was paid for."""

    async def run(self, turn: ModelTurn) -> Conclusion:
        """Do the work, inside the turn."""

    def so_far(self, stop: Stop) -> Conclusion:
        """What can be saved, if `run` was stopped or failed."""
