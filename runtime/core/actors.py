"""Makes the six actors, and says who may ask whom."""

from collections.abc import Callable
from functools import partial
from typing import Any

from turnward.actors import alarm, generator, tracker
from turnward.actors.grader import actor as grader
from turnward.actors.grader.actor import ByteBudget
from turnward.actors.guard import actor as guard
from turnward.actors.guard.steps.memory import Memory
from turnward.actors.kernel.actor import Child, Ref
from turnward.actors.kernel.shares import FairLimiter
from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.actors.selector import actor as selector
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Clear, Forget, NoteRecoveries
from turnward.protocol.records import HitRecord, Notice, TurnSummary
from turnward.protocol.settings import Settings
from turnward.protocol.tenancy import Grant

MAILBOX = 256
QUICK_JOBS = 256
"""For an actor whose jobs never wait."""


class Actors:
    """A reference to each of the six actors, and how the supervisor builds them."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        requests: FairLimiter,
        ledger: Ledger,
        announce: Callable[[Notice], None],
        notify: Callable[[HitRecord], None],
        without_keys: Callable[[HitRecord], HitRecord],
    ) -> None:
        limits = settings().limits
        # These two are told, and a tell cannot wait: there is room for every stream to speak at once.
        self.alarm = Ref[None]("Alarm", 4 * limits.requests + limits.turns)
        self.guard = Ref[Turn | None]("StreamGuard", limits.requests + limits.turns)
        self.generator = Ref[ModelTurn]("Generator", MAILBOX, requests)
        self.grader = Ref[ModelTurn]("Grader", MAILBOX, requests)
        self.selector = Ref[ModelTurn]("Selector", MAILBOX, FairLimiter.within(limits.turns))
        self.tracker = Ref[ModelTurn]("Tracker", MAILBOX, FairLimiter.within(limits.turns))
        new_alarm = partial(alarm.Alarm, ledger, announce, notify, without_keys, limits.hits)
        memory = Memory(limits.remembered_steps)
        new_guard = partial(guard.StreamGuard, settings, ledger, guard.Armed(), memory, announce)
        new_generator = partial(generator.Generator, self.guard, self.alarm, limits.reply_chars)
        judgements = grader.Judgements(lambda key: key[0], limits.cached_judgements)
        self._judgements = judgements
        budget = ByteBudget(limits.judgement_bytes)
        new_grader = partial(grader.Grader, judgements, budget, limits.reply_chars)
        self.children: list[Child[Any]] = [
            Child(self.alarm, alarm.Accepts, new_alarm, QUICK_JOBS),
            Child(self.guard, guard.Accepts, new_guard, QUICK_JOBS),
            Child(self.generator, generator.Accepts, new_generator, limits.requests),
            Child(self.grader, grader.Accepts, new_grader, limits.requests),
            Child(self.selector, selector.Accepts, partial(selector.Selector, self.grader), limits.turns),
            Child(self.tracker, tracker.Accepts, partial(tracker.Tracker, self.grader), limits.turns),
        ]

    def note_recoveries(self, notice: Notice, ended: TurnSummary | None) -> None:
        """As an observer. If Alarm's mailbox is full, the hits still say that they were retried."""
        hits = ended.hits if ended else []
        if recovered := {hit.id: hit.recovered for hit in hits if hit.recovered is not None}:
            self.alarm.tell(NoteRecoveries(recovered))

    async def forget(self, tenant: str) -> None:
        """Drop all that the actors keep of a tenant: its judgements, its hits, and its sessions' steps."""
        self._judgements.forget(tenant)
        await self.alarm.ask(Clear(None, Grant(tenant=tenant)), None)
        await self.guard.ask(Forget(tenant), None)
