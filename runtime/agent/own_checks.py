"""A Python caller's functions, as checks and as finders of a final answer."""

from collections.abc import Callable
from typing import Any

from turnward.actors.selector.answers import normalised
from turnward.protocol.errors import TurnwardError
from turnward.runtime.agent.functions import as_text, call_user_function, error_text
from turnward.runtime.flows.checks import Check


def function_check(function: Callable[[str], Any]) -> Check:
    """A Python caller's function as a check. It passes a text by returning something true."""

    async def fault_in(text: str) -> str | None:
        try:
            result = await call_user_function(function, text)
        except Exception as error:
            return error_text(error).removeprefix("Error: ")
        return None if result else f"it returned {result!r}."

    return Check(getattr(function, "__name__", type(function).__name__), fault_in)


async def found_by(function: Callable[[str], Any], text: str) -> str | None:
    """The final answer that a Python caller's function finds in a text."""
    try:
        answer = await call_user_function(function, text)
    except Exception as error:
        raise TurnwardError("no_answer", f"`answer_after` failed. {error_text(error)}") from None
    return None if answer is None else normalised(as_text(answer))
