"""What is said of a name that cannot be one, or that is taken."""

from functools import partial

import pytest

from paceline import Client
from paceline.client import ApiError
from tests.api.acting import on_sqlite, post, upload

pytestmark = on_sqlite

HOOK = "json://127.0.0.1:9/never-told"


@pytest.fixture
def client(http):
    with Client(str(http.base_url), "the-token") as own:
        yield own


def test_every_call_that_takes_a_name_says_what_one_may_be(client, http, ada):
    client.create_project("team")
    client.add_member("team", "ada")
    calls = [
        *(client.create_user, client.change_user, client.replace_token, client.test_channel, client.delete_channel),
        *(client.create_project, client.project, client.delete_project),
        *(client.create_worker_token, client.revoke_worker_token, partial(client.hold_for_backup, seconds=1)),
        *(partial(each, url=HOOK) for each in (client.create_channel, client.set_channel)),
        *(partial(each, "team") for each in (client.add_member, client.remove_member)),
    ]
    for name in ("", "  ", ".", "..", "a/b", "/", "team/members/ada"):
        for call in calls:
            with pytest.raises(ApiError, match="name: must begin with a letter or a digit, and hold only"):
                call(name)
        for call in (partial(client.set_secret, value="x"), client.delete_secret):
            with pytest.raises(ApiError, match="name: must be a variable's name"):
                call(name)
    assert client.project("team")["members"] == ["ada", "admin"]
    assert http.put("/v1/channels/", json={"url": HOOK}).status_code == 422
    assert http.get("/v1/projects/", follow_redirects=True).status_code == 200


def test_a_job_or_a_dataset_takes_any_name_but_a_blank(client, http):
    job_id = post(http)
    assert client.change(job_id, name="../a/b")["name"] == "../a/b"
    with pytest.raises(ApiError, match="name: must not be blank"):
        client.change(job_id, name=" ")
    with pytest.raises(ApiError, match='no job " "'):
        client.cancel("")
    assert upload(http, name="a/b").status_code == 201
    assert upload(http, name=" ").json()["detail"] == "name: must not be blank"


def test_a_new_channel_never_replaces_one_and_setting_it_does(client):
    before = client.create_channel("runs", HOOK)
    for name in ("runs", " Runs "):
        with pytest.raises(ApiError, match='there is already a channel "runs"'):
            client.create_channel(name, "json://127.0.0.1:10/other")
    assert client.channels() == [before]
    assert ":10" in client.set_channel("runs", "json://127.0.0.1:10/other")["url"]
