"""Recorded agent runs, as the problem and steps that `track` takes."""

from typing import Any

from turnward.protocol.commands import Track
from turnward.protocol.conversation import Entry, transcript
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.recordings import recorded


def as_track(document: Any) -> Any:
    """A recorded run as the fields of `track`. A step is a reply with all that answers it."""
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
    given = document if isinstance(document, dict) else {}
    own = {key: given[key] for key in ("id", *Track.__struct_fields__) if key in given}
    return {"problem": "\n\n".join(task)} | own | {"steps": [transcript(step) for step in steps]}
