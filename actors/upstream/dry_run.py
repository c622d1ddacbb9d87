"""What a dry run has in place of the upstream. It counts each request, and makes none."""

import trio

from turnward.actors.turn.meter import JUDGEMENT_TOKENS
from turnward.actors.turn.order import CompletionJob
from turnward.protocol.conversation import Completion, Text
from turnward.protocol.formats.base import Frame, Part
from turnward.protocol.settings import Target


class DryRun:
    """What a dry run has in place of the upstream. It counts each request, and makes none."""

    is_dry_run = True

    async def complete(self, targets: list[Target], job: CompletionJob) -> None:
        await trio.lowlevel.checkpoint()
        request = job.request
        reply_tokens = min(request.max_output_tokens or JUDGEMENT_TOKENS, JUDGEMENT_TOKENS)
        job.meter.pretend(job.purpose, job.prompt_tokens, reply_tokens)
        job.listener.begin(Completion(finish="stop"))
        job.listener.take([Frame([Part(Text(), f"[Dry run: placeholder {request.sample}]")])])
