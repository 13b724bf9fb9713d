"""Base models in the service: where they come from, that they are stored once, and that no hub is needed after that."""

import json
import os
import signal
from pathlib import Path

import polars
import psutil
import pytest

from paceline import Client
from paceline.client import ApiError
from paceline_cli.commands.model import predict
from paceline_trainers import load
from tests.e2e.specs import await_checkpoint, story
from tests.harness.hub import MockHub
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Embedded, http_client
from tests.trainers.pretrained.tiny import build, chats, texts

pytestmark = pytest.mark.slow

TOKEN = "hf_theSecretToken"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def hub():
    with MockHub() as started:
        yield started


@pytest.fixture(scope="module")
def site(hub, tmp_path_factory):
    """It allows no user code. Its own login to the hub would open the gated model."""
    folder = tmp_path_factory.mktemp("site")
    settings = {"PYTHONPATH": HOOKS, "HF_ENDPOINT": hub.url, "HF_HOME": folder / "hf", "HF_TOKEN": TOKEN}
    with Embedded(folder, "--devices", 2, "--accelerator", "cpu", **settings) as service:
        yield service


@pytest.fixture
def ada(site, request, tmp_path, monkeypatch):
    token = site.client.create_user(f"user-{abs(hash(request.node.name))}")["token"]
    for name, value in {"PACELINE_HOME": tmp_path / "home", "PACELINE_URL": site.url, "PACELINE_TOKEN": token}.items():
        monkeypatch.setenv(name, str(value))
    with Client() as client:
        yield client


def models_of(client):
    return [each for each in client.datasets() if each["form"] == "model"]


@pytest.mark.thorough
def test_a_killed_job_goes_on_with_the_same_base_and_bits_though_main_has_moved_and_the_hub_is_down(
    site, hub, ada, tiny, tmp_path
):
    commit = hub.publish("acme/llama", files_in(tiny("llama")) | {"pytorch_model.bin": b"pickle"}, TOKEN)
    ada.set_secret("HF_TOKEN", TOKEN)
    trainer = {"kind": "language_model", "network": {"pretrained": "acme/llama", "lora": {"dropout": 0.1}}}
    spec = {"trainer": trainer, "data": chats(tmp_path / "rows.jsonl", 40), "epochs": 2, "secrets": ["HF_TOKEN"]}
    script = Script(tmp_path, action="hold", at=7)
    job_id = ada.submit(spec | {"name": script.name, "checkpoint": {"every_steps": 3}})["id"]
    rank = script.await_hold(120)
    await_checkpoint(ada, job_id, 6)
    assert TOKEN not in str(psutil.Process(rank).environ())
    assert "tokenizers" in Path(f"/proc/{rank}/maps").read_text()
    for idle in (psutil.Process(rank).ppid(), site.process.popen.pid):
        assert "tokenizers" not in Path(f"/proc/{idle}/maps").read_text()

    hub.publish("acme/llama", files_in(build("llama", tmp_path / "moved", seed=1)))
    hub.is_down, asked = True, len(hub.requests)
    try:
        os.kill(rank, signal.SIGKILL)
        killed = succeed(ada, job_id)
        ada.download(job_id, tmp_path / "out")
        assert hub.requests[asked:] == []
        undisturbed = train(ada, spec)  # which finds the hub down, and takes the stored commit
    finally:
        hub.is_down = False
    assert killed["spec"]["trainer"]["network"]["pretrained"] == f"acme/llama@{commit}"
    assert ada.attempts(job_id)[-1]["first_step"] == 6
    assert result_of(ada, job_id) == result_of(ada, undisturbed["id"])
    assert TOKEN not in story(ada, job_id) + json.dumps(ada.logs(job_id))
    assert ada.artifact(job_id, "completions-epoch-002.txt").decode().count("--- expected ---") == 4

    (base,) = models_of(ada)
    assert {each["name"] for each in base["files"]} == set(files_in(tiny("llama")))
    assert (tmp_path / "out" / "base" / "model.safetensors").read_bytes() == files_in(tiny("llama"))[
        "model.safetensors"
    ]
    assert len(load(tmp_path / "out").predict(["red"], max_new_tokens=2)) == 1
    load(tmp_path / "out").save_pretrained(tmp_path / "exported")
    lineage = json.loads((tmp_path / "exported/.paceline-lineage.json").read_text())
    assert (lineage["job"], lineage["parents"][-1]["sha256"]) == (job_id, base["sha256"])
    assert ada.add_version("tuned", job_id)["spec"]["trainer"]["network"]["pretrained"] == f"acme/llama@{commit}"
    ada.delete_model("tuned")
    assert ada.dry_run(spec | {"warm_start": job_id})["trainer"]["network"] == killed["spec"]["trainer"]["network"]
    with http_client(site.url, site.client.create_user("bob")["token"]) as bob:
        assert bob.get(f"/v1/jobs/{job_id}/base").status_code == 404
    with pytest.raises(ApiError, match="this is the base model of the job"):
        ada.delete_dataset(base["id"])


def test_a_local_folder_needs_no_hub_and_a_bare_tar_gets_its_base_from_the_service(site, hub, ada, tiny, tmp_path):
    asked, path = len(hub.requests), texts(tmp_path / "t.csv", 12)
    spec = {"trainer": {"kind": "supervised", "network": {"pretrained": tiny("bert"), "frozen": True}}, "data": path}
    job = train(ada, spec | {"epochs": 1})
    (base,) = models_of(ada)
    by_name = spec | {"trainer": {"kind": "supervised", "network": {"pretrained": "bert"}}}
    inheriting = {"trainer": "supervised", "data": path, "warm_start": job["id"]}
    for each in (spec, by_name, inheriting):
        assert ada.dry_run(each)["trainer"]["network"]["pretrained"] == base["id"]

    (tar := tmp_path / "checkpoint.tar").write_bytes(
        site.http.get(f"/v1/jobs/{job['id']}/checkpoints/best/archive").content
    )
    predict(tar, str(path), tmp_path / "predictions.csv")
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 13
    assert (len(models_of(ada)), hub.requests[asked:]) == (1, [])


REFUSED = {
    "acme/berd": '"acme/berd" was not found on the hub. Check its spelling',
    "acme/gated@v2": 'acme/gated has no revision "v2"',
    "acme/gated": "acme/gated is gated. Accept its terms on its page, then store a token",
    "acme/pickled": "acme/pickled has only pickled weights (pytorch_model.bin)",
    "acme/custom": "acme/custom needs remote code (Mine, named in its config.json)",
}


def test_a_model_that_cannot_be_had_fails_at_once_and_says_why_and_a_hub_that_is_down_is_tried_again(
    hub, ada, tmp_path
):
    whole = {"config.json": b'{"auto_map": {"AutoModel": "mine.Mine"}}', "model.safetensors": b"weights"}
    hub.publish("acme/gated", whole, TOKEN)
    hub.publish("acme/pickled", {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    commit = hub.publish("acme/custom", whole | {"mine.py": b"print(1)"})
    data = texts(tmp_path / "t.csv", 6)

    def submit(model):
        return ada.submit({"trainer": {"kind": "supervised", "network": {"pretrained": model}}, "data": data})["id"]

    for job_id, message in zip(list(map(submit, REFUSED)), REFUSED.values(), strict=True):
        job = ada.wait(job_id, 60)
        assert (job["state"], job["attempt"]) == ("failed", 1)
        assert job["error"]["message"].startswith(f"trainer.network.pretrained: {message}")
    assert (models_of(ada), hub.requests.count(f"/acme/custom/resolve/{commit}/model.safetensors")) == (
        [],
        1,
    )  # its size

    hub.is_down = True
    job_id = submit("acme/pickled")
    until(lambda: "could not be downloaded from the hub (status 503)" in story(ada, job_id))
    hub.is_down = False
    assert "pickled" in ada.wait(job_id, 60)["error"]["message"]


def test_a_member_predicts_in_a_job_with_a_lora_whose_base_is_not_shared(site, ada, tiny, tmp_path):
    base = ada.upload(list(tiny("llama").iterdir()), "private")["id"]
    rows = chats(tmp_path / "chats.jsonl", 40)
    ada.create_project("chat")
    trainer = {"kind": "language_model", "network": {"pretrained": base, "lora": {"rank": 2}}}
    job = train(ada, {"trainer": trainer, "data": rows, "epochs": 1, "project": "chat"})
    with Client(site.url, site.client.create_user("reader")["token"]) as reader:
        ada.add_member("chat", "reader")
        predicted = train(reader, {"predict": {"job": job["id"], "data": rows, "max_new_tokens": 3}})
        reader.download(predicted["id"], tmp_path / "out")
        reader.download(job["id"], tmp_path / "model")
    expected = load(tmp_path / "model").predict(rows, max_new_tokens=3).tolist()
    assert polars.read_parquet(tmp_path / "out/predictions")["prediction"].to_list() == expected
