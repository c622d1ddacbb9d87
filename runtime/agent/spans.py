"""Joins a user's OpenTelemetry spans to ours. It imports nothing that the program has not imported."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


def is_traced() -> bool:
    return "opentelemetry.trace" in sys.modules


def current_traceparent() -> str | None:
    """The `traceparent` of the span that the calling code is in."""
    if not is_traced():
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


@contextmanager
def inside_span(traceparent: str | None) -> Iterator[None]:
    """Spans that are made in this block are children of that one."""
    if not (traceparent and is_traced()):
        yield
        return
    from opentelemetry import context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    inside = TraceContextTextMapPropagator().extract({"traceparent": traceparent}, context.get_current())
    token = context.attach(inside)
    try:
        yield
    finally:
        context.detach(token)
