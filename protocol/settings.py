"""Every setting, declared once: its type, its bounds, its default, and under it what it does.

`options.py` explains the marks such as `PER_TURN`. After a change here, run `python -m tools.generate`.
"""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

from turnward.protocol.options import AS_FLAG, AT_RUN_TIME, PER_TURN, TO_PROXY, TO_SELECT, TO_VERIFY_ANSWER

MAX_STEPS = 1_000
MESSAGE_BYTES = 16 * 2**20
VENDORS_BYTES = 512 * 2**20
VERIFIED = 0.8
"""The score from which an answer counts as verified, and a task as done."""
WRAP_UP = "You began to repeat yourself. Do not repeat anything. Finish your answer now, briefly."
SECRETS = {"api_key", "token", "broker_url", "headers", "notify"}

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
AnswerKind = Literal["auto", "number", "math", "choice", "json", "code", "text"]
ProfileName = Literal["default", "patient", "agent", "rice"]
Scale = Literal["t_best", "a_best", "yes_no"]
BuiltinName = Literal[
    "verify_answer", "verifier_select", "verifier_compare", "verifier_track", "verifier_criteria"
]
Names = Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=200)], ...], Meta(max_length=64)]
Marker = Annotated[str, Meta(min_length=1, max_length=200)]
ShellCommand = Annotated[str, Meta(pattern=r"\S")]
Score = Annotated[float, Meta(ge=0, le=1)]
CriteriaSpec = str | dict[str, str] | list[str | dict[str, str]]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of settings. It refuses an unknown key, and its `repr` leaves out the secrets."""

    def __repr__(self) -> str:
        shown = (f"{key}={getattr(self, key)!r}" for key in self.__struct_fields__ if key not in SECRETS)
        return f"{type(self).__name__}({', '.join(shown)})"


def check_params(params: Mapping[str, Any]) -> None:
    if ours := params.keys() & {"model", "messages", "input", "tools", "stream", "stream_options", "n"}:
        raise ValueError(f"`params` cannot hold `{min(ours)}`, which turnward sets itself")


class Prices(Section, frozen=True, kw_only=True):
    """What a million tokens of one route's model cost, in `currency`. They give `usage.cost`."""

    input: Price = 0
    """The price of the tokens that are sent."""
    output: Price = 0
    """The price of the tokens that the model writes."""
    cached: Price | None = None
    """The price of input that is read from a cache. By default it costs as other input."""
    cache_write: Price | None = None
    """The price of input that is written to a cache. By default it costs as other input."""


class Route(Section, frozen=True, kw_only=True):
    """A server, a model on it, and the key that was given for it."""

    base_url: str | None = None
    """The server's URL, which usually ends in `/v1`. A route with none is on the top-level server."""
    model: str | None = None
    """The model to ask for. A route with none asks for the model of its own name."""
    api_key: Key | None = None
    """The key for this server. It is never sent to another."""
    api_key_env: str | None = None
    """The environment variable that holds the key."""
    client_credentials: bool = False
    """Forward a proxy client's own key and headers. The gateway's token then goes in `X-Turnward-Token`."""
    api: ApiName | None = None
    """The API that the server speaks, by default `chat`. `client` keeps each proxied request's format."""
    dialect: DialectName | None = None
    """The kind of server, if it speaks `chat`. By default turnward infers it from the URL."""
    opens_thinking: bool = False
    """The model's prompt ends with `<think>`, so its reply is reasoning up to `</think>`."""
    params: dict[str, Any] = {}
    """More fields for each request, in the server's own format. What a request sets wins."""
    headers: dict[HeaderName, HeaderValue] = {}
    """More headers for each request. They are kept as secret as a key."""
    prices: Prices | None = None
    """What its model's tokens cost. At the top level with no `model`, they are for any model."""
    fallbacks: tuple[str, ...] = ()
    """Routes to try in order if this server fails before any output. Their fallbacks are not tried."""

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
    """How loops are found, and what is done about one."""

    enabled: bool = True
    """Whether streams and steps are watched at all."""
    profile: ProfileName = "default"
    """Which rules run, and how much repeated text they wait for."""
    on_hit: Literal["cancel", "report", "retry"] = "cancel"
    """What a hit does: end the turn, only send `hit`, or drop the loop and have the model go on."""
    cancel: bool = True
    """False means the same as `on_hit = "report"`."""
    alarm: bool = True
    """Whether a hit shows on the page until someone acknowledges it."""
    sound: bool = True
    """Whether the page plays a sound for a hit."""
    scope_default: Literal["all", "selected"] = "all"
    """Whether all sessions are watched, or only those that are chosen on the page."""
    retries: Annotated[int, Meta(ge=1, le=8)] = 1
    """How many times one looping reply is retried. The next hit cancels the reply."""
    nudge: str = WRAP_UP
    """What the model is told before a retry."""
    retry_penalty: Annotated[float, Meta(ge=0, le=2)] = 0.5
    """The `frequency_penalty` of a retry without tools, for a server that is known to take one."""
    budget: Chars | None = None
    """Characters of repeated text that any rule waits for. By default it is the profile's."""
    extra_budget: Chars = 0
    """Characters that are added to `budget`, whatever the profile. The page calls it "Extra patience"."""
    tool_budget: Chars = 1_200
    """Characters that are added to `budget` for a tool's arguments, but not under the profile `rice`."""
    code_factor: Annotated[int, Meta(ge=1, le=10)] = 3
    """In code, the rules about echoes and numbered lines wait for this many times more text."""
    repeats: Annotated[int, Meta(ge=2, le=100)] = 5
    """How many copies of a unit, a step or a call make a loop."""
    wait_steps: Annotated[int, Meta(ge=5, le=1_000)] = 100
    """How many steps an agent may spend polling, with a sleep, for something that does not change."""
    min_unit: Annotated[int, Meta(ge=1, le=8_192)] = 6
    """The shortest unit of the rule `cycle`, in characters."""
    max_unit: Annotated[int, Meta(ge=1, le=8_192)] = 1_024
    """The longest unit of the rule `cycle`, in characters."""
    window: Annotated[int, Meta(ge=64, le=65_536)] = 8_192
    """How many characters back the rules look."""
    data_chars: Chars = 400
    """How many characters the rule `cycle` waits for if the repeated text contains no word."""
    phrases_enabled: bool = True
    """Whether the rule `phrase` runs."""
    phrases: Annotated[
        tuple[Annotated[str, Meta(min_length=2, max_length=1_024)], ...], Meta(max_length=100)
    ] = ()
    """The phrases that the rule `phrase` counts."""
    phrase_repeats: Annotated[int, Meta(ge=2, le=100)] = 5
    """How many times a phrase must occur."""
    phrase_share: Share = 0.25
    """The share of the text, from a phrase's first copy to its last, that the copies must fill."""
    numbered_lines: Annotated[int, Meta(ge=0, le=1_000)] = 12
    """How many lines in a row make the rules `numbered` and `numbered_cycle` fire. 0 turns them off."""
    numbered_share: Share = 0.6
    """For the rule `numbered`: the share of the lines' letters and digits that must be letters."""
    density_lines: Annotated[int, Meta(ge=0, le=1_000)] = 8
    """How many of the last lines the rule `density` looks at. 0 turns it off."""
    density_share: Share = 0.75
    """For the rule `density`: the share of the last lines that must repeat an earlier one of them."""
    flood_chars: Chars = 300
    """The length at which the rule `flood` fires. 0 turns it off."""
    long_unit: Chars = 16_384
    """The longest unit of the rule `long_cycle`, in characters. 0 turns it off."""
    echo_chars: Chars = 380
    """The length at which the rule `echo` fires. 0 turns it off."""
    counter_chars: Chars = 760
    """The length at which the rule `counter` fires. 0 turns it off."""
    paraphrase_chars: Chars = 450
    """The length at which the rule `paraphrase` fires. 0 turns it off."""
    salad_chars: Chars = 1_000
    """The length at which the rule `salad` fires. 0 turns it off."""
    reasoning_chars: Annotated[int, Meta(ge=0, le=2**31)] = 0
    """The most reasoning before the model is asked, once, for its answer. 0 is no limit."""

    def __post_init__(self) -> None:
        if self.min_unit > self.max_unit:
            raise ValueError("`min_unit` is larger than `max_unit`")
        if self.numbered_lines == 1:
            raise ValueError("`numbered_lines` is 0 (off) or at least 2")

    @property
    def action(self) -> Literal["cancel", "report", "retry"]:
        return self.on_hit if self.cancel else "report"


class VerifierSettings(Route, frozen=True, kw_only=True):
    """The model that grades. By default it is the one that answers. With `base_url`, give a `model`."""

    scale: Annotated[Scale, AT_RUN_TIME] = "t_best"
    """What a grade is: a letter with T best, a letter with A best, or Yes or No."""
    form: Annotated[Literal["pair", "single"], AT_RUN_TIME] = "pair"
    """Whether one prompt holds two candidates or one."""
    reasoning: Annotated[bool, AT_RUN_TIME] = True
    """Whether it analyses before it grades."""
    images: bool = True
    """Whether it is sent the question's images."""
    timeout_ms: Millis = 600_000
    """The time for each judgement."""
    max_output_tokens: Count | None = None
    """The output limit of each judgement."""
    concurrency: Annotated[int, Meta(ge=1, le=1_024)] = 32
    """How many judgements of one operation are in flight at once."""
    run_chars: Annotated[int, Meta(ge=2_000, le=4_000_000)] = 60_000
    """The most characters that the verifier is shown of one agent's run. A longer run is shortened."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base_url and not self.model:
            raise ValueError("a verifier URL needs a verifier model: set TURNWARD_VERIFIER_MODEL")


class VerifySettings(Section, frozen=True, kw_only=True):
    """Best-of-N, and the defaults of `select`."""

    n: Annotated[Candidates, TO_VERIFY_ANSWER, AS_FLAG] = 3
    """The most candidates to draw."""
    strategy: Annotated[StrategyName | None, TO_SELECT, TO_VERIFY_ANSWER, AS_FLAG] = None
    """How to choose among the candidates. By default it is `race`."""
    criteria: Annotated[CriteriaSpec, TO_SELECT, TO_VERIFY_ANSWER, AS_FLAG] = "deep_think"
    """What the verifier judges by, such as the name or path of a rubric."""
    context: Annotated[str, TO_SELECT, TO_VERIFY_ANSWER] = ""
    """Facts that the verifier should know."""
    n_evaluations: Annotated[Evaluations | None, TO_SELECT, TO_VERIFY_ANSWER] = None
    """How often each judgement is made. By default the strategy decides."""
    pivots: Annotated[Pivots | None, TO_SELECT, TO_VERIFY_ANSWER] = None
    """For `pivot`: how many of the best meet all the others."""
    seed: Annotated[int, TO_SELECT, TO_VERIFY_ANSWER] = 0
    """The seed of the order in which candidates meet."""
    include_draft: bool = True
    """Whether the model's own first answer is one of the candidates."""
    generation: Literal["raw", "subagent"] = "raw"
    """Whether each candidate is one completion, or the work of a sub-agent."""
    subagent_provider: str = "spawn"
    """What runs a sub-agent: turnward's own agent, or one of the runtime's `providers`."""
    subagent_tools: bool = True
    """Whether sub-agents get the turn's tools."""
    straggler_grace: Annotated[float, Meta(ge=0, le=86_400)] | None = None
    """Seconds that the other candidates have, once half are in. By default they are waited for."""
    answer: Annotated[AnswerKind, TO_SELECT, TO_VERIFY_ANSWER, AS_FLAG] = "auto"
    """For `vote` and `eval`: the kind of final answer to find and compare."""
    answer_after: Annotated[Marker | None, TO_SELECT, TO_VERIFY_ANSWER, AS_FLAG] = None
    """For `vote` and `eval`: the text that precedes the final answer."""
    accept: Annotated[Score | None, TO_VERIFY_ANSWER, AS_FLAG] = None
    """Stop at the first candidate that scores this much."""
    refine: Annotated[bool, TO_VERIFY_ANSWER, AS_FLAG] = False
    """Draw one at a time, and show each the best so far with its review."""
    checks: Annotated[Names, TO_SELECT, TO_VERIFY_ANSWER] = ()
    """The names of checks that the operator defined. They run before any judgement."""
    models: Annotated[Names, TO_VERIFY_ANSWER, AS_FLAG] = ()
    """The models or routes to draw from."""

    def __post_init__(self) -> None:
        if self.refine and self.strategy == "vote":
            raise ValueError("`refine` cannot go with `vote`, whose samples must be independent")

    @property
    def bar(self) -> float | None:
        """The score at which a candidate is accepted, which ends the drawing. None if all are drawn."""
        return VERIFIED if self.refine and self.accept is None else self.accept

    @property
    def judged(self) -> bool:
        """Whether a verifier may be needed."""
        return bool(self.bar) or self.strategy != "vote"

    def model_for(self, candidate: int) -> str | None:
        """With a bar, `models` are a cascade that stays with its last. Otherwise they take turns."""
        if not self.models:
            return None
        if self.bar is None:
            return self.models[candidate % len(self.models)]
        return self.models[min(candidate, len(self.models) - 1)]


class TrackSettings(Section, frozen=True, kw_only=True):
    """When tracking advises stopping, and whether an agent's turn is then ended (the stop-loss)."""

    enabled: bool = False
    """Whether an agent's steps are scored as it works, and a turn that has stalled is ended."""
    low: Share = 0.3
    """A score under this is no progress."""
    patience: Steps = 5
    """How many scores in a row under `low` mean that the agent has stalled."""
    fall: Share = 0.3
    """Stopping is also advised when the last two scores are this far below the best."""


class ProxySettings(Section, frozen=True, kw_only=True):
    """How the proxy treats its clients."""

    ending: Annotated[EndingName | None, AT_RUN_TIME] = None
    """How a reply that was cut ends. By default `length` in Chat Completions, and otherwise `notice`."""
    drop: tuple[str, ...] = ()
    """Fields of a request that may be left out when it is put into another format."""


class Quota(Section, frozen=True, kw_only=True):
    """What each tenant may use. A token may carry its own."""

    turns: Count | None = None
    """How many turns a tenant may have running at once."""
    tokens: Annotated[int, Meta(ge=0)] | None = None
    """How many tokens a tenant's turns may spend in a period."""
    cost: Price | None = None
    """What a tenant's turns may cost in a period. A model with no price is refused."""
    period_s: Count = 86_400
    """The length of a period in seconds. It begins with the tenant's first turn."""
    sessions: Count | None = None
    """How many histories a tenant may keep, by default 100,000. Beyond that, its oldest are deleted."""
    history_bytes: Count | None = None
    """The total size of a tenant's histories, by default `limits.history_bytes`. Its oldest make room."""

    @property
    def limits_turns(self) -> bool:
        return (self.turns, self.tokens, self.cost) != (None, None, None)


class Limits(Section, frozen=True, kw_only=True):
    """The bounds of one process, and what happens past each."""

    turns: Count = 2_048
    """Running turns. More are refused as `busy`."""
    requests: Count = 2_048
    """Requests to models at once.

    Further requests wait. An eighth of this number is kept for tenants that have no request under way, so
    that busy tenants cannot shut them out. The operator's own turns may use the whole number.
    """
    retries: Annotated[int, Meta(ge=0, le=10)] = 2
    """Retries of one request. Then it fails."""
    reply_chars: Count = 16 * 2**20
    """The length of one reply of a model. A longer one fails."""
    unread_chars: Count = 256 * 2**10
    """How much of a turn's output its client may leave unread. Then turnward stops reading the model."""
    stall_ms: Millis = 60_000
    """How long a turn may stay paused at `unread_chars`. Then the turn fails as `stalled`."""
    cached_judgements: Count = 10_000
    """How many judgements are cached. The tenant with the most loses its least recently used one."""
    tool_result_chars: Count = 2**20
    """The length of a tool's result. The model is told that a longer one is too large."""
    history_chars: Count = 400_000
    """The length of one session's history. Beyond that, its oldest exchanges are dropped whole."""
    history_bytes: Count = 256 * 2**20
    """The size of all histories in memory. A tenant that holds over 1/32 of it loses its own first."""
    history_file_bytes: Count = 8 * 2**20
    """The images and files in one session's history. Past it, the oldest become a mark such as `[image]`."""
    depth: Annotated[int, Meta(ge=0, le=8)] = 2
    """How deep sub-agents may nest. Deeper ones fail as `too_deep`."""
    hits: Count = 1_000
    """How many hits are stored. The tenant with the most loses its oldest, acknowledged ones first."""
    sessions: Count = 4_096
    """How many sessions keep a history in memory or a state in the monitor. The oldest is dropped."""
    remembered_steps: Count = 100_000
    """How many steps of agents the guard remembers. The tenant with the most loses its oldest."""
    connections: Count = 2_048
    """Open connections. More are answered with 503."""
    turns_per_connection: Count = 1_024
    """Running turns of one WebSocket. More are refused as `busy`."""
    message_bytes: Count = MESSAGE_BYTES
    """A frame, or a request's body. A larger one gets `too_large`, close code 1009, or 413."""
    proxy_bytes: Count | None = None
    """The body of a request to the proxy. A larger one gets 413.

    By default it is 512 MiB, the most that OpenAI takes, or `message_bytes` if that has been changed. The
    bodies in memory that are each over `message_bytes` may add up to twice this size, and one tenant's to
    this size. A request that would pass either total is refused as `busy`.
    """
    handshake_ms: Millis = 10_000
    """The time to send a request's headers, and its body if slower than 10 kB/s. Then it gets 408."""
    heartbeat_ms: Millis = 15_000
    """The time between WebSocket pings. A client that is silent for three such times is dropped."""
    detach_ms: Millis = 60_000
    """How long a detached turn is kept with no owner. Then it is stopped, and cannot be resumed."""
    replay_bytes: Count = 4 * 2**20
    """The size of the events kept for a detached turn. Resuming from before them gets `cannot_resume`."""
    lag_ms: Millis = 1_000
    """How far behind its streams the gateway may be. Past it, new turns are refused as `busy`."""
    judgement_bytes: Count = 32 * 2**20
    """The total size of the large prompts that are with the verifier at once. Further ones wait."""
    drain_ms: Annotated[int, Meta(ge=0, le=2**31)] = 5_000
    """How long running turns get at shutdown. Then they end `cancelled`."""
    grace_ms: Annotated[int, Meta(ge=0, le=3_600_000)] = 5_000
    """How long the processes of a run get after SIGTERM. Then they are killed."""

    @property
    def proxy_body(self) -> int | None:
        """The proxy's own limit on a body. None if `message_bytes` has been changed, and so binds it too."""
        if self.proxy_bytes:
            return self.proxy_bytes
        return VENDORS_BYTES if self.message_bytes == MESSAGE_BYTES else None


class CheckSettings(Section, frozen=True, kw_only=True):
    """A check that runs in a new folder for each candidate, so that several can run at once."""

    command: ShellCommand
    """A shell command. It gets its input on standard input, and passes it by exiting with 0."""
    input: Literal["text", "code"] = "text"
    """Whether it gets the whole reply, or only its code, without fences or prose."""
    file: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    """A file in the folder, to which the input is also written."""
    copy: Names = ()
    """Files and folders that are first copied into the folder."""

    def __post_init__(self) -> None:
        if self.file is not None:
            path = PurePath(self.file)
            if path.is_absolute() or ".." in path.parts or not path.name or "\0" in self.file:
                raise ValueError("`file` must name a file inside the candidate's folder, such as solution.py")


class Settings(Route, frozen=True, kw_only=True):
    """All the settings. The keys of a route are here too, and give the top-level server."""

    temperature: Annotated[Temperature | None, PER_TURN, AT_RUN_TIME] = None
    """The temperature of each request for an answer. By default it is the server's."""
    max_output_tokens: Annotated[Count | None, PER_TURN, AT_RUN_TIME] = None
    """The output limit of each request for an answer. By default it is the server's."""
    timeout_ms: Annotated[Millis | None, PER_TURN, AT_RUN_TIME] = None
    """The time limit of each request, retries included. By default there is none."""
    idle_timeout_ms: Annotated[Millis, AT_RUN_TIME] = 120_000
    """The longest silence within a reply. Keep-alives do not end a silence. It may fire 5% late."""
    first_delta_timeout_ms: Annotated[Millis | None, AT_RUN_TIME] = None
    """The time before the first text, and while a model thinks or writes a tool call unseen.

    By default it is five idle times, and 25 for a tool call during which the server sends keep-alives.
    """
    auto_verify: Annotated[bool, PER_TURN, AT_RUN_TIME, TO_PROXY] = False
    """Whether every final answer is the best of several."""
    builtin_tools: Annotated[tuple[BuiltinName, ...], PER_TURN, AT_RUN_TIME] = ()
    """The verifier's tools that the model may call."""
    max_steps: Annotated[Steps, PER_TURN, AT_RUN_TIME] = 50
    """The most replies of an agent in one turn. Then the turn ends `over_budget`."""
    tool_timeout_ms: Annotated[Millis, PER_TURN, AT_RUN_TIME] = 120_000
    """The time for each call of a tool. Then it is cancelled, and the model is told that it may have run."""
    checks: dict[str, ShellCommand | CheckSettings] = {}
    """Checks by name. Each is a shell command that runs in the working folder, or a table."""
    check_timeout_ms: Millis = 60_000
    """The time for each check, and for a function that finds a final answer."""
    check_variables: Names = ()
    """More environment variables for the checks that run for a tenant."""
    approval_timeout_ms: Millis = 600_000
    """How long a call waits for approval. Then it is not run, and the model is told."""
    output_retries: Annotated[int, Meta(ge=0, le=8)] = 2
    """How often an answer that does not fit `output` is asked for again."""
    history: Literal["memory", "stored"] = "memory"
    """Whether histories are kept in the process, or under `home` or in the broker."""
    history_ttl_s: Count = 30 * 86_400
    """Seconds for which a stored history is kept after its last change."""
    currency: Annotated[str, Meta(min_length=1, max_length=16)] = "USD"
    """The currency that `prices` are in. With any other than USD, only they give a cost."""
    price_table: bool = True
    """Whether a model with no other price gets its list price, if the extra `prices` is installed."""
    notify: ShellCommand | None = None
    """A shell command that gets JSON on standard input when the guard stops a reply, or a run fails."""
    notify_timeout_ms: Millis = 10_000
    """The time for each call of `notify`. Then it is killed."""
    records_ttl_s: Count = 30 * 86_400
    """Seconds for which the record of a run, and the summary of a turn, are kept."""
    trace_text: bool = False
    """Whether traces hold the text of questions and answers."""
    home: str | None = None
    """The folder of the store. `serve`, `run` and `mcp` default to the user's state folder."""
    token: Key | None = None
    """The gateway's master token. It is needed to listen beyond loopback, and to have tenants."""
    broker_url: Annotated[str, Meta(pattern=r"^(rediss?|unix)://\S+\Z")] | None = None
    """The Valkey or Redis server that several nodes share."""
    broker_prefix: Key = "turnward"
    """What the keys in the broker begin with."""
    allowed_hosts: tuple[str, ...] = ()
    """Names that are accepted in `Host`, beside loopback's. Beyond loopback, an empty list accepts any."""
    allowed_origins: tuple[str, ...] = ()
    """Pages that may open the WebSocket and call the HTTP API, beside the gateway's own."""
    guard: Annotated[GuardSettings, AT_RUN_TIME] = field(default_factory=GuardSettings)
    verifier: VerifierSettings = field(default_factory=VerifierSettings)
    verify: Annotated[VerifySettings, AT_RUN_TIME] = field(default_factory=VerifySettings)
    track: Annotated[TrackSettings, AT_RUN_TIME] = field(default_factory=TrackSettings)
    proxy: ProxySettings = field(default_factory=ProxySettings)
    routes: dict[Annotated[str, Meta(min_length=1, max_length=200)], Route] = {}
    """Further servers and models, by the names that `model` may give."""
    presets: dict[str, Patch] = {}
    """Tables of a turn's options, by the names that `preset` may give."""
    quota: Quota = field(default_factory=Quota)
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        super().__post_init__()
        for route in (self, self.verifier, *self.routes.values()):
            if unknown := set(route.fallbacks) - self.routes.keys():
                raise ValueError(f"`fallbacks` names {min(unknown)!r}, which is not under `routes`")
