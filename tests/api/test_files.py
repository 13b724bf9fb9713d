"""Datasets going in, and checkpoints coming out."""

import email
import errno
import hashlib
import io
import json
import os
import tarfile
from email.utils import collapse_rfc2231_value
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from paceline_control.store.contents import garbage
from tests.api import acting
from tests.api.acting import FILES, TABLE, WINE, Running, npz, on_sqlite, upload
from tests.harness.bad_files import shared_string_workbook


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
    assert (dataset["size"], list(dataset["arrays"])) == (len(TABLE), ["x", "label"])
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
    job.epoch(1, 2, 0.5, {"val/loss": -1.5, "val/r2": None})
    job.epoch(2, 4, 0.5, {"val/loss": 1e-9, "val/r2": 1.0})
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


@on_sqlite
def test_a_workbook_that_would_swell_is_refused_and_stores_nothing(http, tmp_path):
    answer = upload(http, file="t.xlsx", content=shared_string_workbook(1000, 10))
    assert (answer.status_code, "t.xlsx cannot be read: its cells repeat" in answer.text) == (422, True)
    assert not list(tmp_path.glob("objects/*"))


@on_sqlite
def test_a_dataset_is_reached_by_any_name_that_it_may_have(http):
    for name, address in {"a/b": "a%2Fb", "/c/": "/c/", "..": "%2E%2E", "50% ?#": "50%25%20%3F%23"}.items():
        dataset = upload(http, name=name, file="a.py").json()
        assert http.get(f"/v1/datasets/{address}").json() == dataset
        assert http.delete(f"/v1/datasets/{address}").status_code == 204
    assert http.get("/v1/datasets/", follow_redirects=True).json()["items"] == []


@on_sqlite
def test_a_folder_that_cannot_be_registered_is_refused_with_the_cause(http, tmp_path):
    latin = os.fsdecode("café".encode("latin-1"))
    for name in (f"latin/{latin}.png", "fine/a#1", "fine/b.png", f"fine/.{latin}", "loop/in/a.png"):
        (path := tmp_path / "allowed" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")
    (tmp_path / "allowed/loop/in/back").symlink_to("..")
    (tmp_path / "allowed/fine/broken").symlink_to("broken")
    os.mkfifo(tmp_path / "allowed/fine/pipe")

    def register(folder):
        return http.post("/v1/datasets/register", json={"name": "n", "source": f"file://{tmp_path}/allowed/{folder}"})

    assert [file["name"] for file in register("fine").json()["files"]] == ["a#1", "b.png"]
    for folder, cause in {
        "latin": r'the name of the file "caf\xe9.png" is not UTF-8; rename it',
        "loop": "in/back is a link to a folder that it is in",
        "fine/broken": "must be a folder",
        "x" * 300: "must be a folder",
        "%00": "is not within",
    }.items():
        answer = register(folder)
        assert (answer.status_code, cause in answer.json()["detail"]) == (422, True), answer.text


@on_sqlite
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_a_file_that_the_file_system_will_not_hold_gets_507_and_leaves_nothing(http, backend, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    for place, call in {"object store": "os.fsync", "temporary folder": "tempfile.SpooledTemporaryFile.write"}.items():
        monkeypatch.setattr(call, refuse)
        answer = upload(http, file="a.py")
        assert (answer.status_code, place in answer.text, os.strerror(code) in answer.text) == (507, True, True)
    garbage.collect(backend.database, backend.storage)
    assert not list(backend.settings.home.glob("objects/datasets/*"))


@on_sqlite
def test_a_lone_surrogate_anywhere_in_a_request_is_no_fault_of_the_servers(http):
    def send(path, document):
        return http.post(path, content=json.dumps(document), headers={"Content-Type": "application/json"})

    def form(name, file, charset):
        body = b'--b\r\nContent-Disposition: form-data; name="name"\r\n\r\n%s\r\n--b\r\n' % name
        body += b'Content-Disposition: form-data; name="file"; filename="%s.py"\r\n\r\nx\r\n--b--\r\n' % file
        headers = {"Content-Type": f"multipart/form-data; boundary=b; charset={charset}"}
        return http.post("/v1/datasets", content=body, headers=headers)

    lone, raw = "\udc80", b"\xed\xb2\x80"
    for refused in (
        send("/v1/jobs", WINE | {"name": lone}),
        send("/v1/jobs", WINE | {lone: {lone: lone}}),
        send("/v1/users", {"name": lone}),
        send("/v1/datasets/register", {"name": "n", "source": f"/{lone}"}),
        http.post("/v1/jobs", content=b'name: "\\udc80"'),
        http.post("/v1/jobs", content=b"name: " + raw),
    ):
        assert (refused.status_code, bool(refused.json()["detail"])) == (422, True)
    answers = [http.get(f"/v1/{path}%ED%B2%80") for path in ("jobs/", "datasets/", "users/", "jobs?name=")]
    answers += [form(raw, raw, "utf-8"), form(b"+3IA-", b"+3IA-", "utf-7")]
    assert max(answer.status_code for answer in answers) < 500
    table = f"a{lone},b\n1,2\n".encode("utf-16", "surrogatepass")
    assert "t.csv cannot be read" in upload(http, file="t.csv", content=table).json()["problem"]


@on_sqlite
def test_a_checkpoints_files_may_have_any_relative_paths(http, backend, monkeypatch):
    files = {name: name.encode() for name in ("a/b/c.bin", 'é "x";%41#1', "long/" * 60 + "ü", "new\r\nline: 1")}
    monkeypatch.setattr(acting, "FILES", files)
    url = f"{submit(http, train='builtin:wine').headers['Location']}/checkpoints/latest"
    Running(backend).checkpoint()
    for name, content in files.items():
        path = f"{url}/files/{quote(name)}"
        for answer in (http.get(path), http.post("/download", data={"path": path, "token": "the-token"})):
            assert answer.content == content
            header = email.message_from_string(f"Content-Disposition: {answer.headers['Content-Disposition']}")
            assert collapse_rfc2231_value(header.get_params(header="Content-Disposition")[-1][1]) == Path(name).name
    with tarfile.open(fileobj=io.BytesIO(http.get(f"{url}/archive").content)) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == files
