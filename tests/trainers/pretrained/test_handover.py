"""A job's model as the next one's base: which files it is, and that the chain gives the model that peft would."""

import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.pretrained import PretrainedError, saved_model, sources_of
from paceline.spec import parse_job
from paceline_trainers import load
from paceline_trainers.data.cache import Location
from paceline_trainers.engine import TrainingError
from paceline_trainers.inference.loading import export_checkpoint
from paceline_trainers.jobs import train_job
from tests.trainers.pretrained.tiny import TEMPLATE, build, chat, chats, sentences, spec_of, texts, tune
from tests.trainers.ranks import Recorder

MODEL = ["config.json", "model.safetensors", "tokenizer.json"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
SHARDED = ["config.json", "model.safetensors.index.json", "model-00001-of-00001.safetensors"]
JOB = "job-0123456789ab"


def within(folder, names=MODEL):
    return [f"{folder}/{name}" for name in names]


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([*MODEL, "training_args.bin", "manifest.json"], [*MODEL, "manifest.json"]),
        ([*within("out"), *within("out/checkpoint-9"), *within("out/resume/checkpoint-10"), "log.txt"], within("out")),
        ([*within("out/checkpoint-9"), *within("out/resume/checkpoint-10")], within("out/resume/checkpoint-10")),
        ([*within("workdir/a", SHARDED), *within("out/checkpoint-3", ADAPTER)], within("workdir/a", SHARDED)),
        ([*within("st"), *within("st/2_Dense", MODEL[:2])], [*within("st"), *within("st/2_Dense", MODEL[:2])]),
    ],
)
def test_a_scripts_model_is_the_one_that_it_saved_or_else_its_latest_step(names, expected):
    assert sorted(saved_model(JOB, {name: name for name in names}).values()) == sorted(expected)


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        (["log.txt", "model.safetensors"], "has no model of transformers. Have its script call save_pretrained"),
        ([*within("a"), *within("ab")], r"has several models \(a, ab\); choose one with `path`"),
        (within("out", ADAPTER), "is an adapter, and not a whole model"),
        (["config.json", "pytorch_model.bin"], r"has only pickled weights \(pytorch_model.bin\)"),
    ],
)
def test_files_that_are_not_one_whole_model_in_safetensors_are_refused(names, fault):
    with pytest.raises(PretrainedError, match=f"{JOB} {fault}"):
        saved_model(JOB, dict.fromkeys(names))


def tune_on(sources, data, folder, resume=None, stop_at=None, kind="language_model", **columns):
    """With LoRA, as a worker does for `pretrained: ID`, and with a cache of its own."""
    trainer = {"kind": kind, "network": {"pretrained": JOB, "lora": {"dropout": 0.1}}}
    options = {"epochs": 1, "batch_size": 5, "optimizer": {"lr": 0.02}}
    spec = parse_job({"trainer": trainer, "data": {"train": "rows", **columns}, **options})
    locations = {"train": Location("rows", folder / "rows", {data.name: data}), "base": Location(JOB, folder, sources)}
    (folder / "saves").mkdir(parents=True)
    train_job(spec, locations, folder / "saves", resume=resume, reporter=(recorder := Recorder(stop_at, spec)))
    return recorder.saved[-1].folder


@pytest.mark.slow
def test_lora_on_lora_resumes_on_another_worker_and_exports_what_peft_merges(tiny, tmp_path):
    data, template = chats(tmp_path / "rows.jsonl", 20), TEMPLATE + "{# its own #}"
    network = {"lora": True, "chat_template": template}
    first = tune(spec_of("language_model", tiny("llama"), data, network, optimizer={"lr": 0.02}), tmp_path).saved[-1]
    sources = sources_of(JOB, [files_in(first.folder), files_in(tiny("llama"))])
    assert "state.pt" not in sources
    whole = tune_on(sources, data, tmp_path / "a")
    stopped = tune_on(sources, data, tmp_path / "b", stop_at=2)
    resumed = tune_on(sources, data, tmp_path / "c", resume=stopped)
    weights = [(each / "model.safetensors").read_bytes() for each in (stopped, whole, resumed)]
    assert weights[0] != weights[1] == weights[2]

    (exported := tmp_path / "exported").mkdir()
    export_checkpoint(sources_of(JOB, [files_in(whole), files_in(first.folder), files_in(tiny("llama"))]), exported)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    before = expected.model.layers[0].mlp.up_proj.weight.clone()
    for number, model in enumerate([load(first.folder), load(whole, base=sources)]):
        model.save_pretrained(adapter := tmp_path / f"adapter-{number}", adapter_only=True)
        expected = peft.PeftModel.from_pretrained(expected.float(), adapter).merge_and_unload().bfloat16()
    found = safetensors.torch.load_file(exported / "model.safetensors")
    torch.testing.assert_close(found, {key: expected.state_dict()[key] for key in found}, rtol=0, atol=0)
    assert not torch.equal(found["model.layers.0.mlp.up_proj.weight"], before)
    assert transformers.AutoTokenizer.from_pretrained(exported).chat_template == template

    other = sources_of(JOB, [files_in(whole), files_in(first.folder), files_in(tiny("llama"))])
    with pytest.raises(CheckpointError, match=f"manifest.json is not the file of {JOB}"):
        load(whole, base=other)
    with pytest.raises(TrainingError, match="no longer those that the job began with"):
        tune_on(other, data, tmp_path / "d", resume=stopped)


@pytest.mark.slow
def test_a_classifier_that_was_tuned_in_full_is_a_base_and_a_damaged_one_is_refused(tiny, tmp_path):
    rows = texts(tmp_path / "rows.csv", 20)
    options = {"kind": "supervised", "target": "label"}
    first = tune(spec_of("supervised", tiny("bert"), rows, data={"target": "label"}), tmp_path).saved[-1].folder
    sources = sources_of(JOB, [files_in(first)])
    second = load(tune_on(sources, rows, tmp_path / "a", **options), base=sources)
    frozen = [each.trainer.parts["model"].module.get_input_embeddings().weight for each in (load(first), second)]
    assert torch.equal(*frozen)
    assert not torch.equal(
        frozen[0], transformers.AutoModel.from_pretrained(tiny("bert")).get_input_embeddings().weight
    )

    (first / "model.safetensors").write_bytes(b"")
    with pytest.raises(TrainingError, match=f"pretrained: {JOB} cannot be exported: .* is damaged"):
        tune_on(sources, rows, tmp_path / "b", **options)


@pytest.mark.slow
def test_a_language_model_that_a_script_saved_completes_as_transformers_does(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tiny("llama")), next(sentences(1))[0]
    messages = chat(text)
    expected = []
    for inputs in (tokenizer.apply_chat_template(messages, add_generation_prompt=True), tokenizer(text)):
        written = model.generate(ids := torch.tensor([inputs["input_ids"]]), max_new_tokens=4, do_sample=False)
        expected.append(tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True))
    assert [load(tiny("llama")).predict([row], max_new_tokens=4)[0] for row in (messages, text)] == expected

    shutil.copytree(tiny("gpt2"), classifier := tmp_path / "classifier")
    transformers.AutoModelForSequenceClassification.from_pretrained(tiny("gpt2")).save_pretrained(classifier)
    for folder, fault in ((classifier, "GPT2ForSequenceClassification"), (build("bert", tmp_path / "bert"), "bert")):
        with pytest.raises(CheckpointError, match=f"the saved model is a {fault}.* `format: huggingface`"):
            load(folder)
