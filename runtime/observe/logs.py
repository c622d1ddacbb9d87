"""Writes the gateway's log as JSON, one object a line."""

import json
import logging
import os
import queue
import threading
import traceback

from turnward.actors.kernel.tasks import leaves

MAX_UNWRITTEN = 10_000
_STANDARD = {*vars(logging.makeLogRecord({})), "message"}


class JsonFormatter(logging.Formatter):
    """A record as one object. An exception's own message is left out, because it can quote a prompt."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": round(record.created, 3),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        entry |= {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info and (error := record.exc_info[1]):
            crashes = leaves(error)
            frames = [frame for crash in crashes for frame in traceback.extract_tb(crash.__traceback__)]
            entry["exception"] = ", ".join(type(crash).__name__ for crash in crashes)
            entry["at"] = [f"{frame.filename}:{frame.lineno}" for frame in frames]
        return json.dumps(entry, default=str)


class _Handler(logging.Handler):
    """Writes from a thread, so that a reader of our logs who has stopped cannot stop the turns."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(MAX_UNWRITTEN)
        self._dropped = 0
        threading.Thread(target=self._write, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._dropped:
            record.lines_dropped = self._dropped
        try:
            self._lines.put_nowait(self.format(record))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, timeout=1)

    def _write(self) -> None:
        while True:
            os.write(2, self._lines.get().encode() + b"\n")
            self._lines.task_done()


def log_as_json(level: str) -> None:
    handler = _Handler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("turnward").setLevel(level.upper())
