"""Run an LLM turn so that it can be trusted and stopped. The names here are the public API."""

import sys

from turnward.actors.upstream import testing
from turnward.protocol.chat import Message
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
from turnward.protocol.records import HitRecord, Notice
from turnward.protocol.results import Comparison, CriteriaListing, Curve, Usage, Verdict
from turnward.protocol.settings import Route
from turnward.runtime.api import TurnHandle
from turnward.runtime.bridge import (
    AsyncioRuntime,
    SyncRuntime,
    SyncTurn,
    open_asyncio_runtime,
    open_sync_runtime,
)
from turnward.runtime.client import Client, connect
from turnward.runtime.embedded import Runtime, open_runtime
from turnward.runtime.job import Subtask

sys.modules[f"{__name__}.testing"] = testing  # It lives beside the client whose seam it enters.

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
