"""`check` says whether a pretrained model fits, and the job goes where it does."""

import json
from contextlib import ExitStack

import pytest

from paceline.plane.interface import SupersededError, Ticket, WorkerInfo
from paceline.spec.overrides import overridden
from paceline_control.plane import StorePlane
from paceline_control.scheduler.rounds import place
from tests.api.acting import on_sqlite, post, upload
from tests.harness.hub import MockHub
from tests.trainers.pretrained.configs import CONFIGS

pytestmark = on_sqlite
GB = 10**9


def files_of(model):
    return {"config.json": json.dumps(CONFIGS[model]).encode(), "model.safetensors": b"", "tokenizer.json": b"{}"}


def join(backend, name, devices, gigabytes):
    backend.workers.register(
        WorkerInfo(name, name, "cuda", devices, name, 1, 60, gpu_memory=[gigabytes * GB] * devices)
    )


@pytest.fixture
def tuning(http):
    upload(http, "texts", "texts.jsonl", b'{"text": "Hello."}\n').raise_for_status()

    def spec(model, **more):
        if model in CONFIGS:
            parts = [("file", each) for each in files_of(model).items()]
            model = http.post("/v1/datasets", data={"name": "base"}, files=parts).json()["id"]
        return {
            "trainer": {"kind": "language_model", "network": {"pretrained": model}},
            "data": {"train": "texts"},
        } | more

    return spec


def check(http, spec):
    return http.post("/v1/specs/check", json=spec).raise_for_status().json()


def job(http, job_id):
    return http.get(f"/v1/jobs/{job_id}").json()


@pytest.mark.parametrize(
    ("model", "devices", "gigabytes", "changed", "words"),
    [
        ("Llama-3.2-1B", 1, 40, {"trainer.network.gradient_checkpointing"}, "It may run out of memory"),
        ("Llama-3.1-8B", 8, 80, {"shard_weights", "resources.devices"}, "It does not fit. It would take"),
        ("Llama-3.1-8B", 1, 80, {"trainer.network.lora"}, "With more such GPUs, it would fit with shard_weights=true"),
    ],
)
def test_the_change_that_check_names_makes_it_fit(http, backend, tuning, model, devices, gigabytes, changed, words):
    join(backend, "w", devices, gigabytes)
    memory = check(http, spec := tuning(model))["memory"]
    assert (memory["fits"], memory["capacity"], words in memory["advice"]) == (False, gigabytes * GB, True)
    assert set(memory["changes"]) >= changed
    assert set(memory["changes"]) - changed <= {"chunk_size", "trainer.network.gradient_checkpointing"}
    after = check(http, overridden(spec, memory["changes"]))
    assert (after["warnings"], after["memory"]["fits"], after["memory"]["advice"]) == ([], True, None)
    assert after["memory"]["summary"].split()[4] in memory["advice"]


def test_with_no_worker_it_gives_the_estimate_alone_and_for_other_jobs_none(http, tuning):
    memory = check(http, tuning("Llama-3.1-8B"))["memory"]
    assert (memory["accelerator"], memory["fits"], memory["advice"]) == ("cuda", None, None)
    assert memory["parts"]["weights"] == pytest.approx(4 * 8_030_261_248, rel=0.001)  # as its model card counts them
    assert check(http, {"trainer": {"kind": "supervised"}, "data": {"train": "builtin:wine"}})["memory"] is None


def test_a_job_that_fits_nowhere_waits_and_says_why_unless_it_gives_its_own_figure(http, backend, tuning):
    join(backend, "w", 1, 80)
    spec = tuning("Llama-3.1-8B")
    checked, waiting, insisting = (
        check(http, spec),
        post(http, **spec),
        post(http, **spec, resources={"gpu_memory": "80GB"}),
    )
    assert [each.job_id for each in place(backend.database)] == [insisting]
    reason = job(http, waiting)["reason"]
    assert f"the {checked['memory']['summary'].split()[4]} GB that it is estimated to need" in reason
    assert checked["warnings"] == [f"It would wait, as {reason}."]


@pytest.mark.parametrize(("wanted", "is_shrunk"), [(2, True), (7, False)])
def test_an_elastic_sharded_job_gives_up_only_the_devices_that_it_can_spare(http, backend, tuning, wanted, is_shrunk):
    join(backend, "w", 8, 80)
    elastic = {"shard_weights": True, "chunk_size": 1, "resources": {"devices": 8, "min_devices": 1}}
    spec = overridden(tuning("Llama-3.1-8B", **elastic), {"trainer.network.gradient_checkpointing": True})
    job_id = post(http, **spec)
    StorePlane(backend).claim(Ticket.new(*place(backend.database)[0]))
    post(http, resources={"devices": wanted})
    place(backend.database)
    assert job(http, job_id)["state"] == ("stopping" if is_shrunk else "running")


def test_the_first_job_with_a_hubs_model_moves_once_that_is_stored_and_the_next_knows_at_once(
    http, backend, tuning, tmp_path
):
    join(backend, "small", 2, 16)
    first, plane = post(http, **(spec := tuning("acme/llama"))), StorePlane(backend)
    plane.claim(ticket := Ticket.new(*place(backend.database)[0]))
    join(backend, "large", 2, 80)
    with ExitStack() as stack:
        files = {}
        for name, content in files_of("Llama-3.2-1B").items():
            (tmp_path / name).write_bytes(content)
            files[name] = stack.enter_context((tmp_path / name).open("rb"))
        plane.use_model(ticket, f"acme/llama@{'a' * 40}", files)
    with pytest.raises(SupersededError):
        plane.secrets(ticket)
    second = post(http, **spec)
    place(backend.database)
    assert [job(http, each)["workers"] for each in (first, second)] == [["large"], ["large"]]


def test_a_gated_model_is_estimated_with_the_jobs_own_token(http, tuning, monkeypatch):
    http.put("/v1/secrets/HF_TOKEN", json={"value": "hf_mine"}).raise_for_status()
    with MockHub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        hub.publish("acme/gated", files_of("Llama-3.2-1B"), token="hf_mine")
        assert check(http, tuning("acme/gated"))["memory"] is None
        assert check(http, tuning("acme/gated", secrets=["HF_TOKEN"]))["memory"]["bytes"] > 20 * GB
