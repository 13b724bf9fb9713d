"""Reads a worker's GPUs through NVML, and notices those that a job holds and does not use."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import pynvml  # type: ignore[import-untyped]

from paceline.plane.records import EventReport, SystemSample

log = logging.getLogger(__name__)

STALE_SECONDS = 30.0
"""A driver that has lost a GPU may never answer."""
IDLE_SECONDS = 600.0
IDLE_PERCENT = 1.0

_READINGS: dict[str, Callable[[Any], float]] = {
    "utilization": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    # The first version counts what the driver reserves, which nvidia-smi does not.
    "memory_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used,
    "watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
}


class GpuReader:
    """The worker's sampler refreshes it, and its jobs share those readings."""

    def __init__(self, uuids: Sequence[str]) -> None:
        """As torch gives them. NVML's own numbers are not CUDA's, and take no notice of CUDA_VISIBLE_DEVICES."""
        self._uuids = uuids
        self._handles: dict[int, Any] | None = None
        self._latest: dict[int, dict[str, float]] = {}
        self._read_at = 0.0

    def refresh(self) -> None:
        if self._handles is None:
            self._handles = self._open() if self._uuids else {}
        found: dict[int, dict[str, float]] = {index: {} for index in self._handles}
        for index, handle in self._handles.items():
            for name, read in _READINGS.items():
                with suppress(pynvml.NVMLError):  # as for the utilization of a MIG instance
                    found[index][f"gpu/{index}/{name}"] = read(handle)
        self._latest, self._read_at = found, time.monotonic()

    def values(self, indices: Collection[int] | None = None) -> dict[str, float]:
        latest = self._latest if time.monotonic() < self._read_at + STALE_SECONDS else {}
        chosen = (each for index, each in latest.items() if indices is None or index in indices)
        return {name: value for each in chosen for name, value in each.items()}

    def _open(self) -> dict[int, Any]:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            log.warning("The GPUs will have no curves, as NVML does not start: %s.", error)
            return {}
        handles = {}
        for index, uuid in enumerate(self._uuids):
            for kind in ("MIG", "GPU"):
                with suppress(pynvml.NVMLError):
                    handles[index] = pynvml.nvmlDeviceGetHandleByUUID(f"{kind}-{uuid}")
            if index not in handles:
                log.warning("GPU %d will have no curves, as NVML does not know its UUID, %s.", index, uuid)
        return handles


class IdleWatch:
    def __init__(self, gpus: Collection[int], worker: str) -> None:
        self._seconds = dict.fromkeys(sorted(gpus), 0.0)
        self._worker = worker

    def note(self, sample: SystemSample) -> EventReport | None:
        """Tells of a GPU once, until it has worked again."""
        before = dict(self._seconds)
        for gpu in before:
            is_idle = sample.values.get(f"gpu/{gpu}/utilization", 100) < IDLE_PERCENT
            self._seconds[gpu] = before[gpu] + sample.seconds if is_idle else 0.0
        if not (idle := [str(gpu) for gpu, now in self._seconds.items() if before[gpu] < IDLE_SECONDS <= now]):
            return None
        which = f"GPUs {', '.join(idle[:-1])} and {idle[-1]}" if idle[1:] else f"GPU {idle[0]}"
        since = f"{'have' if idle[1:] else 'has'} been idle for {IDLE_SECONDS / 60:g} minutes"
        advice = "`paceline stack` shows what the job is doing."
        if any(seconds == 0 for seconds in self._seconds.values()):
            advice = "Its other GPUs work, so check that it starts a process for each."
        return EventReport(kind="gpu_idle", message=f'{which} of the worker "{self._worker}" {since}. {advice}')
