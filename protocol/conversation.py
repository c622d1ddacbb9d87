"""A conversation with a model, in no vendor's shape. The package `formats` reads and writes the vendors'."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from msgspec import Raw, Struct

from turnward.protocol.errors import TurnwardError
from turnward.protocol.message import Opaque, ToolSpec
from turnward.protocol.results import Spend
from turnward.protocol.settings import FormatName

Stream = Literal["answer", "reasoning", "tool"]


class Sourced(Struct, kw_only=True, omit_defaults=True):
    """The base of what came in some wire format, and may have to go back in it."""

    origin: FormatName | None = None
    native: Opaque = {}
    """What only the format it came in understands, such as a signature. It goes back in that format."""

    def native_in(self, name: FormatName) -> Opaque:
        return self.native if self.origin == name else {}


class Block(Sourced, kw_only=True, tag=True):
    """One piece of what was said: text, a thought, an image, a call or its output."""

    stream: ClassVar[Stream | None] = None
    """Where the guard and the turn's owner get its text."""
    text: str = ""


class Text(Block, kw_only=True):
    """Words that the user or the model said."""

    stream = "answer"


class Thought(Block, kw_only=True):
    """The model's reasoning."""

    stream = "reasoning"


class Declined(Block, kw_only=True):
    """The words with which a model refused."""


class Image(Block, kw_only=True):
    """A picture that the model is shown."""

    url: str
    """Also a `data:` URL."""


class Foreign(Block, kw_only=True):
    """A block that we can only carry, in `native`."""

    kind: str


class ToolUse(Block, kw_only=True):
    """A call that the model made. Its `text` is its arguments."""

    stream = "tool"
    id: str
    name: str


class ToolOutput(Block, kw_only=True):
    """What the call with this id gave."""

    call_id: str
    blocks: list[Text | Image | Foreign]
    error: bool = False


AnyBlock = Text | Thought | Declined | Image | Foreign | ToolUse | ToolOutput


class Entry(Sourced):
    """One speaker's part of a conversation. Tools' outputs are in an entry of the user's."""

    role: Literal["system", "user", "assistant"]
    blocks: list[AnyBlock]

    @classmethod
    def of(cls, role: Literal["system", "user", "assistant"], text: str) -> "Entry":
        return cls(role, [Text(text=text)])

    @property
    def text(self) -> str:
        return readable(self.blocks)

    @property
    def calls(self) -> list[ToolUse]:
        return [block for block in self.blocks if isinstance(block, ToolUse)]

    @property
    def outputs(self) -> list[ToolOutput]:
        return [block for block in self.blocks if isinstance(block, ToolOutput)]


class Original(Struct):
    """A proxy client's own request. Its fields are views into its body, decoded only as they are needed."""

    format: FormatName
    fields: dict[str, Raw]
    headers: Mapping[str, str]
    query: str = ""
    droppable: tuple[str, ...] = ()
    """Fields that the operator lets a translation lose."""
    messages: list[Raw] | None = None
    """Its conversation, once that has been split."""

    def let_go(self, history: str, keep: bytes | None) -> None:
        """Free its conversation, but for the messages that hold `keep`. It cannot be sent again."""
        kept = [bytes(raw) for raw in self.messages or () if keep and keep in bytes(raw)]
        self.fields = {name: raw.copy() for name, raw in self.fields.items() if name != history}
        self.fields[history] = Raw(b"[%b]" % b",".join(kept))
        self.messages = []


class Schema(Struct):
    """Asks for JSON, of this shape if one is given."""

    schema: Opaque | None = None
    name: str = "output"
    strict: bool | None = None


class ModelRequest(Struct, kw_only=True):
    """One streamed completion, before it is put into a server's format."""

    original: Original | None = None
    """If there is one, it is the request, and the other fields only add to it."""
    entries: list[Entry] = []
    tools: list[ToolSpec] = []
    tool_choice: Literal["auto", "none", "required"] | None = None
    forced_tool: str | None = None
    parallel_calls: bool | None = None
    output: Schema | None = None
    effort: str | None = None
    stop: list[str] = []
    top_p: float | None = None
    penalty: float = 0
    """Against repeated tokens. It is sent only to servers that are known to take it."""
    params: Opaque = {}
    """More fields, by their names in Chat Completions."""
    temperature: float | None = None
    max_output_tokens: int | None = None
    terse: bool = False
    """The output limit is only our guess at a short reply, which a model that thinks first cannot keep to."""
    top_logprobs: int = 0
    prefill: str = ""
    no_thinking: bool = False
    """Ask the server not to think first."""
    repeats_wanted: int = 0
    """How many times the user asked for one thing to be done."""
    sample: int = 0
    """Added to a `seed`, so that the candidates of one request differ."""


class Completion(Sourced, kw_only=True):
    """One reply of a model, as far as it has come."""

    blocks: list[AnyBlock] = []
    finish: str | None = None
    """`stop`, `tool_calls`, `length`, `content_filter`, or the server's own word. None until it ends."""
    logprobs: list[Raw] = []
    """One for each token, as Chat Completions gives it."""
    spend: Spend | None = None
    route: str | None = None
    headers: Mapping[str, str] = {}
    """Those of the server's that a proxy's client should get."""

    @property
    def whole(self) -> bool:
        return self.finish in ("stop", "tool_calls")

    @property
    def calls(self) -> list[ToolUse]:
        """Its tool calls. A reply that was cut has none, so that half a call is never run."""
        return [block for block in self.blocks if self.whole and isinstance(block, ToolUse)]

    @property
    def sendable(self) -> list[AnyBlock]:
        """Its blocks, without the calls of a reply that was cut."""
        return [block for block in self.blocks if self.whole or not isinstance(block, ToolUse)]

    @property
    def text(self) -> str:
        return self.text_of(Text)

    def text_of(self, kind: type[Block]) -> str:
        return "".join(block.text for block in self.blocks if isinstance(block, kind))

    def checked(self) -> "Completion":
        """The reply itself. Raises unless a turn of ours can go on from it."""
        if words := self.text_of(Declined):
            raise TurnwardError("model_refused", f"The model refused: {words[:1_000]}")
        if not self.whole and self.finish != "length":
            raise TurnwardError(
                "bad_finish", f"The server ended the reply with finish_reason {self.finish!r}."
            )
        if not self.whole and any(isinstance(block, ToolUse) for block in self.blocks):
            raise TurnwardError("cut_tool_call", "The output limit cut a tool call, so it was not run.")
        return self


def readable(blocks: Sequence[Block]) -> str:
    """What was said, with a mark for each thing that is not text."""
    lines = []
    for block in blocks:
        match block:
            case Text() | Declined() if block.text:
                lines.append(block.text)
            case Image():
                lines.append("[image]")
            case Foreign():
                lines.append(f"[{block.kind}]")
    return "\n".join(lines)


def transcript(entries: Sequence[Entry]) -> str:
    """A conversation as text for a verifier to read. A lone question is left as it is."""
    if len(entries) == 1 and entries[0].role == "user" and not entries[0].outputs:
        return entries[0].text
    lines = []
    for entry in entries:
        lines += [f"[tool] {readable(output.blocks)}" for output in entry.outputs]
        if entry.text:
            lines.append(f"[{entry.role}] {entry.text}")
        lines += [f"[call] {call.name}({call.text})" for call in entry.calls]
    return "\n\n".join(lines)


def attachments(entries: Sequence[Entry]) -> list[Image | Foreign]:
    """What a model was shown that its transcript leaves out."""
    shown = [block for entry in entries if entry.role == "user" for block in entry.blocks]
    shown += [block for entry in entries for output in entry.outputs for block in output.blocks]
    return [block for block in shown if isinstance(block, Image | Foreign)]
