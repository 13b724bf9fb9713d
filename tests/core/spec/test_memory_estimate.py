"""The estimate of a device's memory, and the guide's table of what fits where."""

import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.formats.architecture import Architecture
from paceline.spec import parse_job
from paceline.spec.overrides import overridden
from paceline.spec.training.estimate import cheapest_remedy, estimate, least_bytes
from tests.trainers.pretrained.configs import CONFIGS

GB = 10**9
GUIDE = Path(__file__).parents[3] / "docs/large-models.md"
TUNING = {"trainer": {"kind": "language_model", "network": {"pretrained": "some/model"}}, "data": {"train": "rows"}}
LEAN = {"trainer.network.gradient_checkpointing": True, "chunk_size": 1}
LORA = {"trainer.network.lora": True}
MODELS = {name: Architecture.of(config) for name, config in CONFIGS.items()}


def use_of(changes):
    return parse_job(overridden(TUNING, changes)).memory_use()


def on(devices):
    return {"shard_weights": True, "resources.devices": devices}


def row_of(name):
    def size(changes):
        uses = (use_of(LEAN | changes | {"chunk_size": rows}) for rows in (1, 2, 4, 8, 16))
        return min(estimate(use, MODELS[name], "cuda").total for use in uses)

    cells = [name]
    for method in (LORA, {}):
        cells.append(f"{math.ceil(size(method) / GB):,} GB")
        for gigabytes in (24, 48, 80):
            counts = (count for count in (1, 2, 4, 8, 16, 32, 64) if size(method | on(count)) <= 0.9 * gigabytes * GB)
            cells.append(str(next(counts, "none")))
    return f"| {' | '.join(cells)} |"


def test_the_guides_table_is_the_estimate():
    rows = [row_of(name) for name in list(CONFIGS)[4:]]
    assert "\n".join(rows) in GUIDE.read_text(), "\n".join(["The rows should be:", *rows])


@pytest.mark.parametrize(
    ("changes", "bytes_a_parameter"),
    [
        ({}, 16),
        ({"optimizer": "SGD"}, 8),
        ({"ema_decay": 0.9}, 20),
        (on(8), 2),
        ({"optimizer.groups": [{"match": "model.layers", "frozen": True}]}, 4),
        (LORA, 2),
        (LORA | {"precision": "fp32"}, 4),
    ],
)
def test_the_state_takes_the_usual_bytes_for_each_parameter(changes, bytes_a_parameter):
    use = use_of(changes)
    found = least_bytes(use, MODELS["Llama-3.1-8B"], "cuda", use.devices)
    assert found == pytest.approx(8.03e9 * bytes_a_parameter, rel=0.03)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"model_type": "resnet", "hidden_sizes": [256, 512], "depths": [3, 4]},
        {"model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24, "state_size": 16, "vocab_size": 50280},
        *(CONFIGS["GPT-2"] | {"n_embd": each} for each in ("wide", -1, 1e300, [768], 10**30, 0)),
        CONFIGS["GPT-2"] | {"text_config": {}, "vocab_size": None},
    ],
)
def test_a_model_that_cannot_be_counted_has_no_estimate(config):
    assert Architecture.of(config) is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(list(MODELS)), st.sampled_from([8, 24, 80]), st.integers(1, 16), st.sampled_from([{}, LORA]))
def test_a_remedy_fits_and_keeps_the_model_if_the_leanest_settings_would(name, gigabytes, devices, method):
    model, room = MODELS[name], gigabytes * GB
    remedy = cheapest_remedy(use_of(method), model, "cuda", lambda count: room * (count <= devices))
    if remedy:
        assert remedy.changes.get("resources.devices", 1) <= devices
        assert estimate(use_of(method | remedy.changes), model, "cuda").total == remedy.estimate.total <= room
    if estimate(use_of(method | LEAN | on(min(devices, 8))), model, "cuda").total <= 0.9 * room:
        assert remedy.keeps_model
