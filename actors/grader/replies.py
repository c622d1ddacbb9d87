"""From a verifier's reply to a Judgement."""

import re
from typing import Annotated

import msgspec

from turnward.actors.grader.prompts import Prompt
from turnward.actors.grader.scores import Grade, Token, VerifierReply, read_sampled, read_score
from turnward.protocol import codec
from turnward.protocol.actor_messages import Judge, Judgement
from turnward.protocol.conversation import Completion, Thought
from turnward.protocol.errors import TurnwardError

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
