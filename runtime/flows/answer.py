"""One answer: a guarded stream, or the best of several."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from turnward.actors.selector.verdict import not_graded, strategy_name, ungraded
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import Generating
from turnward.protocol.conversation import Completion, Entry, ModelRequest, attachments, transcript
from turnward.protocol.draft import Brief, Draft
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Discard
from turnward.protocol.formats import entries_of
from turnward.protocol.formats.base import has_tools
from turnward.protocol.results import Verdict
from turnward.protocol.settings import Settings
from turnward.runtime.flows.base import Conclusion
from turnward.runtime.flows.best_of import BestOf, Source
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.verification import Verification


class Authors(NamedTuple):
    request: ModelRequest
    """The conversation. `first` may add its steps to it."""
    first: Source
    """It may call tools."""
    rival: Source
    """Writes each of the other candidates."""


def is_verified(settings: Settings, command: Generating) -> bool:
    return settings.auto_verify if command.verify is None else command.verify is not False


class Answer:
    def __init__(self, generation: Generation, verification: Verification, command: Generating) -> None:
        settings = generation.settings
        self._generation, self._verification, self._options = generation, verification, settings.verify
        self._auto = settings.auto_verify and command.verify is not False
        self.verified = is_verified(settings, command)
        named = command.verify.get("criteria") if isinstance(command.verify, dict) else None
        self._rubric = verification.rubric(named) if self.verified else None
        brief = Brief()
        if self.verified:
            verification.examiners.of_answers(self._options)  # Refuses a check before anything is paid for.
            brief = Brief(self._options.model_for(0) if self._options.include_draft else None)
        # One that may yet be replaced streams as candidate 0, which is only a preview.
        self._draft = Draft(0 if self.verified else None, 0, brief)
        self._challenged: Completion | None = None
        self._best_of: BestOf | None = None

    async def run(self, turn: ModelTurn, authors: Authors) -> Conclusion:
        by_subagents = self._options.generation == "subagent" and not self._auto
        if self.verified and (by_subagents or not has_tools(authors.request)):
            # With no tool to wait for, the draft is simply the first of the candidates.
            own = partial(self._generation.final, authors.request)
            return await self._compete(
                turn, authors, own if self._auto and self._options.include_draft else None
            )
        reply = await authors.first(turn, self._draft)
        if self.verified and not reply.calls:
            return await self._challenge(turn, authors, reply)
        if reply.finish == "length" and not reply.text:
            turn.meter.warnings["The answer is empty: the output limit went on thinking."] = None
        return Conclusion(text=reply.text, reply=reply)

    def so_far(self, stop: Stop) -> Conclusion:
        saved = self._best_of.so_far(stop) if self._best_of else Conclusion()
        if self._challenged and stop.error and stop.outcome != "cancelled":
            return (
                saved if self._may_replace_the_draft(saved) else self.unverified(self._challenged, stop.error)
            )
        if self._best_of or (self.verified and not self._draft.hit):  # A preview is not the answer.
            return saved
        return Conclusion.of(self._draft)

    def take_back(self, turn: ModelTurn, feedback: list[Entry]) -> None:
        """So that the next `run` writes another answer."""
        for stream in ("answer", "reasoning"):
            turn.emit(Discard(stream=stream, keep=0, step=self._draft.step))
        self._draft = Draft(brief=Brief(feedback=feedback))

    def unverified(self, reply: Completion, cause: Failure) -> Conclusion:
        verdict = ungraded([reply.text], strategy_name(self._options, 1), not_graded(cause))
        verdict = replace(verdict, best=reply.text, candidates=[reply.text], drawn=1, stopped="interrupted")
        return Conclusion(text=reply.text, reply=reply, result=verdict)

    async def _challenge(self, turn: ModelTurn, authors: Authors, reply: Completion) -> Conclusion:
        """Set other answers against the draft. If that fails, the draft stands."""

        async def as_it_is(turn: ModelTurn, draft: Draft) -> Completion:
            return reply

        self._challenged = reply
        if not self._options.include_draft:
            turn.emit(Discard(stream="answer", keep=0, candidate=0, step=self._draft.step))
        try:
            best = await self._compete(turn, authors, as_it_is if self._options.include_draft else None)
        except TurnwardError as error:
            return self.unverified(reply, error.failure)
        assert isinstance(best.result, Verdict)
        if best.result.error and not self._may_replace_the_draft(best):
            return self.unverified(reply, best.result.error)
        return best

    def _may_replace_the_draft(self, best: Conclusion) -> bool:
        return isinstance(best.result, Verdict) and (
            self._options.include_draft or best.result.grading != "none"
        )

    async def _compete(self, turn: ModelTurn, authors: Authors, draft: Source | None) -> Conclusion:
        entries, options = entries_of(authors.request), self._options
        case = self._verification.case(
            transcript(entries), self._rubric, options.context, judged=options.judged
        )
        case.attachments = attachments(entries)
        first = draft or authors.rival
        self._best_of = BestOf(self._verification, first, authors.rival, case, options, self._draft.step)
        return await self._best_of.run(turn)
