"""What a job was given, what was decided for it, and the spec that is the one laid over the other."""

from sqlalchemy import update

from paceline.plane.records import DecisionsReport
from paceline.states import Outcome
from paceline_control.store.models import Sweep
from paceline_control.sweeps.driver import advance
from tests.api.acting import WINE, Running, on_sqlite, post


def test_a_job_shows_auto_then_each_decision_until_a_resume_gives_that_value(http, backend):
    url = f"/v1/jobs/{post(http)}"
    queued = http.get(url).json()
    assert (queued["spec"]["epochs"], queued["decided"]) == ("auto", {})
    assert http.post("/v1/specs/check", json=WINE).json()["spec"] == queued["spec"]

    epochs, rate = {"value": 67.0, "reason": "few rows"}, {"value": 0.01, "reason": "numbers"}
    job = Running(backend)
    job.report(DecisionsReport(decided={"epochs": epochs}))
    job.report(DecisionsReport(decided={"optimizer.lr": rate}))
    running = http.get(url).json()
    assert running["decided"] == {"epochs": epochs, "optimizer.lr": rate}
    optimizer = {"name": "AdamW", "lr": 0.01, "args": {}, "groups": []}
    assert running["spec"] == queued["spec"] | {"epochs": 67, "optimizer": optimizer}
    assert http.get(f"{url}/spec").json()["given"] == WINE | {"name": "supervised"}

    job.claim.end(Outcome.FAILED, "no", "data")
    resumed = http.post(f"{url}/resume", json={"epochs": 10}).json()
    assert (resumed["spec"]["epochs"], resumed["decided"]) == (10, {"optimizer.lr": rate})


@on_sqlite
def test_a_sweep_that_a_release_began_gives_its_later_trials_the_defaults_of_its_first(http, backend):
    sweep = WINE | {"epochs": 3, "sweep": {"parameters": {"optimizer.lr": [0.1]}, "trials": 1}}
    old, new = (http.post("/v1/sweeps", json=sweep).json()["id"] for _ in range(2))
    with backend.database.write() as session:
        session.execute(update(Sweep).where(Sweep.id == old).values(rules=2))
    advance(backend.database, backend.jobs)
    specs = [http.get("/v1/jobs", params={"sweep": each}).json()["items"][0]["spec"] for each in (old, new)]
    assert [(each["early_stopping"], each["ema_decay"], each["optimizer"]["args"]) for each in specs] == [
        (None, None, {"weight_decay": 0.01}),
        ("auto", "auto", {}),
    ]
