"""Connections into a job, with a stand-in for its worker: who may use them, how many, and how they end."""

import pytest

from paceline.errors import ConflictError
from paceline.states import Outcome
from paceline_control import relay, visits
from paceline_control.relay import MAX_WAITING, RedisRelay
from tests.api.acting import Running, on_sqlite, post

pytestmark = on_sqlite


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.slow)])
def visited(request, backend, ada, monkeypatch):
    """The path of ada's running job, and its worker."""
    monkeypatch.setattr(relay, "WAIT_SECONDS", 0.05)
    backend.settings.allow_user_code = True
    if request.param == "redis":
        (compose := request.getfixturevalue("compose")).server("redis")
        backend.visits._relay = RedisRelay(compose.settings("api")["PACELINE_BROKER_URL"])
    return f"/v1/jobs/{post(ada)}", Running(backend)


def connect(client, job, **body):
    return f"{job}/connections/{client.post(f'{job}/exec', json=body).raise_for_status().json()['id']}"


def test_messages_wait_in_order_up_to_a_limit_and_only_for_the_token_that_opened_the_connection(visited, ada, http):
    job, worker = visited
    path = connect(ada, job, command=["echo", "sesame"])
    assert worker.plane.heartbeat(worker.offer, False)[0].visits == 1
    assert worker.plane.visit(worker.ticket, 1).command == ["echo", "sesame"]
    assert "sesame" not in ada.get(f"{job}/events").text
    sent = [ada.post(f"{path}/send", content=b"%d" % each).json()["sent"] for each in range(MAX_WAITING + 1)]
    assert sent == [True] * MAX_WAITING + [False]
    assert b"".join(worker.plane.listen(worker.ticket, 1) for _ in sent) == b"01234567"
    assert ada.post(f"{path}/send", content=bytes(300_000)).status_code == 413
    worker.plane.tell(worker.ticket, 1, b"last words")
    assert [http.post(f"{path}/{verb}").status_code for verb in ("send", "receive")] == [404, 404]
    worker.claim.end(Outcome.FINISHED)
    assert ada.post(f"{path}/receive").content == b"last words"
    assert ada.post(f"{path}/receive").json()["detail"] == "the job's attempt has ended"


def test_a_user_has_a_limited_number_of_connections_and_one_that_is_left_lapses(visited, ada, monkeypatch):
    job, worker = visited
    monkeypatch.setattr(visits, "MAX_VISITS", 2)
    paths = [connect(ada, job), connect(ada, job)]
    assert ada.post(f"{job}/forward", json={"port": 80}).status_code == 429
    assert [each["kind"] for each in ada.get(f"{job}/events").json()["items"]].count("forward") == 0
    ada.delete(paths[0]).raise_for_status()
    paths.append(connect(ada, job))
    ada.delete(paths[2]).raise_for_status()
    monkeypatch.setattr(relay, "LEASE_SECONDS", 0)
    ada.post(f"{paths[1]}/receive")
    for number in (1, 2, 3):
        with pytest.raises(ConflictError, match="has ended"):
            worker.plane.listen(worker.ticket, number)


def test_a_disabled_users_connection_ends_for_the_worker_too(visited, ada, http):
    job, worker = visited
    ada.post(f"{connect(ada, job)}/send", content=b"rm -r .")
    http.patch("/v1/users/ada", json={"disabled": True}).raise_for_status()
    with pytest.raises(ConflictError, match="no longer valid"):
        worker.plane.listen(worker.ticket, 1)


@pytest.mark.parametrize("visited", ["memory"], indirect=True)
def test_what_cannot_be_done_is_refused_with_its_cause(visited, ada, backend, monkeypatch):
    job, _ = visited

    def refusal(verb, **body):
        answer = ada.post(f"{job}/{verb}", json=body)
        return answer.status_code, answer.json()["detail"]

    assert [refusal("forward", port=port)[0] for port in (0, 65_536, True, "http")] == [422] * 4
    assert [refusal("exec", command=words)[0] for words in ("ls", ["a\0"], ["a" * 100_001])] == [422] * 3
    assert 'no worker "x"' in refusal("exec", worker="x")[1]
    monkeypatch.setattr(visits, "STACKS_SECONDS", 0)
    assert ada.get(f"{job}/stacks").json()["items"] == [{"worker": "w", "processes": [], "error": "it did not answer"}]
    backend.visits._relay = RedisRelay("unix:///no/such/socket")
    assert refusal("exec") == (503, "the broker's Redis is not answering, or is full; try again")
    backend.settings.allow_user_code = False
    assert refusal("exec") == (403, "exec needs a service with PACELINE_ALLOW_USER_CODE=true or sandboxed")
