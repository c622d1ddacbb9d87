"""Run an LLM turn so that it can be trusted and stopped. The names here are the public API."""

from turnward.protocol.chat import Message
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import CandidateEnded, Delta, Discard, Ended, Hit, Scores, Started
from turnward.protocol.results import Usage, Verdict
from turnward.protocol.settings import Route
from turnward.runtime.api import TurnHandle
from turnward.runtime.embedded import Runtime, open_runtime

__all__ = [
    "CandidateEnded",
    "Delta",
    "Discard",
    "Ended",
    "Hit",
    "Message",
    "Route",
    "Runtime",
    "Scores",
    "Started",
    "TurnHandle",
    "TurnwardError",
    "Usage",
    "Verdict",
    "open_runtime",
]
