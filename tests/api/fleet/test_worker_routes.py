"""What a worker's token reaches, and what becomes of all that such a worker can send."""

import hashlib
import io
import os
import re
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from types import SimpleNamespace

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from sqlalchemy import event, select
from typer.testing import CliRunner

from paceline.errors import ConflictError, MissingObjectError, NotFoundError, OutageError, PacelineError
from paceline.plane import remote, wire
from paceline.plane.interface import PREFETCH, SupersededError, Ticket, WorkerInfo
from paceline.plane.records import DecisionsReport, Pinned, Printed
from paceline.plane.remote import DismissedError, RemotePlane, connect
from paceline.settings import Settings
from paceline.states import Directive, Outcome
from paceline_api.app import create_app
from paceline_api.routers.fleet import plane as routes
from paceline_api.server import listen, serving
from paceline_cli import server_checks
from paceline_cli.main import app as commands
from paceline_control.scheduler.rounds import place
from paceline_control.services import Services
from paceline_control.store.models import WorkerToken
from paceline_control.store.queue.jobs import Jobs
from paceline_control.token_plane import TokenPlane
from tests.api.acting import SECRET, TABLE, on_sqlite, post, stored, upload
from tests.harness.processes import free_port, until
from tests.harness.proxy import Nginx
from tests.harness.services import http_client

COMMIT = "c" * 40
TUNING = {"kind": "supervised", "network": {"pretrained": "team/model"}}


def new_token(http, name, **more):
    return http.post("/v1/worker-tokens", json={"name": name, **more}).raise_for_status().json()["token"]


@pytest.fixture
def join(http, backend):
    """Makes a worker of that name, with a token of that name."""
    with ExitStack() as stack:

        def make(name, url=None, token=None, **more):
            token = token or new_token(http, name)
            api = connect(Settings(url=str(url or http.base_url), worker_token=token))
            stack.callback(api.close)
            # With so short a lease of its own, a heartbeat does not wait for news.
            info, plane = WorkerInfo(f"worker-{name}", name, "cpu", 1, "p", 1, 0.01, **more), RemotePlane(api)
            plane.register(info)
            raw = stack.enter_context(http_client(http.base_url, token))
            worker = SimpleNamespace(info=info, plane=plane, raw=raw, token=token)

            def take(client=http, **spec):
                job_id = post(client, **spec)
                assert not place(backend.database)  # the broker has no part in this
                assert plane.heartbeat(info, False) == [(job_id, 1, Directive.CLAIM, 0)]
                plane.claim(ticket := Ticket.new(info.id, job_id, 1))
                return ticket

            worker.take = take
            return worker

        yield make


def checkpoint(key, data, name="weights", **more):
    return stored(1, {name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "key": key} | more}, 1)


def calls_on(ticket, key, info):
    """The arguments of each call that names an attempt or a worker."""
    at, piece = {"ticket": ticket}, ["save", 0, 0, 1 << 16, 0]
    of_data = at | {"field": "data.train"}
    return {
        **dict.fromkeys(("claim", "secrets", "lineage", "rendezvous", "has_objects", "make_room", "abandon"), at),
        **{name: {"worker_id": info.id} for name in ("retire", "leave_if_idle")},
        **dict.fromkeys(("visit", "tell", "listen"), at | {"number": 1, "message": ""}),
        "input": of_data,
        "size": of_data | {"key": key},
        "read": of_data | {"key": key, "start": 0, "stop": 1},
        "link": of_data | {"key": key, "version": None, "stored": key},
        "read_index": of_data | {"name": "index", "start": 0},
        "write_index": of_data | {"name": "index", "file": key},
        "pin_image": at | {"digest": f"sha256:{'0' * 64}"},
        "stored_models": at | {"repository": "team/model"},
        "use_model": at | {"name": f"team/model@{COMMIT}", "files": {}},
        "report": at | {"batch": 1, "records": [{"type": "printed", "rank": 0, "lines": ["forged"]}]},
        "link_piece": at | {"piece": piece},
        "write_piece": at | {"piece": piece, "file": ""},
        "end": at | {"outcome": "failed", "message": "forged", "error_kind": "data"},
        "register": {"worker": asdict(info)},
        "heartbeat": {"worker": asdict(info), "draining": True, "known": [], "seconds": 0},
        "set_room": {"worker_id": info.id, "disk_bytes": 0},
        "set_faulty": {"worker_id": info.id, "reasons": {0: "forged"}},
    }


def send(worker, name, arguments):
    request = httpx.Request("POST", "http://unused", json=arguments)
    if name == "write_piece":
        return worker.raw.post(f"/v1/plane/{name}", headers={wire.ARGUMENTS_HEADER: request.content})
    return worker.raw.post(f"/v1/plane/{name}", content=request.content)


NAMING_NOTHING = {"get /v1/plane/welcome", "post /v1/plane/gone", "post /v1/pools/reports"}
PUBLIC = re.compile(r"/(healthz|readyz|docs.*|openapi.json|static/.*|)")


@on_sqlite
def test_a_workers_token_opens_the_workers_routes_and_no_other_and_no_other_token_opens_those(http, ada, join, backend):
    lab = join("lab")
    known = NAMING_NOTHING | {f"post /v1/plane/{name}" for name in calls_on(None, "", lab.info)}
    found = {
        f"{method.lower()} {route.path_format}"
        for route in iter_route_contexts(create_app(backend, "any").routes)
        for method in getattr(route, "methods", None) or ()
        if method != "HEAD" and not PUBLIC.fullmatch(route.path_format)
    }
    assert known < found
    form = {"token": lab.token, "path": "/v1/jobs/job-0/checkpoints/best/archive"}
    assert lab.raw.post("/download", data=form).status_code == 401
    for route in found - {"post /download"}:
        method, path = route.split()
        statuses = [each.request(method, re.sub(r"{\w+}", "x", path)).status_code for each in (lab.raw, ada)]
        if route in known:
            assert (statuses[0] != 401, statuses[1], http.request(method, path).status_code) == (True, 401, 401), route
        else:
            assert (statuses[0], statuses[1] != 401) == (401, True), f"{route} is for users, or is missing above"


def test_another_workers_attempt_is_as_if_it_did_not_exist_and_stays_as_it_was(http, ada, join, backend):
    dataset = upload(ada, name=SECRET).json()
    theirs = (lab := join("lab")).take(ada, data={"train": SECRET, "target": "label"})
    (file,) = lab.plane.input(theirs, "data.train").files.values()
    mine = (other := join("other")).take()

    def everything():
        paths = ["workers", *(f"jobs/{theirs.job_id}{each}" for each in ("", "/logs", "/events", "/attempts"))]
        return [re.sub(r'"(seen_at|last_seen)":"[^"]*"', "", http.get(f"/v1/{path}").text) for path in paths]

    before, nobody = everything(), replace(lab.info, id="worker-nil")
    absent = calls_on(Ticket(nobody.id, "job-000000000000", 1, "x"), file["key"], nobody)
    # With the very ticket of the other worker, and with that ticket's secret under its own name.
    for ticket in (theirs, theirs._replace(worker_id=mine.worker_id)):
        for name, arguments in calls_on(ticket, file["key"], lab.info).items():
            assert (answer := send(other, name, arguments)).status_code == 404, name
            if name not in ("register", "heartbeat"):  # for a worker that is not known, these make it
                assert answer.text.replace("worker-lab", "worker-nil") == send(other, name, absent[name]).text, name
    assert other.raw.post("/v1/plane/report?staged=1", json={"ticket": theirs, "key": "x"}).status_code == 404
    for field in (None, "data.train"):
        for call in (
            other.plane.size,
            lambda *at: other.plane.read(*at, 0, 1),
            lambda *at: other.plane.link(*at, None, at[2]),
        ):
            with pytest.raises(MissingObjectError):
                call(mine, field, file["key"])
    with pytest.raises(ConflictError, match="choose another --name"):
        other.plane.register(replace(lab.info, id="worker-new"))
    assert everything() == before
    assert lab.plane.read(theirs, "data.train", file["key"], 0, file["size"]) == TABLE

    hashes = {dataset["sha256"], "0" * 64}
    assert (lab.plane.gone(hashes), other.plane.gone(hashes)) == ({"0" * 64}, hashes)
    lab.plane.end(theirs, Outcome.FINISHED, None, None)
    ada.delete(f"/v1/datasets/{dataset['id']}").raise_for_status()
    assert lab.plane.gone(hashes) == hashes


@on_sqlite
def test_a_prefetch_reaches_the_jobs_image_and_its_login_and_nothing_else(http, join, backend):
    backend.jobs = Jobs(backend.database, Settings(allow_user_code=True))
    (lab := join("lab", runs_images=True)).take()
    image, _ = (upload(http, name, f"{name}.tar", name.encode()).json() for name in ("packed", "corpus"))
    for name in ("LOGIN", "KEY"):
        http.put(f"/v1/secrets/{name}", json={"value": f"the {name}"}).raise_for_status()
    script = {"command": "train", "inputs": {"corpus": "corpus"}, "secrets": ["KEY"]}
    for more, secrets in (
        ({"image": "team/a:1", "image_secret": "LOGIN"}, {"LOGIN": "the LOGIN"}),
        ({"image": "packed"}, {}),
    ):
        job_id = http.post("/v1/jobs", json=script | more).raise_for_status().json()["id"]
        place(backend.database)
        assert (job_id, PREFETCH, Directive.CLAIM, 0) in lab.plane.heartbeat(lab.info, False)
        ticket = Ticket.new(lab.info.id, job_id, PREFETCH)
        assert lab.plane.claim(ticket).spec["command"] == "true"
        assert (lab.plane.secrets(ticket), lab.plane.input(ticket, "inputs.corpus")) == (secrets, None)
        if not secrets:
            (file,) = lab.plane.input(ticket, "image").files.values()
            assert (lab.plane.read(ticket, "image", file["key"], 0, 6), file["size"]) == (b"packed", image["size"])
        backend.storage.put(key := f"jobs/{job_id}/attempt-1/save/0/data", io.BytesIO(b"weights"))
        with pytest.raises(MissingObjectError):
            lab.plane.read(ticket, None, key, 0, 1)
        calls = {name: each for name, each in calls_on(ticket, key, lab.info).items() if "ticket" in each}
        answered = {name for name, each in calls.items() if send(lab, name, each).is_success}
        assert answered == {"claim", "secrets", "input", "pin_image", "report", "end"}


def test_a_claim_or_a_report_that_is_sent_twice_counts_once_and_a_late_one_not_at_all(http, join):
    ticket = (lab := join("lab")).take()
    assert lab.plane.claim(ticket).devices == [0]
    with pytest.raises(SupersededError):
        lab.plane.claim(ticket._replace(token="another"))
    for _ in range(2):
        lab.plane.report(ticket, 1, [Printed(rank=0, lines=["once\0"])])
    lab.plane.end(ticket, Outcome.LOST, "lost", None)
    for late in (
        lambda: lab.plane.report(ticket, 2, [Printed(rank=0, lines=["late"])]),
        lambda: lab.plane.write(ticket, "late", 0, io.BytesIO(b"x")),
        lambda: lab.plane.end(ticket, Outcome.FINISHED, None, None),
    ):
        with pytest.raises(SupersededError):
            late()
    lab.plane.abandon(ticket)
    assert [each["line"] for each in http.get(f"/v1/jobs/{ticket.job_id}/logs").json()["items"]] == [r"once\x00"]
    assert http.get(f"/v1/jobs/{ticket.job_id}").json()["state"] == "queued"


def test_a_revoked_token_is_refused_at_once_by_another_replica_and_its_job_moves(http, join, backend):
    replica = Services(backend.settings, timers=False)
    listener, url = listen("127.0.0.1", 0)
    with listener, serving(create_app(replica, "the-token"), listener):
        ticket = (lab := join("lab", url)).take()
        key = lab.plane.write(ticket, "save", 0, io.BytesIO(b"weights"))
        spare = join("spare")
        assert http.delete("/v1/worker-tokens/lab").status_code == 204
        for call in (lambda: lab.plane.read(ticket, None, key, 0, 1), lambda: lab.plane.heartbeat(lab.info, False)):
            with pytest.raises(DismissedError, match="was revoked"):
                call()
    replica.database.engine.dispose()
    until(
        lambda: place(backend.database) or spare.plane.heartbeat(spare.info, False) == [(ticket.job_id, 2, "claim", 0)]
    )
    assert "had its token revoked" in http.get(f"/v1/jobs/{ticket.job_id}/attempts").json()["items"][0]["message"]


@on_sqlite
def test_what_a_worker_may_not_say_is_refused_and_harms_neither_the_job_nor_the_scheduler(http, join, backend):
    ticket = (lab := join("lab")).take()
    key, job = lab.plane.write(ticket, "save", 0, io.BytesIO(b"x")), f"jobs/{ticket.job_id}"
    keys = (f"{job}/x", f"{job}/attempt-1/x", f"{job}/attempt-1/save/../../../x", "jobs/job-0/attempt-1/save/0/data")
    whole = checkpoint(key, b"x")
    for record in (
        *(checkpoint(each, b"x") for each in keys),
        *(checkpoint(key, b"x", name) for name in ("../outside", "/etc/passwd")),
        *(checkpoint(key, b"x", **wrong) for wrong in ({"size": -1}, {"sha256": "../x"}, {"offset": "1"})),
        *(whole.model_copy(update={"fields": whole.fields | wrong}) for wrong in ({"number": 1}, {"metrics": [1]})),
        *(DecisionsReport(decided={path: {"value": 2, "reason": ""}}) for path in ("priority", "resources.devices")),
        DecisionsReport(decided={"secrets": {"value": ["KEY"], "reason": ""}}),
        Pinned(pins={}),
    ):
        with pytest.raises(PacelineError) as refusal:
            lab.plane.report(ticket, 1, [record])
        assert not isinstance(refusal.value, OutageError)
        assert "something went wrong" not in str(refusal.value)
    odd = ({"devices": 10**9}, {"devices": 2, "device_platforms": ["a"]}, {"accelerator": "tpu"}, {"name": "n" * 999})
    for name, arguments in (
        *(("register", {"worker": asdict(lab.info) | {"id": "worker-odd"} | each}) for each in odd),
        ("end", {"ticket": ticket, "outcome": "failed", "message": "", "error_kind": "unheard of"}),
        ("read", {"ticket": ticket, "field": None, "key": key, "start": 0, "stop": 1 << 40}),
        ("write_piece", {"ticket": ticket, "piece": ["save", 0, 5, 1 << 16, 0], "file": ""}),
        ("link_piece", {"ticket": ticket, "piece": ["save", 0, 5, 1 << 16, 7]}),
        ("link_piece", {"ticket": ticket, "piece": ["save", 0, 10**14, 1 << 16, 0]}),
        ("link_piece", {"ticket": ticket, "piece": ["../save", 0, 5, 1 << 16, 0]}),
    ):
        assert send(lab, name, arguments).status_code == 422, arguments
    assert lab.raw.post("/v1/plane/register", content=b" " * (2 << 20)).status_code == 413
    # A call's files are removed afterwards, which a checkpoint's must not be.
    assert lab.raw.post("/v1/plane/report?staged=1", json={"ticket": ticket, "key": key}).status_code == 404
    lab.plane.register(replace(lab.info, devices=4, lease_seconds=3600))
    place(backend.database)
    lab.plane.report(ticket, 1, [whole, DecisionsReport(decided={"precision": {"value": "FP32", "reason": "a CPU"}})])
    found = http.get("/v1/jobs").json()["items"][0]
    assert (found["state"], found["spec"]["priority"], found["decided"]["precision"]["value"]) == ("running", 0, "fp32")
    assert http.get(f"/v1/jobs/{ticket.job_id}/checkpoints/latest/files/weights").content == b"x"
    (worker,) = (each.worker for each in backend.workers.listed())
    assert (worker.devices, worker.lease_seconds) == (1, 15)


@on_sqlite
def test_a_worker_stores_only_the_model_that_its_job_names(http, join, tmp_path):
    ticket = (lab := join("lab")).take(trainer=TUNING, data={"train": upload(http).json()["id"], "target": "label"})

    def use(name, *more):
        files = {each: io.BytesIO(b"{}") for each in ("config.json", "model.safetensors", *more)}
        lab.plane.use_model(ticket, name, files)

    for name in (f"team/other@{COMMIT}", "team/model", "team/model@main", "table"):
        with pytest.raises(NotFoundError, match="job's base model"):
            use(name)
    with pytest.raises(NotFoundError):
        lab.plane.stored_models(ticket, "team/other")
    with pytest.raises(PacelineError, match="files that no model has"):
        use(f"team/model@{COMMIT}", "../modeling.py")
    use(f"team/model@{COMMIT}")
    assert lab.plane.stored_models(ticket, "team/model") == [f"team/model@{COMMIT}"]
    assert set(lab.plane.input(ticket, "trainer.network.pretrained").files) == {"config.json", "model.safetensors"}
    assert not list(tmp_path.glob("objects/jobs/*/*/sent-*"))


def test_many_waiting_workers_share_their_statements_and_each_hears_of_its_own_job_at_once(http, backend):
    token, count = new_token(http, "lab"), 40
    infos = [WorkerInfo(f"worker-{n}", f"w{n}", "cpu", 1, "p", 1, 15) for n in range(count)]
    renewals, heard, together = [], {}, threading.Barrier(count)

    @event.listens_for(backend.database.engine, "before_cursor_execute")
    def note(_connection, _cursor, statement, *_):
        if statement.startswith("UPDATE workers SET") and "seen_at" in statement:
            renewals.append(threading.current_thread())
            time.sleep(0.2)  # so that the others arrive meanwhile, however slow this machine is

    def wait(info):
        (plane := RemotePlane(api)).register(info)
        together.wait()
        while not (orders := plane.heartbeat(info, False)):
            pass
        heard[info.id] = orders

    api = connect(Settings(url=str(http.base_url), worker_token=token))
    threads = [threading.Thread(target=wait, args=[info]) for info in infos]
    for thread in threads:
        thread.start()
    until(lambda: renewals)
    job_id = post(http, batch_size=count, resources={"devices": count})
    until(lambda: place(backend.database) or len(heard) == count)
    api.close()
    assert heard == {info.id: [(job_id, 1, "claim", 0)] for info in infos}
    assert (len(set(renewals)), len(renewals) < count / 2) == (1, True)


@on_sqlite
def test_a_wrong_address_token_or_version_is_named(http, monkeypatch):
    url, token = str(http.base_url), new_token(http, "lab")

    def refusal(**given):
        with pytest.raises(PacelineError) as error:
            connect(Settings(**{"url": url, "worker_token": token} | given))
        assert token not in str(error.value)
        return str(error.value)

    assert "set PACELINE_URL" in refusal(url=None)
    assert "set PACELINE_WORKER_TOKEN" in refusal(worker_token=None)
    for wrong in (f"http://127.0.0.1:{free_port()}", f"{url}/prefix", url.replace("http:", "https:")):
        assert (wrong in (message := refusal(url=wrong)), "check PACELINE_URL" in message) == (True, True), message
    assert "refuses PACELINE_WORKER_TOKEN: the worker token is wrong" in refusal(worker_token=token[:-1])
    assert "this needs a worker token" in refusal(worker_token="the-token")
    connect(Settings(url=f"{url}/", worker_token=f" {token}\n")).close()
    (check,) = server_checks.checks(Settings(url=url, worker_token=token))
    assert check.run() == 'The API answers, and knows it as "lab".'
    monkeypatch.setattr(remote, "__version__", "0.1.7")
    assert re.search(r"the API is Paceline 0\.\d+\.\d+, and this machine has 0\.1\.7", refusal())


@on_sqlite
def test_the_administrator_makes_lists_and_revokes_tokens_and_only_their_hashes_are_kept(http, ada, backend):
    def run(*words):
        environment = {"PACELINE_URL": str(http.base_url), "PACELINE_TOKEN": "the-token"}
        return CliRunner().invoke(commands, ["worker-tokens", *words], env=environment)

    ada.post("/v1/projects", json={"name": "churn"}).raise_for_status()
    assert 'did you mean "churn"' in str(run("create", "lab", "--project", "churm").exception)
    token = run("create", "lab", "--project", "churn").stdout.strip()
    assert "already" in str(run("create", "LAB").exception)
    with backend.database.read() as session:
        assert session.scalar(select(WorkerToken.sha256)) == hashlib.sha256(token.encode()).hexdigest()
    assert re.search(r"lab +churn +0", run().stdout)
    ada.delete("/v1/projects/churn").raise_for_status()
    assert re.search(r"lab +none +0", run("list").stdout)
    assert (run("revoke", "lab").exit_code, http.get("/v1/worker-tokens").json()["items"]) == (0, [])


@pytest.mark.slow
@on_sqlite
def test_a_proxys_limits_on_size_and_silence_stop_no_call(http, join, backend, tmp_path, monkeypatch):
    backend.settings.max_upload_bytes = 1 << 30
    data, lines = os.urandom((5 << 20) + 1), ["x" * 1000] * 1500
    with Nginx(tmp_path, str(http.base_url), idle_seconds=3) as nginx:
        with pytest.raises(PacelineError, match="set SSL_CERT_FILE"):
            join("untrusting", nginx.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(nginx.authority))
        with pytest.raises(PacelineError, match="not as Paceline does; check PACELINE_URL"):
            join("astray", nginx.url.removesuffix("/paceline"))
        ticket = (lab := join("lab", nginx.url)).take()
        lab.plane.report(ticket, 1, [Printed(rank=0, lines=lines)])
        key = lab.plane.write(ticket, "save", 0, io.BytesIO(data))
        lab.plane.report(ticket, 2, [checkpoint(key, data)])
        assert lab.plane.read(ticket, None, key, 9, len(data) - 9) == data[9:-9]

        def slowly(*_, **__):
            time.sleep(4)
            raise NotFoundError("at last")

        monkeypatch.setattr(routes, "PADDING_SECONDS", 0.2)
        monkeypatch.setattr(TokenPlane, "secrets", slowly)
        with pytest.raises(NotFoundError, match="at last"):
            lab.plane.secrets(ticket)
        assert (" 413 " in (log := nginx.requests.read_text()), lab.token in log, ticket.token in log) == (
            True,
            False,
            False,
        )
    assert http.get(f"/v1/jobs/{ticket.job_id}/checkpoints/latest/files/weights").content == data
    assert http.get(f"/v1/jobs/{ticket.job_id}/logs").json()["items"][999]["line"] == lines[0]
