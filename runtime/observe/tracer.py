"""Whether to trace. With no endpoint, and no provider of the host's, OpenTelemetry is never imported."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING

from turnward.actors.upstream.pool import Transport
from turnward.protocol.records import Notice, Span, TurnSummary
from turnward.protocol.settings import Settings
from turnward.runtime.agent.spans import is_traced
from turnward.runtime.agent.subagents import Provider
from turnward.runtime.cluster.hub import HubClient
from turnward.runtime.core.node import Node, open_node
from turnward.runtime.flows.live import LiveTurn

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from turnward.runtime.observe.tracing import TurnTrace

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@asynccontextmanager
async def open_traced_node(
    settings: Settings,
    transport: Transport | None = None,
    providers: Mapping[str, Provider] | None = None,
    hub: HubClient | None = None,
) -> AsyncIterator[Node]:
    """A node whose turns are traced, through the host's provider even if that is set up later."""
    own = _own_provider() if _is_wanted() else None

    traces: dict[str, TurnTrace] = {}
    """Of the running turns that have called a tool."""

    def trace_of(turn: str) -> "TurnTrace | None":
        if turn not in traces and is_traced():
            from turnward.runtime.observe import tracing

            if provider := tracing.hosts_provider() or own:
                traces[turn] = tracing.TurnTrace(provider)
        return traces.get(turn)

    def traceparent_of(live: LiveTurn, span: Span) -> str | None:
        trace = trace_of(live.id)
        return trace.traceparent_of(live.summary(), span) if trace else None

    def note(notice: Notice, summary: TurnSummary | None) -> None:
        if summary and trace_of(summary.id):
            traces.pop(summary.id).finish(summary)

    async with open_node(settings, transport, providers, hub) as node:
        node.admin.observers.add(note)
        node.admin.observers.tracer = traceparent_of
        yield node


def _is_wanted() -> bool:
    """An endpoint may be there only for metrics and logs. OTLP is the one exporter that we set up."""
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or "otlp").lower().split(",")
    return "otlp" in map(str.strip, exporters) and any(map(os.environ.get, _ENDPOINTS))


@cache
def _own_provider() -> "TracerProvider | None":
    try:
        from turnward.runtime.observe import tracing

        return tracing.own_provider()
    except ModuleNotFoundError as error:  # The variable may be meant for another part of the program.
        logging.getLogger("turnward").warning("tracing needs the extra `otel`: %s", error)
        return None
