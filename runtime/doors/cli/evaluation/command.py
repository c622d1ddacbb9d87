"""The command itself."""

from argparse import ArgumentParser
from pathlib import Path

import msgspec

from turnward.protocol import codec
from turnward.protocol.codec import drop_none
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Spend
from turnward.protocol.settings import VERIFIED
from turnward.runtime.doors.cli.batch import Answered, Row, RowBatch, add_batch_flags
from turnward.runtime.doors.cli.evaluation.questions import KnownQuestion, read_questions
from turnward.runtime.doors.cli.evaluation.report import plotter, summarise, table
from turnward.runtime.doors.cli.evaluation.trial import METHODS, Played, Trial
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, print_json, spent
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.flows.checks import Examiner, Examiners
from turnward.runtime.settings.per_turn import verify_settings_with
from turnward.runtime.settings.routing import Routing


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("file", help="JSON Lines or .csv, with `question` and `answer` or `check`")
    parser.add_argument("-n", type=int, default=8, help="samples for each question (default: 8)")
    parser.add_argument("--accept", type=float, metavar="SCORE", help=f"(default: {VERIFIED})")
    parser.add_argument("--answer-after", metavar="TEXT", help="what precedes a final answer")
    parser.add_argument("--criteria", help="the name or path of a rubric")
    parser.add_argument(
        "--check", action="append", default=[], metavar="CMD", help="says what is right; $ROW has the row"
    )
    parser.add_argument("--skip", action="append", default=[], choices=METHODS[1:], help="leave a method out")
    parser.add_argument("--limit", type=int, metavar="COUNT", help="only the first questions")
    parser.add_argument("--plot", nargs="?", const="eval.png", type=Path, metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print the table as JSON")
    parser.add_argument("--dry-run", action="store_true", help="count calls and tokens, and call nothing")
    add_batch_flags(parser)
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    args = shell.args
    paid = Spend()
    plot = plotter(Path(args.plot)) if args.plot else None
    rows = (await read_questions(args.file))[: args.limit]
    if not rows:
        raise TurnwardError("bad_input", f"{args.file} has no questions.")
    methods = [method for method in METHODS if method not in args.skip]
    trials: list[dict[str, Played]] = []

    def collect(answered: Answered) -> None:
        if answered.ok:
            trials.append(codec.validated(msgspec.to_builtins(answered.output["methods"]), dict[str, Played]))

    async def answer(row: Row) -> Answered:
        question = KnownQuestion.of(row)
        names = [*shell.checks, *filter(None, [question.check])]
        if question.answer is None and not names:
            raise TurnwardError("bad_input", "The row has no `answer` or `check`, and there is no --check.")
        checks = [Examiners(settings).named(name, {"ROW": row.data.decode()}) for name in names]
        examiner = Examiner([] if args.dry_run else checks, settings.check_timeout_ms, None)
        trial = Trial(Runtime(node), options, question, examiner, args.dry_run, paid)
        played = await trial.run(methods)
        answers = [trial.samples[index].entrant.answer for index in range(options.n)]
        return Answered({"id": question.id, "answers": answers, "methods": played}, True)

    async def next_row() -> Row | None:
        return next(unread, None)

    async with shell.node(extra=drop_none(**{"verify.criteria": args.criteria})) as node:
        settings = node.settings
        unread = iter(rows)
        accept = next(bar for bar in (args.accept, settings.verify.accept, VERIFIED) if bar is not None)
        own = drop_none(n=args.n, accept=accept, refine=False, answer_after=args.answer_after)
        options = verify_settings_with(settings.verify, own)
        if not args.dry_run:
            Routing(settings).generator(options.model_for(0))
        args.jobs = min(args.jobs, settings.limits.turns // options.n)
        terms = (options, methods, settings.model, settings.verifier.model, args.check)
        status = await RowBatch(args, next_row, answer, len(rows), terms).run(collect)
    if args.dry_run:
        print(f"At most {spent(paid)}.")
    elif trials:
        summaries = summarise(trials)
        failed = len(rows) - len(trials)
        if args.json:
            print_json({"questions": len(trials), "failed": failed, "methods": summaries, "usage": paid})
        else:
            print(f"{len(trials)} of {len(rows)} questions. Spending is for one question.\n")
            print(table(summaries))
            print(f"This run made {spent(paid)}.")
        if plot:
            plot(summaries)
    return status
