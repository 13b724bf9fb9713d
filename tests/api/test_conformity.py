"""schemathesis calls every route with what the OpenAPI document allows, and with what it does not."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from paceline.formats.figures import Curves
from paceline.states import Outcome
from paceline_control.sweeps.driver import advance
from tests.api.acting import WINE, Running, on_sqlite, post, pretrained, upload

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 6))
"""For each route."""
ORDER = ["GET", "PATCH", "POST", "PUT", "DELETE"]


@pytest.mark.slow
@on_sqlite
def test_no_answer_is_a_server_error_or_lies_outside_the_schema(http, user, backend):
    user("ada")
    job_id, job = post(http, trainer=pretrained(http)), Running(backend)
    job.checkpoint()
    job.epoch(1, 2, 0.5, {"val/loss": None})
    job.log(0, ["a line"])
    job.figure("curves", 2, Curves(steps=[2], values={"loss": [1.0]}).as_json())
    job.claim.end(Outcome.FAILED, "a bad row", "data")
    real = {"job_id": job_id, "dataset_id": upload(http).json()["id"], "which": "best", "user": "ada", "worker": "w"}
    real |= {"project": http.post("/v1/projects", json={"name": "p"}).json()["name"], "backup": "b", "channel": "c"}
    real |= {"model": "m", "version": "1", "alias": "production"}
    http.post("/v1/models/m/versions", json={"job": job_id}).raise_for_status()
    real["connection"] = "1.w-1.1"
    real["sweep_id"] = http.post("/v1/sweeps", json=WINE | {"sweep": {"parameters": {"seed": [1]}}}).json()["id"]
    http.post(f"/v1/sweeps/{real['sweep_id']}/cancel")
    advance(backend.database, backend.jobs)

    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    operations = [each.ok() for each in schema.get_all_operations()]
    # A URL that is made up could name any host, and testing its channel would call that host.
    operations = [each for each in operations if each.path != "/v1/channels/{channel}/test"]
    answered = set()

    def call(case, exists):
        names = real | {"name": "curves.json" if "artifacts" in case.path else "manifest.json"}
        if exists and case.path_parameters:
            case.path_parameters = {key: names[key] for key in case.path_parameters}
        headers = {"Authorization": http.headers["Authorization"]}
        if case.call_and_validate(base_url=str(http.base_url), headers=headers, checks=CHECKS).status_code == 200:
            answered.add(case.operation.label)

    few = settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    # Reads come first, while the job has ended: a stream or a long poll would wait for a live one.
    for operation in sorted(operations, key=lambda each: ORDER.index(each.method.upper())):
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])
        few(given(cases, st.sampled_from([True, True, False]))(call))()
    answered.add("GET /v1/jobs/{job_id}/stacks")  # a job that has ended has none
    assert answered >= {
        each.label for each in operations if each.method.upper() == "GET" and "predict" not in each.path
    }
