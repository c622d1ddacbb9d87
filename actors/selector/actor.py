"""Selector: grades candidates as they arrive, says when there are enough, and writes the verdict."""

from random import Random

import trio
from msgspec.structs import replace

from turnward.actors.grader.batch import Batch
from turnward.actors.kernel.actor import Ref
from turnward.actors.selector.drawing import decide, eligible_texts
from turnward.actors.selector.settling import without_judge
from turnward.actors.selector.strategies import STRATEGIES
from turnward.actors.selector.strategies.alone import Alone
from turnward.actors.selector.strategies.race import Race
from turnward.actors.selector.tally import Match, Tally
from turnward.actors.selector.verdict import Distinct, not_graded, ungraded, verdict_of
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.asking import ByRef
from turnward.protocol.calls import Case, Choose, Consider, Decision, Entrant, Judge, Judgement, Standings
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Scores
from turnward.protocol.settings import StrategyName, VerifySettings

Accepts = Consider | Choose
MAX_SCORE_EVENTS = 64
MAX_JUDGEMENTS = 50_000
MOST_PLAYED_DRY = 2_000
"""A dry run of more plays one ring, and the rest is arithmetic."""


def strategy_name(options: VerifySettings, candidates: int) -> StrategyName:
    return options.strategy or ("pivot" if options.pivots and candidates > 6 else "race")


class Selector:
    def __init__(self, grader: Ref[ModelTurn]) -> None:
        self._grader = grader

    async def handle(self, call: Accepts, turn: ModelTurn) -> Decision | None:
        case, entrants, options = call.case.value, call.entrants.value, call.options
        if isinstance(call, Consider):
            async with trio.open_nursery() as nursery:
                for place, entrant in enumerate(entrants):
                    if options.bar and entrant.sound and not entrant.grade:
                        nursery.start_soon(self._grade, turn, case, entrants, place, options)
            return decide(entrants, options)
        standings = call.standings.value
        if verdict := without_judge(entrants, options):
            standings.verdict = verdict
        else:
            pool = Distinct(eligible_texts(entrants))
            await self._compare(turn, case, pool, options, standings)
        return None

    async def _grade(
        self, turn: ModelTurn, case: Case, entrants: list[Entrant], place: int, options: VerifySettings
    ) -> None:
        own, pool = Standings(), Distinct([*[None] * place, entrants[place].text])
        try:
            await self._compare(turn, case, pool, replace(options, strategy="race"), own)
        except TurnwardError as error:
            own.verdict = ungraded(pool.candidates, "race", not_graded(error.failure))
        entrants[place].grade = own.verdict
        calls = sum(entrant.grade.calls for entrant in entrants if entrant.grade)
        turn.emit(Scores(scores=[entrant.score for entrant in entrants], calls=calls))

    async def _compare(
        self, turn: ModelTurn, case: Case, pool: Distinct, options: VerifySettings, standings: Standings
    ) -> None:
        name = strategy_name(options, len(pool.candidates))
        kind = STRATEGIES[name]
        if kind.mode != "pick" and (
            len(pool.texts) == 1 or (kind.mode, case.verifier.form) == ("grade", "single")
        ):
            kind = Alone
        criteria = case.rubric.criteria
        tally = Tally(len(pool.texts), len(criteria))
        strategy = kind(tally, Random(options.seed), options.n_evaluations, options.pivots)
        planned = strategy.most() if kind.mode == "grade" else 0
        sampled = turn.upstream.is_dry_run and planned > MOST_PLAYED_DRY
        if sampled:
            strategy = (Alone if kind is Alone else Race)(tally, Random(options.seed), 1, None)
        elif min(planned, turn.meter.calls_left) > MAX_JUDGEMENTS:
            message = f"That could take {planned} judgements, and the limit is {MAX_JUDGEMENTS}. Try `race`."
            raise TurnwardError("too_large", message)
        batch = Batch(self._grader, turn, case)

        def ask(match: Match) -> Judge:
            return Judge(
                case=ByRef(case),
                mode=strategy.mode,
                slots=ByRef([pool.texts[i] for i in match.slots]),
                criteria=criteria if match.criterion is None else [criteria[match.criterion]],
                repeat=match.repeat,
            )

        def note(match: Match, judgement: Judgement) -> None:
            tally.add(match, judgement.scores, judgement.reasons)
            if strategy.mode == "grade" and options.bar is None and batch.succeeded <= MAX_SCORE_EVENTS:
                turn.emit(Scores(scores=pool.spread(tally.score), calls=batch.succeeded))

        def too_long(match: Match) -> str:
            longest = max((pool.texts[i] for i in match.slots), key=len)
            return f"The prompt with candidate {pool.candidates.index(longest)} ({len(longest)} characters)"

        try:
            for matches in strategy.rounds():
                await batch.buy(matches, ask, note, too_long)
                if batch.given_up or not batch.succeeded:
                    break
            if sampled and not batch.given_up:
                batch.succeeded += turn.meter.pretend_more("verifier", planned - batch.succeeded)
        finally:
            if batch.succeeded or batch.error:
                verdict = verdict_of(pool, strategy, name, criteria, batch.summary())
                verdict.verified &= not batch.blind
                standings.verdict = verdict
