"""Runs the operator's `notify` command, so that the Alarm reaches someone who is not looking at the page."""

import logging
import math
import os
import subprocess
from collections import Counter

import msgspec
import trio

from turnward.protocol.records import HitRecord
from turnward.protocol.runs import RunRecord
from turnward.protocol.settings import Settings
from turnward.runtime.processes.tree import run_tree
from turnward.runtime.processes.warden import CANNOT_START
from turnward.runtime.settings.secrets import without_ours

log = logging.getLogger("turnward")

MOST_FOR_ONE = 10
"""Calls in a window for one tenant, so that its loops hide nobody else's."""
MOST_FOR_ALL = 50
WINDOW_SECONDS = 60.0


class Notifier:
    """Each call is a task of its own, so no turn waits for one.

    The command is never put together from anything. What a model wrote reaches it only inside the JSON, and
    not in `text`, which is ours and safe to show.
    """

    def __init__(self, nursery: trio.Nursery, settings: Settings) -> None:
        self._nursery = nursery
        self._settings = settings
        self._window_ends = -math.inf
        self._sent: Counter[str | None] = Counter()
        self._has_warned = False
        self._skipped = 0
        self._running: set[trio.Event] = set()

    def tell_of_a_stop(self, hit: HitRecord) -> None:
        if not self._settings.notify:
            return
        if trio.current_time() >= self._window_ends:
            self._window_ends = trio.current_time() + WINDOW_SECONDS
            self._sent.clear()
            self._has_warned = False
        if self._sent[hit.tenant] < MOST_FOR_ONE and self._sent.total() < MOST_FOR_ALL:
            self._sent[hit.tenant] += 1
            where = f" in the run {hit.run}" if hit.run else ""
            text = f"turnward stopped a loop{where} (rule: {hit.rule})."
            self._call("stop", text, hit)
            return
        self._skipped += 1
        if not self._has_warned:
            self._has_warned = True
            log.error("notify has been called too often in a minute, so stops are left out")

    def tell_of_a_run(self, record: RunRecord) -> None:
        """A run ends only once, so this is never left out."""
        if self._settings.notify:
            self._call(
                "run", f"turnward: the run {record.name} ended {record.outcome}. {record.reason}", record
            )

    async def finish(self) -> None:
        """Wait for the calls that have begun. Each has its timeout."""
        for done in list(self._running):
            await done.wait()

    def _call(self, event: str, text: str, subject: HitRecord | RunRecord) -> None:
        fields = {"event": event, "text": text, "skipped": self._skipped, **msgspec.to_builtins(subject)}
        self._skipped = 0
        done = trio.Event()
        self._running.add(done)
        self._nursery.start_soon(self._run, msgspec.json.encode(fields) + b"\n", done)

    async def _run(self, given: bytes, done: trio.Event) -> None:
        """The log has neither the command nor its output, which may hold a key or the model's text."""
        try:
            if fault := await self._fault(given):
                log.error("notify failed: %s", fault)
        finally:
            self._running.discard(done)
            done.set()

    async def _fault(self, given: bytes) -> str | None:
        settings = self._settings
        assert settings.notify
        with trio.move_on_after(settings.notify_timeout_ms / 1000):
            try:
                done = await run_tree(
                    ["/bin/sh", "-c", settings.notify],
                    given,
                    last_bytes=1,
                    environment=without_ours(os.environ, settings),
                    stderr=subprocess.DEVNULL,
                )
            except (OSError, ValueError) as error:
                return f"it could not start ({type(error).__name__})"
            hint = ", so a program in it was not found" if done.status == CANNOT_START else ""
            return f"it exited with status {done.status}{hint}" if done.status else None
        return f"it took over {settings.notify_timeout_ms} ms (notify_timeout_ms)"
