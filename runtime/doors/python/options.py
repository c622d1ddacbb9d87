"""The keyword arguments of the Python API. docs/reference.md says what each one does.

This file is written by `python -m tools.generate`, from `protocol/settings.py` and `protocol/commands.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from turnward.actors.upstream.pool import Transport
from turnward.protocol.message import Message
from turnward.protocol.settings import Route
from turnward.runtime.agent.subagents import Provider


class PriceOptions(TypedDict, total=False):
    """What a million tokens of one route's model cost, in `currency`. They give `usage.cost`."""

    input: float
    output: float
    cached: float | None
    cache_write: float | None


class RouteOptions(TypedDict, total=False):
    """A server, a model on it, and the key that was given for it."""

    base_url: str | None
    model: str | None
    api_key: str | None
    api_key_env: str | None
    client_credentials: bool
    api: Literal["chat", "client", "messages", "responses"] | None
    dialect: (
        Literal["deepseek", "generic", "llamacpp", "ollama", "openai", "openrouter", "sglang", "vllm"] | None
    )
    opens_thinking: bool
    params: Mapping[str, Any]
    headers: Mapping[str, str]
    prices: PriceOptions | None
    fallbacks: Sequence[str]


class GuardOptions(TypedDict, total=False):
    """How loops are found, and what is done about one."""

    enabled: bool
    profile: Literal["agent", "default", "patient", "rice"]
    on_hit: Literal["cancel", "report", "retry"]
    cancel: bool
    alarm: bool
    sound: bool
    scope_default: Literal["all", "selected"]
    retries: int
    nudge: str
    retry_penalty: float
    budget: int | None
    extra_budget: int
    tool_budget: int
    code_factor: int
    repeats: int
    wait_steps: int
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


class VerifierOptions(RouteOptions, total=False):
    """The model that grades. By default it is the one that answers. With `base_url`, give a `model`."""

    scale: Literal["a_best", "t_best", "yes_no"]
    form: Literal["pair", "single"]
    reasoning: bool
    images: bool
    timeout_ms: int
    max_output_tokens: int | None
    concurrency: int
    run_chars: int


class BestOfOptions(TypedDict, total=False):
    """Best-of-N, and the defaults of `select`."""

    n: int
    strategy: Literal["pivot", "race", "round_robin", "score", "tournament", "vote"] | None
    criteria: PathLike[str] | str | Mapping[str, str] | Sequence[str | Mapping[str, str]] | None
    context: str | None
    n_evaluations: int | None
    pivots: int | None
    seed: int | None
    include_draft: bool
    generation: Literal["raw", "subagent"]
    subagent_provider: str
    subagent_tools: bool
    straggler_grace: float | None
    answer: Literal["auto", "choice", "code", "json", "math", "number", "text"] | None
    answer_after: Callable[[str], object] | str | None
    accept: float | None
    refine: bool
    checks: Sequence[str | Callable[[str], object]] | None
    models: Sequence[str]


class StopLossOptions(TypedDict, total=False):
    """When tracking advises stopping, and whether an agent's turn is then ended (the stop-loss)."""

    enabled: bool
    low: float
    patience: int
    fall: float


class ProxyOptions(TypedDict, total=False):
    """How the proxy treats its clients."""

    ending: Literal["length", "notice"] | None
    drop: Sequence[str]


class QuotaOptions(TypedDict, total=False):
    """What each tenant may use. A token may carry its own."""

    turns: int | None
    tokens: int | None
    cost: float | None
    period_s: int
    sessions: int | None
    history_bytes: int | None


class LimitOptions(TypedDict, total=False):
    """The bounds of one process, and what happens past each."""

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
    history_file_bytes: int
    depth: int
    hits: int
    sessions: int
    remembered_steps: int
    connections: int
    turns_per_connection: int
    message_bytes: int
    proxy_bytes: int | None
    handshake_ms: int
    heartbeat_ms: int
    detach_ms: int
    replay_bytes: int
    lag_ms: int
    judgement_bytes: int
    drain_ms: int
    grace_ms: int


class CheckOptions(TypedDict, total=False):
    """A check that runs in a new folder for each candidate, so that several can run at once."""

    command: str
    input: Literal["code", "text"]
    file: str | None
    copy: Sequence[str]


class SettingOptions(RouteOptions, total=False):
    """All the settings. The keys of a route are here too, and give the top-level server."""

    temperature: float | None
    max_output_tokens: int | None
    timeout_ms: int | None
    idle_timeout_ms: int | None
    first_delta_timeout_ms: int | None
    auto_verify: bool | None
    builtin_tools: (
        Sequence[
            Literal[
                "verifier_compare", "verifier_criteria", "verifier_select", "verifier_track", "verify_answer"
            ]
        ]
        | None
    )
    max_steps: int | None
    tool_timeout_ms: int | None
    checks: Mapping[str, str | CheckOptions]
    check_timeout_ms: int
    check_variables: Sequence[str]
    approval_timeout_ms: int
    output_retries: int
    history: Literal["memory", "stored"]
    history_ttl_s: int
    currency: str
    price_table: bool
    notify: str | None
    notify_timeout_ms: int
    records_ttl_s: int
    trace_text: bool
    home: PathLike[str] | str | None
    token: str | None
    broker_url: str | None
    broker_prefix: str
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    guard: GuardOptions | None
    verifier: VerifierOptions
    verify: BestOfOptions | None
    track: StopLossOptions | None
    proxy: ProxyOptions
    routes: Mapping[str, RouteOptions]
    presets: Mapping[str, Mapping[str, Any]]
    quota: QuotaOptions
    limits: LimitOptions


class RuntimeOptions(SettingOptions, total=False):
    """The settings, and the sub-agent `providers` by name. A `transport` replaces the network, for tests."""

    transport: Transport | None
    providers: Mapping[str, Provider] | None


class _Opening(TypedDict, total=False):
    """What every call that opens a turn takes."""

    turn: str
    session: str | None
    tenant: str | None
    model: str | None
    timeout_ms: int | None
    max_output_tokens: int | None
    deadline_ms: int | None
    max_calls: int | None
    max_tokens: int | None
    dry_run: bool
    detach: bool
    replaces: str | None
    tags: Mapping[str, str]
    tenant_quota: Mapping[str, Any]
    traceparent: str | None
    route: Route | None


class _Asking(_Opening, total=False):
    """What `turn` and `verify` share."""

    guard: GuardOptions | bool | None
    temperature: float | None
    auto_verify: bool | None
    builtin_tools: (
        Sequence[
            Literal[
                "verifier_compare", "verifier_criteria", "verifier_select", "verifier_track", "verify_answer"
            ]
        ]
        | None
    )
    max_steps: int | None
    tool_timeout_ms: int | None
    messages: Sequence[Message | Mapping[str, Any]] | None
    message: str | Message | Mapping[str, Any] | None
    system: str | None
    preset: str | None
    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    approve: Sequence[str | Callable[..., Any]]
    check_output: bool
    track: StopLossOptions | bool | None
    params: Mapping[str, Any]


class TurnOptions(_Asking, total=False):
    """The options of `turn`."""

    verify: BestOfOptions | bool | None


class VerifyOptions(_Asking, total=False):
    """The options of `verify`: a turn's, and the keys of best-of-N."""

    strategy: Literal["pivot", "race", "round_robin", "score", "tournament", "vote"] | None
    criteria: PathLike[str] | str | Mapping[str, str] | Sequence[str | Mapping[str, str]] | None
    context: str | None
    n_evaluations: int | None
    pivots: int | None
    seed: int | None
    include_draft: bool
    generation: Literal["raw", "subagent"]
    subagent_provider: str
    subagent_tools: bool
    straggler_grace: float | None
    answer: Literal["auto", "choice", "code", "json", "math", "number", "text"] | None
    answer_after: Callable[[str], object] | str | None
    accept: float | None
    refine: bool
    checks: Sequence[str | Callable[[str], object]] | None
    models: Sequence[str]


class SelectOptions(_Opening, total=False):
    """The options of `select`."""

    context: str | None
    n_evaluations: int | None
    engine: Literal["official", "turnward"]
    criteria: PathLike[str] | str | Mapping[str, str] | Sequence[str | Mapping[str, str]] | None
    strategy: Literal["pivot", "race", "round_robin", "score", "tournament", "vote"] | None
    pivots: int | None
    seed: int | None
    answer: Literal["auto", "choice", "code", "json", "math", "number", "text"] | None
    answer_after: Callable[[str], object] | str | None
    checks: Sequence[str | Callable[[str], object]] | None


class CompareOptions(_Opening, total=False):
    """The options of `compare`."""

    context: str | None
    n_evaluations: int | None
    engine: Literal["official", "turnward"]
    criteria: PathLike[str] | str | Mapping[str, str] | Sequence[str | Mapping[str, str]] | None


class TrackOptions(_Opening, total=False):
    """The options of `track`."""

    context: str | None
    n_evaluations: int | None
    engine: Literal["official", "turnward"]
    checkpoint_steps: Sequence[int] | None
    online: bool


class CriteriaOptions(_Opening, total=False):
    """The options of `criteria`."""

    template: bool


class ResumeOptions(TypedDict, total=False):
    """The options of `resume`."""

    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    tenant: str | None


class TrackingOptions(TrackOptions, total=False):
    """The options of `tracking`."""

    steps: Sequence[str]
