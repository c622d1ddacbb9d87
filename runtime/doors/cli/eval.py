"""`turnward eval`: which way of choosing among samples to use on some questions, and what it will cost."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from turnward.actors.kernel.turn import Turn
from turnward.protocol import codec
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.options import TO_SELECT, given_in, offered, options_in
from turnward.protocol.settings import VERIFIED, VerifySettings
from turnward.runtime.core.node import Node
from turnward.runtime.doors.cli.ask import add_flag
from turnward.runtime.doors.cli.batches.batch import RowBatch, add_batch_flags
from turnward.runtime.doors.cli.batches.output import Answered
from turnward.runtime.doors.cli.batches.questions import RowQuestion
from turnward.runtime.doors.cli.batches.rows import Row, Rows, rows_of_questions
from turnward.runtime.doors.cli.batches.terms import digest_of
from turnward.runtime.doors.cli.evaluation.kept import Kept, new_output_file
from turnward.runtime.doors.cli.evaluation.marking import AnswerKey, expected_in
from turnward.runtime.doors.cli.evaluation.plot import require_a_plot, save_plot
from turnward.runtime.doors.cli.evaluation.replay import Comparisons, Played, Way
from turnward.runtime.doors.cli.evaluation.scorebook import Scorebook
from turnward.runtime.doors.cli.evaluation.summary import Evaluation
from turnward.runtime.doors.cli.evaluation.trial import JudgementPrice, Trial
from turnward.runtime.doors.cli.evaluation.words import account_of, troubles_of
from turnward.runtime.doors.cli.input import Input
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert, print_json, warn
from turnward.runtime.flows.checks import DryExaminers, Examiners
from turnward.runtime.settings.overrides import verify_settings_with
from turnward.runtime.settings.routing import Routing
from turnward.runtime.settings.sources import is_secret

_FLAGS_OF_ASK = ("answer", "answer_after", "criteria", "models")
_OF_A_ROW = offered(VerifySettings, TO_SELECT).keys() - {"strategy"}
"""The keys of a row's own `verify` that apply. The others are what `eval` varies."""


_SKIPPED = ("vote", "accept", "judge")


def _methods(text: str) -> list[str]:
    methods = [word.strip().lower() for word in text.split(",")]
    if not set(methods) <= set(_SKIPPED):
        raise ArgumentTypeError(f"give some of {', '.join(_SKIPPED)}, not {text!r}")
    return methods


def add_arguments(parser: ArgumentParser, name: str) -> None:
    add = parser.add_argument
    add("file", help="JSON Lines or a table, with `question` and `answer` or `check`")
    add("-n", type=int, default=8, help="samples for each question and model (default: 8)")
    add(
        "--accept",
        type=float,
        metavar="SCORE",
        help=f"the bar of `accept` and the cascade (default: {VERIFIED})",
    )
    for flag in _FLAGS_OF_ASK:
        add_flag(parser, options_in(VerifySettings)[flag])
    add(
        "--check",
        action="append",
        default=[],
        metavar="CMD",
        help="a check's name or a command, to say what is right; $ROW has the row",
    )
    add(
        "--skip",
        action="extend",
        default=[],
        type=_methods,
        metavar="METHOD",
        help=f"leave out {', '.join(_SKIPPED)}",
    )
    add("--count-from", type=int, choices=(0, 1), help="for answers that give a choice by its place")
    add("--limit", type=int, metavar="COUNT", help="only the first questions")
    add(
        "--plot",
        nargs="?",
        const="eval.png",
        type=Path,
        metavar="FILE",
        help="draw the result (default: eval.png)",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("--dry-run", action="store_true", help="count calls and tokens, and call nothing")
    add_batch_flags(parser, tables=True)
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    if args.plot:
        require_a_plot(Path(args.plot))
    with closing(Input(args.file)) as source:
        rows = await _all_rows(await rows_of_questions(source, args.encoding))
    rows = rows[: args.limit]
    if not rows:
        raise TurnwardError("bad_input", f"{args.file} has no questions.")
    async with shell.node() as node:
        batch = _EvalBatch(shell, node)
        status = await batch.run(Rows.of(rows))
    if args.dry_run:
        print(f"At most {batch.spending()}.")
        if "judge" not in args.skip:
            print("That counts the judge's races as placeholders run them. Close ones take more calls.")
        return status
    result = batch.scorebook.result(len(rows), batch.live.spent, node.settings.currency)
    result.output = str(batch.output_path) if batch.output_path else None
    _show(result, batch, as_json=args.json)
    if args.plot and result.questions:
        save_plot(result, Path(args.file).name, Path(args.plot))
    return status or (1 if result.trouble.nothing_was_graded else 0)


async def _all_rows(rows: Rows) -> list[Row]:
    found = []
    while row := await rows.next():
        found.append(row)
    return found


def _show(result: Evaluation, batch: "_EvalBatch", *, as_json: bool) -> None:
    if as_json:
        print_json(result)
        for line in troubles_of(result.trouble):
            warn(line)
        return
    print(inert("\n".join(account_of(result, batch.comparisons, _flags_to_repeat(batch.shell.args)))))
    if result.output and (result.questions or result.usage.output_tokens):
        print(
            inert(f"The samples are kept. To read them or play them again: --output {result.output} --resume")
        )
    print(f"This run made {batch.spending()}.")


def _flags_to_repeat(args: Namespace) -> list[str]:
    """Those that `ask` needs too, to do what was measured. What may hold a key is not printed."""
    flags = ["--base-url", args.base_url.partition("?")[0]] if args.base_url else []
    for name in ("config", "model", "local", "criteria"):
        if value := getattr(args, name):
            flags += [f"--{name}", str(value)]
    for pair in args.set:
        key, _, value = pair.partition("=")
        may_hold_a_key = (
            is_secret(key) or value.startswith("{") or (key.endswith("base_url") and "?" in value)
        )
        flags += ["--set", f"{key}=..." if may_hold_a_key else pair]
    return flags


class _EvalBatch(RowBatch):
    """A row is known by its question alone. Each sample and ruling in it has terms of its own."""

    def __init__(self, shell: Shell, node: Node) -> None:
        super().__init__(shell, node)
        args = shell.args
        settings = node.settings
        accept = next(bar for bar in (args.accept, settings.verify.accept, VERIFIED) if bar is not None)
        own = given_in(args, _FLAGS_OF_ASK) | {"n": args.n, "accept": accept, "refine": False}
        options = verify_settings_with(settings.verify, own)
        self.comparisons = Comparisons(options, args.skip)
        self.scorebook = Scorebook(self.comparisons)
        self._price = JudgementPrice()
        self._kind_of_examiners = DryExaminers if args.dry_run else Examiners
        self.jobs = max(
            1, min(self.jobs, settings.limits.turns // (options.n * len(self.comparisons.models)))
        )
        self._require_what_it_needs()
        if not (self.output_path or args.dry_run or args.resume):
            self.output_path = new_output_file(settings)

    def _require_what_it_needs(self) -> None:
        """Raise once, before anything is paid for, and not for each row."""
        comparisons = self.comparisons
        routing = Routing(self.node.settings)
        examiners = self._kind_of_examiners(self.node.settings, self.node.math)
        examiners.of_answers(replace(comparisons.options, strategy="vote"))
        is_judged = comparisons.bar or "judge" not in comparisons.skipped
        if is_judged:
            self.terms.of_a_judgement(comparisons.options)
        if not self.shell.args.dry_run:
            for model in comparisons.models:
                routing.generator(model)
            if is_judged:
                routing.verifier()
        if len(comparisons.models) > 1 and comparisons.main()[-1].method != "cascade":
            warn("no cascade is played, since it needs `accept` or checks to say when to move on.")

    def key_of(self, row: Row) -> tuple[object, object]:
        question = RowQuestion.of(row, preferred="question")
        return (question.system, question.messages), None

    def is_final(self, earlier: Answered) -> bool:
        return False

    def is_paid_for(self, earlier: Answered) -> bool:
        try:
            kept = codec.validated(earlier.output, Kept)
        except TurnwardError:  # It has been edited. The row will fail, and say why.
            return False
        counts = Counter(sample.terms for sample in [*kept.samples, *kept.unused])
        terms = [digest_of(self.terms.of_a_sample(model)) for model in self.comparisons.models]
        return earlier.ok and all(counts[one] >= self.comparisons.options.n for one in terms)

    def report(self, answered: Answered) -> None:
        """Only the whole is printed."""

    async def answer(self, row: Row, earlier: Answered | None) -> Answered:
        saved = earlier.output if earlier else {}
        try:
            kept = codec.validated(saved, Kept)
        except TurnwardError as error:  # What is in it was paid for, so it stays to be mended.
            refusal = self.refused(row, Failure("bad_input", f"Its saved row cannot be read. {error}"))
            return Answered(saved | refusal.output | {"partial": True}, False)
        question = RowQuestion.of(row, preferred="question")
        played: dict[Way, Played] = {}

        async def work() -> None:
            trial = await self._trial(row, question, kept)
            played.update(await trial.run())
            self.scorebook.add(trial, played)
            self.note_trouble(row, trial.why_nothing_was_graded, "no grade: ")

        stop = await Turn(self.live.work).run(work)
        output = {"id": question.id, "line": row.number, "question": question.messages[-1].text}
        output["expected"] = expected_in(question)
        paid_for = {} if self.shell.args.dry_run else msgspec.structs.asdict(kept)
        if not played:
            if stop.code == "check_cannot_run":
                self.scorebook.trouble.checks_not_run += 1
            refusal = self.refused(row, stop.error or Failure("cancelled", "It was stopped."))
            return Answered(
                output | refusal.output | paid_for | {"partial": bool(kept.samples or kept.unused)}, False
            )
        output["answers"] = [sample.answer for sample in kept.samples]
        output["methods"] = {self.comparisons.name_of(way): played[way] for way in self.comparisons.main()}
        return Answered(output | paid_for, True)

    async def _trial(self, row: Row, question: RowQuestion, kept: Kept) -> Trial:
        dry_run = self.shell.args.dry_run
        own = {key: value for key, value in question.verify.items() if key in _OF_A_ROW}
        options = codec.patched(self.comparisons.options, own)
        marks = self.shell.names_of_checks(self.node.settings)
        if "check" in question.fields:
            marks.append(str(question.fields["check"]).strip())
        if expected_in(question) is None and not marks:
            has = ", ".join(question.fields)[:200]
            raise TurnwardError(
                "bad_input", f"The row has no `answer` or `check`, and there is no --check. It has: {has}."
            )
        examiners = self._kind_of_examiners(self.node.settings, self.node.math, row=row.data)
        as_ask_would = examiners.of_answers(replace(options, strategy="vote"))
        marker = examiners.of_answers(VerifySettings(checks=tuple(marks)))
        assert as_ask_would.finder
        return Trial(
            runtime=self.runtime_for(row),
            question=question,
            comparisons=self.comparisons,
            options=options,
            terms=self.terms,
            as_ask_would=as_ask_would,
            marker=marker,
            key=await AnswerKey.of(question, as_ask_would.finder, options.answer, self.shell.args.count_from),
            kept=kept,
            price=self._price,
            dry_run=dry_run,
        )
