"""A release's service, restored from its backup, and what its users ask of it after the upgrade."""

import csv
import hashlib
import io
import json
import shutil
import subprocess
import tarfile

from paceline import Client
from tests.harness.compose import program
from tests.harness.processes import clean_environment
from tests.harness.services import Embedded

DATABASES = ("sqlite", "postgresql")


def service_on(folder, database_url=None, **settings):
    settings |= {"PACELINE_ALLOW_USER_CODE": True} | ({"PACELINE_DATABASE_URL": database_url} if database_url else {})
    return Embedded(folder, "--devices", 2, "--accelerator", "cpu", **settings)


def restored(backup, folder, compose):
    """The service of a backup, not yet started. `compose` is called if the backup needs PostgreSQL."""
    url = None
    if (dump := backup / "postgresql.sql").exists():
        url = compose().new_database()
        psql = [program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--single-transaction", f"--file={dump}", url]
        subprocess.run(psql, env=clean_environment(), check=True, capture_output=True)
    service = service_on(folder, url)
    shutil.copytree(backup / "home", service.home)
    return service


def ask(http, request):
    """The answer to one recorded request, as JSON, whatever its media type."""
    response = http.request(**request)
    media = response.headers["content-type"].partition(";")[0]
    return {"status": response.status_code, "media": media, "body": _read(media, response)}


def _read(media, response):
    if media.endswith("json") and "/files/" not in response.url.path:
        return response.json()
    if media == "text/csv":
        return list(csv.DictReader(io.StringIO(response.text)))
    if media == "text/event-stream":
        return [{"event": each["event"], "data": json.loads(each["data"])} for each in sent_events(response)]
    if media == "image/png":  # it is drawn anew for each request, from the data that its .json twin gives
        return response.content[:8].hex()
    if media == "application/x-tar":
        with tarfile.open(fileobj=io.BytesIO(response.content)) as tar:
            return {each.name: hashlib.sha256(tar.extractfile(each).read()).hexdigest() for each in tar}
    return hashlib.sha256(response.content).hexdigest()


def sent_events(response):
    blocks = [dict(line.partition(": ")[::2] for line in block.splitlines()) for block in response.text.split("\n\n")]
    return [block for block in blocks if "event" in block]


def carry_on(service, token):
    """Take up each job that the backup left unfinished, begin another from a stored one, and give their endings."""
    with Client(service.url, token) as user:
        jobs = {job["name"]: job for job in service.client.jobs()}
        user.resume(jobs["paused"]["id"])
        user.resume(jobs["cancelled warm start"]["id"])
        later = user.submit(jobs["warm start"]["spec"] | {"name": "later warm start"})
        for job in (jobs["paused"], jobs["handed back"], jobs["cancelled warm start"], later):
            service.client.wait(job["id"], 120)
        # Only now, as it needs both devices, and would take back one that a smaller job had backfilled.
        user.resume(jobs["finished"]["id"], epochs=4)
    endings = {}
    for name in ("paused", "handed back", "cancelled warm start", "finished", "later warm start"):
        job = service.client.wait(service.client.jobs(name=name)[0]["id"], 120)
        endings[name] = {
            "state": job["state"],
            "error": job["error"],
            "steps": [(each["first_step"], each["last_step"]) for each in service.client.attempts(job["id"])],
            "metrics": [(each["epoch"], each["step"], each["values"]) for each in service.client.metrics(job["id"])],
            "checkpoints": [(each["step"], each["best"]) for each in service.client.checkpoints(job["id"])],
        }
    return json.loads(json.dumps(endings))
