"""What two nodes say about a detached turn: one runs it, and the other has its client.

The client's node pulls. A pull names the last event it has, so it can be repeated when mail is lost,
and a client that stops reading stops the pulls.
"""

from contextlib import suppress

from turnward.protocol.asking import Ask
from turnward.protocol.commands import Approval, Cancel, Step, ToolResult
from turnward.protocol.events import Error, TurnEvent
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.state.health import StoreError

RECONNECT_SECONDS = 0.3
PULL_SECONDS = 1.0
"""A pull is answered within this, with nothing if need be."""


class _Mail(Ask[None]):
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


async def post(cluster: Cluster, node: str, mail: _Mail) -> None:
    """For mail whose loss a later pull, or a deadline, makes good."""
    with suppress(StoreError):
        await cluster.send(node, mail)
