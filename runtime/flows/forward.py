"""One request of an agent that runs elsewhere. It runs its own tools, and reads any ending itself."""

from functools import partial

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import Forward
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.runtime.flows.answer import Answer, Authors
from turnward.runtime.flows.base import Conclusion
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.verification import Verification

NO_PARENT_TURN = Failure(
    "no_parent_turn", "`generation: subagent` needs a parent turn, and this agent runs outside turnward."
)


class Forwarding:
    def __init__(self, generation: Generation, verification: Verification, command: Forward) -> None:
        self._answer = Answer(generation, verification, command)
        if self._answer.verified and generation.settings.verify.generation == "subagent":
            raise TurnwardError.of(NO_PARENT_TURN)
        request = ModelRequest(original=command.original)
        self._authors = Authors(
            request, partial(generation.step, request), partial(generation.final, request)
        )

    async def run(self, turn: ModelTurn) -> Conclusion:
        try:
            return await self._answer.run(turn, self._authors)
        except TurnwardError as error:
            if error.code not in ("model_refused", "empty_candidate", "bad_finish"):
                raise
            reply = self.so_far(
                Stop.of(error.failure)
            ).reply  # No candidate answered: pass one on as it came.
            assert reply
            return self._answer.unverified(reply, error.failure)

    def so_far(self, stop: Stop) -> Conclusion:
        return self._answer.so_far(stop)
