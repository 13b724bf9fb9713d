"""Today's service, started on a release's database and objects."""

import json
import re

import pytest

from paceline import Client
from tests.compatibility import workloads
from tests.compatibility.differences import differences
from tests.compatibility.names import broken, http_names
from tests.compatibility.service import ask, carry_on
from tests.harness.services import http_client

NEW_DEFAULT = (" .compile defaults to False", " .compile defaults to 'auto'")
"""The one default that has changed on purpose. CHANGELOG.md says what follows from it."""
GONE = ".left_open"
"""A note that the service made in a spec, which now says `auto` in the fields themselves."""


def test_it_gives_every_answer_that_the_release_gave(upgraded):
    service, released = upgraded
    changed = []
    with http_client(service.url, released["token"]) as http:
        for each in released["answers"]:
            was, now = each["answer"], ask(http, each["request"])
            if "usage" in was["body"] and "usage" in now["body"]:  # a later release may count more toward the quota
                assert now["body"]["usage"].pop("stored_bytes") >= was["body"]["usage"].pop("stored_bytes")
            changed += differences(was, now, path=f"{each['request']['method']} {each['request']['url']} ")
    assert not changed, "\n".join(changed)


def test_a_disabled_user_is_still_refused(upgraded):
    service, released = upgraded
    with http_client(service.url, released["disabled"]) as http:
        assert http.get("/v1/me").status_code == 401


def test_no_route_or_field_has_gone_or_become_required(upgraded, stored):
    service, _ = upgraded
    released = json.loads((stored / "openapi.json").read_text())
    expected = [line.replace(*NEW_DEFAULT) for line in http_names(released) if GONE not in line]
    lost = broken(expected, http_names(service.http.get("/openapi.json").json()))
    assert not lost, "\n".join(lost)


def test_what_a_paused_job_or_an_adapter_needs_cannot_be_deleted(upgraded):
    service, released = upgraded
    with Client(service.url, released["token"]) as user:
        specs = [each["spec"] for each in (*user.jobs(state="paused"), *user.sweeps(state="paused"))]
        specs += [job["spec"]["trainer"] for job in user.jobs(name="lora")]
    needed = set(re.findall(r"ds-[0-9a-f]{12}", json.dumps(specs)))
    assert needed
    assert {service.http.delete(f"/v1/datasets/{each}").status_code for each in needed} == {409}


def test_unfinished_jobs_go_on_from_their_checkpoints_and_end_as_they_did_under_the_release(upgraded):
    """This test and the next change the jobs, and so come last."""
    service, released = upgraded
    changed = list(differences(released["endings"], carry_on(service, released["token"]), 1e-3))
    assert not changed, "\n".join(changed)


def test_scripts_sweeps_tables_and_predictions_go_on_with_their_files_and_secrets(upgraded):
    service, released = upgraded
    if "workloads" not in released:
        pytest.skip("a later release added these")
    with Client(service.url, released["token"]) as user:
        endings = workloads.carry_on(user)
    changed = list(differences(released["workloads"], endings, 1e-3))
    assert not changed, "\n".join(changed)
    workloads.check_walk(endings["paused script"])
