"""Takes a worker's failed devices out of service, and puts them back once they pass a test again."""

import logging
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping

from paceline.states import Outcome
from paceline_worker.messages import Ended
from paceline_worker.status import ExitStatus

log = logging.getLogger(__name__)

PROBE_SECONDS = 120

# CUDA's errors reach Python as a few general classes, so only their text tells them apart.
_DAMAGED = "uncorrectable (ECC|NVLink) error"
_DEVICE_FAULT = re.compile(
    f"{_DAMAGED}|busy or unavailable|no NVIDIA driver|driver on your system is too old|driver version is insufficient"
    "|No CUDA GPUs are available|no CUDA-capable device|fallen off the bus|GPU is lost"
)
_MAYBE_DEVICE_FAULT = re.compile(r"CUDA|CUBLAS|cuDNN|NCCL")


def is_device_fault(text: str) -> bool:
    """Whether an error is one that no job can cause."""
    return bool(_DEVICE_FAULT.search(text))


class DeviceHealth:
    def __init__(
        self,
        accelerator: str,
        environment: Mapping[str, str],
        retest_seconds: float,
        publish: Callable[[dict[int, str]], None],
        shares_gpu: bool = False,
    ) -> None:
        """Devices are tested in a process with `environment`. `publish` tells the scheduler which are faulty."""
        self._accelerator, self._shares_gpu = accelerator, shares_gpu
        self._environment = environment
        self._retest_seconds = retest_seconds
        self._publish = publish
        self._lock = threading.Lock()
        self._faults: dict[int, str] = {}
        self._retest_at: dict[int, float] = {}

    def gpu(self, device: int) -> int:
        return 0 if self._shares_gpu else device

    def name(self, device: int) -> str:
        return f"cuda:{self.gpu(device)}" if self._accelerator == "cuda" else "cpu"

    def review(self, status: ExitStatus, endings: Mapping[int, Ended | None]) -> ExitStatus:
        """An attempt's status, or a device fault in its place. `endings` has the account of each device's rank."""
        faults = {}
        for device, ended in endings.items():
            text = ended.message or "" if ended else ""
            if ended and ended.outcome is Outcome.DEVICE_FAULT:
                faults[device] = text
            elif self._is_suspect(status, text) and (fault := self._probe(device)):
                faults[device] = fault
        if not faults:
            return status
        with self._lock:
            for device, fault in faults.items():
                log.error("Device %d is out of service: %s", device, fault)
                # A small test would pass over a bad page of memory, so a damaged device waits for a restart.
                wait = float("inf") if re.search(_DAMAGED, fault) else self._retest_seconds
                self._faults[device], self._retest_at[device] = fault, time.monotonic() + wait
            self._publish(dict(self._faults))
        cause = "; ".join(
            f"device {device} failed, and is out of service ({fault})" for device, fault in faults.items()
        )
        return ExitStatus(Outcome.DEVICE_FAULT, cause)

    def _is_suspect(self, status: ExitStatus, text: str) -> bool:
        """A failing GPU also shows as a crash, a hang, or an error that a job could have caused."""
        if status.outcome in (Outcome.LOST, Outcome.CUT_OFF):
            return self._accelerator == "cuda"
        return status.outcome is Outcome.FAILED and bool(_MAYBE_DEVICE_FAULT.search(text))

    def retest(self) -> None:
        """Test the faulty devices that are due."""
        for device in [device for device, due in self._retest_at.copy().items() if due <= time.monotonic()]:
            fault = self._probe(device)
            with self._lock:
                if fault:
                    self._faults[device], self._retest_at[device] = fault, time.monotonic() + self._retest_seconds
                else:
                    log.info("Device %d passed its test, and is back in service.", device)
                    del self._faults[device], self._retest_at[device]
                self._publish(dict(self._faults))

    def _probe(self, device: int) -> str | None:
        command = [sys.executable, "-P", "-m", "paceline_worker.runtime.probe", self.name(device)]
        probe = subprocess.Popen(command, env=self._environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        try:
            said, _ = probe.communicate(timeout=PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            probe.kill()  # and not waited for, as a process that is stuck in the driver may never die
            return f"A test on it did not end in {PROBE_SECONDS} s. Check nvidia-smi and dmesg."
        if not probe.returncode:
            return None
        return said.decode(errors="replace").strip() or f"A test on it crashed with status {probe.returncode}."
