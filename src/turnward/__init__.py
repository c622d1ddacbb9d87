"""Run an LLM turn so that it can be trusted and stopped. The names here are the public API."""

from turnward import testing
from turnward.protocol.errors import Failure, TurnwardError
from turnward.protocol.events import (
    CandidateEnded,
    Delta,
    Discard,
    Ended,
    Hit,
    Progress,
    Scores,
    Started,
    ToolCalled,
    ToolReturned,
)
from turnward.protocol.message import Message
from turnward.protocol.records import HitRecord, Notice
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Usage, Verdict
from turnward.protocol.settings import Route
from turnward.runtime.agent.candidates import Subtask
from turnward.runtime.doors.python.blocking import SyncRuntime, SyncTurn, open_sync_runtime
from turnward.runtime.doors.python.bridge import AsyncioRuntime, open_asyncio_runtime
from turnward.runtime.doors.python.embedded import Runtime, open_runtime
from turnward.runtime.doors.python.interface import TurnHandle
from turnward.runtime.doors.python.remote import Client, connect
from turnward.runtime.doors.python.standalone import Guard

__all__ = [
    "AsyncioRuntime",
    "CandidateEnded",
    "Client",
    "Comparison",
    "CriteriaListing",
    "Curve",
    "Delta",
    "Discard",
    "Ended",
    "Failure",
    "Guard",
    "Hit",
    "HitRecord",
    "Message",
    "Notice",
    "Progress",
    "Route",
    "Runtime",
    "Scores",
    "Started",
    "Subtask",
    "SyncRuntime",
    "SyncTurn",
    "ToolCalled",
    "ToolReturned",
    "TurnHandle",
    "TurnwardError",
    "Usage",
    "Verdict",
    "connect",
    "open_asyncio_runtime",
    "open_runtime",
    "open_sync_runtime",
    "testing",
]
