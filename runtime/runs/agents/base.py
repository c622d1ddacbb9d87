"""What the known agents share: how one is invoked, and how it is pointed at us."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Invocation(NamedTuple):
    """One start of an agent."""

    arguments: Sequence[str]
    """Those after the program's name."""
    environment: Mapping[str, str]
    working_folder: Path = Path()

    @property
    def options(self) -> Sequence[str]:
        """The arguments that can be options."""
        return self.arguments[: self.arguments.index("--")] if "--" in self.arguments else self.arguments

    def folder(self, variable: str, in_the_home: str) -> Path:
        home = Path(self.environment.get("HOME") or "~").expanduser()
        return self.working_folder / Path(self.environment.get(variable) or home / in_the_home).expanduser()

    def values_of(self, *names: str) -> dict[int, str]:
        """The values of an option, each by the place just after it. `-c` may run into its value."""
        options = self.options
        values = {}
        for place, word in enumerate(options):
            if word in names and place + 1 < len(options):
                values[place + 2] = options[place + 1]
                continue
            for name in names:
                is_short = not name.startswith("--")
                if word.startswith(f"{name}=") or (is_short and word.startswith(name) and word != name):
                    values[place + 1] = word.removeprefix(name).removeprefix("=")
        return values

    def last_value_of(self, *names: str) -> str | None:
        return next(reversed(self.values_of(*names).values()), None)

    def adding(self, words: Sequence[str], *, after: Sequence[str]) -> list[str]:
        """The arguments with these words, which come after any option of those names, and so win over it."""
        place = max(self.values_of(*after), default=0)
        return [*self.arguments[:place], *words, *self.arguments[place:]]


class Redirected(NamedTuple):
    """The arguments with which an agent's requests come to us."""

    arguments: list[str]
    url: str | None = None
    """Where they then go, if the agent's own settings say so."""
