"""Two small models from the real hub. Without it these tests are skipped, except in CI."""

import os
import re

import pytest
from transformers import AutoTokenizer

from paceline.formats.tables.headers import RULES
from paceline.hub import HubDownError, HubModel
from paceline_trainers import load, train
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.text.conversations import Conversation
from paceline_trainers.pretrained.templates import Template
from tests.trainers.pretrained.tiny import chat, texts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chat_tokenizer():
    try:
        (model := HubModel("HuggingFaceTB/SmolLM2-135M-Instruct")).pin()
        files = model.fetch(["config.json", "tokenizer.json", "tokenizer_config.json"])
    except HubDownError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return AutoTokenizer.from_pretrained(files["config.json"].parent)


def test_a_real_template_whose_end_token_also_pads_trains_just_the_answers(chat_tokenizer):
    messages = chat("Is it yes?", "yes", "Say yes again.", "yes yes")
    template = Template(PretrainedBase(name="real", files={}, needed=False, rules=RULES), chat_tokenizer, [])
    ((ids, marks),) = template.sequences(Conversation("", messages), 1000)
    assert ids == chat_tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # which ends with a newline
    trained = [each for each, mark in zip(ids, marks, strict=True) if mark]
    assert (chat_tokenizer.decode(trained), chat_tokenizer.pad_token) == (
        "yes<|im_end|>yes yes<|im_end|>",
        "<|im_end|>",
    )


@pytest.mark.usefixtures("chat_tokenizer")
def test_with_no_service_a_hub_id_is_pinned_and_its_small_checkpoint_finds_its_base(tmp_path):
    network = {"pretrained": "sentence-transformers/all-MiniLM-L6-v2", "frozen": True}
    spec = {"trainer": {"kind": "supervised", "network": network}, "data": texts(tmp_path / "t.csv", 6), "epochs": 1}
    best = train(spec, tmp_path / "out")
    (best / "base").unlink()
    model = load(best)
    assert re.fullmatch(rf"{network['pretrained']}@[0-9a-f]{{40}}", model.spec.base_model().pretrained)
    assert (best / "model.safetensors").stat().st_size < 1e6
    assert model.predict_proba(["a red door"]).shape == (1, 3)
