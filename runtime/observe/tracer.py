"""Whether to trace. With no endpoint, and no provider of the host's, OpenTelemetry is never imported."""

import logging
import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from turnward.protocol.records import Notice
from turnward.runtime.core.observers import Observers
from turnward.runtime.flows.live import LiveTurn

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def current_traceparent() -> str | None:
    """Of the span that the calling code is in."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def trace_turns(observers: Observers) -> None:
    """Through the host's provider if it has one, even one that it sets up later."""
    own = _own_provider() if any(map(os.environ.get, _ENDPOINTS)) else None

    def note(notice: Notice, live: LiveTurn | None) -> None:
        if live and live.ended and "opentelemetry.trace" in sys.modules:
            from turnward.runtime.observe import tracing

            if provider := tracing.hosts_provider() or own:
                tracing.export(provider, live)

    observers.add(note)


@cache
def _own_provider() -> "TracerProvider | None":
    try:
        from turnward.runtime.observe import tracing

        return tracing.own_provider()
    except ModuleNotFoundError as error:  # The variable may be meant for another part of the program.
        logging.getLogger("turnward").warning("tracing needs the extra `otel`: %s", error)
        return None
