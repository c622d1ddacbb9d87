"""A candidate's final answer, as a vote and `eval` compare it."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

AnswerForm = Literal["number", "option", "formula", "code", "words"]


class FinalAnswer(Struct, frozen=True):
    """What a text comes to. Two agree if their values are equal, and what else they say is not at odds."""

    value: str
    shown: str
    """Its name in a verdict."""
    form: AnswerForm = "words"
    detail: frozenset[str] = frozenset()
    """A number's unit or what it counts, or the words of an option."""
    names: frozenset[str] = frozenset()
    """Whom or what it is said of."""
    directions: frozenset[str] = frozenset()
    """Whether a number is said to be up or down, earlier or later."""
    wording: str = ""
    """Another value that it gives: the text after an option's letter, or what a program is said to print."""
    source: str = ""
    """The words in which it was given, for Math-Verify."""

    @classmethod
    def of(cls, words: str) -> "FinalAnswer":
        return cls(words, words)

    @property
    def essence(self) -> tuple[str, frozenset[str], frozenset[str], frozenset[str]]:
        """Answers that share this differ only in spelling."""
        return self.value, self.detail, self.names, self.directions

    def about(self, *names: str) -> "FinalAnswer":
        return replace(self, names=self.names.union(names))

    def written_as(self, source: str) -> "FinalAnswer":
        return replace(self, source=source)
