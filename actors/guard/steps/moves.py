"""One step of an agent as fingerprints. Nothing here keeps any of its text."""

import re
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, get_args
from zlib import crc32

import msgspec

from turnward.actors.guard.steps import signs
from turnward.actors.guard.steps.harnesses import COMMAND_KEYS, bare_arguments, is_a_jobs_output
from turnward.actors.guard.steps.signs import ResultKind
from turnward.protocol.conversation import ToolUse
from turnward.protocol.message import Opaque

LONG_RESULT = 500
MAX_LINES = 256
"""The lines of a longer result are not remembered."""
MAX_FILES = 16
_PATH_KEY = re.compile(r".*(?:path|(?<!pro)file|filename|(?<!work)dir|directory)", re.IGNORECASE)
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+")
_WAITING_TOOLS = {"wait", "await", "sleep"}
_SENDING_TOOLS = {"send", "post", "notify", "reply", "say"}
_BY_WEIGHT: tuple[ResultKind, ...] = get_args(ResultKind)


class Action(NamedTuple):
    """One call, one command that was written as text, or a reply that only talks."""

    exact: int
    rough: int
    """Without its numbers and punctuation."""
    tool: int = 0
    acts: bool = True
    sleeps: bool = False
    watches: bool = False
    """It reads what a job in the background has printed so far."""
    writes: bool = False
    """It is a shell command that writes a file, whatever else it goes on to do."""
    changes: bool = False
    """It writes, or it names a file and has other text for it, as an edit has."""
    is_a_phrase: bool = False
    """It is several words, and not the name of an item or a short reply."""
    names_an_item: bool = False
    """Its arguments are single words or numbers, and no file."""
    verb: int = 0
    """Its tool, and the program that it runs."""
    files: frozenset[int] = frozenset()
    message: bytes = b""
    """The checksums of its words, if all that it does is to send them to someone."""

    @classmethod
    def of_call(cls, call: ToolUse) -> "Action":
        arguments = _arguments_of(call)
        name = [word.lower() for word in _NAME_WORD.findall(call.name)]
        texts = {key: value for key, value in arguments.items() if isinstance(value, str)}
        command = _command_in(arguments)
        paths = [value for key, value in texts.items() if _PATH_KEY.fullmatch(key)]
        patched = [file for text in texts.values() for file in signs.files_patched_by(text)]
        writes = signs.writes(command or "")
        is_plain = command is None and not paths
        has_a_phrase = any(" " in text for text in texts.values())
        shown = canonical_call(call)
        return cls(
            exact=hash(shown),
            rough=_roughly(shown),
            tool=hash(call.name),
            sleeps=_is_for_waiting(name) or command == "" or signs.sleeps(command or ""),
            watches=any(map(is_a_jobs_output, paths)),
            writes=writes,
            changes=writes or bool(patched) or 0 < len(paths) < len(texts),
            is_a_phrase=is_plain and has_a_phrase,
            names_an_item=is_plain and not has_a_phrase,
            verb=hash((call.name, *signs.words_of((command or "")[:40])[:1])),
            files=_names(patched or paths or signs.files_in(command or "")),
            message=_message_in(arguments) if command is None and _SENDING_TOOLS & set(name) else b"",
        )

    @classmethod
    def of_text(cls, reply: str, *, may_act: bool) -> "Action":
        if not (may_act and (command := signs.commands_in(reply))):
            said = " ".join(reply.split())
            return cls(hash(said), _roughly(said), acts=False, is_a_phrase=said.count(" ") > 2)
        writes = signs.writes(command) and not command.startswith("<")
        return cls(
            exact=hash(command),
            rough=_roughly(command),
            sleeps=signs.sleeps(command.replace(">", ">\n")),
            writes=writes,
            changes=writes,
            verb=hash(tuple(signs.words_of(command.partition("\n")[2][:40])[:1])),
            files=_names(signs.files_patched_by(command) or signs.files_in(command)),
        )


class Observation(NamedTuple):
    """What one action gave."""

    exact: int
    outcome: int
    """The same for results that differ only in times, ids and pids."""
    shape: int
    """The same for results that differ only in numbers."""
    cause: int
    """The same for failures that say one thing of different names or files."""
    ending: int
    """The same for failures that end alike."""
    size: int
    line_count: int
    kind: ResultKind
    is_an_error: bool
    lines: bytes
    """Their checksums, if it is long."""
    worked_on: frozenset[int]
    """The action's files, unless it failed over them. To read a file and to change it are two things."""
    prompts: bool = False
    """It is no result, but a program's way of telling an agent that only talked to go on."""

    @classmethod
    def of(cls, text: str, action: Action, *, flagged: bool = False) -> "Observation":
        """`flagged` says that the harness marked it as an error."""
        edges = signs.edges_of(text)
        kind = signs.kind_of(edges, after_a_sleep=action.sleeps)
        if flagged and not edges.startswith("exit code"):
            kind = "failure"
        elif action.watches and kind != "failure":
            kind = "pending"
        is_an_error = kind == "failure" and (flagged or signs.is_an_error(edges))
        worked_on = action.files
        if is_an_error:
            worked_on = action.files - _names(signs.files_named_by(edges)) if action.writes else frozenset()
        if action.names_an_item and signs.says_not_found(edges):  # That is an answer, even as an error.
            worked_on = frozenset([action.exact])
        lines = signs.lines_of(text)
        return cls(
            exact=hash(signs.without_timing(text)),
            outcome=signs.fingerprint(text, kind),
            shape=signs.shape_of(edges),
            cause=signs.cause_of(edges, of_an_edit=action.changes) if is_an_error else 0,
            ending=signs.ending_of(edges) if kind == "failure" else 0,
            size=len(text),
            line_count=len(lines),
            kind=kind,
            is_an_error=is_an_error,
            lines=_checksums(lines) if len(text) >= LONG_RESULT else action.message,
            worked_on=frozenset(hash((file, action.changes)) for file in worked_on),
        )

    @classmethod
    def together(cls, results: Sequence["Observation"]) -> "Observation":
        """The results of calls that were made at once. Their order does not matter."""
        if len(results) == 1:
            return results[0]
        lines = b"".join(result.lines for result in results)
        is_known = all(result.lines for result in results) and len(array("I", lines)) <= MAX_LINES
        return cls(
            exact=_in_any_order(result.exact for result in results),
            outcome=_in_any_order(result.outcome for result in results),
            shape=_in_any_order(result.shape for result in results),
            cause=_in_any_order({result.cause for result in results}),
            prompts=all(result.prompts for result in results),
            ending=_in_any_order(result.ending for result in results),
            size=sum(result.size for result in results),
            line_count=max(result.line_count for result in results),
            kind=min((result.kind for result in results), key=_BY_WEIGHT.index),
            is_an_error=all(result.is_an_error for result in results),
            lines=lines if is_known else b"",
            worked_on=frozenset(sorted(file for result in results for file in result.worked_on)[:MAX_FILES]),
        )


class Move(NamedTuple):
    """One step: what the agent did, what came of it, and how that compares with the steps before."""

    identity: int
    """By this the step is known again in a later request."""
    action: Action
    result: Observation
    seen: int = 0
    """How often the same action has had the same outcome in the last steps."""
    breaks_ground: bool = False
    """It worked on a file that no step before it did."""
    novelty: float = 1.0
    """The share of the lines of its long result that have not been seen before."""
    idle: int = 0
    """For how many steps, up to this one, nothing has been new."""
    drifting: int = 0
    """The same, if a change of numbers alone is not taken as new."""

    @property
    def waits(self) -> bool:
        return self.action.sleeps or self.result.kind == "pending"

    @property
    def failed(self) -> bool:
        return self.result.kind == "failure"

    @property
    def is_stale(self) -> bool:
        return not self.novelty

    def repeats(self, other: "Move") -> bool:
        return self.action.exact == other.action.exact and self.result.outcome == other.result.outcome


def at_once(actions: Sequence[Action]) -> Action:
    """The calls of one reply as one action. Their order does not matter."""
    if len(actions) == 1:
        return actions[0]
    return Action(
        exact=_in_any_order(action.exact for action in actions),
        rough=_in_any_order(action.rough for action in actions),
        tool=_in_any_order({action.tool for action in actions}),
        sleeps=any(action.sleeps for action in actions),
        changes=any(action.changes for action in actions),
        verb=_in_any_order({action.verb for action in actions}),
    )


def canonical_call(call: ToolUse) -> str:
    """A call as text that is the same for the same call, however it was laid out or captioned."""
    arguments = call.text
    with suppress(msgspec.DecodeError, RecursionError):
        decoded = msgspec.json.decode(arguments)
        meant = bare_arguments(call.name, decoded) if isinstance(decoded, dict) else decoded
        arguments = msgspec.json.encode(meant, order="sorted").decode()
    return f"{call.name}({arguments})"


def _arguments_of(call: ToolUse) -> Opaque:
    with suppress(msgspec.DecodeError, RecursionError):
        return bare_arguments(call.name, msgspec.json.decode(call.text, type=Opaque))
    return {}


def _command_in(arguments: Opaque) -> str | None:
    """It is empty for a call that types nothing, and only lets time pass."""
    command = next((arguments[key] for key in COMMAND_KEYS if key in arguments), None)
    if isinstance(command, list):
        return " ".join(map(str, command))
    return command if isinstance(command, str) else None


def _roughly(action: str) -> int:
    return hash("".join(signs.words_of(action[:2_000].lower())))


def _is_for_waiting(name: list[str]) -> bool:
    """By the words of a tool's name. To create a poll is not to poll."""
    return name[:1] == ["poll"] or not _WAITING_TOOLS.isdisjoint(name)


def _message_in(arguments: Opaque) -> bytes:
    """The same word to someone else is another word."""
    phrases = [value for value in arguments.values() if isinstance(value, str) and " " in value]
    recipient = [value for value in arguments.values() if value not in phrases]
    mark = crc32(repr(recipient).encode())
    words = re.findall(r"\w+", " ".join(phrases).lower())
    return _checksums([f"{mark} {word}".encode() for word in words])


def _names(files: Sequence[str]) -> frozenset[int]:
    return frozenset(hash(file.lower().removeprefix("./")) for file in files[:MAX_FILES])


def _checksums(pieces: Sequence[bytes]) -> bytes:
    return array("I", set(map(crc32, pieces))).tobytes() if len(pieces) <= MAX_LINES else b""


def _in_any_order(numbers: Iterable[int]) -> int:
    return hash(tuple(sorted(numbers)))
