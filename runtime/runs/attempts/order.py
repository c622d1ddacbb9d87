"""What is asked of a run's attempts, and the terms on which the Selector then draws them. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from turnward.protocol.settings import VerifySettings

_NEVER_BEATEN = 1.0
_ANY_THAT_PASSES = 0.0


@dataclass(frozen=True, kw_only=True)
class AttemptsOrder:
    """The flags of attempts."""

    count: int
    jobs: int | None = None
    setup: Sequence[str] = ()
    protect: Sequence[str] = ()
    judge: bool = False
    accept: float | None = None
    refine: bool = False
    apply: bool = True

    def at_once(self, *, has_checks: bool) -> int:
        """One at a time wherever an early attempt can spare the cost of the later ones, or help them."""
        can_be_settled_early = self.accept is not None if self.judge else has_checks
        by_default = 1 if can_be_settled_early or self.refine else self.count
        return min(self.jobs or by_default, self.count)

    def options(self, settings: VerifySettings) -> VerifySettings:
        bar = self._bar()
        is_compared = bar is None and settings.strategy != "vote"
        strategy = settings.strategy if is_compared else None
        return replace(settings, n=self.count, accept=bar, strategy=strategy, refine=False, models=())

    def is_content_with(self, score: float | None) -> bool:
        return (score or 0) >= (self.accept or 0)

    def _bar(self) -> float | None:
        """Under a bar each attempt is graded as it ends. With none, they are compared when all have."""
        if not self.judge:
            return _ANY_THAT_PASSES
        return _NEVER_BEATEN if self.refine and self.accept is None else self.accept
