"""What a client may ask for. Commands refuse unknown fields."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from turnward.protocol.chat import Message
from turnward.protocol.settings import (
    MAX_STEPS,
    Count,
    CriteriaSpec,
    Evaluations,
    Millis,
    Patch,
    Pivots,
    StrategyName,
    Temperature,
)

Name = Annotated[str, Meta(min_length=1, max_length=200)]


class Addressed(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="type"):
    turn: Name
    session: Name | None = None


class Opening(Addressed, kw_only=True):
    """What every command that opens a turn takes."""

    model: Name | None = None
    timeout_ms: Millis | None = None
    max_output_tokens: Count | None = None
    deadline_ms: Millis | None = None
    max_calls: Count | None = None
    max_tokens: Count | None = None
    dry_run: bool = False


class Start(Opening, tag="start", kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    temperature: Temperature | None = None
    guard: Annotated[Patch, Meta(description="Keys of GuardSettings")] | bool | None = None
    verify: Annotated[Patch, Meta(description="Keys of VerifySettings")] | bool | None = None


class Judging(Opening, kw_only=True):
    problem: Annotated[str, Meta(pattern=r"\S")]
    context: str | None = None
    n_evaluations: Evaluations | None = None
    engine: Literal["turnward", "official"] = "turnward"

    def __post_init__(self) -> None:
        if self.engine == "official" and (
            self.max_calls or self.max_tokens or getattr(self, "online", False)
        ):
            raise ValueError("`engine: official` cannot honour `max_calls`, `max_tokens` or `online`")


class Select(Judging, tag="select", kw_only=True):
    candidates: Annotated[list[str], Meta(min_length=1, max_length=64)]
    criteria: CriteriaSpec | None = None
    strategy: StrategyName | None = None
    pivots: Pivots | None = None
    seed: int | None = None


class Compare(Judging, tag="compare", kw_only=True):
    trajectory_a: str
    trajectory_b: str
    criteria: CriteriaSpec | None = None


class Track(Judging, tag="track", kw_only=True):
    steps: Annotated[list[str], Meta(max_length=MAX_STEPS)] = []
    checkpoint_steps: Annotated[list[int], Meta(min_length=1)] | None = None
    online: bool = False
    """Stay open for `step` commands."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.steps and not self.online:
            raise ValueError("`steps` is empty")
        marks = self.checkpoint_steps or []
        if marks != sorted(set(marks)) or any(not 1 <= mark <= len(self.steps) for mark in marks):
            raise ValueError(f"`checkpoint_steps` must rise, from 1 to at most {len(self.steps)}")


class Criteria(Opening, tag="criteria", kw_only=True):
    name: str | None = None
    template: bool = False


class Step(Addressed, tag="step", kw_only=True):
    """The next step of an online `track`. One with no `text` completes the turn."""

    text: str | None = None


class Cancel(Addressed, tag="cancel", kw_only=True):
    pass


Command = Start | Select | Compare | Track | Criteria | Step | Cancel
