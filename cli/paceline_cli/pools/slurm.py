"""Pilots as Slurm's batch jobs, each of one node."""

import os
import re
import shlex
import subprocess
import time

from paceline.errors import OutageError, PacelineError
from paceline_cli.pools.backend import TOKEN_VARIABLE, PilotFiles, Recipe, Sighting, last_lines, own_path

COMMAND_SECONDS = 120
UNANSWERED_SECONDS = 120
"""How long a busy controller may take to act on a submit that it did not answer."""

# Slurm's signal comes up to a minute early, which would leave a short job no time. So it is only the last resort, for
# a limit that is cut while the pilot runs. Otherwise the worker retires by its own clock.
_SCRIPT = """\
#!/bin/bash{login}
set -e
export PACELINE_URL={url} PATH={path}:"$PATH" TMPDIR="${{SLURM_TMPDIR:-${{TMPDIR:-/tmp}}}}"
export PACELINE_ALLOW_USER_CODE={user_code}
{setup}
set +ux
{variable}=$(< {token_file})
export {variable}
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e) || end=${{SLURM_JOB_END_TIME:-}}
set -- {worker} --temporary-home
if [[ $end =~ ^[0-9]+$ ]] && (((left = end - $(date +%s)) > 0 && left < 300 * 86400)); then
  set -- "$@" --retire-after=$((left > 600 ? left - 150 : left - left / 4))
fi
exec "$@"
"""
_OURS = {
    ("--job-name", "-J"): "the pool finds its pilots by their names",
    ("--output", "-o", "--error", "-e"): "the pool reads a pilot's output from its own folder",
    ("--signal",): "a pilot retires before its time limit by itself",
    ("--wrap",): "the pool writes the script; put your own commands in --setup",
    ("--nodes", "-N", "--array", "-a"): "each pilot is one job on one node; --max-workers says how many",
    ("--clusters", "-M"): "set SLURM_CLUSTERS, which squeue and scancel follow too",
    ("--wait", "-W", "--hold", "-H", "--test-only"): "the pool could start no pilot with it",
}
# The pool may itself be a Slurm job, and a user's defaults for squeue or scancel would hide pilots.
_MISLEADING = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SQUEUE_|SCANCEL_|SBATCH_(ARRAY_INX|WAIT|ERROR)$|CUDA_VISIBLE_DEVICES$"
)
_UNANSWERED = re.compile(r"timed out|Zero Bytes|receive|Unexpected missing socket|Connection reset", re.IGNORECASE)
_QUEUE_IS_FULL = re.compile(r"MaxSubmit|GrpSubmit")
_NEVER_STARTS = re.compile(r"PartitionConfig|PartitionTimeLimit|BadConstraints|Invalid|PerJob|launch.failed")
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT"}


class SlurmBackend:
    def __init__(self, recipe: Recipe, options: list[str], setup: str) -> None:
        self._recipe, self._options, self._setup = recipe, options, setup
        self._files = PilotFiles(recipe)
        self._token_file = self._files.folder / "token"
        self._environment = {name: value for name, value in recipe.environment().items() if not _MISLEADING.match(name)}
        self._jobs: dict[str, str] = {}
        """The id of each pilot that Slurm has not finished with."""

    def check(self) -> None:
        _refuse_clashes(self._options)
        if self._recipe.token in " ".join([*self._options, self._setup]):
            raise PacelineError("take the token out of the options: Slurm shows a job's arguments and script to others")
        try:
            self._run("bash", "-n", script=self._setup)
        except PacelineError as error:
            raise PacelineError(f"--setup is not a shell command: {error}") from None
        try:
            self._try_options()
        except PacelineError as error:
            if not _QUEUE_IS_FULL.search(str(error)):
                raise PacelineError(f"cannot submit with the options [{shlex.join(self._options)}]: {error}") from None
        (draft := self._token_file.with_suffix(".draft")).touch(mode=0o600)
        draft.write_text(self._recipe.token)
        draft.replace(self._token_file)

    def start(self, pilot: str) -> None:
        self._files.record(pilot).touch()
        try:
            self._files.record(pilot).write_text(self._submit(pilot))
        except PacelineError as error:
            if not (isinstance(error, OutageError) or _UNANSWERED.search(str(error))):
                self._files.forget(pilot)
            raise

    def pilots(self) -> dict[str, Sighting]:
        mine = ["--all", "--noheader", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r|%j"]
        rows = [line.split("|", 3) for line in self._run("squeue", *mine).splitlines()]
        rows = [row for row in rows if self._recipe.is_pilot(row[-1])]
        self._jobs = {name: job for job, state, _, name in rows if state not in _ENDED}
        found = {name: _sighting(job, state, reason) for job, state, reason, name in rows}
        pilots = {name: found[name] for name in self._jobs}
        for name in self._files.pilots():
            record = self._files.record(name).stat()
            unsure = not record.st_size and time.time() - record.st_mtime < UNANSWERED_SECONDS
            pilots[name] = found.get(name) or (
                Sighting("pending", "sbatch has not answered") if unsure else Sighting("ended", "Slurm has no such job")
            )
        return pilots

    def stop(self, pilot: str) -> None:
        if pilot in self._jobs:
            self._run("scancel", self._jobs[pilot])
        self._files.forget(pilot)

    def output(self, pilot: str) -> str:
        advice = "If it ran, set the pool's PACELINE_HOME to a folder that the nodes share."
        return self._files.output(pilot) or f"It wrote nothing to {self._files.log(pilot)}. {advice}"

    def _try_options(self) -> None:
        # After the name of a script, sbatch would take this for the script's argument.
        if not self._run("sbatch", "--test-only", *self._options, "--version").startswith("slurm"):
            raise PacelineError("one of them is a script, but the pool writes that; put your commands in --setup")
        # --test-only would fail while the nodes are drained, and would pass a time that the partition does not allow.
        job = self._submit(f"{self._recipe.key}-check", "--begin=now+600").strip().partition(";")[0]
        try:
            reason = last_lines(self._run("squeue", "--noheader", f"--jobs={job}", "--format=%r"), 1)
        finally:
            self._run("scancel", job)
        if _NEVER_STARTS.search(reason):
            raise PacelineError(f"Slurm would never start the job ({reason}); ask for less, or for another partition")

    def _submit(self, pilot: str, *first: str) -> str:
        script = _SCRIPT.format(
            login=" -l" if self._setup else "",  # which defines `module`
            url=shlex.quote(self._recipe.url),
            path=shlex.quote(own_path()),
            # Not as the service says: outside a sandbox a job could read the token, and all else of this account's.
            user_code=shlex.quote(self._environment.get("PACELINE_ALLOW_USER_CODE") or "sandboxed"),
            setup=self._setup,
            variable=TOKEN_VARIABLE,
            token_file=shlex.quote(str(self._token_file)),
            worker=shlex.join(self._recipe.command(pilot)),
        )
        log = str(self._files.log(pilot)).replace("%", "%%")
        ours = [f"--job-name={pilot}", f"--output={log}", "--open-mode=append", "--nodes=1", "--signal=B:TERM@10"]
        return self._run("sbatch", *first, "--parsable", *self._options, *ours, script=script)

    def _run(self, *command: str, script: str = "") -> str:
        try:
            done = subprocess.run(
                command,
                input=script,
                env=self._environment,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=COMMAND_SECONDS,
            )
        except FileNotFoundError:
            raise PacelineError(f"{command[0]} is not on the PATH; run the pool where you submit Slurm jobs") from None
        except subprocess.TimeoutExpired:
            raise OutageError(f"{command[0]} gave no answer in {COMMAND_SECONDS} s") from None
        if done.returncode:
            raise PacelineError(last_lines(done.stderr) or f"{command[0]} exited with status {done.returncode}")
        return done.stdout


def _refuse_clashes(options: list[str]) -> None:
    words = re.sub(r"(?<!\S)(--nodes[= ]|-N ?)1(?!\S)", "", " ".join(options)).split()
    for word in words:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        for names, reason in _OURS.items():
            if name in names:
                raise PacelineError(f"leave out sbatch's option {name}: {reason}")


def _sighting(job: str, state: str, reason: str) -> Sighting:
    detail = f"Slurm job {job} is {state}" + ("" if reason == "None" else f" ({reason})")
    if state in _ENDED or (state == "PENDING" and _NEVER_STARTS.search(reason)):
        return Sighting("ended", detail)
    if state in ("COMPLETING", "STAGE_OUT"):
        return Sighting("stopping", detail)
    return Sighting("running" if state in ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING") else "pending", detail)
