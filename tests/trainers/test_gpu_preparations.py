"""What a job needs on a GPU, as far as a machine without one can show it."""

import os
import subprocess
import time
from unittest import mock

import pytest
import torch
from torch.utils import cpp_extension

from paceline_trainers.engine import Group, TrainingError
from paceline_trainers.engine.compile import compilers
from paceline_trainers.engine.distributed import group as groups
from paceline_trainers.engine.optim.shards import Shards
from paceline_worker.devices import Options, describe_worker
from paceline_worker.health import DeviceHealth
from paceline_worker.runtime.forkserver import Hardware
from paceline_worker.workloads.training import join_group
from tests.trainers.jobs import train, written
from tests.trainers.pretend_gpu import pretend_gpu
from tests.trainers.ranks import on_ranks
from tests.trainers.toys import Line, fit


def gather_slowly(group, folder):
    """The times at which this rank had sent or received the optimizer's state, and at which it was done."""
    gather, times = Shards.state_dict, []

    def slowly(shards):
        state = gather(shards)
        time.sleep(0 if group.rank else 0.5)
        times.append(time.monotonic())
        return state

    with mock.patch.object(Shards, "state_dict", slowly):
        fit(group, Line, {"optimizer": "Adam", "shard_optimizer": True, "batch_size": 10, "chunk_size": 5}, folder)
    return times[-1], time.monotonic()


def test_no_rank_leaves_before_the_first_has_the_whole_optimizer(tmp_path):
    (gathered, _), (_, left) = on_ranks(2, gather_slowly, tmp_path, forked=True)
    assert left > gathered


@pytest.fixture
def calls(monkeypatch):
    """In place of CUDA and of torch.distributed."""
    calls = mock.Mock()
    monkeypatch.setattr(groups, "dist", calls.dist)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "synchronize", calls.synchronize)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return calls


def test_a_rank_on_a_gpu_empties_its_queue_before_the_last_barrier(calls):
    Group(device := torch.device("cuda", 1), 1, 2).finish()
    assert calls.mock_calls == [mock.call.synchronize(device), mock.call.dist.barrier()]


@pytest.mark.parametrize(
    ("gpus", "names", "backend"), [(1, ["cuda:0", "cuda:0"], "gloo"), (2, ["cuda:0", "cuda:1"], "nccl")]
)
def test_two_ranks_share_the_only_gpu_through_gloo(calls, gpus, names, backend):
    offer = describe_worker(Options(gpu_slots=2), Hardware(cpu="C", gpus=["A"] * gpus, torch="2"), 15)
    health = DeviceHealth("cuda", {}, 60, print, offer.devices > gpus)
    devices = list(map(health.name, range(offer.devices)))
    assert devices == names
    launch = mock.Mock(devices=dict(enumerate(devices)), world_size=2, interface="lo", timeout_seconds=5)
    join_group(mock.Mock(launch=launch, device=devices[1], number=1))
    assert calls.dist.init_process_group.call_args.args == (backend,)


SCATTERING = """
import torch
class Net(torch.nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)
    def forward(self, rows):
        return super().forward(rows.clone().put_(torch.tensor([0]), torch.zeros(1)))
"""


def test_an_operation_with_no_deterministic_kernel_gets_advice_that_works(tmp_path):
    spec = {"trainer": {"kind": "supervised", "network": {"factory": "scattering:Net"}}, "epochs": 1}
    spec |= {"data": {"train": "builtin:wine"}, "code": written({"scattering.py": SCATTERING}, tmp_path)}
    with pytest.raises(TrainingError, match=r"uses put_, .* or set `deterministic: false`") as failure:
        train(None, spec, tmp_path)
    assert failure.value.kind == "user_code"
    assert train(None, spec | {"deterministic": False}, tmp_path).epochs


def test_with_no_cuda_toolkit_a_job_on_a_gpu_runs_eagerly_and_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    with pretend_gpu() as group:
        done = train(group, {"data": {"train": "builtin:wine"}, "epochs": 1, "compile": True}, tmp_path)
    assert done.spec["compile"] is False
    assert any("no CUDA toolkit" in each and "paceline[cuda]" in each for each in done.events)


def test_a_toolkit_passes_only_with_its_headers_and_the_drivers_library(tmp_path, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    for name in ("include/crt", "lib"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("cuda", "cuda_runtime", "cuda_bf16", "cuda_fp16", "cuda_fp8"):
        (tmp_path / "include" / f"{name}.h").write_text('#include "crt/host_config.h"\n')
    assert "crt/host_config.h" in compilers.missing_toolkit()  # as in the packages that torch itself installs
    (tmp_path / "include" / "crt" / "host_config.h").touch()
    if not torch.cuda.device_count():
        assert "libcuda.so" in compilers.missing_toolkit()
    subprocess.run(["gcc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "lib" / "libcuda.so"], check=True)
    assert compilers.missing_toolkit() is None
