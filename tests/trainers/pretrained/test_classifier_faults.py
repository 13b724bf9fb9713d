"""Where a pretrained classifier could be wrong with no sign of it, or could not train on a GPU."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.formats.checkpoint import CheckpointError
from paceline_trainers import export, load
from paceline_trainers.pretrained.positions import resize_positions_deterministically
from tests.trainers.pretrained.test_classifiers import WAYS, classifier, exported, logits_of
from tests.trainers.pretrained.tiny import SIZES, build, byte_tokenizer, pictures, sentences, texts, tune

NEW = [text for text, _ in sentences(30, seed=1)]


def red_or_not(path):
    path.write_text(
        "text,label\n" + "".join(f"{text},{'red' if each == 'red' else 'other'}\n" for text, each in sentences(30))
    )
    return path


def test_predict_counts_the_texts_that_it_cuts(tiny, tmp_path):
    model = load(tune(classifier(tiny("bert"), texts(tmp_path / "t.csv", 12), data={"max_tokens": 6}), tmp_path).latest)
    with warnings.catch_warnings(action="error"):
        model.predict(["red", "the very old door"])  # four words and two special tokens just fit
    with pytest.warns(UserWarning, match=r"1 of 2 texts are cut at 6 tokens.* row 2\b.*data\.max_tokens"):
        model.predict(["the very old door", "the very old door red"])


@pytest.mark.parametrize("way", ["full", "lora"])
def test_an_export_gives_the_labels_of_the_threshold(way, tiny, tmp_path):
    def trained(**trainer):
        return tune(
            classifier(tiny("bert"), red_or_not(tmp_path / "t.csv"), WAYS[way], trainer=trainer), tmp_path
        ).latest

    red = np.sort(load(trained()).predict_proba(NEW)[:, 1])
    checkpoint = trained(threshold=float(red[9:11].mean()))
    ours = load(checkpoint).predict(NEW).tolist()
    model, tokenizer = exported(checkpoint, tmp_path)
    assert ours.count("red") == 20 != (red >= 0.5).sum()
    assert [model.config.id2label[each] for each in logits_of(model, tokenizer, NEW).argmax(1).tolist()] == ours


def test_a_head_with_no_bias_is_not_exported_without_its_threshold(tiny, tmp_path):
    spec = classifier(tiny("gpt2"), red_or_not(tmp_path / "t.csv"), WAYS["frozen"], trainer={"threshold": 0.2})
    with pytest.raises(CheckpointError, match=r"would ignore trainer\.threshold.*onnx"):
        export(load(tune(spec, tmp_path).latest), tmp_path / "out", "huggingface")


def test_a_decoder_with_a_config_for_text_pools_a_rows_last_token_and_not_its_padding(tmp_path):
    tokenizer = byte_tokenizer(adds_start=True)
    text = SIZES | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 5}
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    spec = classifier(tmp_path / "model", texts(tmp_path / "t.csv", 12), WAYS["frozen"])
    model = load(tune(spec, tmp_path).latest)
    alone = np.concatenate([model.predict_proba([each]) for each in NEW[:4]])
    assert model.predict_proba(NEW[:4]) == pytest.approx(alone, abs=1e-5)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_full_tuning_of_dinov2_needs_no_backward_pass_of_bicubic_resizing(tmp_path):
    model = build("dinov2", tmp_path / "model")
    transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, image_size=40, patch_size=8)).save_pretrained(model)
    with Operations() as seen:
        tune(classifier(model, pictures(tmp_path / "pictures", 9)), tmp_path)
    assert {name for name in seen.names if "bicubic" in name} == {"upsample_bicubic2d"}


@pytest.mark.parametrize("kind", ["Dinov2", "Dinov2WithRegisters"])
@pytest.mark.parametrize("size", [(16, 24), (64, 48)])
def test_resized_positions_have_the_values_and_the_gradients_of_torchs_own(kind, size):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES, image_size=40, patch_size=8)
    embeddings, pixels, found = getattr(transformers, f"{kind}Model")(config).embeddings, torch.randn(2, 3, *size), []
    for _ in range(2):
        outputs = embeddings(pixels)
        with Operations() as seen:
            found.append((outputs, *torch.autograd.grad(outputs.square().sum(), embeddings.position_embeddings), seen))
        resize_positions_deterministically(embeddings)
    assert [any("bicubic" in name for name in seen.names) for *_, seen in found] == [True, False]
    assert torch.equal(found[0][0], found[1][0])
    torch.testing.assert_close(found[0][1], found[1][1])
