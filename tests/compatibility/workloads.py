"""Scripts, sweeps, predictions and a team: what a service stores besides plain training jobs, and how they go on."""

import hashlib
import json
import tempfile
from pathlib import Path

import duckdb

from tests.compatibility import models
from tests.harness import results
from tests.harness.processes import until
from tests.harness.webhook import Webhook

SECRET = "sésame, ouvre-toi"
SHARED = {"project": "weather", "tags": ["baseline", "größer"]}
WALK = {
    "name": "paused script",
    "command": ["python", "walk.py"],
    "code": models.SCRIPTS,
    "inputs": {"days": "días"},
    "env": {"GREETING": "hello"},
    "secrets": ["API_KEY"],
}
COUNT = {
    "name": "paused shell script",
    "command": "./count.sh",
    "code": models.SCRIPTS,
    "output": "runs",
    "metrics": {"train/loss": r"loss (\S+)"},
}
RATES = {"parameters": {"optimizer.lr": {"min": 0.001, "max": 0.1, "log": True}}, "metric": "val/loss", "parallel": 1}


def paused_when(user, spec, condition):
    job_id = user.submit(spec)["id"]
    until(lambda: condition(job_id), 120)
    user.pause(job_id)
    assert user.wait(job_id)["state"] == "paused"


def leave(service, user):
    """Leave behind some of each kind, finished and unfinished."""
    user.set_secret("API_KEY", SECRET)
    user.create_project("weather")
    user.add_member("weather", "cy")
    paused_when(user, WALK | SHARED, lambda job_id: any(each["step"] == 3 for each in user.checkpoints(job_id)))
    paused_when(user, COUNT, user.metrics)

    slow = {"code": models.CODE, "trainer": {"kind": "supervised", "network": {"factory": "theirs:Leisurely"}}}
    paused_when(user, models.SPECS["awkward-table"] | slow | {"name": "paused table", "epochs": 5}, user.metrics)
    results.train(user, models.SPECS["lora-text"] | {"name": "lora"})

    with (hook := Webhook()).up():
        service.client.set_channel("runs", hook.url)
        sweep = {"name": "finished sweep", "notify": "runs", "sweep": RATES | {"trials": 2, "search": "random"}}
        assert user.wait(user.submit(models.SPECS["arrays"] | SHARED | sweep)["id"], 120)["state"] == "succeeded"
        until(lambda: hook.received and not service.client.channels()[0]["waiting"])
    sweep = {"name": "paused sweep", "epochs": 2, "sweep": RATES | {"trials": 4, "halving": {"factor": 2}}}
    paused_when(
        user,
        models.SPECS["own-network"] | sweep,
        lambda sweep_id: any(trial["values"] for trial in user.sweep(sweep_id)["trials"]),
    )
    until(lambda: not {"queued", "running", "stopping"} & {job["state"] for job in user.jobs()})

    predict = {"predict": {"job": user.jobs(name="finished")[0]["id"], "data": "días", "keep": ["district"]}}
    results.train(user, predict | SHARED | {"name": "prediction"})
    (worker,) = service.client.workers()
    service.client.drain(worker["name"])
    user.cancel(user.submit(predict | {"name": "cancelled prediction"})["id"])
    service.client.undrain(worker["name"])


def reads(user):
    """The paths that read all that, beyond those that every job has."""
    yield from ("/v1/secrets", "/v1/channels", "/v1/projects", "/v1/projects/weather", "/v1/sweeps")
    yield from ("/v1/jobs?project=weather", "/v1/jobs?tag=größer", "/v1/jobs?fold=true", "/v1/datasets?project=weather")
    yield from (f"/v1/jobs/{job['id']}/spec" for job in user.jobs())
    yield f"/v1/jobs/{user.jobs(name='lora')[0]['id']}/base"
    for sweep in user.sweeps():
        yield from (f"/v1/sweeps/{sweep['id']}", f"/v1/jobs?sweep={sweep['id']}")


def carry_on(user):
    """Take up what `leave` left unfinished, and give the endings."""
    names = (WALK["name"], COUNT["name"], "paused table", "cancelled prediction")
    endings = {name: _resumed(user, user.jobs(name=name)[0]["id"]) for name in names}
    (sweep,) = user.sweeps(state="paused")
    user.resume(sweep["id"])
    sweep = user.wait(sweep["id"], 120)
    endings["paused sweep"] = {
        "state": sweep["state"],
        "best_trial": sweep["best_trial"],
        "trials": [{key: trial[key] for key in ("parameters", "state", "values")} for trial in sweep["trials"]],
    }
    return json.loads(json.dumps(endings))


def _resumed(user, job_id):
    user.resume(job_id)
    job = user.wait(job_id, 120)
    metrics = [(each["epoch"], each["step"], each["values"]) for each in user.metrics(job_id)]
    ending = {"state": job["state"], "error": job["error"], "metrics": metrics}
    with tempfile.TemporaryDirectory() as scratch:
        user.download(job_id, folder := Path(scratch, "latest"), "latest")
        if job["kind"] == "predict":
            ending["rows"] = duckdb.read_parquet(f"{folder}/predictions/*.parquet").fetchall()
        elif job["kind"] == "script":
            files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".paceline"))
            ending["files"] = {str(path.relative_to(folder)): path.read_text() for path in files}
    return ending


def check_walk(ending):
    """What the script must have written, whichever release ran it."""
    steps = json.loads(ending["files"]["state/walk.json"])
    assert [step["attempt"] for step in steps] == ["1", "1", "1", "2", "2"]
    assert {step["secret"] for step in steps} == {hashlib.sha256(SECRET.encode()).hexdigest()}
