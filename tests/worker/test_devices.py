import os

import pytest

from paceline.errors import PacelineError
from paceline_worker.attempt.environment import visible_devices
from paceline_worker.devices import Options, describe_worker, find_interface
from paceline_worker.runtime.forkserver import Hardware


@pytest.mark.parametrize(
    ("cores", "gpus", "options", "expected"),
    [
        (16, [], Options(), ("cpu", 2, 8)),
        (1, [], Options(), ("cpu", 1, 1)),
        (2, [], Options(devices=3), ("cpu", 3, 1)),
        (16, ["A"] * 4, Options(), ("cuda", 4, 4)),
        (16, ["A"] * 4, Options(devices=2), ("cuda", 2, 8)),
        (16, ["A"] * 4, Options(accelerator="cpu"), ("cpu", 2, 8)),
    ],
)
def test_a_worker_offers_its_gpus_or_two_slots_with_equal_shares_of_the_cores(
    cores, gpus, options, expected, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    offer = describe_worker(options, Hardware(cpu="C", gpus=gpus, torch="2"), 15)
    assert (offer.accelerator, offer.devices, offer.threads) == expected


def test_gpus_or_an_address_that_the_machine_lacks_are_refused():
    with pytest.raises(PacelineError, match="torch sees 0"):
        describe_worker(Options(accelerator="cuda"), Hardware(cpu="C", gpus=[], torch="2"), 15)
    with pytest.raises(PacelineError, match="check --advertise"):
        find_interface("203.0.113.9")  # only compared with the machine's own; nothing is sent


@pytest.mark.parametrize(("gpus", "expected"), [(["A", "A"], []), (["A", "B"], ["A with torch 2", "B with torch 2"])])
def test_a_worker_with_unlike_gpus_says_which_is_which(gpus, expected):
    assert describe_worker(Options(), Hardware(cpu="C", gpus=gpus, torch="2"), 15).device_platforms == expected


def test_a_worker_labels_its_own_gpu_unless_it_is_told_otherwise():
    hardware = Hardware(cpu="C", gpus=["NVIDIA L4"] * 2, gpu_memory=[24, 23], torch="2")
    offer = describe_worker(Options(labels={"site": "lab"}), hardware, 15)
    assert (offer.labels, offer.gpu_memory) == ({"gpu": "NVIDIA L4", "site": "lab"}, [24, 23])
    assert describe_worker(Options(labels={"gpu": "mine"}), hardware, 15).labels == {"gpu": "mine"}
    assert describe_worker(Options(accelerator="cpu"), hardware, 15).labels == {}


@pytest.mark.parametrize(
    ("inherited", "given"), [(None, "0,2"), ("4,5,7", "4,7"), ("GPU-a, GPU-b, GPU-c", "GPU-a,GPU-c")]
)
def test_devices_are_indices_into_the_gpus_that_the_allocation_was_given(inherited, given):
    environment = {"CUDA_VISIBLE_DEVICES": inherited} if inherited else {}
    assert (visible_devices([0, 2], environment), visible_devices([], environment)) == (given, "")
