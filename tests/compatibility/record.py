"""Keeps what a release wrote and offered, in releases/VERSION. Run it once, with that release installed:

python -m tests.compatibility.record VERSION
"""

import json
import lzma
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import paceline
from paceline_trainers import train
from tests.compatibility import models, workloads
from tests.compatibility.names import documented_names
from tests.compatibility.service import DATABASES, ask, carry_on, restored, sent_events, service_on
from tests.harness import results
from tests.harness.compose import Compose, program
from tests.harness.processes import clean_environment, until
from tests.harness.services import http_client


def save(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def record_models(scratch):
    recorded = {}
    for name, spec in models.SPECS.items():
        train(spec, out := Path("models", name))
        shutil.rmtree(out / "artifacts")
        for link in out.glob("step-*/base"):  # it holds a path of this machine
            link.unlink()
        copy = shutil.copytree(out, scratch / name, symlinks=True)
        recorded[name] = {"spec": spec, "uses": models.uses(spec, out / "latest")}
        recorded[name]["second_epoch"] = models.second_epoch(spec, copy)
    save("models.json", recorded)


def interrupted(client, name):
    """A job that is running, and is past its first epoch."""
    spec = models.SPECS["own-network"] | {"name": name, "epochs": 6, "batch_size": 8, "chunk_size": 8}
    job_id = client.submit(spec)["id"]
    until(lambda: client.metrics(job_id), 120)
    return job_id


def use(service, user):
    """Leave behind something of each kind that the service stores. Returns a submit that may be sent again."""
    user.upload(models.ARRAYS, "points")
    user.upload(models.PIXELS, "points")
    user.upload(models.TABLE, "días")
    spec = models.SPECS["table"] | {"name": "finished", "epochs": 3, "resources": {"devices": 2}}
    spec["data"] = spec["data"] | {"train": "días"}
    finished = results.succeed(user, user.submit(spec, idempotency_key="once")["id"])["id"]
    warm = spec | {"epochs": 1, "resources": {"devices": 1}, "warm_start": {"job": finished}}
    results.train(user, warm | {"name": "warm start"})
    for name in ("images", "own-trainer"):
        results.train(user, models.SPECS[name] | {"name": name})
    user.wait(user.submit(models.SPECS["own-network"] | {"name": "failed", "time_limit_seconds": 0.01})["id"])
    user.pause(paused := interrupted(user, "paused"))
    assert user.wait(paused)["state"] == "paused"

    (worker,) = service.client.workers()
    service.client.drain(worker["name"])
    user.cancel(user.submit(warm | {"name": "cancelled warm start"})["id"])
    service.client.undrain(worker["name"])
    return {"method": "POST", "url": "/v1/jobs", "json": spec, "headers": {"Idempotency-Key": "once"}}


def reads(user, http):
    """Every request that reads what the user has stored."""
    urls = ["/v1/me", "/v1/datasets", "/v1/datasets/points", "/v1/datasets?name=points", "/v1/jobs"]
    urls += [f"/v1/jobs?{query}" for query in ("state=paused", "kind=custom", "name=failed", "search=WARM", "limit=2")]
    urls += [f"/v1/jobs?cursor={http.get('/v1/jobs?limit=2').json()['next']}"]
    urls += [f"/v1/datasets/{each['id']}" for each in user.datasets()]
    urls += workloads.reads(user)
    for job in user.jobs():
        rest = ["", "/metrics", "/metrics?format=csv", "/metrics?cursor=1", "/metrics?limit=1", "/steps", "/events"]
        rest += ["/logs", "/logs?tail=1", "/attempts", "/artifacts", "/checkpoints"]
        names = [each["name"] for each in user.artifacts(job["id"])]
        rest += [f"/artifacts/{name}" for name in names if name.endswith(".json") or job["name"] == "finished"]
        for each in user.checkpoints(job["id"]):
            rest += ["/checkpoints/latest", "/checkpoints/best", f"/checkpoints/{each['id']}/archive"]
            rest += [f"/checkpoints/{each['id']}/files/{name}" for name in each["files"]]
        urls += [f"/v1/jobs/{job['id']}{each}" for each in dict.fromkeys(rest)]
        if job["state"] == "succeeded":
            yield {"method": "GET", "url": (stream := f"/v1/jobs/{job['id']}/stream")}
            for event in (each for each in sent_events(http.get(stream)) if each["event"] == "metrics"):
                yield {"method": "GET", "url": stream, "headers": {"Last-Event-ID": event["id"]}}
    yield from ({"method": "GET", "url": url} for url in urls)


def record_service(backup, scratch, compose):
    url = compose.new_database() if backup.name == "postgresql" else None
    with service_on(scratch, url, PACELINE_RANK_ENV="SECONDS_A_STEP", SECONDS_A_STEP=0.2) as service:
        token = service.client.create_user("ada", devices=2, stored_bytes=10**9, priority=3)["token"]
        disabled = service.client.create_user("bob")["token"]
        service.client.change_user("bob", disabled=True)
        member = service.client.create_user("cy")["token"]
        with paceline.Client(service.url, token) as user, http_client(service.url, token) as http:
            requests = [use(service, user)]
            workloads.leave(service, user)
            requests += reads(user, http)
            others = [(service.token, path) for path in ("users/ada", "users/bob", "channels")]
            others += [(member, path) for path in ("jobs", "sweeps", "datasets", "secrets", "projects")]
            for caller, path in others:
                requests.append(
                    {"method": "GET", "url": f"/v1/{path}", "headers": {"Authorization": f"Bearer {caller}"}}
                )
            answers = [{"request": request, "answer": ask(http, request)} for request in requests]
            save("openapi.json", http.get("/openapi.json").json())
        interrupted(service.client, "handed back")
        service.process.stop()

    shutil.copytree(service.home / "objects", backup / "home" / "objects")
    for path in filter(Path.exists, (service.home / name for name in ("token", "worker.name", "secret.key"))):
        shutil.copy(path, backup / "home")
    if url:
        dump = [program("pg_dump"), "--no-owner", "--no-privileges", f"--file={backup}/postgresql.sql", url]
        subprocess.run(dump, env=clean_environment(), check=True)
    else:
        with closing(sqlite3.connect(service.home / "paceline.db")) as database:
            database.execute("VACUUM INTO ?", [str(backup / "home" / "paceline.db")])

    (scratch / "again").mkdir()
    with restored(backup, scratch / "again", lambda: compose) as service:
        endings = carry_on(service, token)
        with paceline.Client(service.url, token) as user:
            more = workloads.carry_on(user)
    assert {ending["state"] for ending in (endings | more).values()} == {"succeeded"}, endings | more
    workloads.check_walk(more["paused script"])
    recorded = {"token": token, "disabled": disabled, "answers": answers, "endings": endings, "workloads": more}
    save(backup / "service.json", recorded)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(version):
    release, checkout = Path(__file__).with_name("releases") / version, Path(paceline.__file__).parents[2]
    if release.exists():
        sys.exit(f"{release} exists, and what a release wrote is never written again.")
    with tempfile.TemporaryDirectory() as kept, tempfile.TemporaryDirectory() as scratch, chdir(kept):
        models.write_data()
        record_models(Path(scratch, "models"))
        with Compose() as compose:
            for database in DATABASES:
                Path(scratch, database).mkdir()
                record_service(Path(kept, database), Path(scratch, database), compose)
        with tarfile.open(archive := Path(scratch, "stored.tar"), "w") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path, filter=without_owner)
        stored = archive.read_bytes()
    for local in (kept, scratch, sys.prefix, checkout, f'"{socket.gethostname()}"'):
        assert str(local).encode() not in stored, f"the stored files mention {local}"
    release.mkdir(parents=True)
    (release / "stored.tar.xz").write_bytes(lzma.compress(stored))
    (release / "names.txt").write_text("\n".join(documented_names(checkout)) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
