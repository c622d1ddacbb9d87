"""What a turn did, and when. Traces and the monitor both read it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from turnward.protocol.errors import TurnwardError
from turnward.protocol.records import Span, SpanKind

MAX_SPANS = 1_000
"""Later ones are only counted."""


class Timeline:
    """A place in the tree of a turn's spans."""

    def __init__(self, span: Span, spans: list[Span]) -> None:
        self.span = span
        self.spans = spans

    @classmethod
    def begin(cls, name: str) -> "Timeline":
        root = Span("turn", name, time.time(), 0)
        return cls(root, [root])

    def open(self, kind: SpanKind, name: str) -> "Timeline":
        span = Span(kind, name, time.time(), len(self.spans), self.span.id)
        root = self.spans[0]
        if len(self.spans) < MAX_SPANS:
            self.spans.append(span)
        else:
            root.unlisted += 1
        return Timeline(span, self.spans)

    def close(self, error: str | None = None) -> None:
        self.span.end = time.time()
        self.span.error = error or self.span.error

    @contextmanager
    def during(self, kind: SpanKind, name: str) -> Iterator["Timeline"]:
        inner = self.open(kind, name)
        try:
            yield inner
        except TurnwardError as error:
            inner.close(error.code)
            raise
        except BaseException as error:
            inner.close(type(error).__name__ if isinstance(error, Exception) else "cancelled")
            raise
        inner.close()
