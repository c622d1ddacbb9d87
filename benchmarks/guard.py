"""Recall, false alarms, delay and cost of the guard, on labelled JSON Lines files.

    python -m benchmarks.guard FILE... [--scaling]

A line has `text` and `label` (`loop` or `clean`; others are skipped), and may have `stream`, `kind` and
`onset`, the offset at which the second repetition starts. A file may be gzipped.
"""

import argparse
import gzip
import json
import random
import re
import string
import time
import tracemalloc
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from turnward.actors.guard.watch import Watch
from turnward.protocol.settings import GuardSettings


class GeminiCli:
    """Its published rule: 50 characters come 10 times, close together, in an answer's prose."""

    def __init__(self, stream):
        self.text = ""
        self.read = 0
        self.seen = defaultdict(list)
        self.watching = stream == "answer"
        self.fenced = False

    def feed(self, chunk):
        self.text += chunk
        while self.watching and self.read + 50 <= len(self.text):
            at = self.read
            self.read = self.read + 1
            if MARKDOWN.match(self.text, at):
                self.fenced ^= self.text.startswith("```", at)
                self.seen.clear()
            places = self.seen[self.text[at : at + 50]]
            places.append(at)
            if not self.fenced and len(places) >= 10 and at - places[-10] <= 9 * 250:
                return SimpleNamespace(offset=at + 50)
        return None

    def finish(self):
        return None


MARKDOWN = re.compile(r"```|\n\s*(?:[-*+>] |\d+\. |#+ |\|)")
GUARDS = {
    "gemini-cli": GeminiCli,
    "rice": partial(Watch, GuardSettings(profile="rice")),
    "default": partial(Watch, GuardSettings()),
    "patient": partial(Watch, GuardSettings(profile="patient")),
    "agent": partial(Watch, GuardSettings(profile="agent")),
}


class Rescan:
    """The yardstick for cost: the four rules, written plainly, rereading their window every 32 characters.

    It is a lean one. The cycle search tries only the periods at which the tail recurs, and only the last
    lines are split off.
    """

    def __init__(self, stream):
        self.window = ""
        self.unread = 0

    def feed(self, chunk):
        self.window = (self.window + chunk)[-8192:]
        self.unread += len(chunk)
        if self.unread < 32:
            return False
        self.unread = 0
        return self.finish()

    def finish(self):
        text = self.window
        at = len(text) - 6
        while (at := text.rfind(text[-6:], max(0, len(text) - 1030), at + 5)) >= 0:
            period = len(text) - 6 - at
            if period >= 6 and text.endswith(text[-period:] * 5):
                return True
        lines = [" ".join(line.split()) for line in text.rsplit("\n", 25)[1:-1] if re.search(r"[^\W_]", line)]
        shapes = {re.sub(r"\d+", "#", line) for line in lines[-12:]}
        return (len(lines) >= 12 and len(shapes) == 1) or (len(lines) >= 8 and len(set(lines[-8:])) <= 2)


def stream_through(watch, text, size=4):
    """The hit, and how many characters were fed."""
    for at in range(0, len(text), size):
        if hit := watch.feed(text[at : at + size]):
            return hit, at + size
    return watch.finish(), len(text)


def rows_of(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines() if line.strip()]


def accuracy(rows):
    table = defaultdict(dict)
    for name, guard in GUARDS.items():
        groups = defaultdict(list)
        delays = []
        for row in rows:
            stream = row.get("stream", "answer")
            hit, _ = stream_through(guard(stream), row["text"], 4096)
            if row["label"] == "clean":
                groups[f"false alarms, {stream}"].append(bool(hit))
                continue
            groups["loops caught"].append(bool(hit))
            if "kind" in row:
                groups[f"  {row['kind']}"].append(bool(hit))
            if hit and row.get("onset") is not None:
                delays.append(hit.offset - row["onset"])
        for group, hits in groups.items():
            table[group][name] = f"{sum(hits)}/{len(hits)}"
        table["median delay, characters"][name] = f"{median(delays):.0f}" if delays else "-"
    print(f"{'':28}" + "".join(f"{name:>12}" for name in GUARDS))
    for group, cells in table.items():
        print(f"{group:28}" + "".join(f"{cells[name]:>12}" for name in GUARDS))


def cost(rows):
    sample = random.Random(0).sample(rows, min(len(rows), 1_500))
    spent = defaultdict(lambda: [0.0, 0])
    for row in sample:  # Interleaved, so that a busy moment hits all alike.
        for name, guard in {"rescan": Rescan, **GUARDS}.items():
            began = time.process_time()
            _, fed = stream_through(guard(row.get("stream", "answer")), row["text"])
            spent[name][0] += time.process_time() - began
            spent[name][1] += fed
    each = {name: 1e6 * seconds / chars for name, (seconds, chars) in spent.items()}
    print("CPU in 4-character chunks:")
    for name, micros in each.items():
        print(f"  {name:12}{micros:6.2f} us a character, {micros / each['rescan']:.2f} x the rescan")


def scaling():
    rng = random.Random(0)

    def word():
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9)))

    texts = {
        "many lines": lambda: " ".join(word() for _ in range(9)) + ".\n",
        "one endless line": lambda: word() + ", ",
        "nearly periodic": lambda: (word() + " " + word() + " ") * 4,
        "nearly flooding": lambda: "-" * 270 + word(),
    }
    for name, piece in texts.items():
        parts = []
        size = 0
        while size < 10**7:
            parts.append(piece())
            size += len(parts[-1])
        text = "".join(parts)
        figures = []
        for length in (10**6, 10**7):
            began = time.process_time()
            hit, fed = stream_through(GUARDS["default"]("answer"), text[:length], 64)
            figures.append(1e6 * (time.process_time() - began) / fed)
            assert not hit, (name, hit)
        for length in (10**5, 10**6):
            head = text[:length]
            tracemalloc.start()
            stream_through(GUARDS["default"]("answer"), head, 64)
            figures.append(tracemalloc.get_traced_memory()[1] / 1024)
            tracemalloc.stop()
        a, b, small, large = figures
        print(f"{name:18}{b:5.2f} us a character at 10 MB, {b / a:.2f} x that at 1 MB;", end=" ")
        print(f"peak {large:.0f} KiB at 1 MB, {large / small:.2f} x that at 100 kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--scaling", action="store_true", help="time and memory on long synthetic streams")
    args = parser.parse_args()
    for path in args.files:
        print(f"\n{path.name}")
        rows = [row for row in rows_of(path) if row["label"] in ("loop", "clean")]
        accuracy(rows)
        cost(rows)
    if args.scaling:
        scaling()
