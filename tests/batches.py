"""Runs a batch's command in this process, against a scripted model on a socket."""

import io
import json
from contextlib import asynccontextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from turnward import TurnwardError
from turnward.runtime.doors.cli.main import parse
from turnward.runtime.doors.cli.shell import Shell

NO_JUDGE = ("--skip", "judge", "--skip", "accept")


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def accuracies(self):
        return {row["method"]: row["accuracy"] for row in self.json["methods"]}


@asynccontextmanager
async def commands(upstream):
    """Yields a function that runs `turnward` with these words, and with its keywords as settings."""
    async with upstream.serve() as url:

        async def turnward(command, *words, **settings):
            pairs = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
            args = parse([command, "--base-url", url, "--model", "m", *map(str, words), *pairs])
            with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
                try:
                    status = await args.run(Shell(args))
                except TurnwardError as error:
                    status = 2
                    err.write(str(error))
            return Done(status, out.getvalue(), err.getvalue())

        yield turnward


def write_rows(*rows):
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "rows.jsonl"


def read_rows(name="out"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def bought(upstream, purpose="generator"):
    return [request for request in upstream.requests if request.purpose == purpose]
