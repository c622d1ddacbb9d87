"""Prometheus metrics. No label comes from a client, so their number is bounded."""

from collections.abc import Iterable, Sequence

import trio
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.parser import text_string_to_metric_families

from turnward.protocol.codec import Ask
from turnward.protocol.records import Notice, TurnSummary
from turnward.runtime.core.services import Admin


class _Report(Ask[bytes]):
    pass


class Metrics:
    """The counters of this process, which it keeps as an observer."""

    def __init__(self, admin: Admin) -> None:
        self._cluster = admin.cluster
        admin.observers.add(self._note)
        admin.cluster.answer(_Report, self._report)
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self._turns = Counter("turnward_turns", "Turns that have ended.", ["outcome"], registry=registry)
        self._hits = Counter("turnward_hits", "Guard hits.", ["rule"], registry=registry)
        self._tokens = Counter(
            "turnward_tokens", "Tokens of ended turns.", ["purpose", "direction"], registry=registry
        )
        self._restarts = Counter("turnward_restarts", "Actor restarts.", ["actor"], registry=registry)
        self._first_token = Histogram(
            "turnward_time_to_first_token_seconds",
            "From a turn's start to its first delta.",
            buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120),
            registry=registry,
        )
        self._cancel = Histogram(
            "turnward_cancel_latency_seconds",
            "From a stop to all of the turn's work having ended.",
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
            registry=registry,
        )
        Gauge("turnward_live_turns", "Running turns.", registry=registry).set_function(admin.count_running)
        Gauge("turnward_lag_seconds", "How far behind its streams it is.", registry=registry).set_function(
            admin.lag
        )
        tasks = Gauge("turnward_tasks", "Trio tasks.", registry=registry)
        tasks.set_function(lambda: trio.lowlevel.current_statistics().tasks_living)

    async def text(self) -> bytes:
        """The workers behind our port, as one process. Each node is scraped by itself."""
        reports = (await self._cluster.ask_all(_Report(), family_only=True)).values
        return reports[0] if len(reports) == 1 else generate_latest(_Summed(reports))

    def _note(self, notice: Notice, summary: TurnSummary | None) -> None:
        if notice.kind == "hit":
            self._hits.labels(notice.detail).inc()
        elif notice.kind == "restarted":
            self._restarts.labels(notice.detail).inc()
        elif summary and not summary.dry_run:
            self._turns.labels(summary.outcome).inc()
            for purpose, spend in (
                ("generator", summary.billed.generator),
                ("verifier", summary.billed.verifier),
            ):
                self._tokens.labels(purpose, "input").inc(max(0, spend.input_tokens))
                self._tokens.labels(purpose, "output").inc(max(0, spend.output_tokens))
            if summary.first_token_seconds is not None:
                self._first_token.observe(summary.first_token_seconds)
            if summary.stop_seconds is not None:
                self._cancel.observe(summary.stop_seconds)

    async def _report(self, asked: _Report) -> bytes:
        return generate_latest(self.registry)


class _Summed:
    """Several workers' reports, as the metrics of one process."""

    def __init__(self, reports: Sequence[bytes]) -> None:
        self._reports = reports

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
        for report in self._reports:
            for family in text_string_to_metric_families(report.decode()):
                families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    key = family.name, sample.name, tuple(sample.labels.items())
                    values.setdefault(key, []).append(sample.value)
        for (owner, name, labels), each in values.items():
            is_a_time = name.endswith(("_created", "start_time_seconds"))
            families[owner].add_sample(name, dict(labels), min(each) if is_a_time else sum(each))
        return families.values()
