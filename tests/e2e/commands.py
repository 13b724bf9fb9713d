"""Script jobs for the end-to-end tests, and what they leave."""

import tempfile
import textwrap
from pathlib import Path

from paceline.formats.lineage import LINEAGE
from tests.harness.processes import until

PRELUDE = """
import os, pathlib, signal, subprocess, sys, time
from paceline import job
out, attempt = pathlib.Path(os.environ["PACELINE_OUTPUT"]), int(os.environ["PACELINE_ATTEMPT"])
"""


def folder_of(files, parent):
    folder = Path(tempfile.mkdtemp(dir=parent))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return folder


def python(source, **more):
    """A job that runs this source, with `job`, `out` and `attempt` at hand."""
    return {"command": ["python", "-c", PRELUDE + textwrap.dedent(source)]} | more


def run(client, spec, seconds=90):
    return client.wait(client.submit(spec)["id"], seconds)


def log(client, job_id):
    return [each["line"] for each in client.logs(job_id)]


def await_line(client, job_id, start, count=1):
    """The last line that begins so, once there are so many."""
    return until(lambda: [line for line in log(client, job_id) if line.startswith(start)][count - 1 :], what=start)[-1]


def output_of(client, job_id, checkpoint="latest"):
    with tempfile.TemporaryDirectory() as folder:
        client.download(job_id, folder, checkpoint)
        paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != LINEAGE)
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def points(client, job_id):
    return [(each["step"], each["values"]) for each in client.metrics(job_id)]


def paused(client, job_id):
    job = client.wait(client.pause(job_id)["id"], 60)
    assert job["state"] == "paused", client.events(job_id)
    return job
