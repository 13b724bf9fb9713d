"""A service whose worker has a real GPU."""

import subprocess

import pytest

from tests.harness.compose import ROOT
from tests.harness.results import train
from tests.harness.services import Embedded

pytestmark = pytest.mark.gpu

WINE = {"data": {"train": "builtin:wine"}, "epochs": 1}
NETWORK = """
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)

    def forward(self, rows):
        outputs = super().forward(rows)
        return outputs + {}
"""


@pytest.fixture(scope="module")
def on_a_gpu(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("gpu"), "--accelerator", "cuda", PACELINE_ALLOW_USER_CODE=True) as service:
        yield service.client


def network_that_adds(expression, folder):
    (code := folder / "own.py").write_text(NETWORK.format(expression))
    return WINE | {"trainer": {"kind": "supervised", "network": {"factory": "own:Net"}}, "code": str(code)}


def assert_still_trains(client):
    (worker,) = client.workers()
    assert not worker["faulty_devices"]
    assert train(client, WINE | {"trainer": {"kind": "supervised"}})["spec"]["resources"]["accelerator"] == "cuda"


def test_a_worker_has_the_label_and_the_memory_that_nvidia_smi_gives(on_a_gpu):
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    name, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    (worker,) = on_a_gpu.workers()
    assert worker["labels"]["gpu"] in name
    assert worker["gpu_memory"][0] == pytest.approx(int(mebibytes) * 2**20, rel=0.02)


def test_a_job_that_runs_out_of_the_gpus_memory_fails_once_and_with_advice(on_a_gpu, tmp_path):
    spec = network_that_adds("rows.new_empty(2**40).sum()", tmp_path)
    job = on_a_gpu.wait(on_a_gpu.submit(spec)["id"], 120)
    assert (job["error"]["kind"], len(on_a_gpu.attempts(job["id"]))) == ("out_of_memory", 1)
    assert "chunk_size" in job["error"]["message"]
    assert_still_trains(on_a_gpu)


def test_an_assertion_in_a_kernel_is_the_jobs_fault_and_leaves_the_gpu_in_service(on_a_gpu, tmp_path):
    spec = network_that_adds("outputs[:, torch.tensor([7], device=rows.device)]", tmp_path)
    job = on_a_gpu.wait(on_a_gpu.submit(spec)["id"], 120)
    assert (job["error"]["kind"], len(on_a_gpu.attempts(job["id"]))) == ("user_code", 1)
    assert_still_trains(on_a_gpu)


def test_an_operation_with_no_deterministic_kernel_is_named(on_a_gpu, tmp_path):
    spec = network_that_adds("nn.functional.adaptive_avg_pool2d(outputs[:, None, None], (1, 2)).sum()", tmp_path)
    job = on_a_gpu.wait(on_a_gpu.submit(spec)["id"], 120)
    assert job["error"]["kind"] == "user_code"
    assert "adaptive_avg_pool2d" in job["error"]["message"]
    train(on_a_gpu, spec | {"deterministic": False})


@pytest.mark.parametrize("devices", [0, 1])
def test_a_script_sees_only_the_gpus_that_it_asked_for(devices, on_a_gpu):
    command = "python -c 'import torch; print(\"sees\", torch.cuda.device_count())'"
    job = train(on_a_gpu, {"command": command, "resources": {"devices": devices}})
    assert f"sees {devices}" in [each["line"] for each in on_a_gpu.logs(job["id"])]


def test_the_torchrun_example_learns_through_nccl(on_a_gpu):
    (worker,) = on_a_gpu.workers()
    example = ROOT / "examples" / "scripts" / "torchrun" / "job.yaml"
    job = on_a_gpu.wait(on_a_gpu.submit(example, overrides={"resources.devices": worker["devices"]})["id"], 120)
    assert job["state"] == "succeeded"
    assert on_a_gpu.metrics(job["id"])[-1]["values"]["val/accuracy"] > 0.9
