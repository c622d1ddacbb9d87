"""The calls and the turn that the embedded runtime and the network client share."""

import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from os import PathLike, fspath
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from turnward.protocol.codec import drop_none, validated
from turnward.protocol.commands import (
    Addressed,
    Approval,
    Cancel,
    Compare,
    Criteria,
    Opening,
    Resume,
    Select,
    Start,
    Step,
    ToolResult,
    Track,
)
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import (
    ApprovalNeeded,
    CheckNeeded,
    Ended,
    MidTurnEvent,
    Progress,
    ToolCalled,
    TurnEvent,
)
from turnward.protocol.message import Message, Opaque
from turnward.protocol.results import Comparison, CriteriaListing, Curve, OutputT, Verdict
from turnward.protocol.settings import Route, VerifySettings
from turnward.protocol.tenancy import TenantUsage, TokenRequest, tenant_named
from turnward.runtime.agent.functions import as_function, as_text
from turnward.runtime.agent.output import output_shape
from turnward.runtime.agent.spans import current_traceparent
from turnward.runtime.doors.python.options import (
    CompareOptions,
    CriteriaOptions,
    QuotaOptions,
    ResumeOptions,
    SelectOptions,
    TrackingOptions,
    TrackOptions,
    TurnOptions,
    VerifyOptions,
)
from turnward.runtime.flows.live import Caller

log = logging.getLogger("turnward")

T = TypeVar("T")

Asked = str | Sequence[Message | Mapping[str, Any]]
"""A question, or a whole conversation."""
Judged = Asked | Mapping[str, Any]
"""A text, or a run of an agent: its messages, a request that holds them, or an ATIF trajectory."""


class TurnHandle(Generic[OutputT]):
    """A running turn. Iterate it for its events, the last of which is `Ended`."""

    def __init__(
        self,
        command: Addressed,
        receive: Callable[[], Awaitable[TurnEvent]],
        send: Callable[[Addressed], None],
    ) -> None:
        self.name = command.turn
        self.ended: Ended[OutputT] | None = None
        self._reading = False
        self._steps = len(command.steps) if isinstance(command, Track) else 0
        self._address: Opaque = {"turn": command.turn, "session": command.session, "tenant": command.tenant}
        self._receive = receive
        self._send = send

    def cancel(self, keep: int | None = None) -> None:
        """Stop the turn. Harmless at any time, and any number of times.

        With `keep`, the history keeps only so many characters of all that was said, even after the end.
        """
        if not self.ended or keep is not None:
            self._send(validated(self._address | {"keep": keep}, Cancel))

    def tool_result(
        self, call: ToolCalled | CheckNeeded, content: object, *, error: bool = False, fatal: bool = False
    ) -> None:
        """Answer a call to a tool that was declared by its schema. `fatal` fails the whole turn.

        It also answers a `CheckNeeded`, where `error` turns the answer down.
        """
        self._send(
            ToolResult(**self._address, id=call.id, content=as_text(content), error=error, fatal=fatal)
        )

    def approve(self, call: ApprovalNeeded | str) -> None:
        """Let a call that waits for approval run. Give the event, or only its `id`."""
        self._send(Approval(**self._address, id=_id_of(call), allow=True))

    def deny(self, call: ApprovalNeeded | str, reason: str = "") -> None:
        """Refuse a call that waits for approval. The model is told the `reason`, and goes on."""
        self._send(Approval(**self._address, id=_id_of(call), allow=False, reason=reason))

    async def step(self, text: str) -> Progress:
        """Give an online `track` its next step, and wait for that step's score."""
        self._steps += 1
        self._send(Step(**self._address, text=text))
        async for event in self:
            if isinstance(event, Progress) and event.step == self._steps:
                return event
        raise _no_result(await self.result())

    async def finish(self) -> Curve:
        """Complete an online `track`."""
        if not self.ended:
            self._send(Step(**self._address))
        ended = await self.result()
        return required(ended, ended.curve)

    async def result(self) -> Ended[OutputT]:
        """Skip the remaining events and wait for the end."""
        while not self.ended:
            await anext(self)
        return self.ended

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> MidTurnEvent | Ended[OutputT]:
        if self.ended:
            raise StopAsyncIteration
        if self._reading:
            raise TurnwardError("busy", "Another task is reading this turn. Each event has one reader.")
        self._reading = True
        try:
            event = await self._receive()
        finally:
            self._reading = False
        if isinstance(event, Ended):
            self.ended = event
        return event


def _id_of(call: ApprovalNeeded | str) -> str:
    return call if isinstance(call, str) else call.id


class Api(ABC):
    """The calls that every runtime and client has. Options are checked as the WebSocket's commands are."""

    @abstractmethod
    def _open(self, command: Opening, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]: ...

    @abstractmethod
    async def _mint(self, asked: TokenRequest) -> str: ...

    @abstractmethod
    async def _usage(self, tenant: str | None) -> dict[str, TenantUsage]: ...

    @abstractmethod
    async def messages(self, session: str, *, tenant: str | None = None) -> list[Message]:
        """The messages in the session's history."""

    @abstractmethod
    async def replace_messages(
        self, session: str, messages: Sequence[Message | Mapping[str, Any]], *, tenant: str | None = None
    ) -> None:
        """Make these the session's history. It is refused while a turn is adding to it."""

    @abstractmethod
    async def delete_messages(self, session: str, *, tenant: str | None = None) -> None:
        """Stop the session's turn, and remove its history and its hits."""

    @abstractmethod
    async def revoke(self, tenant: str) -> None:
        """Refuse all the tokens that a tenant has been given so far, and stop their turns."""

    @abstractmethod
    async def erase(self, tenant: str) -> None:
        """Revoke a tenant, stop its turns, and remove all that is kept of it, on every node."""

    async def mint(
        self,
        tenant: str,
        *,
        ttl_s: float | None = None,
        session: str | None = None,
        preset: str | None = None,
        routes: Sequence[str] | None = None,
        checks: Sequence[str] | None = None,
        quota: QuotaOptions | None = None,
    ) -> str:
        """A token for a tenant, which lasts 15 minutes by default. It needs the master token."""
        bounds = drop_none(
            ttl_s=ttl_s, session=session, preset=preset, routes=routes, checks=checks, quota=quota
        )
        return await self._mint(validated({"tenant": tenant, **bounds}, TokenRequest))

    async def usage(self, tenant: str) -> TenantUsage:
        """What a tenant has spent, and how many of its turns are running."""
        return (await self._usage(tenant_named(tenant)))[tenant]

    async def usage_by_tenant(self) -> dict[str, TenantUsage]:
        """The `usage` of every tenant that has had a turn."""
        return await self._usage(None)

    @overload
    def turn(
        self, prompt: Asked | None = None, /, *, output: type[T], **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[TurnHandle[T]]: ...

    @overload
    def turn(
        self, prompt: Asked | None = None, /, *, output: object = None, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[TurnHandle]: ...

    def turn(
        self, prompt: Asked | None = None, /, *, output: object = None, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[TurnHandle]:
        """Start a turn from a question or a conversation. Leaving the block stops it.

        `output` is the type, or the JSON Schema, that the answer must fit. `TurnOptions` names the other
        options, and docs/reference.md says what each does.
        """
        return self._begin(Start, {**options, **_messages(prompt), "output": output})

    @overload
    async def verify(
        self, /, question: Asked, n: int | None = None, *, output: type[T], **options: Unpack[VerifyOptions]
    ) -> Verdict[T]: ...

    @overload
    async def verify(
        self,
        /,
        question: Asked,
        n: int | None = None,
        *,
        output: object = None,
        **options: Unpack[VerifyOptions],
    ) -> Verdict: ...

    async def verify(
        self,
        /,
        question: Asked,
        n: int | None = None,
        *,
        output: object = None,
        **options: Unpack[VerifyOptions],
    ) -> Verdict:
        """The best of `n` guarded answers. It takes the `verify` settings beside a turn's options."""
        fields = {**options, **_messages(question), **drop_none(n=n), "output": output}
        verify = {key: fields.pop(key) for key in VerifySettings.__struct_fields__ if key in fields}
        ended = await self._run(Start, fields | {"verify": verify})
        if ended.error and ended.error.code == "bad_output":
            raise TurnwardError.of(ended.error)
        return required(ended, ended.verdict)

    async def select(
        self, /, problem: str, candidates: Sequence[Judged], **options: Unpack[SelectOptions]
    ) -> Verdict:
        """The best of candidates that you already have."""
        ended = await self._run(Select, {"problem": problem, "candidates": candidates, **options})
        return required(ended, ended.verdict)

    async def compare(
        self, /, problem: str, trajectory_a: Judged, trajectory_b: Judged, **options: Unpack[CompareOptions]
    ) -> Comparison:
        """Score two attempts at one task. They are judged in both orders, so that position gives no edge."""
        pair = {"trajectory_a": trajectory_a, "trajectory_b": trajectory_b}
        ended = await self._run(Compare, {"problem": problem, **pair, **options})
        return required(ended, ended.comparison)

    async def track(self, /, problem: str, steps: Sequence[str], **options: Unpack[TrackOptions]) -> Curve:
        """At each checkpoint, whether the steps so far would already complete the task."""
        ended = await self._run(Track, {"problem": problem, "steps": steps, **options})
        return required(ended, ended.curve)

    def tracking(
        self, problem: str, **options: Unpack[TrackingOptions]
    ) -> AbstractAsyncContextManager[TurnHandle]:
        """`track`, a step at a time: see `TurnHandle.step` and `TurnHandle.finish`."""
        return self._begin(Track, {"problem": problem, "online": True, **options})

    async def criteria(
        self, /, name: str | None = None, **options: Unpack[CriteriaOptions]
    ) -> CriteriaListing:
        """The names of the shipped rubrics, and the one that `name` names."""
        ended = await self._run(Criteria, {"name": name, **options})
        return required(ended, ended.criteria)

    async def _run(self, kind: type[Opening], options: dict[str, Any]) -> Ended:
        async with self._begin(kind, options) as turn:
            return await turn.result()

    def _begin(self, kind: type[Opening], options: dict[str, Any]) -> AbstractAsyncContextManager[TurnHandle]:
        caller = _take_caller(options)
        given = {"turn": uuid.uuid4().hex[:12], **drop_none(traceparent=current_traceparent()), **options}
        return self._open(validated(given, kind), caller)


def _take_caller(options: dict[str, Any]) -> Caller:
    """Take out of the options what cannot be put in a message: functions, types, paths and a route."""
    choosing = options
    if isinstance(options.get("verify"), dict):
        choosing = dict(options["verify"])
        options["verify"] = choosing
    if isinstance(choosing.get("criteria"), PathLike):
        choosing["criteria"] = fspath(choosing["criteria"])
    route = options.pop("route", None)
    output_type = None
    if not isinstance(options.get("output"), Mapping | None):
        output_type = options["output"]
        options["output"] = output_shape(output_type).schema
    if "approve" in options:
        options["approve"] = [
            as_function(one).__name__ if callable(one) else one for one in options["approve"]
        ]
    return Caller(
        output_type=output_type,
        trusted=True,
        route=route and validated(route, Route),
        tools=[as_function(tool) for tool in _take_functions(options, "tools")],
        checks=_take_functions(choosing, "checks"),
        finder=choosing.pop("answer_after") if callable(choosing.get("answer_after")) else None,
    )


class Resuming(Api):
    """The calls that only a gateway's clients have."""

    @abstractmethod
    def _follow(self, command: Resume, caller: Caller) -> AbstractAsyncContextManager[TurnHandle]: ...

    @overload
    def resume(
        self, turn: str, session: str, after: int = -1, *, output: type[T], **options: Unpack[ResumeOptions]
    ) -> AbstractAsyncContextManager[TurnHandle[T]]: ...

    @overload
    def resume(
        self,
        turn: str,
        session: str,
        after: int = -1,
        *,
        output: object = None,
        **options: Unpack[ResumeOptions],
    ) -> AbstractAsyncContextManager[TurnHandle]: ...

    def resume(
        self,
        turn: str,
        session: str,
        after: int = -1,
        *,
        output: object = None,
        **options: Unpack[ResumeOptions],
    ) -> AbstractAsyncContextManager[TurnHandle]:
        """Take up a turn that was started with `detach=True`, from the event after `seq` `after`.

        Give it the `tools`, the `output` and the `tenant` that it was started with. No call is run twice.
        """
        fields = {"turn": turn, "session": session, "after": after, **options}
        caller = _take_caller({"tools": fields.pop("tools", None), "output": output})
        return self._follow(validated(fields, Resume), caller)


def warn_of(problems: Sequence[str]) -> None:
    """A change is in force at once, but with these it may not have been stored."""
    for problem in problems:
        log.warning("the change may not outlive a restart: %s", problem)


def _take_functions(options: dict[str, Any], key: str) -> list[Callable[..., Any]]:
    if (given := options.pop(key, None)) is None:
        return []
    given = [given] if callable(given) or isinstance(given, str) else list(given)
    functions = [item for item in given if callable(item)]
    if not functions or len(functions) < len(given):
        options[key] = [item for item in given if not callable(item)]
    return functions


def _messages(prompt: Asked | None) -> dict[str, Any]:
    return drop_none(messages=[Message("user", prompt)] if isinstance(prompt, str) else prompt)


def required(ended: Ended, result: T | None) -> T:
    """The result, or the reason that the turn ended without one."""
    if result is None:
        raise _no_result(ended)
    return result


def _no_result(ended: Ended) -> TurnwardError:
    return TurnwardError.of(ended.error or Failure(ended.outcome, f"The turn was {ended.outcome}."))
