"""What a turn has spent, and what it may spend."""

from turnward.protocol.chat import Message, Purpose
from turnward.protocol.errors import TurnwardError
from turnward.protocol.results import Spend, Usage

JUDGEMENT_TOKENS = 300
"""A guess at a verifier's analysis. A thinking model can spend twenty times more."""


def estimate_tokens(text: str) -> int:
    """About four bytes a token, which holds better across scripts than a count of characters."""
    return (len(text.encode()) + 3) // 4


def estimate_prompt(messages: list[Message]) -> int:
    arguments = (call.function.arguments for message in messages for call in message.tool_calls or ())
    return sum(4 + estimate_tokens(m.text) for m in messages) + sum(map(estimate_tokens, arguments))


class Meter:
    """Shared by a turn and all its children. Requests in flight count by their estimates."""

    def __init__(self, max_calls: int | None = None, max_tokens: int | None = None) -> None:
        self.usage = Usage()
        self._max_calls, self._max_tokens = max_calls, max_tokens
        self._calls = self._tokens = 0

    def admit(self, prompt_tokens: int, reply_tokens: int = 0) -> int:
        """Returns what was charged. `reply_tokens` are set aside, as far as the budget goes, so that
        many requests at once do not spend it all on prompts and have their replies cut."""
        if self._max_calls is not None and self._calls >= self._max_calls:
            raise TurnwardError("over_budget", f"The turn reached max_calls ({self._max_calls}).")
        self.charge(prompt_tokens)
        self._calls += 1
        if self._max_tokens is not None:
            reply_tokens = min(reply_tokens, self._max_tokens - self._tokens)
        self._tokens += reply_tokens
        return prompt_tokens + reply_tokens

    def charge(self, tokens: int) -> None:
        if self._max_tokens is not None and self._tokens + tokens > self._max_tokens:
            raise TurnwardError("over_budget", f"The turn reached max_tokens ({self._max_tokens}).")
        self._tokens += tokens

    def settle(self, purpose: Purpose, charged: int, spend: Spend) -> None:
        """Replace what a request was charged while it ran by what it cost."""
        self._tokens += spend.input_tokens + spend.output_tokens - charged
        self.usage.add(spend)
        getattr(self.usage, purpose).add(spend)

    def pretend(self, purpose: Purpose, input_tokens: int, output_tokens: int) -> None:
        """Count a request that a dry run did not make."""
        self.admit(input_tokens)
        self.settle(purpose, input_tokens, Spend(1, input_tokens, output_tokens, estimated=True))
