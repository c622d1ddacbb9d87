"""One turn as a client follows it: its events, and the calls and checks that the client does for it."""

import contextvars
import logging
import uuid
from collections import deque
from collections.abc import Callable

import trio
from msgspec.structs import replace

from turnward.actors.kernel.tasks import worst_leaf
from turnward.protocol.commands import (
    Addressed,
    Approval,
    Cancel,
    ClaimCall,
    Opening,
    Resume,
    ToolResult,
)
from turnward.protocol.errors import Failure, FatalToolError, TurnwardError
from turnward.protocol.events import (
    ApprovalNeeded,
    CheckNeeded,
    Ended,
    Error,
    ToolCalled,
    ToolClaimed,
    ToolReturned,
    TurnEvent,
)
from turnward.protocol.message import Opaque
from turnward.runtime.agent.functions import FunctionTool, Shape, error_text
from turnward.runtime.agent.output import output_shape, unfenced
from turnward.runtime.agent.toolbox import MAY_HAVE_RUN
from turnward.runtime.flows.live import Caller

log = logging.getLogger("turnward")

MAX_UNREAD_EVENTS = 100_000
_LEFT_UNDONE = f"Error: a client began this call, and left before it returned. {MAY_HAVE_RUN}"


class RemoteTurn:
    """The caller's functions and validators run in the context of the task that made this."""

    def __init__(
        self,
        command: Opening | Resume,
        caller: Caller,
        nursery: trio.Nursery,
        send: Callable[[Addressed], None],
    ) -> None:
        self.greeting = command
        """What makes a connection carry this turn."""
        self.detached = isinstance(command, Resume) or command.detach
        self.tools = {tool.spec.name: tool for tool in map(FunctionTool, caller.tools)}
        self.started = False
        self.has_renewed = False
        """Its greeting has been refused once for its token."""
        self.error: TurnwardError | None = None
        """Why no more events will come. A refused command that leaves the turn running is an event."""
        self.ended: Ended | None = None
        self._session = command.session
        self._seen_to = command.after if isinstance(command, Resume) else -1
        """The last `seq` that the caller had seen before."""
        self._after = self._seen_to
        if isinstance(command, Resume) and self.tools:  # A call that it has seen may still wait to be run.
            self.greeting = replace(command, after=-1)
            self._after = -1
        self._cancel: Cancel | None = None
        self._output = None if caller.output_type is None else output_shape(caller.output_type)
        self._nursery = nursery
        self._send = send
        self._context = contextvars.copy_context()
        self._claimant = uuid.uuid4().hex
        self._unclaimed: dict[str, ToolCalled] = {}
        self._calls: dict[str, trio.CancelScope] = {}
        self._running_tools = 0
        self._unconfirmed: dict[str, Addressed] = {}
        """What is harmless to send again, if the connection may have lost it."""
        self._events: deque[TurnEvent | Error] = deque()
        self._arrival = trio.lowlevel.ParkingLot()

    @property
    def over(self) -> bool:
        return bool(self.ended or self.error)

    @property
    def _address(self) -> Opaque:
        return {"turn": self.greeting.turn, "session": self._session, "tenant": self.greeting.tenant}

    def tell(self, command: Addressed) -> None:
        if isinstance(command, Cancel):
            self._cancel = command
            self.tools = {}  # A call that is on its way here must not begin.
        elif isinstance(command, ToolResult | Approval | ClaimCall):
            self._unconfirmed[command.id] = command
        if self.detached:  # Its session may have been an earlier connection's own.
            command.session = self._session
        self._send(command)

    def greet(self) -> None:
        """Send its greeting, and whatever may not have reached it."""
        if isinstance(self.greeting, Opening) and self._cancel:
            return self.fail("cancelled", "The turn was cancelled before it had started.")
        self.started = False  # So that a refusal of the greeting ends it.
        self._send(self.greeting)
        for command in list(self._unconfirmed.values()):
            self.tell(command)
        if self._cancel:
            self.tell(self._cancel)

    def resume(self) -> bool:
        """Take it up on the next connection. False if it cannot outlive the one that has dropped."""
        if not (self.detached and self._session):
            return False
        self.greeting = Resume(**self._address, after=self._after)
        self.has_renewed = False
        self.greet()
        return True

    def take(self, event: TurnEvent | Error) -> None:
        if isinstance(event, Error):
            if event.code == "cannot_resume" and self._after < self._seen_to:  # Its start is no longer kept.
                self._after = self._seen_to
                self.resume()
                return None
            if not self.started or event.code in ("cannot_resume", "superseded"):
                return self.fail(event.code, event.message)
        elif event.seq == self._after + 1:
            self._after = event.seq
            self._session = self._session or event.session
        else:  # It was on its way to an earlier hold of ours on this turn.
            return None
        self.started = True
        if len(self._events) >= MAX_UNREAD_EVENTS:
            self.tell(Cancel(**self._address))
            return self.fail("stalled", f"{MAX_UNREAD_EVENTS} events went unread, so the turn was cancelled.")
        is_for_the_reader = self._context.copy().run(self._act_on, event)
        if is_for_the_reader and (isinstance(event, Error | Ended) or event.seq > self._seen_to):
            self._events.append(event)
            self._arrival.unpark_all()

    def fail(self, code: str, message: str) -> None:
        self.error = self.error or TurnwardError(code, message)
        self.stop_tools()
        self._arrival.unpark_all()

    def leave(self) -> None:
        """Its block has ended. A detached turn goes on without its functions, which may be a mistake."""
        approved = [one for one in self._unconfirmed.values() if isinstance(one, Approval) and one.allow]
        has_calls_to_run = self._running_tools or self._unclaimed or approved
        if self.detached and self.tools and has_calls_to_run:
            facts = {"session": self._session, "turn": self.greeting.turn}
            log.warning("a turn was left before its calls had returned, which cancels them", extra=facts)
        self.stop_tools()

    def stop_tools(self) -> None:
        """Cancel those that run, and start no more."""
        self.tools = {}
        for scope in self._calls.values():
            scope.cancel()

    async def wait_for_the_tools(self) -> None:
        while self._running_tools:
            await self._arrival.park()

    async def wait_for_the_end(self) -> None:
        while not self.over:
            await self._arrival.park()

    async def ready(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self._events:
            if self.error:
                raise self.error
            await self._arrival.park()

    async def receive(self) -> TurnEvent:
        await self.ready()
        if isinstance(event := self._events.popleft(), Error):
            raise TurnwardError(event.code, event.message)
        return event

    def _act_on(self, event: TurnEvent | Error) -> bool:
        """Do the client's part. False if that leaves nothing for the turn's reader to see."""
        match event:
            case ApprovalNeeded(answered=False) if event.name in self.tools:
                return self._takes_the_arguments(event)
            case ToolCalled(answered=False) if event.name in self.tools and self.detached:
                # Another client may have begun it, or may resume the turn while we run it.
                self._unclaimed[event.id] = event
                self.tell(ClaimCall(**self._address, id=event.id, claimant=self._claimant))
            case ToolCalled(answered=False) if event.name in self.tools:
                self._start(event)
            case ToolClaimed():
                self._follow_a_claim(event)
                return False
            case ToolReturned():
                self._unconfirmed.pop(event.id, None)
                self._unclaimed.pop(event.id, None)
                self._calls.pop(event.id, trio.CancelScope()).cancel()
            case CheckNeeded() if self._output:
                self._check(event, self._output)
                return False
            case Ended():
                self._end(event)
        return True

    def _takes_the_arguments(self, call: ApprovalNeeded) -> bool:
        """The gateway knew only the schema, and a validator may ask for more."""
        try:
            self.tools[call.name].read(call.arguments)
        except Exception as error:
            self.tell(self._failed(call.id, error))
            return False
        return True

    def _follow_a_claim(self, claimed: ToolClaimed) -> None:
        call = self._unclaimed.pop(claimed.id, None)
        if not (call and call.name in self.tools):
            return
        if claimed.claimant == self._claimant:
            self._start(call)
        else:
            self.tell(ToolResult(**self._address, id=call.id, content=_LEFT_UNDONE, error=True))

    def _check(self, answer: CheckNeeded, output: Shape) -> None:
        result = ToolResult(**self._address, id=answer.id)
        try:
            output.decode(unfenced(answer.text))
        except Exception as error:
            result.error = True
            result.content = error_text(error).removeprefix("Error: ")
        self.tell(result)

    def _end(self, ended: Ended) -> None:
        self.ended = ended
        self.stop_tools()
        if not self._output or ended.output is None:
            return
        try:
            ended.output = self._output.decode(unfenced(ended.text))
        except Exception as error:  # The gateway gave up waiting for our check.
            ended.outcome = "failed"
            ended.output = None
            ended.error = Failure("bad_output", error_text(error).removeprefix("Error: "))
        if ended.verdict:
            ended.verdict.output = ended.output

    def _start(self, call: ToolCalled) -> None:
        self._calls[call.id] = trio.CancelScope()
        self._running_tools += 1
        self._nursery.start_soon(self._run_tool, self.tools[call.name], call, self._calls[call.id])

    async def _run_tool(self, tool: FunctionTool, call: ToolCalled, scope: trio.CancelScope) -> None:
        result = ToolResult(**self._address, id=call.id, content=_LEFT_UNDONE, error=True)
        try:
            with scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                result.content = await tool.call(call.arguments, call.traceparent)
                result.error = False
        except Exception as error:
            result = self._failed(call.id, error)
        finally:
            self._running_tools -= 1
            self._arrival.unpark_all()
        # A detached turn is told of a call that was cancelled here, or it would wait out its timeout.
        if scope.cancelled_caught and (self.over or not self.detached):
            return
        try:
            self.tell(result)
        except TurnwardError as error:
            self.fail(error.code, str(error))

    def _failed(self, call_id: str, error: Exception) -> ToolResult:
        is_fatal = isinstance(worst_leaf(error), FatalToolError)
        content = str(worst_leaf(error)) if is_fatal else error_text(error)
        return ToolResult(**self._address, id=call_id, content=content, error=True, fatal=is_fatal)
