"""The keyword arguments of the Python API. A test keeps them equal to the commands and the settings."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from turnward.actors.upstream.pool import Transport
from turnward.protocol.message import Message
from turnward.protocol.settings import (
    ApiName,
    BuiltinName,
    DialectName,
    EndingName,
    ProfileName,
    Route,
    Scale,
    StrategyName,
)
from turnward.runtime.agent.candidates import Provider

CriteriaOption = str | PathLike[str] | Mapping[str, str] | Sequence[str | Mapping[str, str]]


class GuardOptions(TypedDict, total=False):
    enabled: bool
    profile: ProfileName
    on_hit: Literal["cancel", "report", "retry"]
    cancel: bool
    alarm: bool
    sound: bool
    scope_default: Literal["all", "selected"]
    retries: int
    nudge: str
    retry_penalty: float
    budget: int | None
    tool_budget: int
    code_factor: int
    repeats: int
    min_unit: int
    max_unit: int
    window: int
    data_chars: int
    phrases_enabled: bool
    phrases: Sequence[str]
    phrase_repeats: int
    phrase_share: float
    numbered_lines: int
    numbered_share: float
    density_lines: int
    density_share: float
    flood_chars: int
    long_unit: int
    echo_chars: int
    counter_chars: int
    paraphrase_chars: int
    salad_chars: int
    reasoning_chars: int


class _Choosing(TypedDict, total=False):
    strategy: StrategyName | None
    criteria: CriteriaOption | None
    context: str | None
    n_evaluations: int | None
    pivots: int | None
    seed: int | None
    answer_after: str | Callable[[str], object] | None
    checks: Sequence[str | Callable[[str], object]] | None


class _Drawing(_Choosing, total=False):
    include_draft: bool
    generation: Literal["raw", "subagent"]
    subagent_provider: str
    subagent_tools: bool
    straggler_grace: float | None
    accept: float | None
    refine: bool
    models: Sequence[str]


class BestOfOptions(_Drawing, total=False):
    n: int


class StopLossOptions(TypedDict, total=False):
    enabled: bool
    low: float
    patience: int
    fall: float


class _Requesting(TypedDict, total=False):
    model: str | None
    timeout_ms: int | None
    max_output_tokens: int | None


class _Opening(_Requesting, total=False):
    turn: str
    session: str | None
    route: Route | None
    deadline_ms: int | None
    max_calls: int | None
    max_tokens: int | None
    dry_run: bool
    detach: bool
    replaces: str | None
    tags: Mapping[str, str]
    traceparent: str | None


class _Acting(TypedDict, total=False):
    temperature: float | None
    auto_verify: bool | None
    builtin_tools: Sequence[BuiltinName] | None
    max_steps: int | None
    tool_timeout_ms: int | None


class _Asking(_Opening, _Acting, total=False):
    messages: Sequence[Message | Mapping[str, Any]] | None
    message: str | Message | Mapping[str, Any] | None
    system: str | None
    params: Mapping[str, Any]
    preset: Literal["deep_verifier"] | None
    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    approve: Sequence[str | Callable[..., Any]]
    output: object
    """A type, or a JSON Schema."""
    guard: GuardOptions | bool | None
    track: StopLossOptions | bool | None


class TurnOptions(_Asking, total=False):
    verify: BestOfOptions | bool | None


class VerifyOptions(_Asking, _Drawing, total=False):
    pass


class SelectOptions(_Opening, _Choosing, total=False):
    engine: Literal["turnward", "official"]


class _Assessing(_Opening, total=False):
    context: str | None
    n_evaluations: int | None
    engine: Literal["turnward", "official"]


class CompareOptions(_Assessing, total=False):
    criteria: CriteriaOption | None


class TrackOptions(_Assessing, total=False):
    checkpoint_steps: Sequence[int] | None
    online: bool


class TrackingOptions(TrackOptions, total=False):
    steps: Sequence[str]


class CriteriaOptions(_Opening, total=False):
    template: bool


class PriceOptions(TypedDict, total=False):
    input: float
    output: float
    cached: float
    cache_write: float


class RouteOptions(TypedDict, total=False):
    base_url: str | None
    model: str | None
    api_key: str | None
    api_key_env: str | None
    client_credentials: bool
    api: ApiName | None
    dialect: DialectName | None
    opens_thinking: bool
    params: Mapping[str, Any]
    headers: Mapping[str, str]
    prices: PriceOptions | None
    fallbacks: Sequence[str]


class _Serving(RouteOptions, _Requesting, total=False):
    pass


class ProxyOptions(TypedDict, total=False):
    ending: EndingName | None
    drop: Sequence[str]


class VerifierOptions(_Serving, total=False):
    scale: Scale
    form: Literal["pair", "single"]
    reasoning: bool
    images: bool
    concurrency: int


class QuotaOptions(TypedDict, total=False):
    turns: int | None
    tokens: int | None
    cost: float | None
    period_s: int


class LimitOptions(TypedDict, total=False):
    turns: int
    requests: int
    retries: int
    reply_chars: int
    unread_chars: int
    stall_ms: int
    cached_judgements: int
    tool_result_chars: int
    history_chars: int
    history_bytes: int
    depth: int
    hits: int
    sessions: int
    connections: int
    turns_per_connection: int
    message_bytes: int
    handshake_ms: int
    heartbeat_ms: int
    detach_ms: int
    replay_bytes: int
    lag_ms: int
    judgement_bytes: int
    drain_ms: int


class SettingOptions(_Serving, _Acting, total=False):
    idle_timeout_ms: int | None
    first_delta_timeout_ms: int | None
    proxy: ProxyOptions
    routes: Mapping[str, RouteOptions]
    checks: Mapping[str, str]
    check_timeout_ms: int
    check_variables: Sequence[str]
    approval_timeout_ms: int
    output_retries: int
    history: Literal["memory", "stored"]
    history_ttl_s: int
    trace_text: bool
    quota: QuotaOptions
    home: str | PathLike[str] | None
    token: str | None
    broker_url: str | None
    broker_prefix: str
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    guard: GuardOptions | None
    verifier: VerifierOptions
    verify: BestOfOptions | None
    track: StopLossOptions | None
    limits: LimitOptions


class RuntimeOptions(SettingOptions, total=False):
    transport: Transport | None
    """Replaces the network, for tests: see `turnward.testing`."""
    providers: Mapping[str, Provider] | None
    """Sub-agent providers, by name."""
