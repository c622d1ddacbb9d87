"""A score is the expectation over the scale's letters, read from the logprobs at the verdict."""

import math
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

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
