"""A flow's way to the Selector and the Tracker."""

from dataclasses import dataclass, replace

from turnward.actors.kernel.actor import Ref
from turnward.actors.selector.decisions import salvaged, with_texts
from turnward.actors.turn.model_turn import ModelTurn
from turnward.criteria import library
from turnward.protocol.actor_messages import Case, Choose, Consider, Deadlines, Decision, Entrant
from turnward.protocol.codec import ByRef
from turnward.protocol.errors import Failure
from turnward.protocol.presets import is_a_presets_rubric
from turnward.protocol.results import Rubric, Verdict
from turnward.protocol.settings import CriteriaSpec, Settings, VerifySettings
from turnward.runtime.flows.checks import Examiners
from turnward.runtime.settings.routing import Routing


@dataclass(frozen=True)
class Verification:
    """How one turn verifies: its actors, its routes, and its checks."""

    selector: Ref[ModelTurn]
    tracker: Ref[ModelTurn]
    routing: Routing
    trusted: bool
    examiners: Examiners

    @property
    def settings(self) -> Settings:
        return self.routing.settings

    def rubric(self, named: CriteriaSpec | None) -> Rubric:
        """The named rubric, or the operator's default, which may be a path even if the caller's may not."""
        if named is None:
            return library.load(self.settings.verify.criteria, paths=True)
        return library.load(named, paths=self.trusted or is_a_presets_rubric(named, self.settings))

    def rubric_for_runs(self, named: CriteriaSpec | None) -> Rubric:
        """Runs of an agent have a rubric of their own, unless the operator has changed the default."""
        is_unchanged = self.settings.verify.criteria == VerifySettings().criteria
        return self.rubric("agent_run" if named is None and is_unchanged else named)

    def case(
        self, problem: str, rubric: Rubric | None = None, context: str = "", *, judged: bool = True
    ) -> Case:
        settings = self.settings
        return Case(
            problem=problem,
            context=context,
            rubric=rubric or Rubric([]),
            verifier=settings.verifier,
            targets=self.routing.verifier() if judged else [],
            deadlines=Deadlines.of(settings, settings.verifier.timeout_ms, settings.limits.retries),
        )

    def for_a_tool(self) -> "Verification":
        """The same within a built-in tool. A model names no path, and gets none of the caller's functions."""
        examiners = replace(self.examiners, own_checks=(), own_finder=None)
        return replace(self, trusted=False, examiners=examiners)


class Selection:
    """One pool of candidates, and what the Selector has said of them."""

    def __init__(
        self, verification: Verification, case: Case, options: VerifySettings, at_once: int | None = None
    ) -> None:
        self.entrants: list[Entrant] = []
        self.so_far: Verdict | None = None
        """The Selector's verdict by the judgements that it had bought when `choose` ended."""
        self._selector = verification.selector
        self._case = ByRef(case)
        self._options = options
        self._at_once = at_once

    async def consider(self, turn: ModelTurn) -> Decision:
        call = Consider(self._case, self.entrants, self._options, self._at_once)
        return await self._selector.ask(call, turn, self._keep_grades)

    async def choose(self, turn: ModelTurn) -> Verdict:
        verdict = await self._selector.ask(Choose(self._case, self.entrants, self._options), turn, self._keep)
        return with_texts(verdict, self.entrants)

    def salvaged(self, cause: Failure) -> Verdict:
        """With nothing more bought."""
        return salvaged(self.entrants, self._options, self.so_far, cause)

    def _keep_grades(self, decision: Decision) -> None:
        for place, grade in decision.grades.items():
            self.entrants[place].grade = grade

    def _keep(self, verdict: Verdict) -> None:
        self.so_far = verdict
