"""The recipe of three stages on a tiny model, and more jobs on its models, in the sandbox of a worker with a token."""

import hashlib
import json
import runpy
import shutil

import polars
import pytest
import torch
import transformers

from paceline.client import ApiError
from paceline.spec import parse_yaml
from paceline_trainers import load
from tests.harness import images
from tests.harness.compose import ROOT
from tests.harness.results import succeed, train
from tests.trainers.pretrained.tiny import build

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_each_stage_gets_the_model_of_the_one_before_whole_or_from_shards(far, tmp_path, monkeypatch):
    client = far.client
    earlier = len(client.datasets())
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/recipes/preferences", folder := tmp_path / "recipe"))
    runpy.run_path("make_data.py")["write"](folder / "data")
    for path in folder.glob("data/*"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:9]))
    chain = parse_yaml((folder / "jobs.yaml").read_bytes())
    sft = chain["jobs"]["sft"]
    sft["trainer"]["network"]["pretrained"] = build("llama", tmp_path / "llama")
    del chain["jobs"]["dpo"]["packages"]
    for parent in ("sft", "dpo"):
        trainer = {"kind": "language_model", "network": {"pretrained": parent, "lora": True}}
        chain["jobs"][f"on-{parent}"] = sft | {"trainer": trainer}
    sft |= {"optimizer": {"lr": 0.02}, "shard_weights": True, "resources": {"devices": 2}}
    chain["jobs"]["again"] = {"predict": chain["jobs"]["evaluate"]["predict"] | {"job": "on-sft"}}
    ids = {name: job["id"] for name, job in client.submit(chain)["jobs"].items()}
    jobs = {name: succeed(client, each, 600) for name, each in ids.items()}
    assert len(client.datasets()) == earlier + 5  # three files of rows, the code, and the first base
    for name, each in ids.items():
        client.download(each, tmp_path / name, "latest")

    rows = [json.loads(line)["messages"] for line in (folder / "data/test.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "dpo/dpo")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dpo/dpo")
    prompt = tokenizer.apply_chat_template(rows[0][:-1], add_generation_prompt=True, return_tensors="pt")
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0, prompt.input_ids.shape[1] :], True)
    assert polars.read_parquet(tmp_path / "evaluate/predictions")["prediction"][0] == expected
    assert jobs["evaluate"]["metrics"]["test/exact_match"] == 0  # a model with random weights

    # DPO's LoRA leaves the embeddings as they were, and at its rate moves no weight by nearly as much as SFT's did.
    load(tmp_path / "sft").save_pretrained(exported := tmp_path / "exported")
    base, tuned = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / each) for each in ("llama", "exported"))
    last = [each.model.layers[0].mlp.up_proj.weight.float() for each in (base, tuned, model)]
    assert 0 < torch.dist(last[2], last[1]) < torch.dist(last[1], last[0]) / 10

    on_sft = load(tmp_path / "on-sft")
    weight = on_sft.trainer.model.model.layers[0].mlp.up_proj.weight
    assert 0 < torch.dist(weight, last[1]) < torch.dist(weight, last[0]) / 3
    here = on_sft.predict(folder / "data/test.jsonl", max_new_tokens=16)
    assert polars.read_parquet(tmp_path / "again/predictions")["prediction"].to_list() == here.tolist()
    embeddings = load(tmp_path / "on-dpo").trainer.model.get_input_embeddings().weight
    assert torch.equal(embeddings, model.get_input_embeddings().weight)

    images.require_tools()
    (archive := tmp_path / "image.tar").write_bytes(images.MadeImage(images.system("sh")).as_oci_archive())
    line = "cat model/model.safetensors > $PACELINE_OUTPUT/seen; if touch model/new; then exit 1; fi"
    inputs = {"model": {"job": ids["sft"], "format": "huggingface", "at": "model"}}
    seen = client.checkpoints((last := train(client, {"image": archive, "command": line, "inputs": inputs}))["id"])[-1]
    assert seen["files"]["seen"]["sha256"] == hashlib.sha256((exported / "model.safetensors").read_bytes()).hexdigest()
    exports = [sum("Exporting" in each["message"] for each in client.events(job["id"])) for job in (jobs["dpo"], last)]
    assert exports == [1, 0]

    with pytest.raises(ApiError, match="has no model of transformers"):
        client.submit({"predict": {"job": last["id"], "data": folder / "data/test.jsonl"}})
