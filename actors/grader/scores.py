"""Reads a verifier's reply. A score is the expectation over the scale's letters, from the logprobs. Pure."""

import math
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Struct

from turnward.actors.grader.prompts import Prompt
from turnward.protocol import codec
from turnward.protocol.actor_messages import Judge, Judgement
from turnward.protocol.conversation import Completion, Thought
from turnward.protocol.errors import TurnwardError
from turnward.protocol.settings import Scale

LETTERS = "ABCDEFGHIJKLMNOPQRST"
VALUES: dict[Scale, Mapping[str, float]] = {
    "t_best": {letter: i / 19 for i, letter in enumerate(LETTERS)},
    "a_best": {letter: 1 - i / 19 for i, letter in enumerate(LETTERS)},
    "yes_no": {"YES": 1.0, "NO": 0.0},
}
MIN_MASS = 0.5
_SENTINEL = -9000.0
"""Servers mark a token that they did not measure with -9999."""
_PAD = r"[\s*_`]*+"
_ENDING = re.compile(r"(?:[\s*_`.]|<score\w*>[^<]{0,12}</score\w*>|<\|\w+\|>|</s>|<｜[^｜]+｜>)*")


class Alternative(Struct):
    """A token that the model could have written, as Chat Completions gives it."""

    token: str
    logprob: float | None


class Token(Alternative):
    """A token that it wrote."""

    top_logprobs: list[Alternative] | None = None


class Grade(NamedTuple):
    """One grade, from 0 to 1."""

    value: float
    mass: float | None
    """The probability on the scale, before renormalising. None if only the sampled grade is known."""
    one_hot: bool = False


class VerifierReply(NamedTuple):
    """What is read of the verifier's reply."""

    text: str
    tokens: list[Token]
    finish_reason: str
    prefill: str = ""
    suspect: bool = False
    """The graded text holds score tags of its own, so any tag in the reply may be a quotation."""


def read_score(reply: VerifierReply, tag: str | None, scale: Scale = "t_best") -> Grade:
    """The expectation of the grade in `tag`. With no `tag`, the whole reply is the grade."""
    if not reply.tokens:
        _check_finish(reply)
        raise TurnwardError("no_logprobs", "The verifier sent no logprobs.")
    values = VALUES[scale]
    text = "".join(token.token for token in reply.tokens)
    if scale == "yes_no" and not tag and text.strip()[:1].isalpha():
        at = len(text) - len(text.lstrip())  # The first word's alternatives count, whichever was drawn.
    else:
        at = _locate(reply, text, tag, scale).start(1)
    ends = accumulate(len(token.token) for token in reply.tokens)
    token, end = next((token, end) for token, end in zip(reply.tokens, ends, strict=True) if end > at)
    if not token.top_logprobs:
        raise TurnwardError("no_logprobs", "The verifier sent no alternatives for its grade.")
    options = list(token.top_logprobs)
    if all(option.token != token.token for option in options):
        options.append(token)
    fused = token.token[: at - (end - len(token.token))].strip()
    spelling = re.compile(rf"\s*+(?:{re.escape(fused)})?{_PAD}([A-Za-z]+)[\s*_`.,]*(?:</?.*)?", re.DOTALL)
    masses: dict[str, float] = {}
    for option in options:
        spelled = spelling.fullmatch(option.token)
        grade = spelled[1].upper() if spelled else ""
        if grade in values and option.logprob is not None and option.logprob > _SENTINEL:
            masses[grade] = masses.get(grade, 0.0) + math.exp(min(option.logprob, 0.0))
    total = sum(masses.values())
    if total < MIN_MASS:
        raise TurnwardError("low_mass", f"The verifier put only {total:.0%} of its probability on the scale.")
    value = sum(values[grade] * mass for grade, mass in masses.items()) / total
    return Grade(min(value, 1.0), min(total, 1.0), max(masses.values()) > 0.9999 * total)


def read_sampled(reply: VerifierReply, tag: str | None, scale: Scale = "t_best") -> Grade:
    """The grade as written, for servers and strategies with no logprobs."""
    grade = _locate(reply, reply.text.removeprefix(reply.prefill), tag, scale)[1]
    return Grade(VALUES[scale][grade.upper()], None)


def _check_finish(reply: VerifierReply, *, may_be_cut: bool = False) -> None:
    cut_as_meant = reply.finish_reason == "length" and (reply.prefill or may_be_cut)
    if reply.finish_reason != "stop" and not cut_as_meant:
        raise TurnwardError("truncated", f"The verifier's reply was cut short ({reply.finish_reason}).")


def _locate(reply: VerifierReply, text: str, tag: str | None, scale: Scale) -> re.Match[str]:
    """Find the verdict in `text`. Group 1 is the grade."""
    words = scale == "yes_no"
    # "I" and "A" may begin a sentence, so a bare letter counts only if the reply ends there.
    _check_finish(reply, may_be_cut=words and not tag)
    grade = "((?i:yes|no))" if words else "([A-Za-z])"
    start = text.rfind("</think>") + len("</think>") if "</think>" in text else 0
    found: re.Match[str] | None
    if reply.prefill or not tag:
        end = r"(?![A-Za-z])" if words else r"[*_`]*(?:[.,;:)]?\s*(?:\Z|<|\n)|[.,;:)]\s| \()"
        found = re.compile(_PAD + grade + end).match(text, start)
    else:
        complete = re.compile(rf"{re.escape(tag)}{_PAD}{grade}{_PAD}(?:</{re.escape(tag[1:])}|\Z)")
        every = list(complete.finditer(text, start))
        found = every[-1] if every else None
        if found and (len(every) > 1 or reply.suspect) and not _ENDING.fullmatch(text, found.end()):
            raise TurnwardError("ambiguous", f"A {tag} that does not end the reply may be a quotation.")
    if not found or found[1].upper() not in VALUES[scale]:
        raise TurnwardError("no_letter", f"The verifier's reply has no grade in {tag or 'it'}.")
    return found


MAX_REASON = 400
MAX_LOGPROB_TOKENS = 4_096
"""A score is at the end of its reply, so earlier tokens are not read."""
_TAIL = 4_000
_OBJECT = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\}[\s`.]*\Z')


class _Pick(msgspec.Struct):
    index: int
    confidence: Annotated[float, msgspec.Meta(ge=0, le=1)]
    reason: str = ""


def judgement_of(call: Judge, prompt: Prompt, completion: Completion) -> Judgement:
    """Read the verifier's reply. It raises if there is no grade in it that can be trusted."""
    if call.mode == "pick":
        return _picked(call, completion)
    # A reasoning parser can file the letter after a prefill under reasoning.
    text = completion.text or (completion.text_of(Thought) if prompt.prefill else "")
    reply = VerifierReply(text, _tokens(completion), completion.finish or "", prompt.prefill, prompt.suspect)
    scores = [_score(call, reply, tag) for tag in prompt.tags]
    gives_reasons = call.case.value.verifier.reasoning
    masses = [score.mass for score in scores if score.mass is not None]
    return Judgement(
        scores=[score.value for score in scores],
        reasons=[_reason(text, slot, len(scores)) if gives_reasons else "" for slot in range(len(scores))],
        masses=masses,
        one_hot=len([score for score in scores if score.one_hot]),
        sampled=call.mode != "duel" and len(masses) < len(scores),
    )


def _tokens(completion: Completion) -> list[Token]:
    try:
        return [codec.decode(raw, Token) for raw in completion.logprobs[-MAX_LOGPROB_TOKENS:]]
    except TurnwardError as error:
        raise TurnwardError("bad_response", f"The server sent unreadable logprobs: {error}") from None


def _score(call: Judge, reply: VerifierReply, tag: str | None) -> Grade:
    scale = call.case.value.verifier.scale
    if call.mode != "duel":
        try:
            return read_score(reply, tag, scale)
        except TurnwardError as error:
            if error.code not in ("no_logprobs", "no_letter"):  # Ollama can lose some tokens' logprobs.
                raise
    return read_sampled(reply, tag, scale)


def _reason(text: str, slot: int, slots: int) -> str:
    tail = text[-_TAIL:]
    label = "Reason" if slots == 1 else f"Reason {slot + 1}"
    if given := re.findall(rf"{label}\W{{0,3}}:[ *]*([^\n]+)", tail):
        return str(given[-1].partition("<score")[0].strip()[:MAX_REASON])
    prose = re.sub(r"<score\w*>[^<]*(</score\w*>)?", "", tail).strip()
    return re.split(r"(?<=[.!?。！？])\s+|\n+", prose)[-1].strip()[:MAX_REASON]


def _picked(call: Judge, completion: Completion) -> Judgement:
    """Only an object that ends the reply counts, and not one that a candidate wrote."""
    if completion.finish != "stop":
        raise TurnwardError("truncated", f"The verifier's reply was cut short ({completion.finish}).")
    found = _OBJECT.search(completion.text[-_TAIL:])
    written = found[0].rstrip("`. \t\r\n") if found else ""
    try:
        pick = msgspec.json.decode(written, type=_Pick, strict=False)
    except msgspec.DecodeError as error:
        raise TurnwardError(
            "no_choice", f"The verifier's reply does not end with its choice: {error}"
        ) from None
    if not 1 <= pick.index <= len(call.slots.value):
        raise TurnwardError(
            "no_choice", f"The verifier chose candidate {pick.index} of {len(call.slots.value)}."
        )
    if any(written in slot for slot in call.slots.value):
        raise TurnwardError("ambiguous", "The verifier's choice is a quotation from a candidate.")
    chosen = [number == pick.index for number in range(1, len(call.slots.value) + 1)]
    return Judgement(
        scores=[pick.confidence if it else None for it in chosen],
        reasons=[pick.reason[:MAX_REASON] if it else "" for it in chosen],
    )
