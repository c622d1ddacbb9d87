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
    """What narrows the value, as a unit does. Two are at odds unless one has all that the other has."""
    subjects: frozenset[str] = frozenset()
    """Whom it is said of."""
    directions: frozenset[str] = frozenset()
    """Which way a number goes, such as up or north."""
    also: str = ""
    """Another value that it gives, as the text after an option's letter does."""
    source: str = ""
    """The words in which it was given."""

    @classmethod
    def of(cls, words: str) -> "FinalAnswer":
        return cls(words, words)

    @property
    def essence(self) -> tuple[str, frozenset[str], frozenset[str], frozenset[str]]:
        """Answers that share this differ only in spelling."""
        return self.value, self.detail, self.subjects, self.directions

    @property
    def is_bare(self) -> bool:
        return not (self.detail or self.subjects or self.directions or self.also)

    def about(self, *subjects: str) -> "FinalAnswer":
        return replace(self, subjects=self.subjects.union(subjects))

    def written_as(self, source: str) -> "FinalAnswer":
        return replace(self, source=source)
