"""Every family keeps its tensors on the right device, as far as a pretend GPU can tell."""

import pytest
import torch
from torch import nn

from paceline_trainers.engine import Losses
from tests.harness.results import largest_difference
from tests.trainers.engine.test_engine import PoisonedOnce
from tests.trainers.jobs import train_quickly, written
from tests.trainers.pretend_gpu import GPU, WrongDeviceError, pretend_gpu
from tests.trainers.test_conformance import CASES, every_case, every_task, short_spec_of, table_spec_of
from tests.trainers.toys import Line, fit


def assert_trains_and_resumes(spec, folder, **options):
    with pretend_gpu(**options) as group:
        before = train_quickly(group, spec, folder, None, 3)
        after = train_quickly(group, before.spec, folder, before.latest)
    assert (before.spec["resources"]["accelerator"], before.spec["precision"]) == ("cuda", "bf16")
    assert largest_difference(before.weights, after.weights) > 0
    assert any(name.startswith("val/") for name in after.epochs[-1])


@every_case
def test_it_trains_validates_and_resumes(case, tmp_path):
    assert_trains_and_resumes(short_spec_of(case, tmp_path, epochs=0.8, chunk_size=30, precision="bf16"), tmp_path)


@every_task
def test_each_task_on_a_table_trains_validates_and_resumes(task, tmp_path):
    assert_trains_and_resumes(table_spec_of(task, tmp_path, epochs=0.8, precision="bf16"), tmp_path)


@pytest.mark.parametrize("free_bytes", [1 << 40, 0], ids=["data on the device", "data on the host"])
@pytest.mark.parametrize("data", ["images", "table"])
def test_every_control_works_wherever_the_data_lives(data, free_bytes, tmp_path):
    controls = {"ema_decay": 0.9, "clip_norm": 1, "validate_every_steps": 2, "optimizer": {"lr": "auto"}}
    spec = short_spec_of(CASES["cnn"], tmp_path, epochs=1, survey={"steps": 20}, **controls)
    if data == "images":
        spec["data"]["augment"] = {"flip": True, "crop": 0.8, "shift": 1, "color": 0.2, "erase": 0.5}
    else:
        rows = (f"{n % 7 or ''},{'abc'[n % 3]},2024-01-{1 + n % 28:02},{'xy'[n % 2]}" for n in range(400))
        table = written({"rows.csv": "\n".join(["number,category,date,label", *rows])}, tmp_path)
        spec |= {
            "trainer": {"kind": "supervised", "balance_classes": True},
            "data": {"train": table, "target": "label"},
        }
    spec["data"]["test"] = spec["data"]["train"]
    assert_trains_and_resumes(spec, tmp_path, free_bytes=free_bytes)


def test_an_update_that_is_skipped_on_the_device_gives_the_cpus_weights(tmp_path):
    spec = {"batch_size": 2, "chunk_size": 1, "optimizer": "AdamW"}
    with pretend_gpu() as group:
        on_gpu = fit(group, PoisonedOnce, spec, tmp_path)
    assert on_gpu.epochs[0]["train/skipped"] == 1
    assert largest_difference(on_gpu.weights, fit(None, PoisonedOnce, spec, tmp_path).weights) == 0


class Scaled(Line):
    def __init__(self, hold):
        super().__init__()
        self.line.scale = hold(torch.ones(3))

    def objective(self, chunk):
        return Losses(model=self.line(chunk.x * self.line.scale).square().mean())


def test_it_catches_a_trainers_tensor_that_was_left_on_the_host(tmp_path):
    with pretend_gpu() as group:
        fit(group, lambda: Scaled(nn.Buffer), {}, tmp_path)
        with pytest.raises(WrongDeviceError, match="mul: got tensors on both"):
            fit(group, lambda: Scaled(torch.clone), {}, tmp_path)


MISTAKES = {
    "fresh noise": lambda x: x + torch.randn(3),
    "a module that was not moved": lambda x: nn.Linear(3, 1)(x),
    "numpy": lambda x: x.sin()[1:].numpy(),
    "an index": lambda x: torch.ones(3)[x > 0],
    "an assignment": lambda x: x.__setitem__(torch.tensor([0, 1]), torch.ones(2)),
    "a stacked scalar": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "a running total": lambda x: torch.tensor(0.0).add_(x.sum()),
    "a generator": lambda x: x.uniform_(generator=torch.Generator()),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_it_refuses_what_cuda_refuses(mistake):
    mistake(torch.ones(3))
    with pretend_gpu(), pytest.raises(WrongDeviceError):
        mistake(torch.ones(3, device=GPU))
