"""The actors, and who may ask whom."""

from collections.abc import Callable
from typing import Any

from turnward.actors import alarm, generator, tracker
from turnward.actors.grader import actor as grader
from turnward.actors.guard import actor as guard
from turnward.actors.guard.policy import Policy
from turnward.actors.kernel.actor import Ref
from turnward.actors.kernel.supervisor import Child
from turnward.actors.kernel.turn import Turn
from turnward.actors.ledger import Ledger
from turnward.actors.model_turn import ModelTurn
from turnward.actors.selector import actor as selector
from turnward.actors.upstream.client import Upstream
from turnward.protocol.records import Notice
from turnward.protocol.settings import Settings


class Crew:
    def __init__(
        self,
        settings: Callable[[], Settings],
        upstream: Upstream,
        ledger: Ledger,
        announce: Callable[[Notice], None],
    ) -> None:
        limits = settings().limits
        # These two are told, and a tell cannot wait: there is room for every stream to speak at once.
        self.alarm = Ref[None]("Alarm", 4 * limits.requests + limits.turns)
        self.guard = Ref[Turn | None]("StreamGuard", limits.requests + limits.turns)
        self.generator = Ref[ModelTurn]("Generator", 256)
        self.grader = Ref[ModelTurn]("Grader", 256)
        self.selector = Ref[ModelTurn]("Selector", 256)
        self.tracker = Ref[ModelTurn]("Tracker", 256)
        self.children: list[Child[Any]] = [
            Child(self.alarm, alarm.Accepts, lambda: alarm.Alarm(ledger, announce, limits.hits)),
            Child(self.guard, guard.Accepts, lambda: guard.StreamGuard(settings, ledger, announce)),
            Child(
                self.generator,
                generator.Accepts,
                lambda: generator.Generator(upstream, Policy(settings, ledger), self.guard, self.alarm),
            ),
            Child(self.grader, grader.Accepts, lambda: grader.Grader(upstream, limits.cached_judgements)),
            Child(self.selector, selector.Accepts, lambda: selector.Selector(self.grader)),
            Child(self.tracker, tracker.Accepts, lambda: tracker.Tracker(self.grader)),
        ]
