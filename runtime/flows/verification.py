"""A flow's way to the Selector and the Tracker."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from turnward.actors.kernel.actor import Ref
from turnward.actors.selector.answers import final_answer
from turnward.actors.selector.settling import annotated
from turnward.actors.turn.model_turn import ModelTurn
from turnward.criteria import library
from turnward.protocol.asking import ByRef
from turnward.protocol.calls import Case, Choose, Consider, Deadlines, Decision, Entrant, Standings
from turnward.protocol.results import Rubric, Verdict
from turnward.protocol.settings import CriteriaSpec, Settings, VerifySettings
from turnward.runtime.flows.checks import Check, Examiner, named_check
from turnward.runtime.settings.routing import Routing


@dataclass(frozen=True)
class Verification:
    selector: Ref[ModelTurn]
    tracker: Ref[ModelTurn]
    routing: Routing
    may_read_files: bool
    dry_run: bool
    own_checks: Sequence[Check] = ()
    own_finder: Callable[[str], Awaitable[str | None]] | None = None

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
            route=self.routing.verifier() if judged and not self.dry_run else [],
            dry_run=self.dry_run,
            deadlines=Deadlines.of(settings, settings.verifier.timeout_ms, settings.limits.retries),
        )

    def examiner(self, options: VerifySettings) -> Examiner:
        """A dry run has only placeholders, which no check is shown."""

        async def finder(text: str) -> str | None:
            return text if self.dry_run else final_answer(text, options.answer_after)

        checks = [*self.own_checks, *(named_check(name, self.settings) for name in options.checks)]
        own_finder = None if self.dry_run else self.own_finder
        return Examiner(
            [] if self.dry_run else checks,
            self.settings.check_timeout_ms,
            (own_finder or finder) if options.strategy == "vote" else None,
        )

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
        standings.verdict.dry_run = self.dry_run
        return annotated(standings.verdict, entrants)
