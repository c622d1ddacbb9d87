"""The `input` of a request to a server of Responses: ours, or a client's own with our seals opened."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import Raw, Struct

from turnward.protocol import codec
from turnward.protocol.codec import without
from turnward.protocol.conversation import Entry, Original
from turnward.protocol.formats import signatures
from turnward.protocol.formats.asides import Layout, in_a_result, shown_before, with_words
from turnward.protocol.formats.base import NOTICE_MARK, holds, messages_in
from turnward.protocol.formats.call_ids import with_fitting_ids
from turnward.protocol.formats.responses import compaction
from turnward.protocol.formats.responses.items import items_of
from turnward.protocol.message import Opaque
from turnward.protocol.settings import Target

_RESULTS = ("function_call_output", "custom_tool_call_output")
_WHOLE_WITHOUT_ID = ("message", "function_call", "custom_tool_call")


class _Head(Struct):
    """As much of an item as says whose it is."""

    type: str | None = None
    role: str | None = None
    encrypted_content: str | None = None

    @property
    def is_the_models(self) -> bool:
        kind = self.type or ""
        return self.role == "assistant" or kind == "reasoning" or kind.endswith("_call")


class ResponsesLayout(Layout):
    """An aside is the end of the last item, if that is the user's or a tool's."""

    def _written(self, entry: Entry) -> Iterator[Opaque]:
        return items_of(entry)

    def _join(self, words: str) -> bool:
        item = self._opened(-1)
        if item.get("type") == compaction.TRIGGER:  # It must stay last.
            self.messages[-1:-1] = self._written(Entry.of("user", words))
        elif item.get("type") in _RESULTS:
            item["output"] = with_words(item.get("output"), in_a_result(words), "input_text")
        elif item.get("role") == "user":
            item["content"] = with_words(item.get("content"), words, "input_text")
        else:
            return False
        return True


def items_in(original: Original) -> list[Raw]:
    raw = original.fields.get("input")
    if raw is not None and bytes(memoryview(raw)[:1]) == b'"':
        return [Raw(b'{"role":"user","content":%b}' % bytes(raw))]
    return messages_in(original, "input")


def asks_to_compact(original: Original) -> bool:
    last = items_in(original)[-1:]
    return any(codec.decode(raw, _Head).type == compaction.TRIGGER for raw in last)


def laid_out(entries: list[Entry]) -> ResponsesLayout:
    layout = ResponsesLayout()
    for entry in with_fitting_ids(entries, r".{1,64}"):
        layout.add(entry)
    return layout


def may_need_restoring(original: Original) -> bool:
    return holds(original, "input", b'"reasoning"', compaction.PREFIX.encode())


def restored_layout(original: Original, target: Target) -> ResponsesLayout:
    """A client's items, with each reply as its server would know it."""
    items = items_in(original)
    if not may_need_restoring(original):
        return ResponsesLayout(items)
    heads: list[_Head] = [codec.decode(raw, _Head) for raw in items]
    thoughts = [head for head in heads if head.type == "reasoning"]
    signs = "signs_reasoning" in target.quirks or any(map(_is_the_servers, thoughts))
    forgets = "no_thoughts_back" in target.quirks
    layout = ResponsesLayout()
    for is_a_reply, run in groupby(zip(heads, items, strict=True), lambda pair: pair[0].is_the_models):
        pairs = list(run)
        if is_a_reply and any(_is_in_doubt(head, forgets) for head, _ in pairs):
            _add_reply(layout, [raw for _, raw in pairs], signs=signs, forgets=forgets)
        else:
            for head, raw in pairs:
                _add_item(layout, head, raw)
    return layout


def _is_the_servers(head: _Head) -> bool:
    content = head.encrypted_content or ""
    return bool(content) and not content.startswith(signatures.PREFIX)


def _is_in_doubt(head: _Head, forgets: bool) -> bool:
    return head.type == "reasoning" and (forgets or not _is_the_servers(head))


def _add_item(layout: ResponsesLayout, head: _Head, raw: Raw) -> None:
    summary = compaction.summary_in(codec.decode(raw, Opaque)) if head.type == "compaction" else None
    if summary:
        layout.add(Entry.of("user", summary))
    else:
        layout.messages.append(raw)


def _add_reply(layout: ResponsesLayout, items: list[Raw], *, signs: bool, forgets: bool) -> None:
    """Add one reply, without the reasoning that its server would refuse."""
    needs_signature = signs or any(NOTICE_MARK.encode() in bytes(raw) for raw in items)
    decoded: list[Opaque] = [codec.decode(raw, Opaque) for raw in items]
    seals = [signatures.seal_in(item) if item.get("type") == "reasoning" else None for item in decoded]
    start, asides = signatures.last_try(seals)
    layout.say(asides)
    lost_its_thought = False
    for place, (item, seal) in enumerate(zip(decoded, seals, strict=True)):
        if place < start and item.get("role") == "assistant":
            continue
        if item.get("type") != "reasoning":
            # The server refuses an item that it knows by its id, if the reasoning before it is missing.
            unnamed = lost_its_thought and item.get("type") in _WHOLE_WITHOUT_ID
            layout.messages.append(_less(shown_before(asides), without(item, "id") if unnamed else item))
            continue
        was_cut = needs_signature or item.get("status") == "incomplete"
        thought = [item] if item.get("encrypted_content") or not was_cut else []
        if seal:
            thought = list(items_of(Entry("assistant", [seal.thought()])))
        lost_its_thought = forgets or place < start or not thought
        if not lost_its_thought:
            layout.messages += thought


def _less(shown: str, item: Opaque) -> Opaque:
    """A message without the beginning that the model has been shown already."""
    match item:
        case {"content": [{"text": str(text)} as first, *rest]} if shown:
            return item | {"content": [{**first, "text": text.removeprefix(shown)}, *rest]}
    return item
