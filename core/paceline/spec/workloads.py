"""The registry of workloads. Each is known by one key that only its specs have."""

from functools import cache

from paceline.plugins import plugins
from paceline.spec.job import JobSpec
from paceline.spec.predict import PredictSpec
from paceline.spec.problems import SpecError, validate
from paceline.spec.script import ScriptSpec
from paceline.spec.workload import WorkloadSpec


@cache
def workloads() -> dict[str, type[WorkloadSpec]]:
    return plugins("paceline.workloads") | {"trainer": JobSpec, "command": ScriptSpec, "predict": PredictSpec}


def parse_job(document: object) -> WorkloadSpec:
    """Validate parsed JSON or YAML as the spec of the workload that it names, or raise SpecError."""
    if isinstance(document, dict) and "sweep" in document:
        raise SpecError({"sweep": "makes this a sweep, and not a job; post it to /v1/sweeps"})
    if isinstance(document, dict) and "jobs" in document:
        raise SpecError({"jobs": "makes this a chain, and not one job; post it to /v1/chains"})
    named = [key for key in workloads() if isinstance(document, dict) and key in document]
    if len(named) > 1:
        raise SpecError({named[0]: f"a job has only one of {' and '.join(named)}"})
    return validate(workloads()[named[0]] if named else JobSpec, document)


def parse_new_job(document: object) -> WorkloadSpec:
    """As `parse_job`, for a spec that a user has just given, and not one that was stored."""
    if isinstance(spec := parse_job(document), JobSpec):
        check_modes(spec)
    return spec


def check_modes(spec: JobSpec) -> None:
    if doubts := {".".join([*path, "mode"]): each.doubt for path, each in spec.watches().items() if each.doubt}:
        raise SpecError(doubts)
