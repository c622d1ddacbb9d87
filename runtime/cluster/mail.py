"""What two nodes say about a detached turn: one runs it, and the other has its client.

The client's node pulls. A pull names the last event it has, so it can be repeated when mail is lost,
and a client that stops reading stops the pulls.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct

from turnward.protocol.commands import Approval, Cancel, Step, ToolResult
from turnward.protocol.events import Error, TurnEvent
from turnward.runtime.flows.live import TurnKey
from turnward.runtime.state.store import StoreError
from turnward.runtime.state.vault import Vault

RECONNECT_SECONDS = 0.3
PULL_SECONDS = 1.0
"""A pull is answered within this, with nothing if need be."""


class Post(Protocol):
    """The broker, or the hub of one machine's workers."""

    node: str
    on_mail: Callable[[bytes], None]
    on_connect: Callable[[], None]

    async def send(self, node: str, mail: bytes) -> bool:
        """False if that node is not listening."""


class Reach(NamedTuple):
    """How a node gets at the detached turns of others."""

    post: Post
    turns: Vault


class _Mail(Struct, tag=True):
    lease: str


class Pull(_Mail):
    node: str
    key: TurnKey
    after: int


class Events(_Mail):
    after: int
    events: list[TurnEvent | Error]
    finished: bool


class Deliver(_Mail):
    key: TurnKey
    command: Cancel | Step | ToolResult | Approval


class Release(_Mail):
    pass


Mail = Pull | Events | Deliver | Release


async def post(broker: Post, node: str, mail: Mail) -> None:
    """For mail whose loss a later pull, or a deadline, makes good."""
    with suppress(StoreError):
        await broker.send(node, msgspec.msgpack.encode(mail))
