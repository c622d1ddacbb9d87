"""Compaction for a client of Responses, such as Codex, whose server speaks another format.

The model is asked for a summary, and the client gets that sealed in a `compaction` item. When the item comes
back, the model reads the summary.
"""

import base64
from contextlib import suppress

from turnward.protocol.conversation import Completion
from turnward.protocol.message import Opaque

TRIGGER = "compaction_trigger"
PREFIX = "turnward.summary."
REQUEST = (
    "This conversation is about to be replaced by a summary, which you are to write now. Call no tool. "
    "Say what the user asked for and any rules they set, what has been done and found, with the exact "
    "names of files and commands, and what is left to do. Whoever goes on will have nothing else."
)
LEAD = "The earlier part of this conversation was replaced by this summary of it:"


def item_of(reply: Completion) -> Opaque:
    """The summary is whole, or its turn would have failed."""
    return {
        "type": "compaction",
        "encrypted_content": PREFIX + base64.b64encode(reply.text.encode()).decode(),
    }


def summary_in(item: Opaque) -> str | None:
    """What the model is to read for a `compaction` item, if that is one of ours."""
    content = item.get("encrypted_content")
    if isinstance(content, str) and content.startswith(PREFIX):
        with suppress(ValueError):
            return f"{LEAD}\n\n{base64.b64decode(content.removeprefix(PREFIX)).decode()}"
    return None
