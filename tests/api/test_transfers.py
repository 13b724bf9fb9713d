"""Uploads and downloads that take their time, under a quota and across replicas."""

import io
import socket
import tarfile
from contextlib import ExitStack, contextmanager

import pytest
from sqlalchemy import select, update

from paceline_api.app import create_app
from paceline_api.server import listen, serving
from paceline_control.services import Services
from paceline_control.store.contents import garbage, transfers
from paceline_control.store.models import Transfer
from tests.api import acting
from tests.api.acting import Running, on_sqlite, post, upload
from tests.harness.processes import until
from tests.harness.services import http_client
from tests.harness.stalling import stalled_upload, status_of


def stored_bytes(http):
    return http.get("/v1/me").json()["usage"]["stored_bytes"]


@contextmanager
def replica(backend, like, **settings):
    """Another API on the same database and store, and a client of it with the token of `like`."""
    cluster = Services(backend.settings.model_copy(update=settings), timers=False)
    listener, url = listen("127.0.0.1", 0)
    token = like.headers["Authorization"].removeprefix("Bearer ")
    with listener, serving(create_app(cluster, "the-token"), listener), http_client(url, token) as client:
        yield cluster, client
    cluster.database.engine.dispose()


def lapse(backend, *living):
    """Let the time pass for which a transfer is kept, while the `living` APIs renew theirs, and collect the garbage."""
    with backend.database.write() as session:
        session.execute(update(Transfer).values(expires_at=0))
    for cluster in living:
        cluster.transfers.renew()
    garbage.collect(backend.database, backend.storage)


def test_uploads_in_progress_share_one_quota_across_replicas_and_give_it_back(user, backend):
    ada, bob = user("ada", stored_bytes=200_000), user("bob")
    with replica(backend, ada) as (other, ada_there), ExitStack() as stack:
        for http, total in ((ada, 90_000), (ada_there, 180_000), (ada, 270_000)):
            stack.enter_context(stalled_upload(http, declared=90_000, sent=50_000))
            until(lambda total=total: stored_bytes(ada) == total)
        lapse(backend, backend, other)
        refused = upload(ada_there, file="a.py", content=bytes(70_000))
        assert (refused.status_code, "beside 270.0 KB of uploads in progress" in refused.text) == (403, True)
        assert upload(bob, file="a.py").status_code == 201
    until(lambda: stored_bytes(ada) == 0)
    assert upload(ada, file="a.py", content=bytes(70_000)).status_code == 201
    assert stored_bytes(ada) == 70_000


@on_sqlite
def test_an_upload_of_unknown_length_is_stopped_at_the_quota(user, backend):
    with replica(backend, user("ada", stored_bytes="1 MB"), max_upload_bytes=1 << 30) as (_, ada):

        def send(size):
            head = b'--b\r\nContent-Disposition: form-data; name="name"\r\n\r\nn\r\n--b\r\n'
            head += b'Content-Disposition: form-data; name="file"; filename="a.py"\r\n\r\n'
            body = iter([head, *[bytes(10_000)] * (size // 10_000), b"\r\n--b--\r\n"])
            return ada.post("/v1/datasets", content=body, headers={"Content-Type": "multipart/form-data; boundary=b"})

        assert "uploads in progress" not in (refused := send(3_000_000)).text
        assert (refused.status_code, stored_bytes(ada)) == (403, 0)
        assert (send(1_000_000).status_code, stored_bytes(ada)) == (201, 1_000_000)


@on_sqlite
def test_a_stalled_upload_times_out(user, backend):
    with replica(backend, user("ada"), transfer_seconds=0.3) as (_, ada):
        with stalled_upload(ada, declared=90_000, sent=50_000) as connection:
            assert status_of(connection) == 408
        assert stored_bytes(ada) == 0


@on_sqlite
def test_a_user_has_only_so_many_uploads_at_once_and_a_dead_apis_are_forgotten(user, backend, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_UPLOADS", 2)
    ada = user("ada")
    for upload_id in ("ds-1", "ds-2"):
        backend.transfers.reserve(upload_id, "ada", 10)
    assert (upload(ada, file="a.py").status_code, upload(user("bob"), file="a.py").status_code) == (429, 201)
    lapse(backend)
    assert upload(ada, file="a.py").status_code == 201


@on_sqlite
def test_uploads_that_wait_for_a_reader_hold_up_no_other_user(user, backend):
    ada, bob = user("ada"), user("bob")
    with ExitStack() as stack:
        with backend.datasets._reading["ada"]:  # as if her first file took its reader for ever
            waiting = [stack.enter_context(stalled_upload(ada, declared=1000, sent=1000)) for _ in range(45)]
            until(lambda: stored_bytes(ada) == 45_000)
            assert upload(bob).json()["form"] == "arrays"
        assert set(map(status_of, waiting)) == {201}


LARGE = {"model.safetensors": bytes(range(251)) * 80_000, "manifest.json": b"{}"}
"""More than the sockets' buffers and one block of the store hold."""
SIZE = sum(map(len, LARGE.values()))


@pytest.fixture
def running(user, backend, monkeypatch):
    """A user, the address of her job's checkpoint, and a function that has retention drop that checkpoint."""
    ada = user("ada", stored_bytes=10 * SIZE)
    url, job = f"/v1/jobs/{post(ada, checkpoint={'keep_last': 1})}/checkpoints", Running(backend)
    with monkeypatch.context() as patch:
        patch.setattr(acting, "FILES", LARGE)
        job.checkpoint(1)

    def drop():
        job.checkpoint(2)
        garbage.collect(backend.database, backend.storage)

    return ada, f"{url}/{ada.get(f'{url}/latest').json()['id']}", drop


def steps_on_disk(backend):
    return sorted(path.name for path in backend.settings.home.rglob("step-*"))


def test_a_slow_download_outlasts_retention_and_counts_toward_the_quota_until_it_is_collected(running, backend):
    ada, url, drop = running
    with ada.stream("GET", f"{url}/archive") as response:
        response.extensions["network_stream"].get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18
        )
        first = next(blocks := response.iter_bytes())
        drop()
        lapse(backend, backend)
        held = stored_bytes(ada)
        content = first + b"".join(blocks)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == LARGE
    until(lambda: lapse(backend, backend) or steps_on_disk(backend) == ["step-2"])
    assert held - stored_bytes(ada) == SIZE
    assert ada.get(f"{url}/archive").status_code == 404


def test_a_broken_download_goes_on_at_another_replica_after_retention(running, user, backend):
    ada, url, drop = running
    with ada.stream("GET", f"{url}/files/model.safetensors") as response:
        first = next(response.iter_bytes())
    drop()
    with replica(backend, ada) as (_, there):
        headers = {"Range": f"bytes={len(first)}-", "If-Range": response.headers["ETag"]}
        rest = there.get(f"{url}/files/model.safetensors", headers=headers)
        assert (rest.status_code, first + rest.content == LARGE["model.safetensors"]) == (206, True)
        assert there.get(f"{url}/files/manifest.json").content == b"{}"
    bob = user("bob")
    under_his_own_job = f"/v1/jobs/{post(bob)}/checkpoints/{url.rpartition('/')[2]}"
    assert [bob.get(f"{each}/archive").status_code for each in (url, under_his_own_job)] == [404, 404]
    until(lambda: lapse(backend, backend) or steps_on_disk(backend) == ["step-2"])


@on_sqlite
def test_a_download_takes_nothing_from_a_checkpoint_that_is_still_listed(running, backend):
    ada, url, _ = running
    before = stored_bytes(ada)
    ada.get(f"{url}/files/manifest.json")
    assert stored_bytes(ada) == before

    def forgotten():
        lapse(backend)
        with backend.database.read() as session:
            return not session.scalar(select(Transfer))

    until(forgotten)
    assert ada.get(f"{url}/files/manifest.json").content == b"{}"
