"""Checks the promise through a running service: each drill is trained undisturbed, killed, and on several ranks."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import safetensors.numpy

from paceline.client import Client
from paceline.client.transport import route
from paceline.errors import PacelineError
from paceline.formats.checkpoint import WEIGHTS, files_for
from paceline.spec import SpecError, parse_job
from paceline.spec.trainers import KINDS
from paceline.states import AT_REST, Outcome, State
from paceline_worker.doctor.drills import Json

SAME, DIFFERS, FAILED, MISSED, SKIPPED = "same", "DIFFERS", "FAILED", "MISSED", "skipped"
JOB_SECONDS = 180
POLL_SECONDS = 0.03
CHECKPOINT_STEPS = 7
"""No drill's epoch has a multiple of so many steps, so the job goes on from within an epoch."""
STRETCHES = (1, 4, 16)
"""A job that was over before it could be killed is tried again, with so many times its epochs."""
LEAST_CHUNKS = 4
MOST_RANKS = 8
LOG_LINES = 40


@dataclass
class Verdict:
    name: str
    resumed: str = FAILED
    on_several: str = FAILED
    """How the killed job, and the one on several ranks, compare with the undisturbed one."""
    resumed_at: int | None = None
    steps: int | None = None
    rows_per_second: dict[int, float] = field(default_factory=dict)
    """By the number of ranks."""
    notes: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    """The events and the last lines of the jobs that went wrong."""

    @property
    def passed(self) -> bool:
        return {self.resumed, self.on_several} <= {SAME, SKIPPED}


class _Bits(NamedTuple):
    weights: str
    metrics: list[tuple[int, Json]]


class DrillError(PacelineError):
    pass


class Examiner:
    def __init__(self, client: Client, ranks: int) -> None:
        """The service must be this process's own, as only its descendants are killed. `ranks` is the several."""
        self._client, self._ranks = client, ranks

    def examine(self, name: str, spec: Json) -> Verdict:
        verdict, chunk_size = Verdict(name), spec["batch_size"] // max(LEAST_CHUNKS, self._ranks)
        spec = spec | {"name": name, "chunk_size": chunk_size, "checkpoint": {"every_steps": CHECKPOINT_STEPS}}
        try:
            if spec["trainer"]["kind"] not in KINDS:
                parse_job(spec)
        except SpecError as error:
            note = f"It comes from another package, and takes no job of only its defaults and the digits: {error}"
            return Verdict(name, SKIPPED, SKIPPED, notes=[note])
        try:
            self._compare(spec, verdict)
        except PacelineError as error:
            verdict.notes.append(str(error))
        return verdict

    def _compare(self, given: Json, verdict: Verdict) -> None:
        for stretch in STRETCHES:
            spec = given | {"epochs": given["epochs"] * stretch}
            ranks = self._ranks if spec.get("shard_weights") else 1  # only several write and read shards
            killed = self._client.submit(spec | {"resources": {"devices": ranks}})["id"]
            self._kill_after_a_checkpoint(killed)
            verdict.steps = self._finish(killed, verdict)["progress"]["total_steps"]
            if resumed_at := self._resumed_at(killed):
                break
        expected = self._bits(self._train(spec, 1, verdict))
        if resumed_at:
            verdict.resumed_at = resumed_at
            verdict.resumed = self._judge(killed, expected, "After the kill", verdict)
        else:
            verdict.resumed = MISSED
            verdict.notes.append("No attempt went on from the middle of the job after a kill, so that is not checked.")
            self._add_details(killed, verdict)
        several = self._train(spec, self._ranks, verdict)
        verdict.on_several = self._judge(several, expected, f"On {self._ranks} ranks", verdict)

    def _train(self, spec: Json, ranks: int, verdict: Verdict) -> str:
        job_id: str = self._client.submit(spec | {"resources": {"devices": ranks}})["id"]
        job = self._finish(job_id, verdict)
        if job["attempt"] > 1:
            self._add_details(job_id, verdict)
            raise DrillError(f"Its job on {ranks} of the devices lost an attempt, though nothing disturbed it.")
        verdict.rows_per_second[ranks] = job["progress"]["samples_per_second"]
        return job_id

    def _kill_after_a_checkpoint(self, job_id: str) -> None:
        deadline = time.monotonic() + JOB_SECONDS
        while not self._client.checkpoints(job_id):
            if self._client.job(job_id)["state"] in AT_REST or time.monotonic() > deadline:
                return
            time.sleep(POLL_SECONDS)
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if Path(process.cwd()).name == job_id:  # a rank works in its attempt's scratch folder
                    process.kill()

    def _resumed_at(self, job_id: str) -> int | None:
        """The step from which it went on, if the kill ended its first attempt and left steps to take."""
        first, *later = self._client.attempts(job_id)
        if first["outcome"] != Outcome.KILLED or len(later) != 1:
            return None
        step: int = later[0]["first_step"]
        return step if 0 < step < later[0]["last_step"] else None

    def _finish(self, job_id: str, verdict: Verdict) -> Json:
        if (job := self._client.wait(job_id, JOB_SECONDS))["state"] == State.SUCCEEDED:
            return job
        self._add_details(job_id, verdict)
        if job["error"]:
            raise DrillError(f"It failed as {job['error']['kind']}: {job['error']['message']}")
        self._client.cancel(job_id)
        raise DrillError(f"It was still {job['state']} after {JOB_SECONDS} s.")

    def _bits(self, job_id: str) -> _Bits:
        """The weights' hash does not depend on how many ranks wrote them."""
        rows: dict[str, list[np.ndarray]] = {}
        last = self._client.checkpoints(job_id)[-1]
        for name in sorted(files_for([WEIGHTS], last["files"])):
            # Not with `download`, which would leave a record in the user's home folder.
            path = route("jobs", job_id, "checkpoints", last["id"], "files", *name.split("/"))
            for key, each in safetensors.numpy.load(b"".join(self._client._api.blocks(path))).items():
                rows.setdefault(key, []).append(each)
        weights = hashlib.sha256(b"".join(each.tobytes() for key in sorted(rows) for each in rows[key])).hexdigest()
        return _Bits(weights, [(each["step"], each["values"]) for each in self._client.metrics(job_id)])

    def _judge(self, job_id: str, expected: _Bits, when: str, verdict: Verdict) -> str:
        if (found := self._bits(job_id)) == expected:
            return SAME
        what = " and ".join(name for name in _Bits._fields if getattr(found, name) != getattr(expected, name))
        verdict.notes.append(f"{when}, its {what} differ from those of the undisturbed job.")
        self._add_details(job_id, verdict)
        unlike = (pair for pair in zip(found.metrics, expected.metrics, strict=False) if pair[0] != pair[1])
        if first := next(unlike, None):
            verdict.details += [f"first unlike metrics: {first[0]}", f"undisturbed: {first[1]}"]
        return DIFFERS

    def _add_details(self, job_id: str, verdict: Verdict) -> None:
        verdict.details += [f"{each['kind']}: {each['message']}" for each in self._client.events(job_id)]
        verdict.details += [f"rank {each['rank']}: {each['line']}" for each in self._client.logs(job_id)[-LOG_LINES:]]
