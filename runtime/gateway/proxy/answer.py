"""From a relayed turn's events to a chat completion, whole or as chunks. Pure."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from turnward.actors.upstream.chunks import absorb
from turnward.protocol import codec
from turnward.protocol.chat import Opaque
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Delta, Discard, Ended, Hit, TurnEvent
from turnward.protocol.results import Usage
from turnward.runtime.gateway.proxy.request import Asked

MAX_HELD_CHARS = 256 * 2**20


@dataclass
class _Stream:
    """What one candidate's chunks add up to."""

    head: Opaque = field(default_factory=dict)
    choice: Opaque = field(default_factory=dict)
    message: Opaque = field(default_factory=dict)
    logprobs: Opaque = field(default_factory=dict)
    usage: Opaque | None = None


class Answer:
    def __init__(self, asked: Asked, model: str) -> None:
        self.flowing = False
        """The server has begun a reply that is passed on as it comes."""
        self._asked, self._held, self._introduced = asked, 0, False
        self._head = {"id": f"chatcmpl-{asked.command.turn}", "created": int(time.time()), "model": model}
        self._streams: defaultdict[int | None, _Stream] = defaultdict(_Stream)
        self._hit: Hit | None = None

    def take(self, event: TurnEvent) -> list[Opaque]:
        """The chunks that can go out now. Tool calls, the finish and the usage wait for the end."""
        if isinstance(event, Hit):
            self._hit = event
        elif isinstance(event, Discard):
            self._streams.pop(event.candidate, None)
        elif isinstance(event, Delta):
            chunks = (self._chunk(line, event.candidate) for line in event.text.split("\n") if line)
            return [chunk for chunk in chunks if chunk]
        return []

    def whole(self, ended: Ended) -> Opaque:
        stream = self._chosen(ended)
        message: Opaque = {"role": "assistant", "content": None if ended.tool_calls else ""}
        message |= {key: value for key, value in stream.message.items() if value is not None}
        if ended.tool_calls:
            message["tool_calls"] = ended.tool_calls
        choice = self._finish(stream, ended) | {"message": message, "logprobs": stream.logprobs or None}
        rest = {"usage": _usage(stream, ended.usage), "turnward": self._report(ended)}
        return self._head | stream.head | {"object": "chat.completion", "choices": [choice], **rest}

    def last_chunks(self, ended: Ended) -> list[Opaque]:
        stream = self._chosen(ended)
        head = self._head | stream.head | {"object": "chat.completion.chunk"}
        delta = ({} if self._introduced else {"role": "assistant"}) | stream.message
        if ended.tool_calls:
            calls = codec.validated(ended.tool_calls, list[Opaque])
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        said = {"index": 0, "delta": delta, "logprobs": stream.logprobs or None, "finish_reason": None}
        finish: Opaque = self._finish(stream, ended) | {"delta": {}}
        return [
            *([head | {"choices": [said]}] if delta else []),
            head | {"choices": [finish], "turnward": self._report(ended)},
            *([head | {"choices": [], "usage": _usage(stream, ended.usage)}] * self._asked.wants_usage),
        ]

    def _chunk(self, line: str, candidate: int | None) -> Opaque | None:
        try:
            chunk: Opaque = codec.decode(line, Opaque)
        except TurnwardError as error:
            raise TurnwardError("bad_response", f"The server sent an unreadable chunk: {error}") from None
        stream, live = self._streams[candidate], self._asked.relay.streamed and candidate is None
        self.flowing |= live
        usage, choices = chunk.pop("usage", None), chunk.pop("choices", None)
        stream.usage = usage or stream.usage
        stream.head |= {key: value for key, value in chunk.items() if value}
        if not choices:
            return chunk | {"choices": []} if live and not usage else None
        choice = choices[0]
        delta, logprobs = choice.pop("delta", None) or {}, choice.pop("logprobs", None)
        delta.pop("tool_calls", None)
        stream.choice |= choice
        if not live:
            self._held += len(line) if logprobs else sum(len(str(value)) for value in delta.values())
            if self._held > MAX_HELD_CHARS:
                raise TurnwardError("too_large", f"The replies are over {MAX_HELD_CHARS} characters.")
            absorb(stream.message, delta)
            absorb(stream.logprobs, logprobs or {})
            return None
        if not logprobs and not any(delta.values()):
            return None
        if not self._introduced:
            self._introduced, delta = True, delta | {"role": delta.get("role") or "assistant"}
        return chunk | {"choices": [choice | {"delta": delta, "logprobs": logprobs, "finish_reason": None}]}

    def _chosen(self, ended: Ended) -> _Stream:
        if self._asked.relay.streamed and None in self._streams:
            return self._streams[None]
        candidate = ended.verdict.index if ended.verdict else ended.hit.candidate if ended.hit else 0
        stream = self._streams.get(None) or self._streams[candidate or 0]
        if not (stream.message.get("content") or "").endswith(ended.text):  # It was mended, or replaced.
            stream.message["content"], stream.logprobs = ended.text, {}
        return stream

    def _finish(self, stream: _Stream, ended: Ended) -> Opaque:
        return stream.choice | {"index": 0, "finish_reason": ended.finish_reason or "length"}

    def _report(self, ended: Ended) -> Opaque:
        names = ("turn", "session", "outcome", "usage", "error", "loop_start", "verdict")
        report = {name: getattr(ended, name) for name in names} | {"hit": ended.hit or self._hit}
        return {name: value for name, value in report.items() if value is not None}


def _usage(stream: _Stream, total: Usage) -> Opaque:
    """The server's own account, if its one request was all there was."""
    if stream.usage and total.calls == 1:
        return stream.usage
    return {
        "prompt_tokens": total.input_tokens,
        "completion_tokens": total.output_tokens,
        "total_tokens": total.input_tokens + total.output_tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
    }
