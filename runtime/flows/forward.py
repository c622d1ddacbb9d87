"""One request of an agent that runs elsewhere. It runs its own tools, and reads any ending itself."""

from turnward.actors.turn.model_turn import ModelTurn
from turnward.protocol.commands import Forward
from turnward.protocol.conversation import ModelRequest
from turnward.protocol.errors import Failure, Stop, TurnwardError
from turnward.runtime.flows.answer import Answer, terms_of
from turnward.runtime.flows.base import Conclusion
from turnward.runtime.flows.generation import Generation
from turnward.runtime.flows.verification import Verification

NO_PARENT_TURN = Failure(
    "no_parent_turn", "`generation: subagent` needs a parent turn, and this agent runs outside turnward."
)


class ProxyFlow:
    """A `forward` command: one request of an agent that runs elsewhere, and runs its own tools."""

    def __init__(self, generation: Generation, verification: Verification, command: Forward) -> None:
        terms = terms_of(command, verification)
        if terms and terms.options.generation == "subagent":
            raise TurnwardError.of(NO_PARENT_TURN)
        self._answer = Answer(generation, verification, ModelRequest(original=command.original), terms)

    async def run(self, turn: ModelTurn) -> Conclusion:
        try:
            return await self._answer.run(turn)
        except TurnwardError as error:
            if error.code not in ("model_refused", "empty_candidate", "bad_finish"):
                raise
            # No candidate answered. The client reads any ending itself, so one is passed on as it came.
            reply = self.so_far(Stop.of(error.failure)).reply
            assert reply
            return self._answer.unverified(reply, error.failure)

    def so_far(self, stop: Stop) -> Conclusion:
        return self._answer.so_far(stop)
