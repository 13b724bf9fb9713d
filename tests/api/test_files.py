"""Datasets going in, and checkpoints coming out."""

import hashlib
import io
import tarfile

import numpy as np
import pytest

from paceline.store import garbage
from tests.api.acting import FILES, TABLE, Running, npz, on_sqlite, upload


def submit(http, **data):
    return http.post("/v1/jobs", json={"trainer": {"kind": "supervised"}, "data": data})


def test_a_name_used_again_makes_a_new_version_and_a_job_keeps_the_one_it_was_given(http):
    first = upload(http).json()
    job = submit(http, train="table").json()
    second = upload(http, content=npz(x=np.ones((4, 2)), y=np.arange(4))).json()
    assert (first["sha256"], first["size"]) == (hashlib.sha256(TABLE).hexdigest(), len(TABLE))
    assert first["arrays"]["x"] == {"shape": [4, 2], "dtype": "float64"}
    assert (first["version"], second["version"]) == (1, 2)
    assert job["spec"]["data"]["train"] == first["id"]
    assert submit(http, train="table").json()["spec"]["data"]["train"] == second["id"]
    assert http.get("/v1/datasets", params={"sha256": first["sha256"]}).json()["items"] == [first]


@on_sqlite
def test_a_wrong_dataset_or_array_is_refused_with_what_there_is(http):
    upload(http)
    assert (
        'data.validation: no dataset "tabel"; did you mean "table"?'
        in submit(http, train="table", validation="tabel").json()["detail"]
    )
    detail = submit(http, train="table", target="lable").json()["detail"]
    assert detail == 'data.target: no array "lable"; did you mean "label"? Choose from: x, label'


@on_sqlite
def test_a_wrong_column_is_refused_with_the_columns(http):
    table = "Sales;;\nsize;town;price\n1,5;Oslo;3\n".encode("utf-16")
    assert upload(http, file="t.csv", content=table).json()["columns"] == ["size", "town", "price"]
    assert submit(http, train="table", target="Price", ignore=["town"]).status_code == 201
    for data, detail in [
        ({"target": "prize"}, 'data.target: no column "prize"; did you mean "price"? Choose from: size, town, price'),
        ({}, "data.target: name the column that holds the target. Choose from: size, town, price"),
        ({"target": "price", "features": ["sise"]}, 'data.features: no column "sise"; did you mean "size"?'),
        ({"target": "price", "image_size": 8}, "data.image_size: does not apply"),
    ]:
        assert submit(http, train="table", **data).json()["detail"].startswith(detail)


@on_sqlite
def test_only_what_lies_within_the_operators_roots_can_be_registered(http, tmp_path):
    for name in ("allowed/fine", "allowed/linked", "allowed-not"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "t.npz").write_bytes(TABLE)
    (tmp_path / "allowed/linked/secret").symlink_to(tmp_path / "allowed-not/t.npz")
    (tmp_path / "allowed/door").symlink_to(tmp_path / "allowed-not")

    def register(source):
        return http.post("/v1/datasets/register", json={"name": "lying", "source": f"{tmp_path}/{source}"})

    for source in ("allowed-not", "allowed/../allowed-not", "allowed/door", "allowed/linked"):
        assert "PACELINE_DATA_ROOTS" in register(source).json()["detail"], source
    assert register("allowed/absent").status_code == 422
    dataset = register("allowed/fine").json()
    assert (dataset["sha256"], list(dataset["arrays"])) == (hashlib.sha256(TABLE).hexdigest(), ["x", "label"])
    assert http.delete(f"/v1/datasets/{dataset['id']}").status_code == 204


def test_a_dataset_is_deleted_with_its_objects_but_not_while_a_job_uses_it(http, backend, tmp_path):
    url = f"/v1/datasets/{upload(http, file='../../escape.npz').json()['id']}"
    assert http.get(url).json()["files"][0]["name"] == "escape.npz"
    job_id = submit(http, train="table").json()["id"]
    assert job_id in http.delete(url).json()["detail"]
    garbage.collect(backend.database, backend.storage)
    assert [path.name for path in tmp_path.glob("objects/datasets/*/*")] == ["0"]

    http.post(f"/v1/jobs/{job_id}/cancel")
    assert (http.delete(url).status_code, http.get(url).status_code) == (204, 404)
    garbage.collect(backend.database, backend.storage)
    assert not list(tmp_path.glob("objects/datasets/*"))
    assert "was deleted" in http.post(f"/v1/jobs/{job_id}/resume").json()["detail"]


@on_sqlite
def test_a_bad_upload_is_refused_and_stores_nothing(http, tmp_path):
    twice = [("file", ("a", b"1")), ("file", ("a", b"2"))]
    answers = [
        upload(http, content=bytes(100_001)),
        upload(http, name="builtin:wine"),
        upload(http, name=" "),
        http.post("/v1/datasets", files=twice[:1]),
        http.post("/v1/datasets", data={"name": "a"}, files=twice),
        http.post("/v1/datasets", data={"name": "a", "file": "forgot-the-at-sign"}),
        http.post("/v1/datasets", content=b"junk", headers={"Content-Type": "multipart/form-data; boundary=x"}),
    ]
    assert [answer.status_code for answer in answers] == [413, 422, 422, 422, 422, 422, 400]
    assert not http.get("/v1/datasets").json()["items"]
    assert not list(tmp_path.glob("objects/*"))


@pytest.fixture
def job_url(http, backend):
    """A running job with one checkpoint and two epochs."""
    url = submit(http, train="builtin:wine").headers["Location"]
    assert http.get(f"{url}/checkpoints/best").status_code == 404
    job = Running(backend)
    job.checkpoint()
    job.report("epoch", 1, 2, 0.5, {"val/loss": -1.5, "val/r2": None})
    job.report("epoch", 2, 4, 0.5, {"val/loss": 1e-9, "val/r2": 1.0})
    return url


@on_sqlite
def test_a_file_is_served_with_its_hash_as_the_etag_and_by_range(http, job_url):
    url, content = f"{job_url}/checkpoints/latest/files/model.safetensors", FILES["model.safetensors"]
    etag = f'"{hashlib.sha256(content).hexdigest()}"'
    whole = http.get(url)
    assert (whole.content, whole.headers["ETag"]) == (content, etag)
    for span, part in {
        "0-0": content[:1],
        "10-": content[10:],
        "-7": content[-7:],
        "1000-9999": content[1000:],
    }.items():
        answer = http.get(url, headers={"Range": f"bytes={span}", "If-Range": etag})
        assert (answer.status_code, answer.content) == (206, part)
    assert answer.headers["Content-Range"] == "bytes 1000-1279/1280"
    assert http.get(url, headers={"Range": "bytes=1280-"}).status_code == 416
    assert http.get(url, headers={"Range": "bytes=5-", "If-Range": '"an older one"'}).content == content
    assert http.get(url, headers={"If-None-Match": etag}).status_code == 304
    assert http.get(f"{job_url}/checkpoints/latest/files/..%2F..%2Fpaceline.db").status_code == 404


@on_sqlite
def test_an_archive_is_a_tar_that_can_be_fetched_in_pieces(http, job_url):
    (listed,) = http.get(f"{job_url}/checkpoints").json()["items"]
    assert (listed["size"], listed["best"]) == (1287, True)
    url = f"{job_url}/checkpoints/{listed['id']}/archive"
    whole = http.get(url).content
    with tarfile.open(fileobj=io.BytesIO(whole)) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == FILES
    pieces = [http.get(url, headers={"Range": f"bytes={at}-{at + 699}"}).content for at in range(0, len(whole), 700)]
    assert b"".join(pieces) == whole


def test_metrics_come_in_pages_and_as_csv(http, job_url):
    first = http.get(f"{job_url}/metrics?limit=1").json()
    assert first["items"] == [{"epoch": 1, "step": 2, "seconds": 0.5, "values": {"val/loss": -1.5, "val/r2": None}}]
    assert http.get(f"{job_url}/metrics?cursor={first['next']}").json()["items"][0]["epoch"] == 2
    lines = http.get(f"{job_url}/metrics?format=csv").text.splitlines()
    assert lines == ["epoch,step,seconds,val/loss,val/r2", "1,2,0.5,-1.5,", "2,4,0.5,1e-09,1.0"]
