"""A model predicts on a GPU what it does on the CPU, and is exported from weights that were never rounded."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paceline.errors import PacelineError
from paceline.spec import SpecError, parse_job
from paceline.spec.decisions import Decision
from paceline_trainers import export, load
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.families.seats import Seat
from tests.trainers.jobs import train_quickly
from tests.trainers.pretend_gpu import pretend_gpu
from tests.trainers.pretrained.conftest import tiny  # noqa: F401
from tests.trainers.pretrained.tiny import chats, pictures, sentences, spec_of, texts, tune
from tests.trainers.test_conformance import CASES, cases, short_spec_of

GB = 10**9
every_gpu = pytest.mark.parametrize(
    "gpu", [pytest.param(pretend_gpu, id="pretend"), pytest.param(nullcontext, id="real", marks=pytest.mark.gpu)]
)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.mark.parametrize(
    ("parameters", "free", "capability", "asked", "expected"),
    [
        (1e8, 80, 9, {}, ("cuda:0", "fp32")),
        (7e9, 80, 9, {}, ("cuda:0", "bf16")),
        (1e9, 16, 7, {}, ("cuda:0", "fp32")),
        (7e9, 12, 9, {}, ("cpu", "fp32")),
        (7e9, 12, 9, {"device": "CUDA"}, ("cuda:0", "bf16")),
        (7e9, 80, 9, {"precision": "fp32"}, ("cuda:0", "fp32")),
        (7e9, 80, 9, {"device": "cpu"}, ("cpu", "fp32")),
        (7e9, 12, 9, {"precision": "bf16"}, ("cpu", "bf16")),
    ],
)
def test_it_takes_a_gpu_with_room_and_bf16_for_a_large_model(parameters, free, capability, asked, expected):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (capability, 0)}
    answers["mem_get_info"] = free * GB, 80 * GB
    base = PretrainedBase(name="base", files={}, needed=False, parameters=int(parameters))
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=each) for name, each in answers.items()}):
        seat = Seat.choose(**{"device": "auto", "precision": "auto"} | asked, base=base)
    assert (str(seat.device), seat.precision) == expected


@pytest.mark.parametrize(
    ("device", "precision", "words"),
    [("tpu", "auto", "choose auto, cpu, cuda"), ("cuda:99", "auto", "torch finds"), ("cpu", "fp8", "fp32 or bf16")],
)
def test_what_does_not_exist_is_named(device, precision, words):
    with pytest.raises(PacelineError, match=words):
        Seat.choose(device, precision, None)


def test_a_prediction_job_decides_its_precision_and_nothing_else():
    spec = parse_job({"predict": {"job": "job-1", "data": "rows"}})
    half = {"predict.precision": Decision(value="bf16", reason="")}
    assert spec.given_decisions(half).predict.precision == "bf16"
    for wrong in (
        half | {"predict.data": half["predict.precision"]},
        {"predict.precision": Decision(value=1, reason="")},
    ):
        with pytest.raises(SpecError):
            spec.given_decisions(wrong)


@every_gpu
@cases(lambda case: case.data and case.trainer["kind"] != "gan", CASES)
def test_each_family_predicts_on_a_gpu_what_it_does_on_the_cpu(case, gpu, tmp_path):
    spec = short_spec_of(case, tmp_path, epochs=0.2)
    checkpoint, rows = train_quickly(None, spec, tmp_path).latest, spec["data"]["train"]
    on_cpu = load(checkpoint, trust_code=True, device="cpu")
    with gpu():
        model = load(checkpoint, trust_code=True, device="cuda")
        assert all(each.is_cuda for each in model.modules.parameters())
        found = model.report(rows)
    for name, expected in on_cpu.report(rows).items():
        if not (name == "prediction" and model.classes):  # a tie may fall either way
            np.testing.assert_allclose(found[name], expected, rtol=0.01, atol=0.01)
    if case.metric == "val/sample_distance":
        np.testing.assert_array_equal(model.sample(3), on_cpu.sample(3))


@every_device
@pytest.mark.parametrize(("kind", "network"), [("bert", {"lora": 4}), ("resnet", {})])
def test_a_classifier_in_bf16_is_close_to_fp32_and_exports_the_same_weights(kind, network, device, tiny, tmp_path):  # noqa: F811
    rows = texts(tmp_path / "rows.csv", 40) if kind == "bert" else pictures(tmp_path / "images", 30)
    checkpoint = tune(spec_of("supervised", tiny(kind), rows, network), tmp_path).latest
    half, full = load(checkpoint, device=device, precision="bf16"), load(checkpoint, device="cpu")
    matrices = [each for each in half.modules.parameters() if each.ndim > 1]
    assert {(each.dtype, each.device.type) for each in matrices} == {(torch.bfloat16, device)}
    assert 0 < np.abs(half.predict_proba(rows) - full.predict_proba(rows)).max() < 0.05
    for name, model in {"half": half, "full": full}.items():
        export(model, tmp_path / name, "huggingface")
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("half", "full"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@every_device
@pytest.mark.parametrize("lora", [False, True])
def test_a_language_model_in_bf16_writes_the_same_each_time_and_mostly_as_in_fp32(lora, device, tiny, tmp_path):  # noqa: F811
    spec = spec_of("language_model", tiny("llama"), chats(tmp_path / "chats.jsonl", 40), {"lora": lora})
    checkpoint, prompts = tune(spec, tmp_path).latest, [text for text, _ in sentences(20, seed=1)]
    first, again, full, on_cpu = (
        load(checkpoint, device=where, precision=precision).predict(prompts, max_new_tokens=2)
        for where, precision in [(device, "bf16"), (device, "bf16"), (device, "fp32"), ("cpu", "fp32")]
    )
    assert first.tolist() == again.tolist()
    assert min((first == on_cpu).mean(), (full == on_cpu).mean()) >= 0.7
