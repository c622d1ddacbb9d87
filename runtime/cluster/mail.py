"""What two nodes say about a detached turn: one runs it, and the other has its client.

The client's node pulls. A pull names the last event it has, so it can be repeated when mail is lost,
and a client that stops reading stops the pulls.
"""

from contextlib import suppress

from turnward.protocol.codec import Ask
from turnward.protocol.commands import Approval, Cancel, Step, ToolResult
from turnward.protocol.events import Error, TurnEvent
from turnward.protocol.tenancy import TurnKey
from turnward.runtime.cluster.cluster import Cluster
from turnward.runtime.state.health import StoreError

RECONNECT_SECONDS = 0.3
PULL_SECONDS = 1.0
"""A pull is answered within this, with nothing if need be."""


class _Mail(Ask[None]):
    """What two processes say about a detached turn: one runs it, and the other has its client."""

    lease: str


class Pull(_Mail):
    """Asks for the events after `after`.

    It can be repeated if mail is lost, and a slow client sends fewer.
    """

    node: str
    key: TurnKey
    after: int


class Events(_Mail):
    """Answers a pull."""

    after: int
    events: list[TurnEvent | Error]
    finished: bool


class Deliver(_Mail):
    """Passes on a client's command."""

    key: TurnKey
    command: Cancel | Step | ToolResult | Approval


class Release(_Mail):
    """Says that the client has gone."""


async def post(cluster: Cluster, node: str, mail: _Mail) -> None:
    """Send mail whose loss a later pull, or a deadline, makes good."""
    with suppress(StoreError):
        await cluster.send(node, mail)
