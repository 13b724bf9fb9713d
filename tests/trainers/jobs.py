"""Trains job specs in this process, or on a rank, with no service."""

import io
import tarfile
import tempfile
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from paceline.formats.files.local import local_files
from paceline.formats.files.ranged import PlainFiles
from paceline.formats.limits import Limits
from paceline.spec import JobSpec, validate
from paceline_trainers.data.cache import Location
from paceline_trainers.engine.compile import kernels
from paceline_trainers.families.generative.contrastive_divergence import ContrastiveDivergence
from paceline_trainers.families.generative.score_matching import ScoreMatching
from paceline_trainers.families.generative.trainer import Generative
from paceline_trainers.jobs import train_job
from tests.trainers.ranks import Recorder, new_folder


def train(group, spec, folder, resume=None, stop_at=None, limits=None, ranged=PlainFiles):
    """A path in the spec's data or code is a file, or a folder of them. `ranged` reads those that are streamed."""
    spec = validate(JobSpec, {"trainer": {"kind": "supervised"}} | spec)
    locations = {}
    for role, name in spec.uploads().items():
        files = {} if name.startswith("builtin:") else local_files([Path(name)])
        locations[role] = Location(name, folder / "cache" / Path(name).name, files, limits or Limits())
        if role == "train" and spec.data.stream is True and not spec.data.dataset:
            locations[role] = replace(locations[role], files={}, ranged=ranged(files, folder / "cache" / "blocks"))
    recorder = Recorder(stop_at, spec)
    out, warm = new_folder(group, folder), spec.warm_start and Path(spec.warm_start.job)
    options = {"resume": resume, "warm_start": warm, "group": group, "reporter": recorder}
    train_job(spec, locations, out, kernels=kernels.KernelFolders(folder / "kernels", folder / "stored"), **options)
    return recorder


@contextmanager
def replaying_traces():
    """A step that would be compiled has its graph run by Python. The list gets an item for each call."""
    calls = []

    def kernel_for(trace, *_):
        return torch.no_grad()(lambda inputs: calls.append(trace.digest) or trace.graph(*inputs))

    with mock.patch.object(kernels, "kernel_for", kernel_for):
        yield calls


def dataset(folder, **arrays):
    """The path of a new dataset of one .npz file."""
    path = Path(tempfile.mkdtemp(dir=folder))
    np.savez(path / "data.npz", **arrays)
    return str(path)


def written(files, folder):
    """The path of a new folder that holds `files`."""
    path = Path(tempfile.mkdtemp(dir=folder))
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def train_on(files, folder, spec=None, limits=None, **data):
    return train(
        None, {"data": {"train": written(files, folder), **data}, "epochs": 1} | (spec or {}), folder, limits=limits
    )


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(files, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content := content.encode() if isinstance(content, str) else content)
            tar.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def train_quickly(*arguments):
    """Each review draws 50 samples. In small chunks, a thousand would take far longer than the steps."""
    with ExitStack() as stack:
        for family in (Generative, ContrastiveDivergence, ScoreMatching):
            stack.enter_context(mock.patch.object(family, "reviewed", {"images": 50, "rows": 50}))
        return train(*arguments)
