"""Each turn as an OpenTelemetry trace, by the GenAI conventions. It is imported only if wanted."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from turnward.protocol.codec import drop_none
from turnward.protocol.message import Message, Opaque
from turnward.protocol.records import Span, TurnSummary
from turnward.runtime.agent.functions import as_text

_OPERATIONS = {"turn": "invoke_agent", "attempt": "chat", "tool": "execute_tool"}
_NAMES = {"attempt": "gen_ai.request.model", "tool": "gen_ai.tool.name"}
"""By the kind of a span, the attribute that holds its name."""
_NOT_ERRORS = ("cancelled", "settled", "replaced")


def own_provider() -> "trace.TracerProvider":
    """Set up by the standard `OTEL_*` variables. It sends from a thread, and flushes at exit."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    named = Resource.create().attributes["service.name"]
    ours = {"service.name": "turnward"} if str(named).startswith("unknown_service") else {}
    provider = TracerProvider(resource=Resource.create(ours))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def hosts_provider() -> "trace.TracerProvider | None":
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


class TurnTrace:
    """One turn's spans. They are made when it ends, but for those that a tool's own spans go inside."""

    def __init__(self, provider: "trace.TracerProvider") -> None:
        self._tracer = provider.get_tracer("turnward")
        self._begun: dict[int, trace.Span] = {}

    def traceparent_of(self, summary: TurnSummary, span: Span) -> str | None:
        carrier: dict[str, str] = {}
        inside = trace.set_span_in_context(self._begin(summary, span), Context())
        TraceContextTextMapPropagator().inject(carrier, inside)
        return carrier.get("traceparent")

    def finish(self, summary: TurnSummary) -> None:
        spans = summary.spans
        for span in spans:
            if span.kind == "hit":
                facts = {"turnward.rule": span.name, **_facts(span)}
                self._begun[span.parent or 0].add_event("turnward.hit", facts, _nanos(span.start))
                continue
            if span.id in self._begun:
                self._begun[span.id].set_attributes(_all_attributes(summary, span))
            made = self._begin(summary, span)
            if span.error and span.error not in _NOT_ERRORS:
                made.set_attribute("error.type", span.error)
                made.set_status(trace.StatusCode.ERROR, span.error)
        for span in reversed(spans):
            if span.id in self._begun:
                self._begun[span.id].end(_nanos(span.end or spans[0].end or span.start))

    def _begin(self, summary: TurnSummary, span: Span) -> trace.Span:
        """Start it, and the spans that it is inside, unless that has been done."""
        if span.id in self._begun:
            return self._begun[span.id]
        if span.parent is None:
            carrier = {"traceparent": summary.traceparent or ""}
            parent = TraceContextTextMapPropagator().extract(carrier, Context())
        else:
            parent = trace.set_span_in_context(self._begin(summary, summary.spans[span.parent]), Context())
        self._begun[span.id] = self._tracer.start_span(
            f"{_OPERATIONS.get(span.kind, span.kind)} {'turnward' if span.kind == 'turn' else span.name}",
            parent,
            trace.SpanKind.CLIENT if span.kind == "attempt" else trace.SpanKind.INTERNAL,
            _all_attributes(summary, span),
            start_time=_nanos(span.start),
        )
        return self._begun[span.id]


def _all_attributes(summary: TurnSummary, span: Span) -> Opaque:
    return _attributes(span) | (_of_the_turn(summary) if span.kind == "turn" else {})


def _attributes(span: Span) -> Opaque:
    named = _NAMES.get(span.kind, f"turnward.{span.kind}")
    attributes = {named: span.name, "gen_ai.operation.name": _OPERATIONS.get(span.kind), **_facts(span)}
    if span.kind == "attempt":
        attributes["gen_ai.provider.name"] = "anthropic" if span.facts["api"] == "messages" else "openai"
        if "finish" in span.facts:
            attributes["gen_ai.response.finish_reasons"] = [span.facts["finish"]]
    if span.spend:
        attributes["gen_ai.usage.input_tokens"] = span.spend.input_tokens
        attributes["gen_ai.usage.output_tokens"] = span.spend.output_tokens
        attributes["turnward.cost"] = span.spend.cost
    return drop_none(**attributes)


def _of_the_turn(summary: TurnSummary) -> Opaque:
    session, turn = summary.key
    attributes: Opaque = {f"turnward.tag.{name}": value for name, value in summary.tags.items()}
    attributes |= {
        "gen_ai.conversation.id": session.name,
        "gen_ai.agent.name": "turnward",
        "turnward.tenant": session.tenant,
        "turnward.turn.name": turn,
        "turnward.outcome": summary.outcome,
    }
    if summary.conversation:
        attributes["gen_ai.input.messages"] = _as_parts(summary.conversation[:-1])
        attributes["gen_ai.output.messages"] = _as_parts(summary.conversation[-1:])
    return drop_none(**attributes)


def _as_parts(messages: list[Message]) -> str:
    return as_text([{"role": message.role, "parts": _parts_of(message)} for message in messages])


def _parts_of(message: Message) -> list[Opaque]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}]
    parts: list[Opaque] = [{"type": "text", "content": message.text}] if message.text else []
    for call in message.tool_calls or ():
        function = call.function
        parts.append(
            {"type": "tool_call", "id": call.id, "name": function.name, "arguments": function.arguments}
        )
    return parts


def _facts(span: Span) -> Mapping[str, Any]:
    return {f"turnward.{name}": value for name, value in span.facts.items()}


def _nanos(seconds: float) -> int:
    return int(seconds * 1e9)
