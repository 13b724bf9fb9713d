"""Pretrained classifiers on CUDA. The conformance suite has the language model."""

import json

import pytest

from tests.trainers.pretrained.tiny import build, pictures, spec_of, texts
from tests.trainers.ranks import assert_same_training, first_rank
from tests.trainers.test_conformance import tune

pytestmark = pytest.mark.gpu

WAYS = {"full": {}, "frozen": {"frozen": True}, "lora": {"lora": {"rank": 4, "dropout": 0.1}}}


def assert_same_when_it_moves(spec, folder):
    whole = first_rank(1, tune, spec, folder, device="cuda")
    paused = first_rank(2, tune, spec, folder, None, 2, device="cuda")
    assert not paused.epochs
    assert_same_training(first_rank(1, tune, spec, folder, paused.latest, device="cuda"), whole)


@pytest.mark.parametrize(("model", "way"), [("bert", "full"), ("bert", "frozen"), ("gpt2", "lora")])
def test_a_text_model_has_the_same_bits_when_it_moves_from_two_ranks_to_one(model, way, tiny, tmp_path):
    spec = spec_of("supervised", tiny(model), texts(tmp_path / "t.csv", 60), WAYS[way], chunk_size=4)
    assert_same_when_it_moves(spec, tmp_path)


@pytest.mark.parametrize(("model", "way"), [("dinov2", "full"), ("dinov2", "lora"), ("resnet", "full")])
def test_an_image_model_has_the_same_bits_when_it_moves_from_two_ranks_to_one(model, way, tmp_path):
    """As with the published DINOv2, the images have another size than the config, so positions are interpolated."""
    settings = build(model, tmp_path / model) / "preprocessor_config.json"
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 24, "width": 24}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | sizes))
    rows, data = pictures(tmp_path / "pictures", 60), {"augment": {"flip": True}}
    assert_same_when_it_moves(spec_of("supervised", tmp_path / model, rows, WAYS[way], data, chunk_size=4), tmp_path)
