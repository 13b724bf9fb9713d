"""How a job is to read its datasets, which workers have room for them, and what its worker may reach of them."""

import hashlib
import io
import os
import zipfile
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paceline.errors import ChangedObjectError, MissingObjectError
from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.records import Preparing, ProgressReport, Started
from paceline.states import Outcome
from paceline_control.plane import StorePlane
from paceline_control.scheduler.rounds import place
from paceline_control.store.contents import indexes
from paceline_control.store.models import Dataset
from paceline_control.store.queue.disk_fit import MAX_UNFIT
from paceline_worker.inputs.remote import RemoteDataset
from tests.api.acting import TABLE, Running, on_sqlite, post, upload
from tests.e2e.commands import folder_of
from tests.trainers.shards import tars

ROWS = b'{"x": 1, "label": 0}\n{"x": 2, "label": 1}\n'


def register(http, tmp_path, files, sizes=()):
    """A file in `sizes` is lengthened with a hole."""
    (tmp_path / "allowed").mkdir(exist_ok=True)
    folder = folder_of(files, tmp_path / "allowed")
    for name in sizes:
        os.truncate(folder / name, sizes[name])
    return folder, http.post(
        "/v1/datasets/register", json={"name": "n", "source": str(folder)}
    ).raise_for_status().json()


def job_of(http, job_id):
    return http.get(f"/v1/jobs/{job_id}").json()


@on_sqlite
@pytest.mark.parametrize(
    ("name", "size", "streams", "reason"),
    [
        ("b.jsonl", 10**6, False, "the dataset has no more than 2 GB"),
        ("b.jsonl", 3 * 10**12, True, "the dataset has 3 TB, which is over 2 GB"),
        ("b.csv", 3 * 10**12, False, "only Parquet, JSON Lines"),
        ("b.jsonl.gz", 3 * 10**12, False, "is compressed"),
    ],
)
def test_auto_streams_a_large_dataset_whose_format_allows_it_and_records_why(
    http, tmp_path, name, size, streams, reason
):
    content = (ROWS if "json" in name else b"x,label\n1,0\n2,1\n") * 20_000
    _, dataset = register(http, tmp_path, {f"a{name[1:]}": content, name: content}, {name: size})
    job = job_of(http, post(http, data=dataset["id"]))
    assert job["spec"]["data"]["stream"] is job["decided"]["data.stream"]["value"] is streams
    assert reason in job["decided"]["data.stream"]["reason"]
    asked = http.post("/v1/jobs", json={"trainer": "supervised", "data": {"train": dataset["id"], "stream": True}})
    assert (asked.status_code == 201) if name == "b.jsonl" else reason in asked.json()["detail"]


@on_sqlite
@pytest.mark.parametrize(("method", "form"), [(zipfile.ZIP_STORED, "parquet"), (zipfile.ZIP_BZIP2, None)])
def test_an_uploaded_folder_can_be_streamed_from_within_its_zip(http, method, form):
    pq.write_table(pa.table({"x": [1, 2], "label": [0, 1]}), table := io.BytesIO())
    with zipfile.ZipFile(whole := io.BytesIO(), "w", method) as archive:
        archive.writestr("year=2024/part-0.parquet", table.getvalue())
    assert upload(http, file="sales.zip", content=whole.getvalue()).json()["stream_format"] == form


@on_sqlite
def test_a_worker_reads_a_registered_file_only_as_it_was_listed(http, backend, tmp_path):
    folder, dataset = register(http, tmp_path, {"a.jsonl": ROWS, ".hidden": "no"})
    (folder / "later").write_text("no")
    post(http, data=dataset["id"])
    running, version = Running(backend), dataset["files"][0]["version"]

    def read(name, version):
        return running.plane.read(running.ticket, "data.train", name, 2, 3, version)

    assert read("a.jsonl", version) == b"x"
    for name, asked in (("a.jsonl", None), ("later", version), (".hidden", version), ("../../paceline.db", None)):
        with pytest.raises(MissingObjectError, match="has no"):
            read(name, asked)
    (folder / "a.jsonl").write_bytes(ROWS * 2)
    with pytest.raises(ChangedObjectError):
        read("a.jsonl", version)


@on_sqlite
def test_a_dataset_that_an_earlier_release_registered_is_copied_by_its_hashes_and_never_streamed(
    http, backend, tmp_path
):
    _, dataset = register(http, tmp_path, {"a.jsonl": ROWS})
    file = {"name": "a.jsonl", "size": len(ROWS), "sha256": hashlib.sha256(ROWS).hexdigest()}
    with backend.database.write() as session:
        row = session.query(Dataset).one()
        row.files, row.inspection = [file], {"form": "table", "columns": ["x", "label"]}
    asked = http.post("/v1/jobs", json={"trainer": "supervised", "data": {"train": dataset["id"], "stream": True}})
    assert "register it again" in asked.json()["detail"]
    post(http, data=dataset["id"])
    running = Running(backend)
    assert running.plane.input(running.ticket, "data.train").files == {"a.jsonl": file | {"key": "a.jsonl"}}
    assert running.plane.read(running.ticket, "data.train", "a.jsonl", 0, len(ROWS)) == ROWS


@on_sqlite
def test_an_index_serves_its_users_later_jobs_and_no_other_user_and_their_number_is_bounded(http, backend, tmp_path):
    dataset = upload(http).json()["id"]
    post(http, data=dataset)
    first = Running(backend)
    first.plane.write_index(first.ticket, "data.train", "../blocks", io.BytesIO(index := bytes(range(251)) * 40_000))
    first.claim.end(Outcome.FINISHED)
    post(http, data=dataset)
    (delivery,) = place(backend.database)
    (plane := StorePlane(backend)).claim(ticket := Ticket.new(*delivery))
    assert len(plane.read_index(ticket, "data.train", "../blocks", 0)) < len(index) / 2
    remote = RemoteDataset(plane, ticket, "data.train", plane.input(ticket, "data.train"), None, lambda: None)
    assert (remote.stored_index("../blocks"), remote.stored_index("other")) == (index, b"")
    with pytest.raises(MissingObjectError):
        backend.storage.size(indexes.key_of(dataset, "bob", "../blocks"))
    for number in range(3 * indexes.MAX_INDEXES):
        plane.write_index(ticket, "data.train", str(number), io.BytesIO(b"more"))
    assert 0 < len(list((tmp_path / "objects" / "datasets" / dataset).rglob("index"))) <= indexes.MAX_INDEXES


def join(backend, name, disk_bytes=None):
    backend.workers.register(replace(WorkerInfo(f"w-{name}", name, "cpu", 1, "p", 1, 60), disk_bytes=disk_bytes))


def attempt(backend, outcome, *records):
    """The next attempt ends so. Returns its worker's id."""
    (delivery,) = place(backend.database)
    (plane := StorePlane(backend)).claim(ticket := Ticket.new(*delivery))
    plane.report(ticket, 1, records)
    plane.end(ticket, outcome, f"no room on {ticket.worker_id}", None)
    return ticket.worker_id


def test_a_job_goes_to_the_worker_with_room_for_its_copy_and_its_arrays(http, backend):
    needed = len(TABLE) + 4 * 2 * 8
    join(backend, "a", needed - 1)
    failed = job_of(http, post(http, data=(dataset := upload(http).json()["id"])))
    assert (failed["state"], failed["attempt"], failed["error"]["kind"]) == ("failed", 0, "data")
    assert "64 B for unpacking or decoding data.train" in failed["error"]["message"]
    join(backend, "b", needed)
    post(http, data=dataset)
    assert attempt(backend, Outcome.FINISHED) == "w-b"
    backend.workers.set_room("w-b", 0)
    assert job_of(http, post(http, data=dataset))["state"] == "failed"


@on_sqlite
def test_streamed_images_need_room_for_their_sample(http, backend, tmp_path):
    _, dataset = register(http, tmp_path, tars([{"cls": "1", "png": b"?"}] * 2, 2), {"shard-1.tar": 10**12})
    join(backend, "a", 600 * 10**6)
    message = job_of(http, post(http, data=dataset["id"]))["error"]["message"]
    assert "(268.4 MB for the cache of data.train, 400 MB for the sample of data.train)" in message


@pytest.mark.parametrize("workers", [2, MAX_UNFIT + 1])
def test_a_job_is_offered_once_to_each_worker_that_turns_it_down_and_then_fails(http, backend, workers):
    for number in range(workers):
        join(backend, str(number))
    job_id = post(http)
    tried = [attempt(backend, Outcome.UNFIT) for _ in range(min(workers, MAX_UNFIT))]
    assert len(set(tried)) == len(tried)
    assert job_of(http, job_id)["error"] == {"kind": "data", "message": f"no room on {tried[-1]}"}
    assert http.post(f"/v1/jobs/{job_id}/resume", json={}).json()["state"] == "queued"
    assert attempt(backend, Outcome.FINISHED)


@on_sqlite
def test_a_job_that_has_run_waits_for_its_worker_when_the_others_turn_it_down(http, backend):
    join(backend, "fit")
    job_id = post(http)
    attempt(backend, Outcome.STOPPED, Started(progress=ProgressReport(step=0)))
    backend.workers.retire("w-fit")
    join(backend, "other")
    attempt(backend, Outcome.UNFIT)
    assert (job_of(http, job_id)["state"], place(backend.database)) == ("queued", [])


@on_sqlite
def test_a_job_shows_how_far_its_download_is_until_that_is_done(http, backend):
    job_id, running = post(http), Running(backend)
    half = {"activity": "downloading", "field": "data.train", "done_bytes": 5, "total_bytes": 10}
    for told, shown in ((half, half), (half | {"done_bytes": 10}, None)):
        running.report(Preparing(**told))
        assert job_of(http, job_id)["progress"]["preparing"] == shown
