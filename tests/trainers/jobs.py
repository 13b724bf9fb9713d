"""Trains job specs in this process, or on a rank, with no service."""

import tempfile
from pathlib import Path

import numpy as np

from paceline.spec import JobSpec, validate
from paceline_trainers.datasets.decoding import Location
from paceline_trainers.jobs import train_job
from tests.trainers.ranks import Recorder


def train(group, spec, folder, resume=None, stop_at=None):
    """A path in the spec's data is a folder that holds a dataset's files."""
    spec = validate(JobSpec, {"trainer": {"kind": "supervised"}} | spec)
    locations = {}
    for role, name in spec.data.datasets().items():
        files = {} if name.startswith("builtin:") else {path.name: path for path in Path(name).iterdir()}
        locations[role] = Location(name, folder / "cache" / Path(name).name, files)
    recorder = Recorder(stop_at)
    train_job(spec, locations, Path(tempfile.mkdtemp(dir=folder)), resume=resume, group=group, reporter=recorder)
    return recorder


def dataset(folder, **arrays):
    """The path of a new dataset of one .npz file."""
    path = Path(tempfile.mkdtemp(dir=folder))
    np.savez(path / "data.npz", **arrays)
    return str(path)
