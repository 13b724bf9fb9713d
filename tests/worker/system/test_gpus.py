"""GPUs' readings, through the real bindings and a stand-in for NVIDIA's library."""

import ctypes
import subprocess
from pathlib import Path

import pynvml
import pytest

from paceline.plane.records import SystemSample
from paceline_worker.system import gpus
from paceline_worker.system.gpus import GpuReader, IdleWatch
from tests.harness.processes import until


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    source, library = Path(__file__).with_name("nvml.c"), tmp_path / "nvml.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


def test_gpus_are_found_by_uuid_and_what_a_card_cannot_tell_is_left_out(stand_in, monkeypatch, caplog):
    (reader := GpuReader(["aaaa", "bbbb", "cccc", "lost"])).refresh()
    second = {"gpu/1/utilization": 97, "gpu/1/memory_bytes": 60 * 10**9, "gpu/1/watts": 350.5}
    others = {"gpu/0/utilization": 0, "gpu/0/memory_bytes": 10**6, "gpu/2/memory_bytes": 5 * 10**9}
    assert (reader.values(), reader.values({1}), reader.values(set())) == (second | others, second, {})
    assert "GPU 3 will have no curves" in caplog.text
    monkeypatch.setattr(gpus, "STALE_SECONDS", 0)
    assert reader.values() == {}


def test_a_worker_without_the_library_says_so_once_and_goes_on(monkeypatch, caplog):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", missing)
    reader = GpuReader(["aaaa"])
    for _ in range(2):
        reader.refresh()
    assert (reader.values(), caplog.text.count("NVML does not start")) == ({}, 1)


def told(watch, minutes, **percents):
    """The events of so many minutes, by the minute at whose end each came."""
    sample = SystemSample(age=0, seconds=15, values={f"gpu/{gpu[1]}/utilization": at for gpu, at in percents.items()})
    events = ((number / 4, watch.note(sample)) for number in range(1, 4 * minutes + 1))
    return {minute: event.message for minute, event in events if event}


def test_gpus_that_are_idle_for_ten_minutes_are_told_of_once_until_they_have_worked():
    watch = IdleWatch({2, 3, 5}, "big")
    assert told(watch, 9, g2=0, g3=0, g5=0) == told(watch, 1, g2=80, g3=4, g5=80) == {}
    ((minute, message),) = told(watch, 60, g2=90, g3=0, g5=0.2).items()
    assert (minute, "Its other GPUs work" in message) == (10, True)
    assert message.startswith('GPUs 3 and 5 of the worker "big" have been idle for 10 minutes.')
    assert told(watch, 10, g2=0, g3=0, g5=0)[10].startswith(
        'GPU 2 of the worker "big" has been idle for 10 minutes. `p'
    )
    assert told(IdleWatch({0}, "mig"), 60) == {}


@pytest.mark.gpu
def test_a_real_gpu_shows_its_work_and_the_memory_that_was_taken():
    import torch

    reader = GpuReader([str(torch.cuda.get_device_properties(0).uuid)])
    matrix = torch.ones(4096, 4096, device="cuda")
    reader.refresh()
    before, held = reader.values(), torch.ones(1 << 30, dtype=torch.uint8, device="cuda")

    def is_busy():
        for _ in range(50):
            (matrix @ matrix).sum().item()
        reader.refresh()
        return reader.values()["gpu/0/utilization"] > 50

    until(is_busy)
    assert reader.values()["gpu/0/memory_bytes"] - before["gpu/0/memory_bytes"] >= 0.95 * held.numel()
    assert 5 < reader.values()["gpu/0/watts"] < 2000
