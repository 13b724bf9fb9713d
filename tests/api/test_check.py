"""`paceline check` fails what would fail at its start, and passes what trains."""

import io
import json
import zipfile

import pytest

from tests.api.acting import Running, on_sqlite, post, upload
from tests.harness.hub import MockHub

pytestmark = on_sqlite
T5 = {"model_type": "t5", "is_encoder_decoder": True}


@pytest.fixture
def check(http, backend):
    post(http)
    Running(backend)

    def warnings(trainer, **data):
        spec = {"trainer": trainer} | ({"data": data} if data else {})
        return " ".join(http.post("/v1/specs/check", json=spec).raise_for_status().json()["warnings"])

    return warnings


def test_a_table_with_no_header_is_read_as_the_spec_says(http, check):
    upload(http, "bare", "bare.csv", b"1.5,2,a\n2.5,3,b\n3.5,4,a\n").raise_for_status()
    assert "line 1 looks like data" in check("supervised", train="bare")
    assert check("supervised", train="bare", columns=["a", "b", "label"]) == ""
    assert check("supervised", train="bare", columns="numbered", target="column 3") == ""
    assert "its rows have 3 cells" in check("supervised", train="bare", columns=["x", "label"])
    assert 'no column "kind"' in check("supervised", train="bare", columns=["x", "y", "z"], target="kind")


def test_a_network_for_images_needs_images(http, check):
    upload(http, "rows", "rows.csv", b"x,label\n1,a\n2,b\n").raise_for_status()
    cnn = {"kind": "supervised", "network": "cnn"}
    assert ["cnn needs images" in check(cnn, train=each) for each in ("rows", "builtin:wine")] == [True, True]
    assert check(cnn, train="builtin:digits") == ""


@pytest.mark.parametrize("table", [[], ["pets/metadata.csv"]])
def test_a_target_needs_a_table_beside_the_images(http, check, table):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in ["pets/cat/1.png", "pets/dog/2.png", *table]:
            archive.writestr(name, b"")
    upload(http, "pets", "pets.zip", content.getvalue()).raise_for_status()
    assert ("no metadata.csv" in check("supervised", train="pets", target="breed")) == (not table)
    assert check("supervised", train="pets") == ""


@pytest.mark.parametrize("zipped", [True, False])
def test_the_target_of_images_is_one_of_the_columns_beside_them(http, zipped):
    files = {"a.png": b"", "b.png": b"", "metadata.csv": b"File_Name;breed;age\na.png;pug;1\nb.png;lab;2\n"}
    if zipped:
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, data in files.items():
                archive.writestr(f"pets/{name}", data)
        files = {"pets.zip": content.getvalue()}
    dataset = http.post("/v1/datasets", data={"name": "pets"}, files=[("file", each) for each in files.items()]).json()
    assert dataset["image_table"] == {"columns": ["breed", "age"], "has_folders": False}
    for target, words in {None: "Choose from: breed, age", "bread": 'did you mean "breed"', "breed": "pets"}.items():
        spec = {"trainer": "supervised", "data": {"train": "pets", "target": target}, "name": "pets"}
        answer = http.post("/v1/jobs", json=spec)
        assert answer.status_code == (201 if target == "breed" else 422)
        assert words in answer.json().get("detail", "pets")


def test_an_environment_is_one_that_gymnasium_has(check):
    assert 'Did you mean "CartPole-v1"?' in check({"kind": "off_policy", "environment": "Cartpol-v1"})
    assert [check({"kind": "off_policy", "environment": each}) for each in ("CartPole-v1", "CartPole")] == ["", ""]


def test_a_language_model_is_causal_whether_it_is_uploaded_or_on_the_hub(http, check, monkeypatch):
    def files(config):
        return {"config.json": json.dumps(config).encode(), "model.safetensors": b"", "tokenizer.json": b"{}"}

    def tuning(model):
        return check({"kind": "language_model", "network": {"pretrained": model}}, train="texts")

    upload(http, "texts", "texts.jsonl", b'{"text": "Hello."}\n').raise_for_status()
    parts = [("file", each) for each in files(T5).items()]
    uploaded = http.post("/v1/datasets", data={"name": "base"}, files=parts).json()["id"]
    assert "is a t5 model, and not a causal language model" in tuning(uploaded)
    with MockHub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        hub.publish("acme/t5", files(T5))
        hub.publish("acme/llama", files({"model_type": "llama"}))
        assert ("is a t5 model" in tuning("acme/t5"), tuning("acme/llama")) == (True, "")
        assert "was not found on the hub" in tuning("acme/lama")
        hub.is_down = True
        assert tuning("acme/llama") == ""
