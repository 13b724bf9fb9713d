"""The cluster's numbers as Prometheus metrics. They come from the database, so every replica gives the same."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from paceline.states import ENDED, Outcome
from paceline_api.views import WorkerView
from paceline_control.store import counters
from paceline_control.store.stats import ClusterStats

_SYSTEM = {
    "cpu": ("cpu_cores", "The cores in use."),
    "memory_bytes": ("memory_bytes", "The memory in use, without what files on disk back."),
    "disk_bytes": ("disk_bytes", "The disk in use."),
    "disk_total_bytes": ("disk_total_bytes", "The size of its disk."),
    "gpu/utilization": ("gpu_utilization_percent", "The part of the time in which a kernel ran."),
    "gpu/memory_bytes": ("gpu_memory_bytes", "A GPU's memory in use."),
    "gpu/watts": ("gpu_watts", "The power that a GPU draws."),
}


def gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"paceline_{name}", about, value)


def of_jobs(stats: ClusterStats) -> Iterator[Metric]:
    yield _gauges("jobs", "Jobs that are stored.", ["state"], {(state,): n for state, n in stats.jobs.items()})
    yield gauge("queued_devices", "Devices that the queued jobs ask for.", stats.queued_devices)
    yield gauge("queue_longest_wait_seconds", "Of the jobs that are queued now.", stats.longest_wait)
    yield gauge("garbage_prefixes", "Deleted jobs, datasets and checkpoints still to be swept.", stats.garbage)
    for field, about in {
        "devices": "Devices that a user's jobs hold.",
        "queued_jobs": "A user's queued jobs.",
        "stored_bytes": "A user's uploads, checkpoints and logs.",
    }.items():
        values = {(name,): getattr(usage, field) for name, usage in stats.users.items()}
        yield _gauges(f"user_{field}", about, ["user"], values)

    totals = stats.totals
    yield _histogram("queue_wait_seconds", "From joining the queue to being placed.", totals["queue_wait"])
    yield _histogram("checkpoint_upload_seconds", "To store one checkpoint.", totals["checkpoint_upload"])
    yield _counters("attempts", "Attempts that have ended.", "outcome", Outcome, totals["attempts"])
    yield _counters("jobs_ended", "Times that a job has ended.", "state", sorted(ENDED), totals["jobs_ended"])
    for name, about in {
        "preemptions": "Jobs asked to make room for another.",
        "checkpoints": "Checkpoints stored.",
        "checkpoint_bytes": "Bytes of checkpoints stored.",
        "checkpoints_damaged": "Checkpoints struck off for failing their hashes.",
    }.items():
        yield CounterMetricFamily(f"paceline_{name}", about, totals[name].get("", 0))


def of_workers(workers: list[WorkerView]) -> Iterator[Metric]:
    yield gauge("workers", "Workers that hold a lease.", len(workers))
    devices: dict[tuple[str, ...], float] = {}
    for each in workers:
        free = 0 if each.draining else each.free_devices
        counts = {"free": free, "drained": each.free_devices - free, "faulty": len(each.faulty_devices)}
        counts["busy"] = each.devices - sum(counts.values())
        devices |= {(each.name, each.accelerator, state): count for state, count in counts.items()}
    yield _gauges("devices", "Devices of the workers that hold a lease.", ["worker", "accelerator", "state"], devices)


def of_system(subject: str, labels: list[str], latest: Mapping[Any, Mapping[str, float]]) -> Iterator[Metric]:
    """`latest` has the last point of each system curve, by its values of `labels`."""
    series: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for key, values in latest.items():
        for name, value in values.items():
            parts = name.split("/")  # as in gpu/3/watts
            series["/".join(parts[::2])][*key, *parts[1:2]] = value
    for name, found in series.items():
        shown, about = _SYSTEM[name]
        yield _gauges(f"{subject}_{shown}", about, [*labels, "gpu"] if "/" in name else labels, found)


def _gauges(name: str, about: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"paceline_{name}", about, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _counters(name: str, about: str, label: str, words: Iterable[str], totals: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"paceline_{name}", about, labels=[label])
    for word in words:  # also those at zero, or Prometheus would miss each one's first step
        family.add_metric([word], totals.get(word, 0))
    return family


def _histogram(name: str, about: str, totals: Mapping[str, float]) -> Metric:
    counts = itertools.accumulate(totals.get(str(bound), 0) for bound in counters.SECONDS)
    buckets = list(zip(map(floatToGoString, counters.SECONDS), counts, strict=True))
    return HistogramMetricFamily(f"paceline_{name}", about, buckets, totals.get(counters.SUM, 0))
