"""Refusals that say how to ask instead. A server's are remembered, and the request is sent again."""

import re

from turnward.protocol.errors import Failure

_REFUSED = (
    r"(?=.*(unsupported|not supported|not permitted|not allowed|unknown|unrecognized|extra|deprecated))"
)
_LESSONS = {
    "no_effort_with_tools": r"(?=.*function tools with reasoning_effort)",
    "no_reasoning_back": rf"(?=.*(reasoning_content|[.']reasoning\b)){_REFUSED}(?!.*must be passed)",
    "max_completion_tokens": rf"(?=.*max_completion_tokens)(?=.*\bmax_tokens){_REFUSED}",
    "no_effort_with_logprobs": rf"(?=.*logprobs)(?=.*reasoning){_REFUSED}",
    "no_temperature": rf"(?=.*(temperature|top_p)){_REFUSED}",
    "no_encrypted_reasoning": rf"(?=.*encrypted content){_REFUSED}",
    "signs_reasoning": r"(?=.*signature.*thinking|.*thinking.*signature|.*item with id .rs_\S* not found)",
}


def lessons_from(failure: Failure) -> frozenset[str]:
    if failure.status not in (400, 404, 422):
        return frozenset()
    said = (failure.body or "")[:2_000]
    return frozenset(name for name, pattern in _LESSONS.items() if re.match(pattern, said, re.I | re.S))
