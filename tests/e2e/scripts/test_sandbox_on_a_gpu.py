"""The sandbox, on a worker that has a real GPU."""

import pytest

from paceline.settings import Settings
from paceline_worker.runtime.policy import CodePolicy
from tests.e2e.commands import folder_of, points
from tests.e2e.specs import WINE
from tests.harness.compose import program
from tests.harness.results import result_of, train
from tests.harness.services import Embedded

pytestmark = pytest.mark.gpu

SCRIPT = """
    import glob, torch, torch.distributed as dist
    from paceline import job
    dist.init_process_group("nccl")
    dist.all_reduce(total := torch.arange(5.0, device="cuda").sum())
    job.report({"total": total, "gpus": torch.cuda.device_count(), "files": len(glob.glob("/dev/nvidia[0-9]*"))})
    dist.destroy_process_group()
"""
NETWORK = """
    import torch
    def build(shape, outputs):
        return torch.nn.Sequential(torch.nn.Linear(shape[0], 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, outputs))
"""


def on_a_gpu(folder, **settings):
    folder.mkdir()
    return Embedded(folder, "--accelerator", "cuda", **settings)


@pytest.mark.parametrize("network", ["auto", "host"])
def test_a_script_has_its_one_gpu_with_nccl_and_a_trainer_has_the_bits_that_it_has_outside(tmp_path, network):
    program("bwrap")
    assert CodePolicy(Settings(allow_user_code="sandboxed", sandbox_network=network)).fault is None
    code = folder_of({"train.py": SCRIPT, "own.py": NETWORK}, tmp_path)
    trainer = WINE | {"trainer": {"kind": "supervised", "network": "own:build"}, "code": code / "own.py"}
    with on_a_gpu(tmp_path / "in", PACELINE_ALLOW_USER_CODE="sandboxed", PACELINE_SANDBOX_NETWORK=network) as boxed:
        script = train(boxed.client, {"command": "torchrun train.py", "code": code})
        assert points(boxed.client, script["id"]) == [(1, {"total": 10, "gpus": 1, "files": 1})]
        job = train(boxed.client, trainer)
        assert job["spec"]["resources"]["accelerator"] == "cuda"
        inside = result_of(boxed.client, job["id"])
    with on_a_gpu(tmp_path / "out", PACELINE_ALLOW_USER_CODE=True) as plain:
        assert result_of(plain.client, train(plain.client, trainer)["id"]) == inside
