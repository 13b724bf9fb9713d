"""The job spec: its schema, and how text becomes one."""

from paceline.spec.data import DataSpec
from paceline.spec.families.kind import KindSpec
from paceline.spec.job import JobSpec, PartSpec, TrainingSpec
from paceline.spec.predict import PredictSpec
from paceline.spec.problems import SpecError, validate
from paceline.spec.script import ScriptSpec
from paceline.spec.text import MAX_SPEC_BYTES, parse_json, parse_yaml
from paceline.spec.trainers import KINDS
from paceline.spec.training.optimizers import OptimizerSpec
from paceline.spec.training.schedules import ScheduleSpec
from paceline.spec.training.watches import BestSpec
from paceline.spec.workload import JobChanges, WorkloadSpec
from paceline.spec.workloads import parse_job, parse_new_job

__all__ = [
    "KINDS",
    "MAX_SPEC_BYTES",
    "BestSpec",
    "DataSpec",
    "JobChanges",
    "JobSpec",
    "KindSpec",
    "OptimizerSpec",
    "PartSpec",
    "PredictSpec",
    "ScheduleSpec",
    "ScriptSpec",
    "SpecError",
    "TrainingSpec",
    "WorkloadSpec",
    "parse_job",
    "parse_json",
    "parse_new_job",
    "parse_yaml",
    "validate",
]
