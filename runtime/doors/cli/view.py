"""Draws a turn in the terminal as it happens."""

from dataclasses import dataclass
from typing import Self

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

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
        self._live = Live(self, refresh_per_second=10)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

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

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        cards = sorted(self._cards.copy().items(), key=lambda item: -1 if item[0] is None else item[0])
        rows = max(1, min(6, (console.height - 1) // max(1, len(cards)) - 2))
        for index, card in cards:
            text = Text(inert(card.text).strip(), style="" if card.stream == "answer" else "dim italic")
            tail = Text("\n").join(list(text.wrap(console, options.max_width - 4))[-rows:])
            author = "agent" if index is None else f"candidate {index}"
            title = Text(inert(f"{author}: {card.status}"))
            yield Panel(tail, title=title, title_align="left", border_style=card.colour)
