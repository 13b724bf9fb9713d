"""Channels, and what is sent to them."""

import logging
from pathlib import Path

import pytest

from paceline.states import Outcome
from paceline_control import notifier
from paceline_control.store.accounts import channels
from paceline_control.sweeps.driver import advance
from tests.api.acting import WINE, Running, on_sqlite, post
from tests.harness.processes import until
from tests.harness.webhook import Webhook

NAME = "<b>x</b> & @everyone <!channel> [a](b) {{c}} \\n :smile: Ü"


@pytest.fixture
def hook(http):
    made = Webhook()
    http.put("/v1/channels/chat", json={"url": made.url.replace("//", "//me:hunter2@")}).raise_for_status()
    return made


def deliver(backend):
    notifier.deliver(backend.channels, "https://train.example/")


@on_sqlite
def test_only_the_administrator_sees_more_than_a_name_and_nothing_holds_the_password(http, ada, hook, backend, caplog):
    caplog.set_level(logging.DEBUG)
    assert ada.get("/v1/channels").json()["items"] == [{"name": "chat"}]
    with hook.up(404):
        refusal = http.post("/v1/channels/chat/test")
    (channel,) = (listed := http.get("/v1/channels")).json()["items"]
    assert (refusal.status_code, "404" in refusal.text, f"127.0.0.1:{hook.port}" in channel["url"]) == (409, True, True)
    stored = b"".join(path.read_bytes() for path in Path(backend.settings.home).glob("paceline.db*"))
    assert "hunter2" not in listed.text + refusal.text + caplog.text + stored.decode("latin-1")

    assert "jsons://" in http.put("/v1/channels/web", json={"url": "https://127.0.0.1/x"}).json()["detail"]
    assert 'did you mean "chat"' in ada.post("/v1/jobs", json=WINE | {"notify": "chats"}).json()["detail"]
    assert ada.post("/v1/jobs", json=WINE | {"notify": {"channel": "chat", "url": hook.url}}).status_code == 422


def test_a_failure_arrives_once_with_its_error_a_link_and_the_name_as_text(http, hook, backend):
    job_id = post(http, name=NAME, notify="chat")
    Running(backend).claim.end(Outcome.FAILED, "row 7 is <wrong>", "data")
    http.post(f"/v1/jobs/{post(http, notify='chat')}/cancel")  # which `when` leaves out
    with hook.up(500):
        deliver(backend)
    (channel,) = http.get("/v1/channels").json()["items"]
    assert (channel["waiting"], "500" in channel["error"]) == (1, True)
    with hook.up():
        until(lambda: deliver(backend) or hook.received, 20)
        deliver(backend)
    (message,) = hook.received
    assert (message["title"], message["type"]) == (f"{NAME}: failed", "failure")
    assert message["message"].splitlines()[1:] == ["data: row 7 is <wrong>", f"https://train.example/#/jobs/{job_id}"]
    assert [http.get("/v1/channels").json()["items"][0][key] for key in ("waiting", "error")] == [0, None]


@on_sqlite
def test_a_sweep_is_told_of_once_and_its_trials_are_not(http, hook, backend):
    spec = WINE | {"notify": "chat", "sweep": {"parameters": {"seed": [7]}, "search": "grid", "metric": "val/loss"}}
    sweep_id = http.post("/v1/sweeps", json=spec).json()["id"]
    advance(backend.database, backend.jobs)
    (job := Running(backend)).epoch(1, 2, 0.5, {"val/loss": 0.25})
    job.claim.end(Outcome.FINISHED)
    advance(backend.database, backend.jobs)
    with hook.up():
        deliver(backend)
    (message,) = hook.received
    lines = ["Trial 0 is the best, with val/loss 0.25", "seed = 7", f"https://train.example/#/sweeps/{sweep_id}"]
    assert message["message"].splitlines()[1:] == lines


@on_sqlite
def test_a_dead_channel_holds_up_no_other_and_is_given_up_with_an_event(http, hook, backend, monkeypatch):
    http.put("/v1/channels/dead", json={"url": Webhook().url})
    jobs = [post(http, notify={"channel": name, "when": "Cancelled"}) for name in ("dead", "dead", "chat")]
    for job_id in jobs:
        http.post(f"/v1/jobs/{job_id}/cancel")
    with hook.up():
        deliver(backend)
    assert (len(hook.received), backend.channels.waiting()) == (1, {"dead": 2})
    monkeypatch.setattr(channels, "GIVE_UP_SECONDS", 0)
    until(lambda: deliver(backend) or not backend.channels.waiting(), 20)
    assert 'Gave up on telling the channel \\"dead\\"' in http.get(f"/v1/jobs/{jobs[0]}/events").text


def test_in_a_chat_a_name_mentions_nobody_and_makes_no_link():
    with Webhook().up() as hook:
        assert notifier.send(f"mmost://127.0.0.1:{hook.port}/{'a' * 26}", NAME, "body") is None
    (text,) = (each["text"] for each in hook.received)
    assert [each for each in ("@everyone", "<!channel>", "](") if each in text] == []
    assert "everyone" in text
