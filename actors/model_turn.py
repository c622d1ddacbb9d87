"""The kernel's turn, with what a model's turn adds: an owner, a meter and the text so far."""

import trio

from turnward.actors.kernel.turn import Turn
from turnward.actors.meter import Meter
from turnward.actors.outlet import Outlet
from turnward.protocol.events import Hit, TurnEvent


class ModelTurn(Turn):
    def __init__(
        self, session: str, name: str, outlet: Outlet, meter: Meter, parent: "ModelTurn | None" = None
    ) -> None:
        super().__init__(parent)
        self.session, self.name, self.outlet, self.meter = session, name, outlet, meter
        self.root: ModelTurn = parent.root if parent else self
        self.candidate: int | None = None
        self.silent = False
        """The inner workings of a tool are not shown to the owner."""
        self.step: int = parent.step if parent else 0
        self.depth: int = parent.depth if parent else 0
        """How many sub-agents it is inside."""
        # A stopped call has no reply, so the Generator leaves these two here as it goes.
        self._utf8 = bytearray()
        self.hit: Hit | None = None
        self.began_at = trio.current_time()
        self.first_delta_at: float | None = None

    @property
    def text(self) -> str:
        return self._utf8.decode()

    @text.setter
    def text(self, text: str) -> None:
        self._utf8 = bytearray(text.encode(errors="replace"))

    def add_text(self, text: str) -> None:
        self._utf8 += text.encode()

    def emit(self, event: TurnEvent) -> None:
        if not self.silent:
            self.outlet.put(event)

    def child(self, candidate: int | None = None, *, silent: bool = False) -> "ModelTurn":
        """A turn that can be stopped alone, and that stops when this one does."""
        child = ModelTurn(self.session, self.name, self.outlet, self.meter, self)
        child.candidate = self.candidate if candidate is None else candidate
        child.silent = silent or self.silent
        return child
