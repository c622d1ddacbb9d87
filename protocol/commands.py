"""What a client may ask for. Commands refuse unknown fields."""

from typing import Annotated

from msgspec import Meta, Struct

from turnward.protocol.chat import Message
from turnward.protocol.settings import Count, Millis, Patch, Temperature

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


class Cancel(Addressed, tag="cancel", kw_only=True):
    pass


Command = Start | Cancel
