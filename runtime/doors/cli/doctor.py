"""`turnward doctor`: what is set, whether it answers, and whether the verifier can verify."""

import os
import re
from argparse import ArgumentParser
from statistics import fmean
from typing import NamedTuple

import msgspec
import trio
from msgspec.structs import replace

from turnward.actors.upstream.pool import CERTIFICATE_VARIABLES, PROXY_VARIABLES
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Delta
from turnward.protocol.results import Verdict
from turnward.protocol.settings import Patch, VerifierSettings
from turnward.runtime.core.node import Node, open_node
from turnward.runtime.doors.cli.shell import Shell, add_settings_flags, inert
from turnward.runtime.doors.python.embedded import Runtime
from turnward.runtime.settings import sources
from turnward.runtime.settings.routing import Routing
from turnward.runtime.settings.sources import default_home, flatten

QUESTIONS = [
    ("What is the capital of Japan?", "Tokyo", "Lisbon"),
    ("What is 6 times 7?", "42", "39"),
    ("Which gas do plants take in for photosynthesis?", "Carbon dioxide", "Helium"),
    ("How many legs does a spider have?", "Eight", "Three"),
]
FORMS: list[Patch] = [
    {"form": "pair", "scale": "t_best", "reasoning": True},
    {"form": "single", "scale": "t_best", "reasoning": True},
    {"form": "single", "scale": "yes_no", "reasoning": False},
    {"form": "single", "scale": "a_best", "reasoning": False},
]
MIN_GAP = 0.15
PROBE_CHARS = 2_000
"""Enough to reach the end of a short thought that a server leaves in the answer."""


class _Trial(NamedTuple):
    """How well the verifier told right from wrong in one form."""

    right: int
    gap: float
    bias: float | None
    sample: Verdict

    @property
    def good(self) -> bool:
        return self.right == len(QUESTIONS) and self.gap >= MIN_GAP and abs(self.bias or 0) < self.gap


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("--all", action="store_true", help="show the settings that are at their defaults too")
    add_settings_flags(parser)
    parser.set_defaults(run=run)


async def run(shell: Shell) -> int:
    async with shell.node(stored=default_home().exists()) as node:
        source_of = shell.loaded.sources | dict.fromkeys(node.admin.changed_settings(), "changed at run time")
        print("Settings")
        visible = flatten(sources.shown(node.settings))
        for key, value in flatten(msgspec.to_builtins(node.settings)).items():
            if key in source_of or shell.args.all or key in ("base_url", "model", "api_key"):
                text = "not set" if value is None else visible.get(key, "(hidden)")
                print(inert(f"  {key} = {text}  [{source_of.get(key, 'default')}]"))
        for name in (*PROXY_VARIABLES, *CERTIFICATE_VARIABLES):
            if value := os.environ.get(name.lower()) or os.environ.get(name):
                print(inert(f"  {name} = {re.sub(r'[^/]*@', '(hidden)@', value)}  [environment]"))
        print("Checks")
        for problem in node.admin.problems():
            _say(False, "store", problem)
        healthy = await _generator(node) and not node.admin.problems()
        return 0 if await _verifier(node) and healthy else 1


def _say(good: bool, what: str, detail: str) -> bool:
    print(inert(f"  {'ok  ' if good else 'FAIL'} {what}: {detail}"), flush=True)
    return good


async def _generator(node: Node) -> bool:
    """Check that the model answers. No output limit is set, which a model that thinks would spend unseen."""
    began = trio.current_time()
    first = None
    async with Runtime(node).turn("Count from one to five.", timeout_ms=600_000, verify=False) as turn:
        text = ""
        async for event in turn:
            if isinstance(event, Delta):
                first = first or trio.current_time()
                if event.stream == "answer":
                    text += event.text
                if event.stream == "reasoning" or len(text) > PROBE_CHARS:
                    turn.cancel()
        ended = await turn.result()
    if ended.error:
        return _say(False, "connection", ended.error.message)
    _say(True, "connection", "the generator answers")
    if "</think>" in text:
        cure = "Set `opens_thinking = true`, or turn on the server's parser"
        _say(False, "reasoning", f"it is in the answer. {cure}")
    if length := await node.upstream.ollama.length(Routing(node.settings).generator()[0]):
        cure = "OLLAMA_CONTEXT_LENGTH raises that"
        _say(True, "context", f"Ollama keeps {length} tokens, and cuts the rest. {cure}")
    if not first:
        return _say(False, "streaming", "no text came")
    return _say(True, "streaming", f"the first delta came after {first - began:.2f} s")


async def _verifier(node: Node) -> bool:
    if not (node.settings.base_url or node.settings.verifier.base_url or node.settings.routes):
        print("  With no model, `turnward scan`, `turnward criteria` and `--dry-run` still work.")
        return False
    own = node.settings.verifier
    forms = [own, *(other for form in FORMS if (other := replace(own, **form)) != own)]
    for form in forms:
        name = f"form={form.form} scale={form.scale} reasoning={str(form.reasoning).lower()}"
        try:
            trial = await _try(node, form)
        except TurnwardError as error:
            _say(False, name, str(error))
            if error.failure.consequences.blame != "model" and error.code != "timeout":
                return False
            continue
        mass = trial.sample.letter_mass
        if form is own or trial.good:
            found = "none, so grades are sampled letters" if mass is None else f"{mass:.0%} on the scale"
            _say(mass is not None, "logprobs", found + (", often one-hot" if trial.sample.one_hot else ""))
        bias = "no slot bias in this form" if trial.bias is None else f"slot bias {trial.bias:+.2f}"
        told = f"tells right from wrong in {trial.right} of {len(QUESTIONS)}, by {trial.gap:.2f} on average"
        if _say(trial.good, name, f"{told}; {bias}"):
            keys = " ".join(f"--set verifier.{pair}" for pair in name.split())
            print("Keep this form and scale." if form is own else f"Use another form and scale: {keys}")
            return form is own
    print("This verifier cannot tell right from wrong in any form. Use a stronger model.")
    return False


async def _try(node: Node, form: VerifierSettings) -> _Trial:
    """Each pair once in each order. With one repeat, a round robin of two keeps the order it is given."""
    verifier = replace(form, timeout_ms=min(form.timeout_ms, 180_000))
    verdicts: dict[tuple[int, int], Verdict] = {}

    async def judge(number: int, order: int) -> None:
        question, *answers = QUESTIONS[number]
        verdicts[number, order] = await Runtime(trial).select(
            question,
            answers[::order],
            criteria={"correctness": "Is the proposed answer correct?"},
            strategy="round_robin",
            n_evaluations=1,
        )

    orders = (1, -1) if form.form == "pair" else (1,)
    settings = replace(node.settings, verifier=verifier, home=None, broker_url=None)
    async with open_node(settings) as trial, trio.open_nursery() as nursery:
        for number in range(len(QUESTIONS)):
            for order in orders:
                nursery.start_soon(judge, number, order)
    leads: dict[tuple[int, int], float] = {}
    for key, verdict in verdicts.items():
        first, second = verdict.scores or (None, None)
        if first is None or second is None:
            assert verdict.error
            raise TurnwardError.of(verdict.error)
        leads[key] = first - second
    gaps = [
        fmean(order * lead for (n, order), lead in leads.items() if n == number)
        for number in range(len(QUESTIONS))
    ]
    bias = fmean(leads.values()) if form.form == "pair" else None
    right = [gap for gap in gaps if gap > 0]
    return _Trial(len(right), fmean(gaps), bias, verdicts[0, 1])
