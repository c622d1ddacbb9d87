"""Selector: grades candidates as they arrive, says when there are enough, and writes the verdict."""

from random import Random

import trio
from msgspec.structs import replace

from turnward.actors.grader.batch import Batch, does_not_fit
from turnward.actors.kernel.actor import Ref, reply_so_far
from turnward.actors.selector.decisions import (
    Distinct,
    annotated,
    decide,
    eligible_texts,
    not_graded,
    strategy_name,
    ungraded,
    verdict_of,
    without_judge,
)
from turnward.actors.selector.strategies import STRATEGIES, Alone, Match, Race, Strategy, Tally
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.actor_messages import Case, Choose, Consider, Decision, Judge, Judgement
from turnward.protocol.codec import ByRef
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Scores
from turnward.protocol.results import Verdict
from turnward.protocol.settings import VerifySettings

Accepts = Consider | Choose
MAX_SCORE_EVENTS = 64
MAX_JUDGEMENTS = 50_000
MOST_PLAYED_DRY = 2_000
"""A dry run of more plays one ring, and the rest is arithmetic."""


class Selector:
    """It keeps nothing between messages: each one brings all that is known of the candidates."""

    def __init__(self, grader: Ref[ModelTurn]) -> None:
        self._grader = grader

    async def handle(self, call: Accepts, turn: ModelTurn) -> Decision | Verdict:
        if isinstance(call, Consider):
            return await self._consider(call, turn)
        return await self._choose(call, turn)

    async def _consider(self, call: Consider, turn: ModelTurn) -> Decision:
        entrants = call.entrants
        grades: dict[int, Verdict] = {}

        async def grade(place: int) -> None:
            grades[place] = await self._grade_alone(call, place, turn)
            reply_so_far(Decision(grades=grades))
            entrants[place].grade = grades[place]
            calls = sum(entrant.grade.calls for entrant in entrants if entrant.grade)
            turn.emit(Scores(scores=[entrant.score for entrant in entrants], calls=calls))

        async with trio.open_nursery() as nursery:
            for place, entrant in enumerate(entrants):
                # Any sound candidate reaches a bar of 0, so that needs no grade either.
                if call.options.bar and entrant.sound and not entrant.grade:
                    nursery.start_soon(grade, place)
        return replace(decide(entrants, call.options, call.at_once), grades=grades)

    async def _grade_alone(self, call: Consider, place: int, turn: ModelTurn) -> Verdict:
        earlier = [None] * place  # They keep its own place in its verdict.
        pool = Distinct([*earlier, call.entrants[place].text])
        options = replace(call.options, strategy="race")
        try:
            judgements = _Judgements(self._grader, turn, call.case.value, pool, options)
            await judgements.buy()
        except TurnwardError as error:
            return ungraded(pool.candidates, "race", not_graded(error.failure))
        return judgements.verdict()

    async def _choose(self, call: Choose, turn: ModelTurn) -> Verdict:
        verdict = without_judge(call.entrants, call.options)
        if verdict:
            reply_so_far(verdict)
        else:
            verdict = await self._compare(call, turn)
        verdict.dry_run = turn.upstream.is_dry_run
        return annotated(verdict, call.entrants, call.options)

    async def _compare(self, call: Choose, turn: ModelTurn) -> Verdict:
        pool = Distinct(eligible_texts(call.entrants))
        judgements = _Judgements(self._grader, turn, call.case.value, pool, call.options)
        try:
            await judgements.buy()
        finally:
            if judgements.has_begun:  # So that a deadline does not lose what was paid for.
                reply_so_far(judgements.verdict())
        return judgements.verdict()


class _Judgements:
    """The judgements of one pool: a strategy says which to buy, and a tally keeps what they said."""

    def __init__(
        self, grader: Ref[ModelTurn], turn: ModelTurn, case: Case, pool: Distinct, options: VerifySettings
    ) -> None:
        self._turn = turn
        self._case = case
        self._pool = pool
        self._options = options
        self._name = strategy_name(options, len(pool.candidates))
        self._tally = Tally(len(pool.texts), len(case.rubric.criteria))
        kind = self._kind_of_strategy()
        self._strategy = kind(self._tally, Random(options.seed), options.n_evaluations, options.pivots)
        self._batch = Batch(grader, turn, case)

    @property
    def has_begun(self) -> bool:
        return bool(self._batch.succeeded or self._batch.error)

    async def buy(self) -> None:
        meter = self._turn.meter
        planned = self._strategy.most() if self._strategy.mode == "grade" else 0
        if self._turn.upstream.is_dry_run and planned > MOST_PLAYED_DRY:
            kind = Alone if isinstance(self._strategy, Alone) else Race
            self._strategy = kind(self._tally, Random(self._options.seed), 1, None)
            await self._play()
            if not self._batch.given_up:
                self._batch.succeeded += meter.pretend_more("verifier", planned - self._batch.succeeded)
        elif min(planned, meter.calls_left) > MAX_JUDGEMENTS:
            message = f"That could take {planned} judgements, and the limit is {MAX_JUDGEMENTS}. Try `race`."
            raise TurnwardError("too_large", message)
        else:
            await self._play()

    def verdict(self) -> Verdict:
        """By the judgements bought so far."""
        criteria = self._case.rubric.criteria
        verdict = verdict_of(self._pool, self._strategy, self._name, criteria, self._batch.summary())
        if self._batch.blind:
            verdict.verified = False
        return verdict

    def _kind_of_strategy(self) -> type[Strategy]:
        kind = STRATEGIES[self._name]
        if kind.mode == "pick":
            return kind
        one_a_prompt = kind.mode == "grade" and self._case.verifier.form == "single"
        return Alone if one_a_prompt or len(self._pool.texts) == 1 else kind

    async def _play(self) -> None:
        for matches in self._strategy.rounds():
            await self._batch.buy(matches, self._call_for, self._note, self._too_long)
            if self._batch.given_up or not self._batch.succeeded:
                return

    def _call_for(self, match: Match) -> Judge:
        criteria = self._case.rubric.criteria
        return Judge(
            case=ByRef(self._case),
            mode=self._strategy.mode,
            slots=ByRef([self._pool.texts[i] for i in match.slots]),
            criteria=criteria if match.criterion is None else [criteria[match.criterion]],
            repeat=match.repeat,
        )

    def _note(self, match: Match, judgement: Judgement) -> None:
        self._tally.add(match, judgement.scores, judgement.reasons)
        calls = self._batch.succeeded
        if self._strategy.mode == "grade" and self._options.bar is None and calls <= MAX_SCORE_EVENTS:
            self._turn.emit(Scores(scores=self._pool.spread(self._tally.score), calls=calls))

    def _too_long(self, match: Match) -> Failure:
        longest = max((self._pool.texts[i] for i in match.slots), key=len)
        candidate = self._pool.candidates.index(longest)
        return does_not_fit(f"The prompt with candidate {candidate} ({len(longest)} characters)", candidate)
