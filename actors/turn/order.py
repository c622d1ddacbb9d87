"""A completion that a turn wants, and where it gets it: from a server, or from a dry run's stand-in."""

import math
from dataclasses import dataclass
from typing import Protocol

from turnward.actors.turn.meter import Meter, Purpose, estimate_prompt
from turnward.actors.turn.timeline import Timeline
from turnward.protocol.actor_messages import Deadlines
from turnward.protocol.conversation import Completion, ModelRequest
from turnward.protocol.formats.base import Frame
from turnward.protocol.settings import Target
from turnward.protocol.tenancy import SessionKey


class Listener(Protocol):
    """Whoever is given the frames of a completion as they are read."""

    def begin(self, reply: Completion) -> None:
        """A server has accepted the request. The frames that follow are of this reply."""

    def take(self, frames: list[Frame]) -> bool:
        """Called with everything from one read. Raising closes the stream. True asks for `room`."""

    async def room(self) -> None:
        """Wait until the listener can take more."""


@dataclass
class CompletionJob:
    """A completion that is wanted, from whichever server."""

    request: ModelRequest
    deadlines: Deadlines
    purpose: Purpose
    session: SessionKey
    meter: Meter
    timeline: Timeline
    listener: Listener
    quirks_to_try: frozenset[str] = frozenset()
    """The quirks that its caller wants, beside those that the server is known to need."""
    answered_with: frozenset[str] = frozenset()
    """The quirks of the request that was answered."""
    deadline: float = math.inf
    published: bool = False
    """Output has gone out, so another attempt would repeat it."""

    def __post_init__(self) -> None:
        self.prompt_tokens = estimate_prompt(self.request)  # Now, since the request may be let go.


class Completer(Protocol):
    """Where completions come from: the upstream, or a dry run's stand-in."""

    is_dry_run: bool
    """It asks no model, so what it meters was not spent and what it says means nothing."""

    async def complete(self, targets: list[Target], job: CompletionJob) -> None:
        """Stream one reply to the listener, from the first of these servers that gives it."""
