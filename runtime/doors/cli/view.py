"""Draws a turn in the terminal as it happens."""

import os
from dataclasses import dataclass

import wcwidth

from turnward.protocol.events import (
    CandidateEnded,
    Delta,
    Discard,
    Ended,
    Hit,
    Scores,
    ToolCalled,
    ToolReturned,
    TurnEvent,
)
from turnward.runtime.doors.cli.live_lines import clipped_to, styled
from turnward.runtime.doors.cli.shell import inert

_TAIL = 2_000


@dataclass
class _Card:
    text: str = ""
    stream: str = "answer"
    status: str = "writing"
    colour: str = "cyan"


class LiveView:
    """A panel for each candidate, with the end of its text and how it stands."""

    def __init__(self) -> None:
        self._cards: dict[int | None, _Card] = {}

    def show(self, event: TurnEvent) -> None:
        match event:
            case Delta(candidate=index, stream=stream, text=text):
                card = self._card(index)
                before = card.text if card.stream == stream else ""
                card.text = (before + text)[-_TAIL:]
                card.stream = stream
            case Hit(candidate=index, rule=rule, unit=unit, repeats=repeats):
                self._mark(index, f"loop ({rule}): {unit[:30]!r} x{repeats}", "red")
            case Discard(candidate=index):
                self._cards[index] = _Card(status="looped, trying again", colour="yellow")
            case CandidateEnded(candidate=index, passed=False):
                self._mark(index, "failed a check", "red")
            case CandidateEnded(candidate=index, outcome="completed"):
                self._mark(index, "cut by the output limit" if event.truncated else "written", "blue")
            case CandidateEnded(candidate=index, error=error) if error:
                self._mark(index, f"dropped: {error.message}", "red")
            case ToolCalled(candidate=index, name=name):
                self._mark(index, f"calling {name}", "magenta")
            case ToolReturned(candidate=index, name=name, error=failed):
                self._cards[index] = _Card(status=f"{name} {'failed' if failed else 'returned'}")
            case Scores(scores=scores):
                self._score(scores)
            case Ended(verdict=verdict) if verdict:
                self._score(verdict.scores or [])
                status = "chosen" if verdict.score is None else f"best, {verdict.score:.2f}"
                self._mark(verdict.index, status, "green")

    def _card(self, index: int | None) -> _Card:
        return self._cards.setdefault(index, _Card())

    def _mark(self, index: int | None, status: str, colour: str) -> None:
        card = self._card(index)
        card.status = status
        card.colour = colour

    def _score(self, scores: list[float | None]) -> None:
        for index, score in enumerate(scores):
            if score is not None:
                self._mark(index, f"score {score:.2f}", "blue")

    def draw(self, size: os.terminal_size) -> list[str]:
        cards = sorted(self._cards.copy().items(), key=lambda item: -1 if item[0] is None else item[0])
        rows = max(1, min(6, (size.lines - 1) // max(1, len(cards)) - 2))
        width = max(size.columns - 4, 4)
        return [line for index, card in cards for line in _panel(index, card, width, rows)]


def _panel(index: int | None, card: _Card, width: int, rows: int) -> list[str]:
    """`width` and `rows` are those of its text."""
    author = "agent" if index is None else f"candidate {index}"
    title = clipped_to(width - 2, inert(f"{author}: {card.status}"))
    side = styled("│", card.colour)
    lines = [styled(f"╭─ {title} {'─' * (width - 1 - wcwidth.width(title))}╮", card.colour)]
    for line in _last_lines(card.text, width, rows):
        padded = wcwidth.ljust(line, width)
        lines.append(f"{side} {padded if card.stream == 'answer' else styled(padded, 'faint')} {side}")
    return [*lines, styled(f"╰{'─' * (width + 2)}╯", card.colour)]


def _last_lines(text: str, width: int, rows: int) -> list[str]:
    paragraphs = inert(text).strip().split("\n")[-rows:]
    return [line for paragraph in paragraphs for line in wcwidth.wrap(paragraph, width) or [""]][-rows:]
