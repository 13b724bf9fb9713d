"""The job spec: its schema, and how text becomes one."""

from paceline.spec.data import DataSpec
from paceline.spec.job import JobChanges, JobSpec, PartSpec, TrainingSpec
from paceline.spec.optimizers import OptimizerSpec
from paceline.spec.problems import SpecError, validate
from paceline.spec.schedules import ScheduleSpec
from paceline.spec.text import MAX_SPEC_BYTES, parse_json, parse_yaml
from paceline.spec.trainers import KINDS
from paceline.spec.watches import BestSpec

__all__ = [
    "KINDS",
    "MAX_SPEC_BYTES",
    "BestSpec",
    "DataSpec",
    "JobChanges",
    "JobSpec",
    "OptimizerSpec",
    "PartSpec",
    "ScheduleSpec",
    "SpecError",
    "TrainingSpec",
    "parse_json",
    "parse_yaml",
    "validate",
]
