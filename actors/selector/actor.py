"""Selector: runs a strategy's schedule through the Grader, and writes the verdict."""

from random import Random

from turnward.actors.grader.batch import Batch
from turnward.actors.kernel.actor import Ref
from turnward.actors.selector.strategies import STRATEGIES
from turnward.actors.selector.strategies.alone import Alone
from turnward.actors.selector.tally import Match, Tally
from turnward.actors.selector.verdict import Distinct, verdict_of
from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.asking import ByRef
from turnward.protocol.calls import Choose, Judge, Judgement
from turnward.protocol.events import Scores
from turnward.protocol.settings import StrategyName, VerifySettings

Accepts = Choose
MAX_SCORE_EVENTS = 64


def strategy_name(options: VerifySettings, candidates: int) -> StrategyName:
    return options.strategy or ("pivot" if options.pivots and candidates > 6 else "race")


class Selector:
    def __init__(self, grader: Ref[ModelTurn]) -> None:
        self._grader = grader

    async def handle(self, call: Choose, turn: ModelTurn) -> None:
        case, options, pool = call.case.value, call.options, Distinct(call.candidates.value)
        name = strategy_name(options, len(pool.candidates))
        kind = STRATEGIES[name]
        if kind.mode != "pick" and (
            len(pool.texts) == 1 or (kind.mode, case.verifier.form) == ("grade", "single")
        ):
            kind = Alone
        criteria = case.rubric.criteria
        tally = Tally(len(pool.texts), len(criteria))
        strategy = kind(tally, Random(options.seed), options.n_evaluations, options.pivots)
        batch = Batch(self._grader, turn, case)

        def ask(match: Match) -> Judge:
            return Judge(
                case=call.case,
                mode=strategy.mode,
                slots=ByRef([pool.texts[i] for i in match.slots]),
                criteria=criteria if match.criterion is None else [criteria[match.criterion]],
                repeat=match.repeat,
            )

        def note(match: Match, judgement: Judgement) -> None:
            tally.add(match, judgement.scores, judgement.reasons)
            if strategy.mode == "grade" and batch.succeeded <= MAX_SCORE_EVENTS:
                turn.emit(Scores(scores=pool.spread(tally.score), calls=batch.succeeded))

        def too_long(match: Match) -> str:
            longest = max((pool.texts[i] for i in match.slots), key=len)
            return f"The prompt with candidate {pool.candidates.index(longest)} ({len(longest)} characters)"

        try:
            for matches in strategy.rounds():
                await batch.buy(matches, ask, note, too_long)
                if batch.given_up or not batch.succeeded:
                    break
        finally:
            if batch.succeeded or batch.error:
                verdict = verdict_of(pool, strategy, name, criteria, batch.summary())
                verdict.verified &= not batch.blind
                call.standings.value.verdict = verdict
