"""Server-sent events and long polls."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from paceline.plane.records import ProgressReport
from paceline.states import Outcome
from tests.api.acting import Running, epoch_report, on_sqlite, post
from tests.harness.processes import until

FORGERY = "x\n\nevent: end\r\ndata: {}\u2028\x1b[2J"


class Event(NamedTuple):
    name: str
    data: dict
    id: str


def parse(response):
    pending = b""
    for block in response.iter_bytes():
        *whole, pending = (pending + block).split(b"\n\n")
        for text in whole:
            fields = dict(line.decode().split(": ", 1) for line in text.splitlines())
            if "event" in fields:
                yield Event(fields["event"], json.loads(fields["data"]), fields["id"])


@contextmanager
def stream(http, job_id, after=None, **parameters):
    headers = {"Last-Event-ID": after} if after else {}
    with http.stream("GET", f"/v1/jobs/{job_id}/stream", params=parameters, headers=headers) as response:
        assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
        yield parse(response)


def whole(http, job_id, after=None, **parameters):
    with stream(http, job_id, after, **parameters) as events:
        return list(events)


def data_of(events, name):
    return [event.data for event in events if event.name == name]


def finished_job(http, backend, epochs):
    job_id, job = post(http), Running(backend)
    job.report(*(epoch_report(n, 2 * n, 0.5, {"loss": 1 / n}) for n in range(1, epochs + 1)))
    job.log(0, [FORGERY, *map(str, range(epochs))])
    job.claim.end(Outcome.FINISHED)
    return job_id


def test_a_stream_tells_of_a_job_as_it_goes_and_ends_with_it(http, backend):
    job_id = post(http)
    with stream(http, job_id, types="state,progress,metrics") as events:
        assert (next(events).data["state"], next(events).data["step"]) == ("queued", 0)
        job = Running(backend)
        assert next(event for event in events if event.data.get("started_at")).data["state"] == "running"
        job.report(ProgressReport(epoch=1, step=7))
        assert next(events).data["step"] == 7
        job.epoch(1, 9, 0.5, {"loss": None})
        assert next(events).data["modes"] == {"loss": "min"}  # a new metric adds to the state
        assert next(events)[:2] == ("metrics", {"epoch": 1, "step": 9, "seconds": 0.5, "values": {"loss": None}})
        job.claim.end(Outcome.FINISHED)
        assert [event[:2] for event in events][-2:] == [
            ("state", http.get(f"/v1/jobs/{job_id}").json()),
            ("end", {"state": "succeeded"}),
        ]


def test_a_long_history_arrives_whole_as_the_lists_give_it_and_before_the_last_state(http, backend):
    job_id = finished_job(http, backend, epochs=600)
    events = whole(http, job_id)
    for name, route in {"metrics": "metrics", "log": "logs", "event": "events"}.items():
        assert data_of(events, name) == http.get(f"/v1/jobs/{job_id}/{route}").json()["items"]
    assert data_of(events, "log")[0]["line"] == FORGERY
    assert [event.name for event in events if event.name in ("state", "end")] == [each.name for each in events[-2:]]

    tail = http.get(f"/v1/jobs/{job_id}/logs?tail=2").json()["items"]
    assert [each["line"] for each in tail] == ["598", "599"]
    late = whole(http, job_id, types="metrics,log", after_epoch=599, after_log=tail[0]["number"])
    assert [event.data for event in late[:-1]] == [data_of(events, "metrics")[-1], tail[1]]


@on_sqlite
def test_from_any_events_id_the_stream_goes_on_with_nothing_lost_or_repeated(http, backend):
    job_id = finished_job(http, backend, epochs=3)
    events = whole(http, job_id)
    assert {event.name for event in events} == {"state", "progress", "metrics", "log", "event", "end"}
    for at, event in enumerate(events[:-1]):
        assert whole(http, job_id, after=event.id) == events[at + 1 :]


def test_an_epoch_is_sent_again_only_if_a_later_attempt_changes_it(http, backend):
    job_id, job = post(http), Running(backend)
    for epoch in (1, 2, 3):
        job.epoch(epoch, epoch, 0.5, {"loss": 1.0})
    with stream(http, job_id, types="metrics") as events:
        last = [next(events) for _ in range(3)][-1]
    job.claim.end(Outcome.LOST)
    job = Running(backend)
    for epoch, loss in ((1, 1.0), (2, 0.9), (3, 1.0), (4, 0.8)):
        job.epoch(epoch, epoch, 0.7, {"loss": loss})
    job.claim.end(Outcome.FINISHED)
    assert [each["epoch"] for each in data_of(whole(http, job_id, last.id, types="metrics"), "metrics")] == [2, 4]


@on_sqlite
def test_a_wrong_type_or_id_is_refused_before_the_stream_begins(http):
    url = f"/v1/jobs/{post(http)}/stream"
    assert 'did you mean "log"?' in http.get(url, params={"types": "state,logs"}).json()["detail"]
    assert http.get(url, headers={"Last-Event-ID": "7"}).json()["errors"][0]["field"] == "last-event-id"


@on_sqlite
def test_more_streams_than_threads_hold_up_nothing_and_one_past_the_limit_is_refused(http, user):
    ada = user("ada")
    job_id = post(ada)
    with ExitStack() as stack:
        streams = [stack.enter_context(stream(ada, job_id, types="state")) for _ in range(60)]
        for url in (f"/v1/jobs/{job_id}/stream", f"/v1/jobs/{job_id}?wait=1"):
            refused = ada.get(url)
            assert (refused.status_code, "PACELINE_MAX_STREAMS" in refused.json()["detail"]) == (429, True)
        assert http.get(f"/v1/jobs/{job_id}?wait=0.01").status_code == 200
        ada.post(f"/v1/jobs/{job_id}/pause")
        assert all(any(event.data["state"] == "paused" for event in events) for events in streams)
    ada.post(f"/v1/jobs/{job_id}/resume")
    until(lambda: ada.get(f"/v1/jobs/{job_id}?wait=0.01").status_code == 200, 10, "closed streams to be let go")


@on_sqlite
def test_a_withdrawn_token_ends_its_streams_and_long_polls(http, user):
    ada = user("ada")
    job_id = post(ada)
    with ThreadPoolExecutor(1) as pool, stream(ada, job_id, types="state") as events:
        poll = pool.submit(ada.get, f"/v1/jobs/{job_id}?wait=100")
        next(events)
        until(lambda: "paceline_open_streams 2.0" in http.get("/metrics").text, 10)
        http.post("/v1/users/ada/token")
        assert (list(events), poll.result().status_code) == ([], 401)
