"""Tells what sort of input a file or a pipe holds, and runs the guard over it."""

import codecs
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from turnward.actors.guard.steps.review import Review, hit_of
from turnward.actors.guard.watch import Watch
from turnward.protocol.conversation import Stream
from turnward.protocol.errors import TurnwardError
from turnward.protocol.events import Hit
from turnward.protocol.formats.logs import reader_for
from turnward.protocol.formats.logs.base import Logged, LogReader, with_whole_characters
from turnward.protocol.formats.recordings import Recording, recorded
from turnward.protocol.records import Finding
from turnward.protocol.settings import GuardSettings
from turnward.runtime.doors.cli.input import MAX_INPUT_BYTES, Input
from turnward.runtime.doors.cli.shell import warn

MAX_OPEN_REVIEWS = 64
"""Of the conversations in one log. Past it, the one that was quiet longest is taken as ended."""
_JSON = re.compile(rb'\s*(?:\{\s*"|\[\s*[\[{"])')
_CONVERSATION = re.compile(rb'"(role|schema_version|messages|trajectory)"\s*:')
_NEXT_ROW = re.compile(rb"[^\n]*\}\s*\n\{")


class Scanned(NamedTuple):
    """What the guard would have done with one text or conversation."""

    hit: Hit | None
    chars: int
    """How many characters the model wrote."""
    chars_after: int
    """How many of them came after the hit."""
    steps: int = 0
    tokens: int = 0
    tokens_after: int = 0
    stop: Hit | None = None
    """Its first loop across steps, after which `tokens_after` were spent."""
    agent: str = ""

    @classmethod
    def of(cls, review: Review, agent: str) -> "Scanned":
        review.finish()
        return cls(
            hit=review.hit,
            chars=review.chars,
            chars_after=review.chars_after,
            steps=review.steps,
            tokens=review.tokens,
            tokens_after=review.tokens_after,
            stop=review.stop,
            agent=agent,
        )


class _Reviews:
    """A review of each conversation in one input."""

    def __init__(self, guard: GuardSettings) -> None:
        self._guard = guard
        self._open: dict[str, Review] = {}
        self._ended: list[Scanned] = []

    def add(self, entries: Iterable[Logged]) -> None:
        for entry, tokens, agent in entries:
            review = self._open.pop(agent, None) or Review(self._guard)
            self._open[agent] = review
            review.add(entry, tokens)
            if len(self._open) > MAX_OPEN_REVIEWS:
                self._end(next(iter(self._open)))

    def results(self) -> list[Scanned]:
        for agent in list(self._open):
            self._end(agent)
        return self._ended or [Scanned(None, 0, 0)]

    def _end(self, agent: str) -> None:
        self._ended.append(Scanned.of(self._open.pop(agent), agent))


class Scanner(NamedTuple):
    """The settings by which each sort of input is judged."""

    guard: GuardSettings
    guard_of_logs: GuardSettings
    stream: Stream

    async def anything(self, source: Input, name: str) -> list[Scanned]:
        head = await source.head()
        if found := await self._conversations(source, head, name):
            return found
        if _JSON.match(head) or name.lower().endswith((".json", ".jsonl")):
            warn(
                f"{name} is read as plain text, since it is no conversation or log that turnward knows. "
                'Lines of {"text"} or {"messages"} need --jsonl.'
            )
        return [await self._text(source)]

    async def only_logs(self, source: Input, name: str) -> list[Scanned]:
        """Nothing, if it is no log and no conversation."""
        return await self._conversations(source, await source.head(), name)

    def recording(self, recording: Recording) -> list[Scanned]:
        reviews = _Reviews(self.guard_of_logs if recording.is_an_agents_log else self.guard)
        reviews.add(recording.logged)
        return reviews.results()

    def text(self, text: str, stream: Stream | None) -> Scanned:
        watch = Watch(self.guard, stream or self.stream)
        return _of_text(watch, watch.feed(text) or watch.finish(), stream or self.stream)

    async def _conversations(self, source: Input, head: bytes, name: str) -> list[Scanned]:
        if reader := reader_for(head):
            return await self._log(source, reader, name)
        if not _JSON.match(head) or _NEXT_ROW.match(head):
            return []
        is_small = source.size is not None and source.size < MAX_INPUT_BYTES
        if is_small or _CONVERSATION.search(head):
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                document = msgspec.json.decode(with_whole_characters(await source.whole()))
                if _holds_messages(document) and (recording := recorded(document)):
                    return self.recording(recording)
        return []

    async def _log(self, source: Input, reader: LogReader, name: str) -> list[Scanned]:
        """A last line that cannot be read is still being written."""
        reviews = _Reviews(self.guard_of_logs)
        damaged = 0
        first_fault = ""
        fault = ""
        while line := await source.line():
            if fault:
                damaged += 1
                first_fault = first_fault or fault
            try:
                fault = ""
                reviews.add(reader.read(with_whole_characters(line)))
            except TurnwardError as error:
                fault = f"line {source.line_number}: {error}"
        if damaged:
            warn(f"{name}: lines that could not be read were left out: {damaged}. The first is {first_fault}")
        reviews.add(reader.finish())
        return reviews.results()

    async def _text(self, source: Input) -> Scanned:
        """It is read only as far as its hit, so that a live pipe is reported at once."""
        watch = Watch(self.guard, self.stream)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
        finding = None
        try:
            while not finding and (data := await source.some()):
                finding = watch.feed(decoder.decode(data))
            finding = finding or watch.feed(decoder.decode(b"", final=True)) or watch.finish()
        except UnicodeDecodeError as error:
            raise TurnwardError("bad_input", f"The input is not UTF-8: {error.reason}.") from None
        return _of_text(watch, finding, self.stream)


def _holds_messages(document: object) -> bool:
    """A list of anything else is some program's data, and not a history with mistakes in it."""
    match document:
        case {"messages": list(items)} | {"input": list(items)} | list(items):
            keys = [item.keys() for item in items if isinstance(item, dict)]
            return not items or any(one >= {"role", "content"} or one & {"call_id", "parts"} for one in keys)
    return True


def _of_text(watch: Watch, finding: Finding | None, stream: Stream) -> Scanned:
    if not finding:
        return Scanned(None, watch.chars, 0)
    return Scanned(hit_of(finding, stream), watch.chars, watch.chars - finding.offset)
