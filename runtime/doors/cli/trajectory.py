"""Recorded agent runs, as the problem and steps that `track` takes."""

from typing import Any

import msgspec
from msgspec import Struct

from turnward.protocol.codec import validated
from turnward.protocol.conversation import transcript
from turnward.protocol.errors import TurnwardError
from turnward.protocol.formats.chat.history import entry_of
from turnward.protocol.message import Message, Opaque


class _AtifCall(Struct):
    function_name: str
    arguments: Any = None


class _AtifResult(Struct):
    content: str | list[Opaque] | None = None


class _AtifObservation(Struct):
    results: list[_AtifResult] = []


class _AtifStep(Struct):
    source: str
    message: str | list[Opaque] | None = None
    tool_calls: list[_AtifCall] | None = None
    observation: _AtifObservation | None = None


def as_track(document: Any) -> Any:
    """A chat `messages` list or an ATIF trajectory, bare or wrapped. Anything else is left as it is."""
    if isinstance(document, list):
        document = {"messages": document}
    if not isinstance(document, dict):
        return document
    if "messages" in document:
        rest = {key: value for key, value in document.items() if key != "messages"}
        return _from_chat(validated(document["messages"], list[Message])) | rest
    atif = document.get("trajectory", document)
    if isinstance(atif, dict) and str(atif.get("schema_version")).startswith("ATIF"):
        rest = {key: document[key] for key in ("problem", "checkpoint_steps") if key in document}
        steps = validated(atif.get("steps"), list[_AtifStep])
        return _from_chat([message for step in steps for message in _from_atif(step)]) | rest
    return document


def _from_atif(step: _AtifStep) -> list[Message]:
    said = Message("user" if step.source == "user" else "system", step.message)
    if step.source == "agent":
        calls = [
            f"[call] {c.function_name}({msgspec.json.encode(c.arguments).decode()})"
            for c in step.tool_calls or ()
        ]
        said = Message("assistant", "\n".join([said.text, *calls]))
    return [
        said,
        *(Message("tool", result.content) for result in (step.observation or _AtifObservation()).results),
    ]


def _from_chat(messages: list[Message]) -> dict[str, Any]:
    """A step is an assistant message with all that answers it. The task is what the user said first."""
    task: list[str] = []
    steps: list[list[Message]] = []
    for message in messages:
        if message.role == "assistant":
            steps.append([message])
        elif steps:
            steps[-1].append(message)
        elif message.role == "user":
            task.append(message.text)
    if not steps:
        raise TurnwardError("bad_message", "The run has no step by the assistant.")
    return {"problem": "\n\n".join(task), "steps": [transcript([*map(entry_of, step)]) for step in steps]}
