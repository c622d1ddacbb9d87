"""How a proxied reply ends, when it was turnward that ended it."""

import re

from cachetools import TTLCache

from turnward.actors.guard.watch import Watch
from turnward.protocol.codec import drop_none
from turnward.protocol.conversation import Completion
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Ended, Hit
from turnward.protocol.formats import FORMATS
from turnward.protocol.formats.base import NOTICE_MARK, Closing
from turnward.protocol.settings import GuardSettings
from turnward.protocol.tenancy import SessionKey
from turnward.runtime.doors.proxy.intake import Intake
from turnward.runtime.flows.answer import no_summary
from turnward.runtime.flows.live import LiveTurn

CONTINUED_WITHIN_SECONDS = 600
_TAIL = 200
_FENCE = re.compile(r"^[ \t]*(`{3,}|~{3,})([^`\n]*)$", re.MULTILINE)
_STREAMS = {"answer": "the answer", "reasoning": "the model's reasoning", "tool": "a tool call"}
_OTHER_RULES = {
    "tool_cycle": "stopped this agent: the same steps kept giving the same results. Tell it what to change.",
    "same_result": "stopped this agent: whatever it tried gave the same result. Tell it what to change.",
    "repeated_call": "cut this reply: it made one tool call many times. None of its calls was run.",
    "salad": "cut this reply: it ran on without ending a sentence.",
    "reasoning_chars": "cut this reply: its reasoning passed guard.reasoning_chars.",
}
_TRANSLATABLE = (None, "stop", "tool_calls", "length", "content_filter")


class Endings:
    """Decides whether a reply that we cut ends as a token limit or with a notice."""

    def __init__(self, sessions: int) -> None:
        self._cut: TTLCache[SessionKey, str] = TTLCache(sessions, CONTINUED_WITHIN_SECONDS)
        """By session, the end of the text that last ended as a token limit."""

    def closing(self, intake: Intake, live: LiveTurn, last_hit: Hit | None) -> Closing:
        """How the reply ends.

        Raises for a turn that failed, or was stopped in a way that only an error can tell.
        """
        ended = live.ended
        stop = live.turn.stopped
        reply = live.reply or Completion()
        assert ended and stop
        report = drop_none(
            turn=live.command.turn,
            session=live.command.session,
            outcome=ended.outcome,
            usage=ended.usage,
            route=ended.route,
            warnings=ended.warnings or None,
            error=ended.error,
            loop_start=ended.loop_start,
            verdict=ended.verdict,
            hit=ended.hit or last_hit,
        )
        if intake.is_for_a_summary and ended.outcome not in ("completed", "failed"):
            raise no_summary(f"turnward {_why(ended)}")
        if ended.outcome == "completed" or ended.verdict:
            if reply.origin != intake.original.format and reply.finish not in _TRANSLATABLE:
                reply.checked()
            return Closing(reply, ended.usage, report)
        # The stop has the server's own words, but a turn can also fail as it ends.
        own_error = stop.error if ended.error and stop.code == ended.error.code else ended.error
        cause = own_error or Failure("cancelled", "The turn was stopped.")
        shortened = ended.outcome in ("guarded", "over_budget")
        tellable = intake.ending == "notice" or intake.original.format != "chat"
        if not (shortened or (tellable and cause.code in ("cancelled", "deadline"))):
            raise TurnwardError.of(cause)
        reply.abandon()
        may_end_as_a_limit = shortened or intake.ending == "notice"
        if may_end_as_a_limit and self._ends_as_a_limit(intake, reply.text, live.settings.guard):
            return Closing(reply, ended.usage, report)
        gap = "\n\n" if reply.text else ""
        return Closing(reply, ended.usage, report, f"{gap}{NOTICE_MARK}{_why(ended)}]")

    def _ends_as_a_limit(self, intake: Intake, text: str, guard: GuardSettings) -> bool:
        original = intake.original
        session = intake.session
        half_an_answer = in_a_fence(text) or (bool(text) and FORMATS[original.format].structured(original))
        if intake.ending == "notice" and not half_an_answer:
            return False
        if self._continues_a_cut(intake.last_reply, session, guard):
            return False
        self._cut[session] = text.rstrip()[-_TAIL:]
        return True

    def _continues_a_cut(self, reply: str | None, session: SessionKey, guard: GuardSettings) -> bool:
        """Another process may have made that cut, so a reply that ends in a loop counts too."""
        if reply is None:
            return False
        tail = self._cut.get(session)
        text = reply.rstrip()
        if tail is not None and text.endswith(tail) and bool(tail) == bool(text):
            return True
        watch = Watch(guard, "answer")
        return bool(watch.feed(reply) or watch.finish())


def in_a_fence(text: str) -> bool:
    opening = ""
    for marks, rest in _FENCE.findall(text):
        if not opening:
            opening = marks
        elif marks.startswith(opening) and not rest.strip():
            opening = ""
    return bool(opening)


def _why(ended: Ended) -> str:
    """The notice's one line. It quotes nothing, because a model would take that up again."""
    if ended.hit:
        what = _STREAMS[ended.hit.stream]
        if ended.hit.rule in _OTHER_RULES:
            return _OTHER_RULES[ended.hit.rule]
        return f"cut this reply: {what} began to repeat itself (rule: {ended.hit.rule})."
    if ended.error:
        return f"stopped this reply. {' '.join(ended.error.message.split())}"
    return "stopped this reply, as an operator asked."
