"""A `start` command: one guarded stream, or the best of several."""

from turnward.actors.model_turn import ModelTurn
from turnward.protocol.calls import Arm, Generate
from turnward.protocol.chat import ChatRequest, Completion, transcript
from turnward.protocol.commands import Start
from turnward.runtime.flows.best_of import NoSurvivor, best_of
from turnward.runtime.job import Job, switch


class Chat:
    def __init__(self, job: Job, command: Start) -> None:
        self._job, self._command = job, command
        self._verified = command.verify not in (None, False)
        if self._verified:
            self._rubric = job.rubric(
                command.verify.get("criteria") if isinstance(command.verify, dict) else None
            )

    async def run(self) -> None:
        job, turn, options = self._job, self._job.turn, self._job.settings.verify
        if self._verified:
            case = job.case(transcript(self._command.messages), self._rubric, options.context)
            try:
                job.result["verdict"], answer = await best_of(
                    job, turn, [self._generate] * options.n, case, options
                )
            except NoSurvivor as error:
                turn.text, turn.hit = error.lost.text, error.lost.hit
                raise
        else:
            answer = await self._generate(turn)
        turn.text, job.result["finish_reason"] = answer.text, answer.finish_reason

    async def _generate(self, turn: ModelTurn) -> Completion:
        crew, settings = self._job.crew, self._job.settings
        guard = await crew.guard.ask(Arm(turn.session, switch(self._command.guard)), turn)
        request = ChatRequest(
            route=settings.generator_route(),
            purpose="generator",
            messages=self._command.messages,
            temperature=settings.temperature,
            max_output_tokens=settings.max_output_tokens,
            timeout_ms=settings.timeout_ms,
            idle_timeout_ms=settings.idle_timeout_ms,
        )
        return await crew.generator.ask(Generate(request, guard), turn)
