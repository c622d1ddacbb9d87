"""How OpenAI-compatible servers differ, and the request body for each."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from msgspec.structs import replace

from turnward.protocol.chat import ChatRequest, Message, Opaque
from turnward.protocol.settings import DialectName, Route


@dataclass(frozen=True)
class Dialect:
    address: str | None = None
    """A pattern for the host and port that give this kind of server away."""
    output_limit: str = "max_tokens"
    grading: Opaque = field(default_factory=dict)
    """Sent with a request for logprobs."""
    no_thinking: Opaque = field(default_factory=dict)
    thinking_models: str = ""
    """If set, the only models that take `no_thinking`. They give no logprobs without it."""
    prefill: Opaque | None = None
    """What makes it continue a trailing assistant message. None if it cannot."""
    reasoning_back: str | None = "reasoning_content"
    """The field in which it wants the reasoning of earlier steps, when there are tools."""
    no_reasoning: str | None = None
    """Sent as `reasoning_content` for a reply that had none, if it insists on the field."""


_TEMPLATE_SWITCH = {"chat_template_kwargs": {"enable_thinking": False}}
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

DIALECTS: dict[DialectName, Dialect] = {
    "generic": Dialect(),
    "openai": Dialect(
        r"api\.openai\.com",
        output_limit="max_completion_tokens",
        no_thinking={"reasoning_effort": "none"},
        thinking_models=r"gpt-(5\.[456]|6-sol|6-luna|6\.1-terra)",
        reasoning_back=None,
    ),
    "deepseek": Dialect(
        r"api\.deepseek\.com", no_thinking={"thinking": {"type": "disabled"}}, no_reasoning=" "
    ),
    "vllm": Dialect(no_thinking=_TEMPLATE_SWITCH, prefill=_CONTINUE),
    "sglang": Dialect(r".*:30000", no_thinking=_TEMPLATE_SWITCH, prefill=_CONTINUE),
    "llamacpp": Dialect(no_thinking=_TEMPLATE_SWITCH, prefill={}),
    "ollama": Dialect(r".*:11434", no_thinking={"reasoning_effort": "none"}, reasoning_back=None),
    "openrouter": Dialect(
        r"openrouter\.ai",
        grading={"provider": {"require_parameters": True}},
        reasoning_back="reasoning_details",
    ),
}


def dialect_of(route: Route) -> Dialect:
    if route.dialect:
        return DIALECTS[route.dialect]
    address = urlsplit(route.base_url or "").netloc.lower()
    known = (d for d in DIALECTS.values() if d.address and re.fullmatch(d.address, address))
    return next(known, DIALECTS["generic"])


def body_of(request: ChatRequest) -> Opaque:
    dialect, model = dialect_of(request.route), request.route.model or ""
    body: Opaque = dict(request.relayed or {})
    if request.relayed is None:
        body["messages"] = [_with_reasoning(message, dialect, request) for message in request.messages]
    body["messages"] = [*body["messages"], *(_with_reasoning(m, dialect, request) for m in request.appended)]
    body |= {"model": model, "stream": True}
    body["stream_options"] = {**(body.get("stream_options") or {}), "include_usage": True}
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    if request.forbid_tool_calls and body.get("tools"):
        body["tool_choice"] = "none"
    if request.temperature is not None:
        body.setdefault("temperature", request.temperature)
    if request.max_output_tokens and not {"max_tokens", "max_completion_tokens"} & body.keys():
        body[dialect.output_limit] = request.max_output_tokens
    if request.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": request.top_logprobs, **dialect.grading}
    if dialect.thinking_models:
        if request.top_logprobs and re.match(dialect.thinking_models, model):
            body |= dialect.no_thinking
    elif request.brief:
        body |= dialect.no_thinking
    if request.prefill:
        body["messages"].append(Message("assistant", request.prefill))
        body |= dialect.prefill or {}
    return body


def _with_reasoning(message: Message, dialect: Dialect, request: ChatRequest) -> Message:
    keep = dialect.reasoning_back if request.tools or (request.relayed or {}).get("tools") else None
    if message.role == "assistant" and not message.reasoning_content:
        message = replace(message, reasoning_content=dialect.no_reasoning)
    unwanted = {"reasoning_content", "reasoning_details"} - {keep}
    return replace(message, **dict.fromkeys(unwanted))
