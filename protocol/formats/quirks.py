"""Ways in which a server must be asked differently, as its refusals suggest them.

A refusal may be about what one caller sent, so it is only a reason to try. `upstream/health.py` remembers
what then worked, for requests with the same `occasion_of`.
"""

import hashlib
import re

from msgspec.structs import replace

from turnward.protocol.conversation import Entry, Image, ModelRequest, attachments
from turnward.protocol.errors import Failure

_REFUSED = (
    r"(?=.*(unsupported|not supported|not permitted|not allowed|unknown|unrecognized|extra|deprecated))"
)
_OF_ANY_REQUEST = {
    "no_effort_with_tools": r"(?=.*function tools with reasoning_effort)",
    "no_reasoning_back": rf"(?=.*(reasoning_content|[.']reasoning\b)){_REFUSED}(?!.*must be passed)",
    "max_completion_tokens": rf"(?=.*max_completion_tokens)(?=.*\bmax_tokens){_REFUSED}",
    "no_effort_with_logprobs": rf"(?=.*logprobs)(?=.*reasoning){_REFUSED}",
    "no_temperature": rf"(?=.*(temperature|top_p)){_REFUSED}",
    "no_encrypted_reasoning": rf"(?=.*encrypted content){_REFUSED}",
    "signs_reasoning": r"(?=.*signature.*thinking|.*thinking.*signature|.*item with id .rs_\S* not found)",
}


_LOGPROBS = r"(?=.*(logprob|can handle the requested parameters))"
"""The second is OpenRouter's answer when none of a model's providers gives logprobs."""
_NO_IMAGES = r"(?=.*(image|vision|multi-?modal))(?=.*(support|not a |unknown variant))"
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "logprobs",
    "thinking",
    "reasoning",
    "reasoning_effort",
    "output_config",
)
_READ_CHARS = 2_000


def suggested_by(failure: Failure, *, grading: bool) -> list[str]:
    """The quirks that a refusal points to, in the order to try.

    Only a grade can do without logprobs or images.
    """

    def says(pattern: str) -> bool:
        return bool(re.match(pattern, (failure.body or failure.message)[:_READ_CHARS], re.I | re.S))

    quirks = []
    if failure.status in (400, 404, 422):
        quirks += [name for name, pattern in _OF_ANY_REQUEST.items() if says(pattern)]
    if grading and failure.status in (400, 403, 404, 422) and says(_LOGPROBS):
        quirks += ["five_logprobs", "no_logprobs"]
    if grading and says(_NO_IMAGES):  # llama.cpp says so with a 500.
        quirks.append("no_images")
    return quirks


def may_be_quoted(quirk: str, request: ModelRequest) -> bool:
    """Whether the refusal may have named the quirk only because it quoted what the caller wrote."""
    return quirk in repr(request).lower()


def adapted(request: ModelRequest, quirks: frozenset[str]) -> ModelRequest:
    """The request, changed by the quirks that are the same in every format.

    Each format applies the others.
    """
    if "five_logprobs" in quirks:
        request = replace(request, top_logprobs=min(request.top_logprobs, 5))
    if "no_logprobs" in quirks:
        request = replace(request, top_logprobs=0)
    if "thinks_first" in quirks and request.terse:
        request = replace(request, max_output_tokens=None)
    if "no_images" in quirks:
        request = replace(request, entries=[_without_images(entry) for entry in request.entries])
    return request


def occasion_of(quirk: str, request: ModelRequest, tenant: str | None, session: str) -> bytes:
    """What a caller sent that may have caused the quirk. It is empty if only a field of ours could have."""
    match quirk:
        case "no_temperature" | "no_effort_with_tools":
            cause: object = (tenant, _sampling_of(request))
        case "no_images":
            cause = [block.url for block in attachments(request.entries) if isinstance(block, Image)]
        case "no_reasoning_back" | "signs_reasoning":
            cause = (tenant, session)
        case "thinks_first":
            cause = tenant
        case _:
            return b""
    return hashlib.sha256(repr(cause).encode()).digest()


def _sampling_of(request: ModelRequest) -> object:
    fields = request.original.fields if request.original else {}
    theirs = [bytes(fields.get(name, b"")) for name in _SAMPLING]
    params = [request.params.get(name) for name in _SAMPLING]
    return request.temperature, params, request.no_thinking, theirs


def _without_images(entry: Entry) -> Entry:
    return replace(entry, blocks=[block for block in entry.blocks if not isinstance(block, Image)])
