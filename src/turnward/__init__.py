"""Run an LLM turn so that it can be trusted and stopped. The names here are the public API."""

from turnward import testing
from turnward.protocol.errors import Failure, FatalToolError, TurnwardError
from turnward.protocol.events import (
    ApprovalNeeded,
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
from turnward.runtime.doors.python.blocking import (
    SyncClient,
    SyncRuntime,
    SyncTurn,
    connect_sync,
    open_sync_runtime,
)
from turnward.runtime.doors.python.bridge import (
    AsyncioClient,
    AsyncioRuntime,
    connect_asyncio,
    open_asyncio_runtime,
)
from turnward.runtime.doors.python.embedded import Runtime, open_runtime
from turnward.runtime.doors.python.interface import TurnHandle
from turnward.runtime.doors.python.remote import Client, connect
from turnward.runtime.doors.python.standalone import Guard

__all__ = [
    "ApprovalNeeded",
    "AsyncioClient",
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
    "FatalToolError",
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
    "SyncClient",
    "SyncRuntime",
    "SyncTurn",
    "ToolCalled",
    "ToolReturned",
    "TurnHandle",
    "TurnwardError",
    "Usage",
    "Verdict",
    "connect",
    "connect_asyncio",
    "connect_sync",
    "open_asyncio_runtime",
    "open_runtime",
    "open_sync_runtime",
    "testing",
]
