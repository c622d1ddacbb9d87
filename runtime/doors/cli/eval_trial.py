"""For `turnward eval`: reads questions with known answers, and plays each way of choosing on one of them."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from turnward.actors.kernel.tasks import background
from turnward.actors.selector.answers import final_answer, normalised
from turnward.actors.selector.decisions import accepted, decide, eligible, without_judge
from turnward.actors.turn.model_turn import Timeline
from turnward.protocol import codec
from turnward.protocol.actor_messages import Entrant
from turnward.protocol.codec import ByRef
from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque
from turnward.protocol.results import Spend, Verdict
from turnward.protocol.settings import StrategyName, VerifySettings
from turnward.runtime.agent.functions import as_text
from turnward.runtime.doors.cli.batch import Row, rows_of
from turnward.runtime.doors.cli.input import MAX_INPUT_BYTES, Input
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.flows.checks import Examiner

_ASKED = ("question", "prompt", "problem", "input")
_EXPECTED = ("answer", "expected", "target")
_NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?")
_OPERATOR_BEFORE = re.compile(r"(?:[/^√{]|\d ?[*+×÷]|\\(?:times|cdot|sqrt)) ?\(?\Z")
_FACTOR_AFTER = re.compile(r" ?(?:\\pi|\\sqrt|[π√^])")


class KnownQuestion(NamedTuple):
    """A question, with the answer or the check that says what is right."""

    id: object
    text: str
    answer: str | None
    check: str | None

    @classmethod
    def of(cls, row: Row) -> "KnownQuestion":
        given = {name.strip().lower(): value for name, value in codec.decode(row.data, Opaque).items()}
        if "" in given and isinstance(given[""], list):
            raise TurnwardError("bad_input", "The row has more cells than the header. Quote any comma.")
        cells = {name: as_text(value).strip() for name, value in given.items() if value is not None}
        text = _first_filled(cells, _ASKED)
        answer = _first_filled(cells, _EXPECTED)
        if not text:
            raise TurnwardError("bad_input", f"The row has none of the fields {', '.join(_ASKED)}.")
        answer = answer and (final_answer(answer) or answer)
        return cls(given.get("id"), text.replace("\r\n", "\n"), answer, cells.get("check") or None)

    def is_answered_by(self, given: str | None) -> bool:
        """A number may be the last one in a sentence, as in `So she makes $18 a day`."""
        if given and self.answer and _NUMBER.fullmatch(self.answer):
            return (_last_number(given) or given) == self.answer
        return given == self.answer


def _first_filled(cells: dict[str, str], names: tuple[str, ...]) -> str | None:
    return next((cells[name] for name in names if cells.get(name)), None)


def _last_number(text: str) -> str | None:
    """The last number in a text. None if it is only part of an expression: 1/2 is not 2."""
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[-1]
    before = text[: number.start()]
    after = text[number.end() :]
    if _OPERATOR_BEFORE.search(before) or _FACTOR_AFTER.match(after):
        return None
    return normalised(number[0])


async def read_questions(name: str) -> list[Row]:
    source = Input(name)
    if not name.lower().endswith((".csv", ".tsv")):
        rows = []
        next_row = rows_of(source, source.row)
        while row := await next_row():
            rows.append(row)
        return rows
    try:
        text = io.StringIO((await source.whole()).decode().lstrip("\r\n"), newline=None)
        csv.field_size_limit(MAX_INPUT_BYTES)
        delimiter = max(",;\t", key=text.getvalue().partition("\n")[0].count)
        table = csv.DictReader(text, restkey="", delimiter=delimiter, skipinitialspace=True, strict=True)
        names = [column.strip().lower() for column in table.fieldnames or ()]
        if not set(names) & set(_ASKED):
            raise csv.Error(f"its first line must name a column `question`, among {names}")
        if twice := [column for column in names if column and names.count(column) > 1]:
            raise csv.Error(f"it has two columns `{twice[0]}`")
        filled = (cells for cells in table if any(str(cell or "").strip() for cell in cells.values()))
        return [Row(table.line_num, msgspec.json.encode(cells)) for cells in filled]
    except (UnicodeDecodeError, csv.Error) as error:
        raise TurnwardError("bad_input", f"{name} cannot be read as UTF-8 CSV: {error}.") from None


METHODS = ("one", "vote", "accept", "judge")
BEST_POSSIBLE = "best possible"


class Expense(Struct):
    """What some work for one question took."""

    tokens: float = 0
    cost: float | None = None
    seconds: float = 0

    @classmethod
    def of(cls, spend: Spend, began: float) -> "Expense":
        return cls(spend.input_tokens + spend.output_tokens, spend.cost, trio.current_time() - began)

    def plus(self, *others: "Expense") -> "Expense":
        """The bill of this work and then of the others side by side."""
        costs = [bill.cost for bill in (self, *others) if bill.cost is not None]
        return Expense(
            self.tokens + sum(other.tokens for other in others),
            sum(costs) if costs else None,
            self.seconds + max((other.seconds for other in others), default=0),
        )

    def times(self, share: float) -> "Expense":
        return Expense(self.tokens * share, self.cost and self.cost * share, self.seconds * share)


class Played(Struct):
    """How one way of choosing did on one question."""

    right: bool
    samples: int
    bill: Expense


class _Sample(NamedTuple):
    entrant: Entrant
    right: bool
    bill: Expense


@dataclass
class Trial:
    """One question. Its samples are drawn once, and each way of choosing is played on them."""

    runtime: Runtime
    options: VerifySettings
    question: KnownQuestion
    examiner: Examiner
    """Its checks say what is right. No method is told."""
    dry_run: bool
    spent: Spend
    """What was really paid is added to it."""
    samples: dict[int, _Sample] = field(default_factory=dict)
    _per_judgement: Expense = field(default_factory=Expense)

    async def run(self, methods: Sequence[str]) -> dict[str, Played]:
        async with background(), trio.open_nursery() as nursery:
            for index in range(self.options.n):
                nursery.start_soon(self._sample, index)
        samples = [self.samples[index] for index in range(self.options.n)]
        everything = Expense().plus(*(sample.bill for sample in samples))
        played = {"one": Played(samples[0].right, 1, samples[0].bill)}
        if "judge" in methods:  # First, so that it shows the price of a judgement that is later cached.
            played["judge"] = await self._judge(samples, everything)
        if "vote" in methods:
            voting = replace(self.options, strategy="vote", accept=None)
            played["vote"] = await self._replay(samples, voting)
        if "accept" in methods:
            played["accept"] = await self._replay(samples, replace(self.options, strategy=None))
        played[BEST_POSSIBLE] = Played(any(sample.right for sample in samples), len(samples), everything)
        return {name: played[name] for name in (*METHODS, BEST_POSSIBLE) if name in played}

    async def _sample(self, index: int) -> None:
        began = trio.current_time()
        model = self.options.model_for(index)
        async with self.runtime.turn(
            self.question.text, verify=False, model=model, dry_run=self.dry_run
        ) as turn:
            ended = await turn.result()
        self.spent.add(ended.usage)
        bill = Expense.of(ended.usage, began)
        if ended.error and ended.error.consequences.blame != "model":  # That says nothing of any method.
            raise TurnwardError.of(ended.error)
        if ended.outcome != "completed" or not ended.text.strip():
            self.samples[index] = _Sample(Entrant(), False, bill)
            return
        text = f"{ended.text} {index}" if self.dry_run else ended.text
        marked = await self.examiner.examine(text, Timeline.begin("marking"), ended.finish_reason != "length")
        answer = final_answer(text, self.options.answer_after)
        passes = bool(marked.passed) or not self.examiner.checks
        right = passes and (self.question.answer is None or self.question.is_answered_by(answer))
        self.samples[index] = _Sample(
            Entrant(body=ByRef(text), whole=marked.whole, answer=answer), right, bill
        )

    async def _judge(self, samples: list[_Sample], bill: Expense) -> Played:
        standing = eligible([sample.entrant for sample in samples])
        pool = [sample for sample, entrant in zip(samples, standing, strict=True) if entrant]
        if not pool:
            return Played(False, len(samples), bill)
        strategy = None if self.options.strategy == "vote" else self.options.strategy
        verdict, judging = await self._select([sample.entrant.text or "" for sample in pool], strategy)
        return Played(pool[verdict.index].right, len(samples), bill.plus(judging))

    async def _replay(self, samples: list[_Sample], options: VerifySettings) -> Played:
        """As the Selector would have drawn them, a wave at a time."""
        entrants: list[Entrant] = []
        bill = Expense()
        while not (decision := decide(entrants, options)).stopped:
            wave = samples[len(entrants) : len(entrants) + decision.draw]
            bill = bill.plus(*(sample.bill for sample in wave))
            for sample in wave:
                entrant = replace(sample.entrant)
                entrants.append(entrant)
                if options.bar and entrant.sound and accepted(entrants, options) is None:
                    grade, judging = await self._select([entrant.text or ""], "race")
                    entrant.grade = replace(grade, breakdown=None)
                    bill = bill.plus(judging)
        verdict = without_judge(entrants, options) if any(eligible(entrants)) else None
        return Played(samples[verdict.index if verdict else 0].right, len(entrants), bill)

    async def _select(self, texts: list[str], strategy: StrategyName | None) -> tuple[Verdict, Expense]:
        began = trio.current_time()
        verdict = await self.runtime.select(
            self.question.text, texts, strategy=strategy or "race", checks=[], dry_run=self.dry_run
        )
        assert verdict.usage
        self.spent.add(verdict.usage)
        if verdict.grading == "none" and verdict.error and verdict.error.consequences.blame != "model":
            raise TurnwardError.of(verdict.error)
        bill = Expense.of(verdict.usage, began)
        if verdict.calls:
            self._per_judgement = bill.times(1 / verdict.calls)
        return verdict, bill.plus(self._per_judgement.times(verdict.cached_calls))
