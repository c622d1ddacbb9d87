"""What a turn does to answer: generate, guard, grade, select, end. `Answer.run` is the whole of it."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import NamedTuple, Protocol

from turnward.actors.guard.steps.harnesses import asks_for_a_summary
from turnward.actors.selector.decisions import unjudged
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import Forward, Generating
from turnward.protocol.conversation import (
    Aside,
    Completion,
    Foreign,
    ModelRequest,
    attachments,
    transcript,
)
from turnward.protocol.draft import CandidateOptions, Draft
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.events import Discard
from turnward.protocol.formats import entries_of, kept_by_the_server
from turnward.protocol.formats.base import has_tools
from turnward.protocol.formats.messages.request import warms_the_cache
from turnward.protocol.results import Rubric, Verdict
from turnward.protocol.settings import Settings, VerifySettings
from turnward.runtime.flows import Conclusion
from turnward.runtime.flows.best_of import BestOf, Source
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.verification import Verification


class Steps(Protocol):
    """The steps that an agent takes on its way to one answer."""

    async def run_tools(self, reply: Completion) -> bool:
        """Run the reply's calls and add them to the conversation. False if the reply is the answer."""


class ToolUser(Protocol):
    """An agent whose tools run inside the turn. A proxy's client runs its own, and has none of these."""

    def steps(
        self, request: ModelRequest, turn: ModelTurn, draft: Draft
    ) -> AbstractAsyncContextManager[Steps]: ...


class VerifyTerms(NamedTuple):
    """The terms on which an answer is verified."""

    options: VerifySettings
    rubric: Rubric
    automatic: bool = False
    """It is verified by `auto_verify`, so the model's own first answer is among the candidates."""
    problem: str | None = None
    """What the verifier is told was asked. By default it is the conversation."""


def is_verified(settings: Settings, command: Generating) -> bool:
    if command.verify is None:
        return settings.auto_verify
    return command.verify is not False


def terms_of(command: Generating, verification: Verification) -> VerifyTerms | None:
    """None for an answer that is not verified.

    It refuses a bad rubric or check before anything is paid for.
    """
    settings = verification.settings
    if not is_verified(settings, command):
        return None
    named = command.verify.get("criteria") if isinstance(command.verify, dict) else None
    rubric = verification.rubric(named)
    verification.examiners.of_answers(settings.verify)
    return VerifyTerms(settings.verify, rubric, automatic=settings.auto_verify)


class Answer:
    """One answer to a request: a single guarded reply or, if it has `terms`, the best of several."""

    def __init__(
        self,
        generation: Generation,
        verification: Verification,
        request: ModelRequest,
        terms: VerifyTerms | None,
        *,
        agent: ToolUser | None = None,
        subagent: Source | None = None,
    ) -> None:
        """Candidates are written by `subagent` if there is one, and are otherwise plain completions."""
        self._why_unverified = _why_unverifiable(request, terms) if terms else None
        terms = None if self._why_unverified else terms
        self.terms = terms
        self._generation = generation
        self._verification = verification
        self._request = request
        self._agent = agent
        self._subagent = subagent
        self._draft = _first_draft(terms)
        self._first_reply: Completion | None = None
        self._best_of: BestOf | None = None

    async def run(self, turn: ModelTurn) -> Conclusion:
        """The whole of an answer: generate under guard, grade, select, end.

        A stop can come at any `await`, and then `so_far` is called.
        """
        if self._why_unverified:
            turn.meter.warn(f"The answer was not verified. {self._why_unverified}")

        # Arm the guard and generate, a step at a time, until the model answers.
        if self._starts_with_one_reply():
            async with self._steps(turn) as steps:
                while True:
                    request = await self._generation.guard(self._request, turn, self._draft)
                    reply = await self._generation.generate(request, turn, self._draft)
                    if not await steps.run_tools(reply):
                        break
            if reply.calls or not self.terms:
                return self._end_with_one_reply(turn, reply)
            self._keep_as_first_reply(turn, reply)

        # Generate candidates, each under guard, and grade them as they arrive until there are enough.
        try:
            async with self._candidates() as candidates:
                await candidates.draw(turn)
            verdict = await candidates.select(turn)
        except TurnwardError as error:
            if not self._first_reply:
                raise
            return self.unverified(self._first_reply, error.failure)

        return self._end(candidates.conclude(verdict))

    def so_far(self, stop: Stop) -> Conclusion:
        """What a stopped turn has to show: the best candidate, the model's own reply, or its draft."""
        best = self._best_of.so_far(stop) if self._best_of else Conclusion()
        if self._first_reply and stop.error and stop.outcome != "cancelled":
            # Its verification ran out of time or budget, but there is a whole answer.
            if self._may_replace_the_first_reply(best):
                return best
            return self.unverified(self._first_reply, stop.error)
        if self._best_of:
            return best
        if self.terms and not self._draft.hit:  # The draft was only a preview.
            return Conclusion()
        return Conclusion.of(self._draft)

    def take_back(self, turn: ModelTurn, feedback: Aside) -> None:
        """Discard the answer, so that the next `run` writes another."""
        for stream in ("answer", "reasoning"):
            turn.emit(Discard(stream=stream, keep=0, step=self._draft.step))
        self._draft = Draft(step=self._draft.step, options=CandidateOptions(feedback=[feedback]))

    def begin_again(self, turn: ModelTurn) -> None:
        """After a failure, have the next `run` write this step anew. The steps before it stand."""
        draft = self._draft
        for stream in {block.stream for block in draft.reply().blocks if block.stream and block.text}:
            turn.emit(Discard(stream=stream, keep=0, candidate=draft.candidate, step=draft.step))
        draft.begin_step(draft.step)
        self._best_of = None

    def unverified(self, reply: Completion, cause: Failure) -> Conclusion:
        """End with a reply that should have been verified, and a verdict that says why it was not."""
        verdict = unjudged(reply.text, self._generation.settings.verify, cause)
        return Conclusion(text=reply.text, reply=reply, result=verdict)

    def _starts_with_one_reply(self) -> bool:
        """False if it starts with its candidates, as a verified answer does that has no tool to wait for."""
        if not self.terms:
            return True
        by_subagents = self.terms.options.generation == "subagent" and not self.terms.automatic
        return has_tools(self._request) and not by_subagents

    def _steps(self, turn: ModelTurn) -> AbstractAsyncContextManager[Steps]:
        if self._agent:
            return self._agent.steps(self._request, turn, self._draft)
        return nullcontext(_OneStep())

    def _keep_as_first_reply(self, turn: ModelTurn, reply: Completion) -> None:
        """Other answers will be set against this one. If that fails, it stands."""
        assert self.terms
        self._first_reply = reply
        if not self.terms.options.include_draft:
            turn.emit(Discard(stream="answer", keep=0, candidate=0, step=self._draft.step))

    def _candidates(self) -> AbstractAsyncContextManager[BestOf]:
        """The block in which the candidates run."""
        assert self.terms
        options = self.terms.options
        entries = entries_of(self._request)
        problem = self.terms.problem or transcript(entries)
        case = self._verification.case(problem, self.terms.rubric, options.context, judged=options.judged)
        case.attachments = attachments(entries)
        has_own = options.include_draft and (self.terms.automatic or self._first_reply is not None)
        own = self._write_own if has_own else None
        self._best_of = BestOf(
            self._verification, case, options, self._write_candidate, own, self._draft.step
        )
        return self._best_of.drawing()

    async def _write_own(self, turn: ModelTurn, draft: Draft) -> Completion:
        """The model's own answer, which is candidate 0."""
        return self._first_reply or await self._generation.generate_candidate(self._request, turn, draft)

    async def _write_candidate(self, turn: ModelTurn, draft: Draft) -> Completion:
        if self._subagent:
            return await self._subagent(turn, draft)
        return await self._generation.generate_candidate(self._request, turn, draft)

    def _end_with_one_reply(self, turn: ModelTurn, reply: Completion) -> Conclusion:
        if reply.finish == "length" and not reply.text:
            turn.meter.warn("The answer is empty: the output limit went on thinking.")
        return Conclusion(text=reply.text, reply=reply)

    def _end(self, best: Conclusion) -> Conclusion:
        assert isinstance(best.result, Verdict)
        if self._first_reply and best.result.error and not self._may_replace_the_first_reply(best):
            return self.unverified(self._first_reply, best.result.error)
        return best

    def _may_replace_the_first_reply(self, best: Conclusion) -> bool:
        """A verdict may, unless it is an ungraded pick among candidates that left the first reply out."""
        if not (self.terms and isinstance(best.result, Verdict)):
            return False
        return self.terms.options.include_draft or best.result.grading != "none"


class _OneStep:
    """The steps of an answer whose tool calls go back to the caller."""

    async def run_tools(self, reply: Completion) -> bool:
        return False


def _why_unverifiable(request: ModelRequest, terms: VerifyTerms) -> str | None:
    """Why a request can be sent only once, if so. Raises if its verification was asked for by name."""
    if warms_the_cache(request):
        return "A request with a `max_tokens` of 0 has no answer."
    if not (field := kept_by_the_server(request)):
        return None
    why = f"With `{field}`, the server would add every candidate to the conversation that it keeps."
    if not terms.automatic:
        raise TurnwardError("unsupported", f"{why} Send the whole history instead, or leave out `verify`.")
    return why


def _first_draft(terms: VerifyTerms | None) -> Draft:
    """One that may yet be replaced streams as candidate 0, which is only a preview."""
    if not terms:
        return Draft()
    model = terms.options.model_for(0) if terms.options.include_draft else None
    return Draft(candidate=0, options=CandidateOptions(model))


NO_PARENT_TURN = Failure(
    "no_parent_turn", "`generation: subagent` needs a parent turn, and this agent runs outside turnward."
)


class ProxyFlow:
    """A `forward` command: one request of an agent that runs elsewhere, and runs its own tools."""

    def __init__(
        self, generation: Generation, verification: Verification, command: Forward, request: ModelRequest
    ) -> None:
        self._is_for_a_summary = asks_for_a_summary(request)
        terms = None if self._is_for_a_summary else terms_of(command, verification)  # A summary is no answer.
        if terms and terms.options.generation == "subagent":
            raise TurnwardError.of(NO_PARENT_TURN)
        self._answer = Answer(generation, verification, request, terms)

    async def run(self, turn: ModelTurn) -> Conclusion:
        conclusion = await self._answer_or_pass_on(turn)
        if self._is_for_a_summary and conclusion.reply:
            _require_a_whole_summary(conclusion.reply)
        return conclusion

    async def _answer_or_pass_on(self, turn: ModelTurn) -> Conclusion:
        try:
            return await self._answer.run(turn)
        except TurnwardError as error:
            if error.code not in ("model_refused", "empty_candidate", "bad_finish"):
                raise
            # No candidate answered. The client reads any ending itself, so one is passed on as it came.
            reply = self.so_far(Stop.of(error.failure)).reply
            assert reply
            return self._answer.unverified(reply, error.failure)

    def so_far(self, stop: Stop) -> Conclusion:
        return self._answer.so_far(stop)


def no_summary(why: str) -> TurnwardError:
    return TurnwardError("no_summary", f"The conversation was not compacted. {why}")


def _require_a_whole_summary(reply: Completion) -> None:
    """The client gives up its history for whatever it gets."""
    if reply.finish != "stop":
        raise no_summary(f"The model's summary was cut short ({reply.finish}).")
    if not (reply.text.strip() or any(isinstance(block, Foreign) for block in reply.blocks)):
        raise no_summary("The model's summary is empty.")
