"""Runs the operator's `notify` command, so that the Alarm reaches someone who is not looking at the page."""

import logging
import math
import os
import subprocess

import msgspec
import trio

from turnward.protocol.records import HitRecord
from turnward.protocol.runs import RunRecord
from turnward.protocol.settings import Settings
from turnward.runtime.processes.tree import run_tree
from turnward.runtime.settings.secrets import without_ours

log = logging.getLogger("turnward")

MOST_IN_A_WINDOW = 10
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
        self._sent = 0
        self._skipped = 0
        self._running: set[trio.Event] = set()

    def tell_of_a_stop(self, hit: HitRecord) -> None:
        if not self._settings.notify:
            return
        if trio.current_time() >= self._window_ends:
            self._window_ends = trio.current_time() + WINDOW_SECONDS
            self._sent = 0
        self._sent += 1
        if self._sent <= MOST_IN_A_WINDOW:
            self._call("stop", f"turnward stopped a loop (rule: {hit.rule}).", hit)
            return
        self._skipped += 1
        if self._sent == MOST_IN_A_WINDOW + 1:
            log.error("notify was called %d times in a minute, so stops are left out", MOST_IN_A_WINDOW)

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
            return f"it exited with status {done.status}" if done.status else None
        return f"it took over {settings.notify_timeout_ms} ms (notify_timeout_ms)"
