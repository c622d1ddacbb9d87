"""One turn, as the gateway's client follows it."""

from collections import deque
from collections.abc import Mapping

import trio

from turnward.protocol.commands import Addressed, Approval, Cancel, Opening, Resume, ToolResult
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import Ended, Error, TurnEvent
from turnward.runtime.agent.functions import FunctionTool
from turnward.runtime.agent.output import unfenced
from turnward.runtime.agent.shapes import Shape


class RemoteTurn:
    """One turn, as the gateway's client follows it."""

    def __init__(self, command: Addressed, tools: Mapping[str, FunctionTool], output: Shape | None) -> None:
        self.turn = command.turn
        self.session = command.session
        self.tools = tools
        self._output = output
        self.after = command.after if isinstance(command, Resume) else -1
        self.detached = isinstance(command, Resume) or (isinstance(command, Opening) and command.detach)
        self.calls: dict[str, trio.CancelScope] = {}
        self.unconfirmed: dict[str, Addressed] = {}
        """What is harmless to send again, if the connection may have lost it."""
        self.running_tools = 0
        self.started = False
        self.events: deque[TurnEvent | Error] = deque()
        self.error: TurnwardError | None = None
        """Why no more events will come. A refused command that leaves the turn running is in `events`."""
        self.ended: Ended | None = None
        self.arrival = trio.lowlevel.ParkingLot()

    @property
    def over(self) -> bool:
        return bool(self.ended or self.error)

    def note_sent(self, command: Addressed) -> None:
        if isinstance(command, Cancel):
            self.unconfirmed[""] = command
        elif isinstance(command, ToolResult | Approval):
            self.unconfirmed[command.id] = command

    def end(self, ended: Ended) -> None:
        self.ended = ended
        self.stop_tools()
        if self._output and ended.output is not None:
            try:  # The gateway knew only the schema, and a type may ask for more.
                ended.output = self._output.decode(unfenced(ended.text))
            except TurnwardError as error:
                ended.outcome = "failed"
                ended.output = None
                ended.error = Failure("bad_output", str(error))
            if ended.verdict:
                ended.verdict.output = ended.output

    def fail(self, code: str, message: str) -> None:
        self.error = self.error or TurnwardError(code, message)
        self.stop_tools()
        self.arrival.unpark_all()

    def stop_tools(self) -> None:
        for scope in self.calls.values():
            scope.cancel()

    async def ready(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.events:
            if self.error:
                raise self.error
            await self.arrival.park()

    async def receive(self) -> TurnEvent:
        await self.ready()
        if isinstance(event := self.events.popleft(), Error):
            raise TurnwardError(event.code, event.message)
        return event
