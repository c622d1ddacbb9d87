"""Every setting, with its default and its bounds. docs/settings.md says what each one does."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

MAX_STEPS = 1_000
VERIFIED = 0.8
"""The score from which an answer counts as verified, and a task as done."""
WRAP_UP = "You began to repeat yourself. Do not repeat anything. Finish your answer now, briefly."
SECRETS = {"api_key", "token", "broker_url", "headers"}

Count = Annotated[int, Meta(ge=1, le=2**31)]
Millis = Annotated[int, Meta(ge=1, le=2**31)]
Share = Annotated[float, Meta(gt=0, le=1)]
Chars = Annotated[int, Meta(ge=0, le=20_000)]
"""A length of text at which a rule fires. 0 turns the rule off."""
Temperature = Annotated[float, Meta(ge=0, le=2)]
Candidates = Annotated[int, Meta(ge=1, le=64)]
Evaluations = Annotated[int, Meta(ge=1, le=16)]
Pivots = Annotated[int, Meta(ge=1, le=64)]
Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
Key = Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
Price = Annotated[float, Meta(ge=0)]
HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z")]
HeaderValue = Annotated[str, Meta(pattern=r"^[!-~]([ -~]*[!-~])?\Z")]
Patch = dict[str, Any]
"""Some of a section's keys. `codec.patched` lays it over the section and validates the result."""

FormatName = Literal["chat", "messages", "responses"]
ApiName = Literal["chat", "messages", "responses", "client"]
EndingName = Literal["notice", "length"]
DialectName = Literal["generic", "openai", "deepseek", "vllm", "sglang", "llamacpp", "ollama", "openrouter"]
StrategyName = Literal["race", "round_robin", "pivot", "tournament", "score", "vote"]
ProfileName = Literal["default", "patient", "rice"]
Scale = Literal["t_best", "a_best", "yes_no"]
BuiltinName = Literal[
    "verify_answer", "verifier_select", "verifier_compare", "verifier_track", "verifier_criteria"
]
Names = Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=200)], ...], Meta(max_length=64)]
Marker = Annotated[str, Meta(min_length=1, max_length=200)]
Score = Annotated[float, Meta(ge=0, le=1)]
CriteriaSpec = str | dict[str, str] | list[str | dict[str, str]]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def __repr__(self) -> str:
        shown = (f"{key}={getattr(self, key)!r}" for key in self.__struct_fields__ if key not in SECRETS)
        return f"{type(self).__name__}({', '.join(shown)})"


def check_params(params: Mapping[str, Any]) -> None:
    if ours := params.keys() & {"model", "messages", "input", "tools", "stream", "stream_options", "n"}:
        raise ValueError(f"`params` cannot hold `{min(ours)}`, which turnward sets itself")


class Prices(Section, frozen=True, kw_only=True):
    """For a million tokens. Those read from a cache, or written to it, cost as input unless set."""

    input: Price = 0
    output: Price = 0
    cached: Price | None = None
    cache_write: Price | None = None


class Route(Section, frozen=True, kw_only=True):
    """A server, a model on it, and the key that was given for it."""

    base_url: str | None = None
    model: str | None = None
    api_key: Key | None = None
    api_key_env: str | None = None
    client_credentials: bool = False
    api: ApiName | None = None
    dialect: DialectName | None = None
    opens_thinking: bool = False
    params: dict[str, Any] = {}
    headers: dict[HeaderName, HeaderValue] = {}
    prices: Prices | None = None
    fallbacks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_params(self.params)
        if self.base_url is not None:
            if not re.fullmatch(r"https?://[^\s/]+\S*", self.base_url):
                raise ValueError("`base_url` must start with http:// or https://, and hold no spaces")
            parts = urlsplit(self.base_url)
            if parts.username is not None or parts.port == 0:
                raise ValueError("`base_url` takes a port from 1 up and no credentials: use `api_key`")


class Target(Section, frozen=True, kw_only=True):
    """A route with nothing left to fill in."""

    name: str = "default"
    base_url: str
    model: str
    api_key: str | None = None
    dialect: DialectName | None = None
    api: FormatName = "chat"
    opens_thinking: bool = False
    params: dict[str, Any] = {}
    headers: dict[str, str] = {}
    prices: Prices | None = None
    quirks: frozenset[str] = frozenset()
    """How this request must differ from the usual: see `formats.quirks`."""

    @property
    def secrets(self) -> list[str]:
        return [*filter(None, [self.api_key]), *secrets_in(self.headers)]


def secrets_in(headers: Mapping[str, str]) -> list[str]:
    """Without a scheme such as `Bearer`."""
    named = (value for name, value in headers.items() if re.search("key|auth|token|secret", name.lower()))
    return [value.rpartition(" ")[2] for value in named if value]


class GuardSettings(Section, frozen=True, kw_only=True):
    enabled: bool = True
    profile: ProfileName = "default"
    on_hit: Literal["cancel", "report", "retry"] = "cancel"
    cancel: bool = True
    alarm: bool = True
    sound: bool = True
    scope_default: Literal["all", "selected"] = "all"
    retries: Annotated[int, Meta(ge=1, le=8)] = 1
    nudge: str = WRAP_UP
    retry_penalty: Annotated[float, Meta(ge=0, le=2)] = 0.5
    budget: Chars | None = None
    tool_budget: Chars = 1_200
    code_factor: Annotated[int, Meta(ge=1, le=10)] = 3
    repeats: Annotated[int, Meta(ge=2, le=100)] = 5
    min_unit: Annotated[int, Meta(ge=1, le=8_192)] = 6
    max_unit: Annotated[int, Meta(ge=1, le=8_192)] = 1_024
    window: Annotated[int, Meta(ge=64, le=65_536)] = 8_192
    data_chars: Chars = 400
    phrases_enabled: bool = True
    phrases: Annotated[
        tuple[Annotated[str, Meta(min_length=2, max_length=1_024)], ...], Meta(max_length=100)
    ] = ()
    phrase_repeats: Annotated[int, Meta(ge=2, le=100)] = 5
    phrase_share: Share = 0.25
    numbered_lines: Annotated[int, Meta(ge=0, le=1_000)] = 12
    numbered_share: Share = 0.6
    density_lines: Annotated[int, Meta(ge=0, le=1_000)] = 8
    density_share: Share = 0.75
    flood_chars: Chars = 300
    long_unit: Chars = 16_384
    echo_chars: Chars = 380
    counter_chars: Chars = 760
    paraphrase_chars: Chars = 450
    salad_chars: Chars = 1_000
    reasoning_chars: Annotated[int, Meta(ge=0, le=2**31)] = 0

    def __post_init__(self) -> None:
        if self.min_unit > self.max_unit:
            raise ValueError("`min_unit` is larger than `max_unit`")
        if self.numbered_lines == 1:
            raise ValueError("`numbered_lines` is 0 (off) or at least 2")

    @property
    def action(self) -> Literal["cancel", "report", "retry"]:
        return self.on_hit if self.cancel else "report"


class VerifierSettings(Route, frozen=True, kw_only=True):
    scale: Scale = "t_best"
    form: Literal["pair", "single"] = "pair"
    reasoning: bool = True
    images: bool = True
    timeout_ms: Millis = 600_000
    max_output_tokens: Count | None = None
    concurrency: Annotated[int, Meta(ge=1, le=1_024)] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base_url and not self.model:
            raise ValueError("a verifier URL needs a verifier model: set TURNWARD_VERIFIER_MODEL")


class VerifySettings(Section, frozen=True, kw_only=True):
    """Best-of-N, and the defaults of `select`."""

    n: Candidates = 3
    strategy: StrategyName | None = None
    criteria: CriteriaSpec = "deep_think"
    context: str = ""
    n_evaluations: Evaluations | None = None
    pivots: Pivots | None = None
    seed: int = 0
    include_draft: bool = True
    generation: Literal["raw", "subagent"] = "raw"
    subagent_provider: str = "spawn"
    subagent_tools: bool = True
    straggler_grace: Annotated[float, Meta(ge=0, le=86_400)] | None = None
    answer_after: Marker | None = None
    accept: Score | None = None
    refine: bool = False
    checks: Names = ()
    models: Names = ()

    def __post_init__(self) -> None:
        if self.refine and self.strategy == "vote":
            raise ValueError("`refine` cannot go with `vote`, whose samples must be independent")

    @property
    def bar(self) -> float | None:
        """The score at which a candidate ends the draw."""
        return VERIFIED if self.refine and self.accept is None else self.accept

    @property
    def judged(self) -> bool:
        """Whether a verifier may be needed."""
        return bool(self.bar) or self.strategy != "vote"

    def model_for(self, candidate: int) -> str | None:
        """A cascade stays with its last model. Otherwise they take turns."""
        if not self.models:
            return None
        last = len(self.models) - 1
        return self.models[candidate % (last + 1) if self.bar is None else min(candidate, last)]


class TrackSettings(Section, frozen=True, kw_only=True):
    enabled: bool = False
    low: Share = 0.3
    patience: Steps = 5
    fall: Share = 0.3


class ProxySettings(Section, frozen=True, kw_only=True):
    ending: EndingName | None = None
    drop: tuple[str, ...] = ()


class Quota(Section, frozen=True, kw_only=True):
    """For each tenant."""

    turns: Count | None = None
    tokens: Annotated[int, Meta(ge=0)] | None = None
    cost: Price | None = None
    period_s: Count = 86_400


class Limits(Section, frozen=True, kw_only=True):
    turns: Count = 2_048
    requests: Count = 2_048
    retries: Annotated[int, Meta(ge=0, le=10)] = 2
    reply_chars: Count = 16 * 2**20
    unread_chars: Count = 256 * 2**10
    stall_ms: Millis = 60_000
    cached_judgements: Count = 10_000
    tool_result_chars: Count = 2**20
    history_chars: Count = 400_000
    history_bytes: Count = 256 * 2**20
    depth: Annotated[int, Meta(ge=0, le=8)] = 2
    hits: Count = 1_000
    sessions: Count = 4_096
    connections: Count = 2_048
    turns_per_connection: Count = 1_024
    message_bytes: Count = 16 * 2**20
    handshake_ms: Millis = 10_000
    heartbeat_ms: Millis = 15_000
    detach_ms: Millis = 60_000
    replay_bytes: Count = 4 * 2**20
    lag_ms: Millis = 1_000
    judgement_bytes: Count = 32 * 2**20
    drain_ms: Annotated[int, Meta(ge=0, le=2**31)] = 5_000


class Settings(Route, frozen=True, kw_only=True):
    temperature: Temperature | None = None
    max_output_tokens: Count | None = None
    timeout_ms: Millis | None = None
    idle_timeout_ms: Millis = 120_000
    first_delta_timeout_ms: Millis | None = None
    auto_verify: bool = False
    builtin_tools: tuple[BuiltinName, ...] = ()
    max_steps: Steps = 50
    tool_timeout_ms: Millis = 120_000
    checks: dict[str, Annotated[str, Meta(pattern=r"\S")]] = {}
    check_timeout_ms: Millis = 60_000
    check_variables: Names = ()
    approval_timeout_ms: Millis = 600_000
    output_retries: Annotated[int, Meta(ge=0, le=8)] = 2
    history: Literal["memory", "stored"] = "memory"
    history_ttl_s: Count = 30 * 86_400
    trace_text: bool = False
    home: str | None = None
    token: Key | None = None
    broker_url: Annotated[str, Meta(pattern=r"^(rediss?|unix)://\S+\Z")] | None = None
    broker_prefix: Key = "turnward"
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    guard: GuardSettings = field(default_factory=GuardSettings)
    verifier: VerifierSettings = field(default_factory=VerifierSettings)
    verify: VerifySettings = field(default_factory=VerifySettings)
    track: TrackSettings = field(default_factory=TrackSettings)
    proxy: ProxySettings = field(default_factory=ProxySettings)
    routes: dict[Annotated[str, Meta(min_length=1, max_length=200)], Route] = {}
    quota: Quota = field(default_factory=Quota)
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        super().__post_init__()
        for route in (self, self.verifier, *self.routes.values()):
            if unknown := set(route.fallbacks) - self.routes.keys():
                raise ValueError(f"`fallbacks` names {min(unknown)!r}, which is not under `routes`")
