"""The rows of a prediction job, whose parts may be many, unfinished or damaged."""

import hashlib
import io

import pytest

from paceline.plane.records import ProgressReport
from paceline.states import Outcome
from paceline_api.routers.training import predictions
from tests.api.acting import Running, on_sqlite, post, stored

pytestmark = on_sqlite
HEADER = '"two\nlines",prediction\r\n'


@pytest.fixture
def predicting(ada, backend):
    """Gives the job's path, and a function that saves these parts of its three rows."""
    ada.post("/v1/projects", json={"name": "team"}).raise_for_status()
    model, trained = post(ada), Running(backend)
    trained.checkpoint()
    trained.claim.end(Outcome.FINISHED)
    spec = {"predict": {"job": model, "data": "builtin:wine"}, "project": "team"}
    path, job = f"/v1/jobs/{ada.post('/v1/jobs', json=spec).raise_for_status().json()['id']}", Running(backend)

    def save(*parts, ending="csv"):
        files = {}
        for number, data in enumerate(map(str.encode, parts)):
            key = job.plane.write(job.ticket, f"step-{len(parts)}", number, io.BytesIO(data))
            file = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "key": key}
            files[f"predictions/part-{number:012}.{ending}"] = file
        job.report(ProgressReport(step=len(parts), total_steps=3), stored(len(parts), files, 1))

    return path, save


@pytest.mark.parametrize("turn_bytes", [1, 1000])
def test_parts_become_one_file_once_all_are_there_for_the_projects_members(
    predicting, ada, user, turn_bytes, monkeypatch
):
    monkeypatch.setattr(predictions, "TURN_BYTES", turn_bytes)
    (path, save), rows = predicting, ["'=1,-1e-05\r\n", "猫,2\r\n", f"{'a' * 200_000},3\r\n"]
    bob = user("bob")
    ada.put("/v1/projects/team/members/bob").raise_for_status()
    assert bob.get(f"{path}/predictions").status_code == 404
    save(HEADER + rows[0])
    assert "only 1 of 3 rows are done" in bob.get(f"{path}/predictions.csv").json()["detail"]
    save(*(HEADER + each for each in rows))
    assert bob.get(f"{path}/predictions.csv").content.decode("utf-8-sig") == HEADER + "".join(rows)
    assert bob.get(f"{path}/predictions").json() == {
        "columns": ["two\nlines", "prediction"],
        "column_count": 2,
        "rows": [["'=1", "-1e-05"], ["猫", "2"], ["a" * 1000 + "…", "3"]],
        "row_count": 3,
    }


def test_a_part_that_is_no_table_is_named(predicting, ada):
    path, save = predicting
    save("PAR1", "", "", ending="parquet")
    for route in ("predictions", "predictions.csv"):
        answer = ada.get(f"{path}/{route}")
        assert (answer.status_code, "part-000000000000.parquet cannot be read" in answer.text) == (422, True)
