"""Pretrained classifiers of text and of images, against transformers alone and onnxruntime."""

import json
import shutil

import numpy as np
import onnxruntime
import peft
import pytest
import safetensors.torch
import torch
from PIL import Image
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from paceline.spec import JobSpec, validate
from paceline_trainers import export, load
from paceline_trainers.engine import TrainingError
from paceline_trainers.pretrained import defaults
from tests.harness.results import largest_difference
from tests.trainers.pretend_gpu import pretend_gpu
from tests.trainers.pretrained.tiny import COLOURS, build, chats, pictures, sentences, spec_of, texts, tune

NEW = [text for text, _ in sentences(9, seed=1)]
WAYS = {"full": {}, "frozen": {"frozen": True}, "lora": {"lora": {"rank": 4, "dropout": 0.1}}}


def classifier(model, train, network=None, data=None, **more):
    return spec_of("supervised", model, train, network, data, **more)


def exported(checkpoint, folder, auto=AutoModelForSequenceClassification, reader=AutoTokenizer):
    export(load(checkpoint), folder / "out", "huggingface")
    model, found = auto.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(found.values())
    return model, reader.from_pretrained(folder / "out")


@torch.no_grad()
def logits_of(model, tokenizer, *columns):
    """A row at a time, so with no padding."""
    return torch.cat([model(**tokenizer(*row, return_tensors="pt")).logits for row in zip(*columns, strict=True)])


def assert_resumes(spec, whole, folder):
    before = tune(spec, folder, stop_at=2)
    after = tune(spec, folder, resume=before.latest)
    assert (before.epochs, largest_difference(before.weights, whole.weights) > 0) == ([], True)
    assert (largest_difference(after.weights, whole.weights), after.epochs) == (0, whole.epochs)


@pytest.mark.slow
def test_the_smallest_spec_learns_text_and_onnxruntime_takes_what_the_tokenizer_gives(tiny, tmp_path):
    spec = {
        "trainer": {"kind": "supervised", "network": {"pretrained": tiny("bert")}},
        "data": texts(tmp_path / "t.csv", 90),
    }
    found = tune(spec, tmp_path)
    ours = load(found.latest)
    assert ours.predict(NEW).tolist() == COLOURS * 3
    (tmp_path / "new.csv").write_text('text\nthe door; red\n"green, again"\nblue, today\n')
    assert ours.report(tmp_path / "new.csv", "text")["text"].tolist() == [
        "the door; red",
        "green, again",
        "blue, today",
    ]
    assert (found.spec["data"]["text"], found.spec["data"]["max_tokens"]) == (["text"], 512)
    assert validate(JobSpec, found.spec) == ours.spec == defaults.resolve(ours.spec, ours.spec.trainer, ours.data)

    export(ours, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    given = dict(AutoTokenizer.from_pretrained(tiny("bert"))(NEW, padding=True, return_tensors="np"))
    for inputs in (given, ours.inputs(NEW)):
        assert np.abs(session.run(None, inputs)[0] - ours.predict_proba(NEW)).max() < 1e-5


@pytest.mark.parametrize(("model", "way"), [("bert", "full"), ("bert", "frozen"), ("bert", "lora"), ("gpt2", "lora")])
def test_a_text_model_resumes_bit_for_bit_and_transformers_alone_gives_its_logits(model, way, tiny, tmp_path):
    spec = classifier(tiny(model), texts(tmp_path / "t.csv", 40), WAYS[way], chunk_size=4, optimizer={"lr": 0.01})
    whole = tune(spec, tmp_path)
    assert_resumes(spec, whole, tmp_path)
    theirs, tokenizer = exported(whole.latest, tmp_path)
    ours = torch.from_numpy(load(whole.latest).predict_proba(NEW)).log()
    assert (logits_of(theirs, tokenizer, NEW).log_softmax(1) - ours).abs().max() < 1e-4
    assert list(theirs.config.id2label.values()) == sorted(COLOURS)
    trained = {key.split(".")[-2] if ".lora_" not in key else "lora" for key in whole.weights}
    assert ("word_embeddings" in trained, "lora" in trained) == (way == "full", way == "lora")
    if (model, way) == ("bert", "lora"):
        export(load(whole.latest), tmp_path / "adapter", "peft")
        labels = json.loads((tmp_path / "adapter" / "labels.json").read_text())
        base = AutoModelForSequenceClassification.from_pretrained(tiny(model), num_labels=len(labels))
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
        assert (logits_of(adapted, tokenizer, NEW).log_softmax(1) - ours).abs().max() < 1e-4


@pytest.mark.parametrize(("model", "way"), [("bert", "lora"), ("gpt2", "full")])
def test_an_exported_regression_on_a_pair_of_texts_gives_the_users_own_units(model, way, tiny, tmp_path):
    rows = "".join(f"{text};{colour};{1000 + 7.5 * len(text)}\n" for text, colour in sentences(20))
    (path := tmp_path / "t.csv").write_text(f"first;second;price\n{rows}")
    found = tune(classifier(tiny(model), path, WAYS[way], {"text": ["first", "second"], "target": "price"}), tmp_path)
    ours = load(found.latest).predict({"second": COLOURS * 3, "first": NEW})
    assert logits_of(*exported(found.latest, tmp_path), NEW, COLOURS * 3)[:, 0].numpy() == pytest.approx(ours, abs=1e-2)


def test_several_labels_have_their_thresholds_in_the_exported_bias(tiny, tmp_path):
    rows = "".join(f"{text},{colour}{'|old' * ('old' in text)}\n" for text, colour in sentences(30))
    (path := tmp_path / "t.csv").write_text(f"text,labels\n{rows}")
    spec = classifier(tiny("bert"), path, WAYS["frozen"], {"label_separator": "|"}, trainer={"threshold": 0.25})
    checkpoint = tune(spec, tmp_path).latest
    theirs, tokenizer = exported(checkpoint, tmp_path)
    assert (theirs.config.problem_type, theirs.config.threshold_in_bias) == ("multi_label_classification", [0.25] * 4)
    odds = logits_of(theirs, tokenizer, NEW).exp().numpy() * 0.25 / 0.75
    assert odds / (1 + odds) == pytest.approx(load(checkpoint).predict_proba(NEW), abs=1e-5)


@pytest.mark.parametrize("labels", [["x", "y"], ["x", "y", "z"], COLOURS, sorted(COLOURS)], ids="-".join)
def test_a_head_is_kept_only_for_the_same_classes_and_the_export_has_the_users_labels(labels, tmp_path):
    model = build("bert", tmp_path / "model", id2label=dict(enumerate(labels)))
    found = tune(classifier(model, texts(tmp_path / "t.csv", 12), optimizer={"lr": 1e-9}), tmp_path)
    old, new = (
        safetensors.torch.load_file(model / "model.safetensors")["classifier.weight"],
        found.weights["model.classifier.weight"],
    )
    assert (old.shape == new.shape and torch.allclose(old, new, atol=1e-6)) == (labels == sorted(COLOURS))
    assert exported(found.latest, tmp_path)[0].config.label2id == {"blue": 0, "green": 1, "red": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "way"), [("dinov2", "frozen"), ("dinov2", "lora"), ("resnet", "full")])
def test_an_image_model_resumes_bit_for_bit_and_its_own_processor_gives_its_logits(model, way, tiny, tmp_path):
    folder = pictures(tmp_path / "pictures", 30)
    spec = classifier(
        tiny(model), folder, WAYS[way], {"augment": {"flip": True}} if way == "full" else {}, chunk_size=4
    )
    whole = tune(spec := spec | {"epochs": 4, "optimizer": {"lr": 0.02}}, tmp_path)
    assert_resumes(spec, whole, tmp_path)
    theirs, processor = exported(whole.latest, tmp_path, AutoModelForImageClassification, AutoImageProcessor)
    report, ours = load(whole.latest).report(folder), torch.from_numpy(load(whole.latest).predict_proba(folder)).log()
    logits = theirs(**processor([Image.open(folder / name) for name in report["file"]], return_tensors="pt")).logits
    assert (logits.log_softmax(1) - ours).abs().max() < 1e-4
    assert [name.split("/")[0] for name in report["file"]] == report["prediction"].tolist()
    if model == "resnet":  # BatchNorm keeps its statistics, which would otherwise depend on the chunks
        assert not any(each.any() for key, each in whole.weights.items() if key.endswith("running_mean"))


@pytest.mark.slow
def test_a_frozen_model_sees_each_image_once_and_that_changes_only_rounding(tiny, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(20, 12, 12), dtype=np.uint8)
    np.savez(path := tmp_path / "grey.npz", x=pixels, y=np.arange(20) % 2)
    spec, seen = classifier(tiny("dinov2"), path, WAYS["frozen"], epochs=3), []

    def count(module, arguments):
        seen.extend(arguments[0] if type(module).__name__ == "Dinov2Embeddings" else [])

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        once = tune(spec | {"data": spec["data"] | {"validation_fraction": 0}}, tmp_path)
    assert len(seen) == 20
    monkeypatch.setattr(defaults, "keeps_features", lambda *_: False)
    always = tune(spec | {"data": spec["data"] | {"validation_fraction": 0}}, tmp_path)
    assert largest_difference(once.weights, always.weights) < 1e-5

    export(ours := load(once.latest), tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": ours.inputs(pixels)})
    assert np.abs(found - ours.predict_proba(pixels)).max() < 1e-5


@pytest.mark.parametrize("case", ["bert", "dinov2", "llama"])
def test_on_a_pretend_gpu_frozen_weights_are_bf16_and_those_that_train_are_fp32(case, tiny, tmp_path, monkeypatch):
    data = {"bert": texts, "dinov2": pictures, "llama": chats}[case](tmp_path / "data", 12)
    spec, types = spec_of("language_model" if case == "llama" else "supervised", tiny(case), data, WAYS["lora"]), set()

    def note(module, _):
        types.update((each.requires_grad, each.dtype) for each in module.parameters(recurse=False))

    with pretend_gpu() as group, torch.nn.modules.module.register_module_forward_pre_hook(note):
        found = tune(spec | {"chunk_size": 4}, tmp_path, group)
    assert (found.spec["precision"], "val/loss" in found.epochs[-1]) == ("bf16", True)
    assert types == {(False, torch.bfloat16), (True, torch.float32)}


def test_a_warm_start_takes_a_trained_head_and_refuses_to_drop_an_adapter(tiny, tmp_path):
    path, still = texts(tmp_path / "t.csv", 12), {"optimizer": {"lr": 1e-9}}
    frozen, lora = (tune(classifier(tiny("bert"), path, WAYS[way]), tmp_path) for way in ("frozen", "lora"))
    full = tune(classifier(tiny("bert"), path, warm_start=str(frozen.latest), **still), tmp_path)
    assert load(full.latest).predict_proba(NEW) == pytest.approx(load(frozen.latest).predict_proba(NEW), abs=1e-5)
    with pytest.raises(TrainingError, match=r"this job does not train .*lora_A"):
        tune(classifier(tiny("bert"), path, warm_start=str(lora.latest)), tmp_path)
    with pytest.raises(TrainingError, match="its base is bert"):
        tune(
            classifier(build("bert", tmp_path / "other", 1), path, WAYS["lora"], warm_start=str(lora.latest)), tmp_path
        )


def with_config(**changes):
    return lambda folder: (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def with_a_pickled_shard(folder):
    (folder / "model.safetensors").rename(folder / "vocab.txt")
    (folder / "model.safetensors.index.json").write_text('{"metadata": {}, "weight_map": {"a": "vocab.txt"}}')


FAULTS = {
    r"needs remote code \(Mine, named in its config.json\)": with_config(auto_map={"AutoModel": "mine.Mine"}),
    r"needs remote code \(someone/kernel": with_config(attn_implementation="someone/kernel"),
    "is quantized": with_config(quantization_config={"bits": 4}),
    "lacks weights that BertForSequenceClassification needs.*layer.2": with_config(num_hidden_layers=3),
    "more than 1,000 layers": with_config(num_hidden_layers=10**9),
    "has no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "has weights that cannot be loaded": lambda folder: (folder / "model.safetensors").write_text(
        "version https://git-lfs"
    ),
    "config.json of model is not a JSON object": lambda folder: (folder / "config.json").write_text("[" * 100_000),
    "not a shard in safetensors": with_a_pickled_shard,
}


@pytest.mark.parametrize(("message", "spoil"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_model_that_would_run_code_or_be_partly_random_is_refused(message, spoil, tiny, tmp_path):
    spoil(model := shutil.copytree(tiny("bert"), tmp_path / "model"))
    (model / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(TrainingError, match=f"^trainer.network.pretrained: .*{message}"):
        tune(classifier(model, texts(tmp_path / "t.csv", 6)), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_model_of_text_refuses_images_and_one_of_images_refuses_text(tiny, tmp_path):
    for model, data in (("bert", pictures(tmp_path / "pictures", 3)), ("dinov2", texts(tmp_path / "t.csv", 3))):
        with pytest.raises(TrainingError, match=f"is a {model} model.*cannot classify"):
            tune(classifier(tiny(model), data), tmp_path)
