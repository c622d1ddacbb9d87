"""One question of `eval`: buys the samples and the rulings that are not yet kept, and marks each sample."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import trio
from msgspec.structs import replace

from turnward.actors.selector.decisions import eligible
from turnward.actors.turn.model_turn import Timeline
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.conversation import transcript
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.protocol.formats.chat.history import entry_of
from turnward.protocol.message import Message
from turnward.protocol.results import Spend, Verdict
from turnward.protocol.settings import StrategyName, VerifySettings
from turnward.runtime.doors.cli.batches.questions import RowQuestion
from turnward.runtime.doors.cli.batches.terms import Terms, digest_of
from turnward.runtime.doors.cli.evaluation.kept import Kept, Ruling, Sample
from turnward.runtime.doors.cli.evaluation.marking import AnswerKey
from turnward.runtime.doors.cli.evaluation.replay import (
    Comparisons,
    Expense,
    Judged,
    Marked,
    Played,
    Way,
    play,
    settled_place,
)
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.flows.checks import Examiner

T = TypeVar("T")


@dataclass
class JudgementPrice:
    """The last that was paid for some judgements. It is what one from the cache would have cost."""

    calls: int = 0
    spend: Spend = field(default_factory=Spend)

    def with_the_cached(self, verdict: Verdict) -> Spend:
        assert verdict.usage
        spend = Spend()
        spend.add(verdict.usage)
        if verdict.calls:
            self.calls = verdict.calls
            self.spend = verdict.usage
        if verdict.cached_calls and self.calls:
            share = verdict.cached_calls / self.calls
            tokens = (round(share * self.spend.input_tokens), round(share * self.spend.output_tokens))
            spend.add(Spend(verdict.cached_calls, *tokens, cost=self.spend.cost and share * self.spend.cost))
        return spend


@dataclass
class Trial:
    """Whatever ends it, `kept` has all that was paid for."""

    runtime: Runtime
    question: RowQuestion
    comparisons: Comparisons
    options: VerifySettings
    """With the row's own."""
    terms: Terms
    as_ask_would: Examiner
    """It finds each answer, and runs the checks that a method may go by."""
    marker: Examiner
    """Its checks say what is right. No method is told."""
    key: AnswerKey | None
    kept: Kept
    price: JudgementPrice
    dry_run: bool
    rulings_used: dict[str, Ruling] = field(default_factory=dict)

    @property
    def why_nothing_was_graded(self) -> Failure | None:
        rulings = list(self.rulings_used.values())
        return rulings[0].error if rulings and all(one.grading == "none" for one in rulings) else None

    async def run(self) -> dict[Way, Played]:
        comparisons = self.comparisons
        samples = await self._samples()
        pools = {model: await self._marked(samples[model], model) for model in comparisons.models}
        judged = {}
        if "judge" not in comparisons.skipped:  # First, since its judgements may serve as grades too.
            judged = {model: await self._judge(pool) for model, pool in pools.items()}
        if comparisons.bar:
            for model, pool in pools.items():
                await self._grade(pool, samples[model])
        ways = dict.fromkeys([*comparisons.main(), *comparisons.over_n(), *comparisons.over_the_bar()])
        return {way: play(way, comparisons, pools, judged) for way in ways}

    async def _samples(self) -> dict[str | None, list[Sample]]:
        """For each model, those that are kept and as many new ones as it takes."""
        kept = self.kept
        kept.unused = [*kept.samples, *kept.unused]
        kept.samples = []
        samples: dict[str | None, list[Sample]] = {}
        purchases = []
        for model in self.comparisons.models:
            terms = digest_of(self.terms.of_a_sample(model))
            samples[model] = [sample for sample in kept.unused if sample.terms == terms][: self.options.n]
            kept.unused = [
                sample for sample in kept.unused if not any(sample is one for one in samples[model])
            ]
            missing = range(len(samples[model]), self.options.n)
            purchases += [partial(self._buy, model, terms, place) for place in missing]
        bought: list[tuple[str | None, Sample]] = []
        try:
            await _all_of(purchases, bought)
        finally:
            for model, sample in bought:
                samples[model].append(sample)
            kept.samples = [sample for pool in samples.values() for sample in pool]
        return samples

    async def _buy(self, model: str | None, terms: str, place: int) -> tuple[str | None, Sample]:
        question = self.question
        began = trio.current_time()
        async with self.runtime.turn(
            question.messages, system=question.system, verify=False, model=model, dry_run=self.dry_run
        ) as turn:
            ended = await turn.result()
        stop = Stop(ended.outcome, ended.error)
        if ended.outcome == "cancelled" or (ended.error and ended.error.consequences.blame != "model"):
            raise TurnwardError.of(
                ended.error or Failure("cancelled", "It was stopped.")
            )  # It says nothing of any method.
        lost = None if ended.outcome == "completed" else stop.code
        spend = Spend()
        spend.add(ended.usage)
        sample = Sample(
            model=next((target.model for target in self.terms.generator(model)), model),
            text=f"{ended.text} {model} {place}" if self.dry_run else ended.text,
            cut=ended.finish_reason == "length",
            lost=lost or (None if ended.text.strip() else "empty_candidate"),
            spend=spend,
            seconds=trio.current_time() - began,
            terms=terms,
        )
        return model, sample

    async def _marked(self, samples: list[Sample], model: str | None) -> list[Marked]:
        pool: list[Marked] = []
        await _all_of([partial(self._mark, sample, model) for sample in samples], pool)
        return pool

    async def _mark(self, sample: Sample, model: str | None) -> Marked:
        bill = Expense.of(sample.spend, sample.seconds, self.terms.generator(model))
        sample.score = None
        if sample.lost:
            sample.right = False
            return Marked(Entrant(), False, bill)
        sample.right = None
        entrant = await _examined(self.as_ask_would, sample)
        marks = await _examined(self.marker, sample)
        passes = bool(marks.passed) or not self.marker.checks
        sample.right = passes and (not self.key or await self.key.accepts(entrant.answer))
        sample.answer = entrant.answer.shown if entrant.answer else None
        sample.passed = entrant.passed
        sample.fault = " ".join(filter(None, [entrant.fault, marks.fault]))
        return Marked(entrant, sample.right, bill)

    async def _judge(self, pool: list[Marked]) -> Judged:
        entrants = [sample.entrant for sample in pool]
        strategy = None if self.options.strategy == "vote" else self.options.strategy
        settled = settled_place(entrants, replace(self.options, strategy=strategy, accept=None))
        if settled is not None:
            return Judged(settled, Expense())
        standing = {place: entrant.text or "" for place, entrant in enumerate(eligible(entrants)) if entrant}
        ruling = await self._ruling(list(standing.values()), strategy or "race")
        return Judged(list(standing)[ruling.index], self._bill_of(ruling))

    async def _grade(self, pool: list[Marked], samples: list[Sample]) -> None:
        """Every sound sample by itself, so that any bar can be played."""
        texts = list(dict.fromkeys(one.entrant.text or "" for one in pool if one.entrant.sound))
        rulings: list[Ruling] = []
        await _all_of([partial(self._ruling, [text], "race") for text in texts], rulings)
        by_text = dict(zip(texts, rulings, strict=True))
        for marked, sample in zip(pool, samples, strict=True):
            if marked.entrant.sound:
                ruling = by_text[sample.text]
                sample.score = ruling.score
                marked.grade = _as_a_grade(ruling)
                marked.grading_bill = self._bill_of(ruling)

    def _bill_of(self, ruling: Ruling) -> Expense:
        return Expense.of(ruling.spend, ruling.seconds, self.terms.verifier())

    async def _ruling(self, texts: list[str], strategy: StrategyName) -> Ruling:
        key = digest_of((self.terms.of_a_judgement(self.options), strategy, texts))
        ruling = self.rulings_used.get(key) or self.kept.rulings.get(key) or await self._ask(texts, strategy)
        self.rulings_used[key] = ruling
        if ruling.is_whole:
            self.kept.rulings[key] = ruling
        return ruling

    async def _ask(self, texts: list[str], strategy: StrategyName) -> Ruling:
        options = self.options
        system = [Message("system", self.question.system)] if self.question.system else []
        began = trio.current_time()
        verdict = await self.runtime.select(
            transcript([*map(entry_of, [*system, *self.question.messages])]),
            texts,
            strategy=strategy,
            criteria=options.criteria,
            context=options.context,
            n_evaluations=options.n_evaluations,
            pivots=options.pivots,
            seed=options.seed,
            checks=[],
            dry_run=self.dry_run,
        )
        if verdict.over_budget and verdict.error:
            raise TurnwardError.of(verdict.error)
        return Ruling(
            index=verdict.index,
            score=verdict.score,
            grading=verdict.grading,
            error=verdict.error,
            failed_calls=verdict.failed_calls,
            spend=self.price.with_the_cached(verdict),
            seconds=trio.current_time() - began,
        )


async def _examined(examiner: Examiner, sample: Sample) -> Entrant:
    entrant = await examiner.examine(sample.text, Timeline.begin("marking"), whole=not sample.cut)
    if entrant.unchecked:
        raise TurnwardError.of(entrant.unchecked)
    return entrant


def _as_a_grade(ruling: Ruling) -> Verdict:
    return Verdict(
        index=0,
        best="",
        score=ruling.score,
        verified=False,
        reason="",
        strategy="race",
        candidates=[],
        grading=ruling.grading,
        error=ruling.error,
    )


async def _all_of(jobs: Iterable[Callable[[], Awaitable[T]]], results: list[T]) -> None:
    """Run them at once, and fill `results` in their order, so that the quickest samples do not come first.

    One that fails does not cancel the others, which are being paid for.
    """
    done: dict[int, T] = {}
    errors = []

    async def run(place: int, job: Callable[[], Awaitable[T]]) -> None:
        try:
            done[place] = await job()
        except TurnwardError as error:
            errors.append(error)

    try:
        async with trio.open_nursery() as nursery:
            for place, job in enumerate(jobs):
                nursery.start_soon(run, place, job)
    finally:
        results += [done[place] for place in sorted(done)]
    if errors:
        raise errors[0]
