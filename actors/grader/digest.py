"""An agent's run as a text for the verifier, shortened to a given length by one rule. Pure.

The steps are sure of a quarter of the room, and the task and the diff of the rest. The last steps stay whole,
earlier ones lose their middles, and if that is not enough the earliest are left out.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from turnward.actors.guard.steps.harnesses import said_in, without_reminders
from turnward.protocol.conversation import Entry, Text, readable

EARLIER_STEP_CHARS = 600
_FOR_HEADINGS = 100
_FOR_A_MARK = 40
_LOOKS_LIKE_OURS = re.compile(r"\n(?=\[(?:tool|call|agent|user|end)\] |## The )")
"""Such a line within a step is indented, so that an agent's words cannot pass for a tool's or a check's."""
_A_FILES_DIFF = re.compile(r"^(?=diff --git )", re.MULTILINE)


class RunText(NamedTuple):
    """All that is known of a run."""

    task: str
    steps: Sequence[str]
    diff: str | None = None

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "RunText":
        opening = opening_in(entries)
        steps = [line.text for entry in entries[len(opening) :] for line in lines_of(entry)]
        return cls(task_in(opening), steps)


class Digest(NamedTuple):
    """What the verifier is shown of a candidate."""

    text: str
    is_shortened: bool = False


class Line(NamedTuple):
    """One thing that was said, called or seen."""

    text: str
    identity: str
    """It stays the same when a client writes its history anew, or clears an old result."""


def opening_in(entries: Sequence[Entry]) -> list[Entry]:
    return list(takewhile(lambda entry: entry.role != "assistant", entries))


def task_in(opening: Sequence[Entry]) -> str:
    return "\n\n".join(words for entry in opening if entry.role == "user" for words in _words_in(entry))


def lines_of(entry: Entry) -> Iterator[Line]:
    """System prompts, reasoning and a harness's own reminders are no evidence, and are left out."""
    for output in entry.outputs:
        yield Line(f"[tool] {without_reminders(readable(output.blocks))}", f"result {output.call_id}")
    if entry.role == "user":
        yield from (Line(f"[user] {words}", words) for words in _words_in(entry))
    elif entry.role == "assistant" and (words := entry.text.strip()):
        yield Line(f"[agent] {words}", "".join(words.split()))
    for call in entry.calls:
        yield Line(f"[call] {call.name}({call.text})", f"call {call.id}")


def _words_in(entry: Entry) -> Iterator[str]:
    said = (said_in(block.text) for block in entry.blocks if isinstance(block, Text))
    return (one.words for one in said if one.source in ("person", "markup"))


def digest_of(run: RunText, most: int) -> Digest:
    run = run._replace(steps=[_LOOKS_LIKE_OURS.sub("\n  ", step) for step in run.steps])
    whole = _laid_out(run)
    if len(whole) <= most:
        return Digest(whole)
    room = most - _FOR_HEADINGS
    for_the_steps = min(_length_of(run.steps), room // 4)
    for_the_task, for_the_diff = _shares([len(run.task), len(run.diff or "")], room - for_the_steps)
    task = clipped(run.task, for_the_task)
    diff = run.diff and _shortened_diff(run.diff, for_the_diff)
    steps = _shortened_steps(run.steps, room - len(task) - len(diff or ""))
    return Digest(_laid_out(RunText(task, steps, diff)), is_shortened=True)


def shortening_of(count: int, most: int) -> str:
    """What a verdict says of it."""
    runs = "One run was" if count == 1 else f"{count} runs were"
    return f"{runs} shortened to {most} characters for the verifier (verifier.run_chars)."


def clipped(text: str, most: int) -> str:
    """Its beginning and its end. An error is usually at one or the other."""
    if len(text) <= most:
        return text
    half = max(0, most - _FOR_A_MARK) // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[len(text) - half :]}"


def _laid_out(run: RunText) -> str:
    parts = [f"## The task\n{run.task}"] if run.task else []
    parts.append("\n".join(["## The steps", *run.steps]))
    if run.diff is not None:
        parts.append(f"## The diff\n{run.diff or '(Nothing was changed.)'}")
    return "\n\n".join(parts)


def _length_of(steps: Sequence[str]) -> int:
    return sum(map(len, steps)) + len(steps)


def _shares(needs: Sequence[int], room: int) -> list[int]:
    """Equal shares, but what one does not need goes to the others."""
    shares = [0] * len(needs)
    smallest_first = sorted(range(len(needs)), key=needs.__getitem__)
    for served, place in enumerate(smallest_first):
        shares[place] = min(needs[place], room // (len(needs) - served))
        room -= shares[place]
    return shares


def _shortened_diff(diff: str, room: int) -> str:
    """File by file, so that a lock file does not push out the code."""
    files = list(filter(None, _A_FILES_DIFF.split(diff)))
    shares = _shares([*map(len, files)], room)
    if all(share >= min(len(file), EARLIER_STEP_CHARS) for file, share in zip(files, shares, strict=True)):
        return "".join(map(clipped, files, shares))
    return _smallest_of(files, room)


def _smallest_of(files: Sequence[str], room: int) -> str:
    """Of too many files, the smallest fill three quarters of the room, and the others are only named."""
    shown = []
    names = []
    left = 3 * room // 4
    for file in sorted(files, key=len):
        piece = clipped(file, min(EARLIER_STEP_CHARS, room // 2))
        left -= len(piece)
        if left >= 0:
            shown.append(piece)
        else:
            names.append(file[:EARLIER_STEP_CHARS].partition("\n")[0])
    text = "".join(shown)
    return text + clipped("\n".join([f"[{len(names)} files left out]", *names]), room - len(text))


def _shortened_steps(steps: Sequence[str], room: int) -> list[str]:
    """Backwards from the end. Once half the room is used, each keeps only its own beginning and end."""
    if _length_of(steps) <= room:
        return list(steps)
    kept: list[str] = []
    left = room - _FOR_A_MARK
    for step in reversed(steps):
        is_near_the_end = left > room // 2
        step = clipped(step, room // 3 if is_near_the_end else EARLIER_STEP_CHARS)
        left -= len(step) + 1
        if left < 0:
            kept.append(f"[{len(steps) - len(kept)} earlier entries left out]")
            break
        kept.append(step)
    return kept[::-1]
