"""Who gets a job's compiled steps, and for how long they are kept."""

import hashlib
import io

import pytest

from paceline.errors import MissingObjectError
from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.records import StoredStep
from paceline.states import Outcome
from paceline_control.plane import StorePlane
from paceline_control.scheduler.rounds import place
from paceline_control.store.contents import garbage
from paceline_control.store.models import Allocation, Worker, new_id
from paceline_worker.attempt.fetching import Fetcher
from tests.api.acting import post

NAME = f"{'a' * 32}.pt2"


class Attempting:
    """The next job in the queue, on the only worker that there is."""

    def __init__(self, backend, platform="p", token=None):
        self.backend, self.plane, self.batch = backend, StorePlane(backend), 0
        worker = new_id("worker")
        backend.workers.register(WorkerInfo(worker, "w", "cpu", 1, platform, 1, 60))
        with backend.database.write() as session:
            session.get_one(Worker, worker).token = token
        place(backend.database)
        with backend.database.read() as session:
            allocation = session.query(Allocation).one()
        self.ticket = Ticket.new(worker, allocation.job_id, allocation.attempt)
        self.given = self.plane.claim(self.ticket).compiled

    def store(self, code, key=None):
        self.batch += 1
        key = key or self.plane.write(self.ticket, f"compiled-0-{self.batch}", 0, io.BytesIO(code))
        record = StoredStep(name=NAME, size=len(code), sha256=hashlib.sha256(code).hexdigest(), key=key)
        self.plane.report(self.ticket, self.batch, [record])
        return key

    def end(self, outcome=Outcome.STOPPED):
        """Gives the code that it was offered."""
        found = [self.plane.read(self.ticket, None, each["key"], 0, each["size"]) for each in self.given.values()]
        self.plane.end(self.ticket, outcome, None, None)
        while garbage.collect(self.backend.database, self.backend.storage):
            pass
        return found


def test_they_are_for_their_job_and_platform_alone_count_as_its_storage_and_go_when_it_ends(backend, ada):
    job_id = post(ada)
    first = Attempting(backend)
    replaced, key = first.store(b"damaged"), first.store(b"code")
    assert ada.get("/v1/me").json()["usage"]["stored_bytes"] == 4
    first.end()
    assert Attempting(backend, platform="other").end() == []
    assert Attempting(backend).end() == [b"code"]

    ada.post(f"/v1/jobs/{job_id}/pause").raise_for_status()
    clone = ada.post("/v1/jobs", json=ada.get(f"/v1/jobs/{job_id}/spec").json()["given"]).json()["id"]
    other = Attempting(backend)
    with pytest.raises(MissingObjectError):
        other.plane.size(other.ticket, None, key)
    other.store(b"code", key=key)  # to have it as its own, and deleted with its own
    assert other.end() == Attempting(backend).end(Outcome.FINISHED) == []
    ada.delete(f"/v1/jobs/{clone}").raise_for_status()

    ada.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    assert Attempting(backend).end(Outcome.FINISHED) == [b"code"]
    assert ada.get("/v1/me").json()["usage"]["stored_bytes"] == 0
    for each in (replaced, key):
        with pytest.raises(MissingObjectError):
            backend.storage.size(each)


def test_code_that_came_with_a_token_goes_only_to_workers_with_that_token(backend, http):
    for name in ("lab", "cloud"):
        http.post("/v1/worker-tokens", json={"name": name}).raise_for_status()
    post(http)
    (first := Attempting(backend, token="lab")).store(b"lab's")
    first.end()
    assert [Attempting(backend, token=each).end() for each in ("lab", "cloud", None)] == [[b"lab's"], [], []]
    http.delete("/v1/worker-tokens/lab").raise_for_status()
    http.post("/v1/worker-tokens", json={"name": "lab"}).raise_for_status()
    assert Attempting(backend, token="lab").end() == []
    (trusted := Attempting(backend)).store(b"ours")
    trusted.end()
    assert Attempting(backend, token="cloud").end() == [b"ours"]


def test_a_worker_leaves_out_one_that_is_damaged_or_missing(backend, http, tmp_path):
    post(http)
    key = (first := Attempting(backend)).store(b"code")
    first.end()
    second = Attempting(backend)

    def fetched():
        folder = Fetcher(second.plane, second.ticket, None, lambda: None).compiled_steps(second.given, tmp_path / "to")
        return {each.name: each.read_bytes() for each in folder.iterdir()}

    assert fetched() == {NAME: b"code"}
    backend.storage.put(key, io.BytesIO(b"c0de"))
    assert fetched() == {}
    backend.storage.delete(garbage.folder_of(key))
    assert fetched() == {}


def test_one_that_would_pass_its_owners_limit_is_dropped_and_the_job_goes_on(backend, user):
    job_id = post(bob := user("bob", stored_bytes=1000))
    (attempt := Attempting(backend)).store(bytes(1000))
    assert bob.get(f"/v1/jobs/{job_id}").json()["state"] == "running"
    attempt.end()
    assert (Attempting(backend).end(), backend.storage.folders(garbage.job_prefix(job_id))) == ([], [])
