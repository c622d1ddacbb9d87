"""Recorded agent runs, as the problem and steps that `track` takes."""

from typing import Any

from turnward.protocol.commands import Track
from turnward.protocol.conversation import Entry, transcript
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.recordings import recorded


def as_track(document: Any) -> Any:
    """A step is a reply with all that answers it, and the task is what the user said first."""
    entries = recorded(document)
    if entries is None:
        return document
    task: list[str] = []
    steps: list[list[Entry]] = []
    for entry in entries:
        if entry.role == "assistant":
            steps.append([entry])
        elif steps:
            steps[-1].append(entry)
        elif entry.role == "user":
            task.append(entry.text)
    if not steps:
        raise TurnwardError("bad_message", "The run has no step by the assistant.")
    own = {
        key: document[key]
        for key in ("id", *Track.__struct_fields__)
        if isinstance(document, dict) and key in document
    }
    return {"problem": "\n\n".join(task)} | own | {"steps": [transcript(step) for step in steps]}
