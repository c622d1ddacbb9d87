"""A flow's way to the Selector and the Tracker."""

from dataclasses import dataclass, replace

from turnward.actors.kernel.actor import Ref
from turnward.actors.selector.settling import annotated
from turnward.actors.turn.model_turn import ModelTurn
from turnward.criteria import library
from turnward.protocol.asking import ByRef
from turnward.protocol.calls import Case, Choose, Consider, Deadlines, Decision, Entrant, Standings
from turnward.protocol.results import Rubric, Verdict
from turnward.protocol.settings import CriteriaSpec, Settings, VerifySettings
from turnward.runtime.flows.checks import Examiners
from turnward.runtime.settings.routing import Routing


@dataclass(frozen=True)
class Verification:
    selector: Ref[ModelTurn]
    tracker: Ref[ModelTurn]
    routing: Routing
    may_read_files: bool
    examiners: Examiners

    @property
    def settings(self) -> Settings:
        return self.routing.settings

    def rubric(self, named: CriteriaSpec | None) -> Rubric:
        """The operator's default may be a path even when the caller's choice may not."""
        if named is None:
            return library.load(self.settings.verify.criteria, paths=True)
        return library.load(named, paths=self.may_read_files)

    def case(
        self, problem: str, rubric: Rubric | None = None, context: str = "", *, judged: bool = True
    ) -> Case:
        settings = self.settings
        return Case(
            problem=problem,
            context=context,
            rubric=rubric or Rubric([]),
            verifier=settings.verifier,
            route=self.routing.verifier() if judged else [],
            deadlines=Deadlines.of(settings, settings.verifier.timeout_ms, settings.limits.retries),
        )

    def for_a_tool(self) -> "Verification":
        """A model names no path, and the caller's functions are for the turn's own answer."""
        examiners = replace(self.examiners, own_checks=(), own_finder=None)
        return replace(self, may_read_files=False, examiners=examiners)

    async def consider(
        self, turn: ModelTurn, case: Case, entrants: list[Entrant], options: VerifySettings
    ) -> Decision:
        return await self.selector.ask(Consider(ByRef(case), ByRef(entrants), options), turn)

    async def choose(
        self,
        turn: ModelTurn,
        case: Case,
        entrants: list[Entrant],
        options: VerifySettings,
        standings: Standings,
    ) -> Verdict:
        await self.selector.ask(Choose(ByRef(case), ByRef(entrants), options, ByRef(standings)), turn)
        assert standings.verdict
        standings.verdict.dry_run = turn.upstream.is_dry_run
        return annotated(standings.verdict, entrants)
