"""A flow's way to the Selector and the Tracker."""

from collections.abc import Sequence
from dataclasses import dataclass

from turnward.actors.kernel.actor import Ref
from turnward.actors.turn.model_turn import ModelTurn
from turnward.criteria import library
from turnward.protocol.asking import ByRef
from turnward.protocol.calls import Case, Choose, Deadlines, Standings
from turnward.protocol.results import Rubric, Verdict
from turnward.protocol.settings import CriteriaSpec, Settings, VerifySettings
from turnward.runtime.settings.routing import Routing


@dataclass(frozen=True)
class Verification:
    selector: Ref[ModelTurn]
    tracker: Ref[ModelTurn]
    routing: Routing
    may_read_files: bool
    dry_run: bool

    @property
    def settings(self) -> Settings:
        return self.routing.settings

    def rubric(self, named: CriteriaSpec | None) -> Rubric:
        """The operator's default may be a path even when the caller's choice may not."""
        if named is None:
            return library.load(self.settings.verify.criteria, paths=True)
        return library.load(named, paths=self.may_read_files)

    def case(self, problem: str, rubric: Rubric | None = None, context: str = "") -> Case:
        settings = self.settings
        return Case(
            problem=problem,
            context=context,
            rubric=rubric or Rubric([]),
            verifier=settings.verifier,
            route=[] if self.dry_run else self.routing.verifier(),
            deadlines=Deadlines.of(settings, settings.verifier.timeout_ms, settings.limits.retries),
        )

    async def choose(
        self,
        turn: ModelTurn,
        case: Case,
        candidates: Sequence[str | None],
        options: VerifySettings,
        standings: Standings,
    ) -> Verdict:
        await self.selector.ask(Choose(ByRef(case), ByRef(list(candidates)), options, ByRef(standings)), turn)
        assert standings.verdict
        return standings.verdict
