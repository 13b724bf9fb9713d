"""A job's attempts in this process, as each new process would spend many seconds importing the libraries."""

import gc
import itertools
import os
import random
import shutil
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch

from paceline import job
from paceline.job import trainings


class KilledError(Exception):
    pass


class Attempts:
    """Each has folders of its own, with what the last `job.save()` found in them."""

    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch
        self.stored = root / "stored"
        self.numbers = itertools.count(1)
        self.reports, self.saves, self.trainings = [], [], []
        monkeypatch.setattr(trainings, "ask", self._ask)
        monkeypatch.setattr(job, "ask", self._ask)
        monkeypatch.setattr(job, "tell", lambda _, **report: self.reports.append(report))
        monkeypatch.setattr(sys, "argv", ["train.py"])

    def outside(self, script):
        (folder := self.root / "outside").mkdir()
        self.patch.chdir(folder)
        return script()

    def run(self, script, stop_at=None, kill_at=None, save_always=False):
        """The script's result, or None if it was stopped or killed at that call of `should_stop`."""
        self.folder = self.root / f"attempt-{(number := next(self.numbers))}"
        shutil.copytree(self.stored, self.folder, symlinks=True) if self.stored.exists() else None
        for name in ("output", "work"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        settings = {"CONTROL": "here", "OUTPUT": self.folder / "output", "ATTEMPT": number}
        for name, value in settings.items():
            self.patch.setenv(f"PACELINE_{name}", str(value))
        self.patch.chdir(self.folder / "work")
        self.patch.setattr(trainings, "_WORKING_FOLDER", self.folder / "work")
        self.polls, self.stop_at, self.kill_at, self.save_always = 0, stop_at, kill_at, save_always
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1000 + number)
        with suppress(SystemExit, KilledError):
            return script()
        self.patch.chdir(self.root)
        shutil.rmtree(self.folder)
        return None

    def run_to_end(self, script, **fault):
        """With the same fault in each attempt."""
        for _ in range(20):
            if (result := self.run(script, **fault)) is not None:
                return result
        raise AssertionError("the script makes no progress")

    def _ask(self, operation, question=None, step=None, training=None, **_):
        if not job.output():
            return False
        if operation == "save":
            self.saves.append(step)
            self.trainings.append(training)
            if os.environ.get("LOCAL_RANK", "0") == "0":
                shutil.rmtree(self.stored, ignore_errors=True)
                shutil.copytree(self.folder, self.stored, symlinks=True)
            return True
        if question == "save":
            return self.save_always
        self.polls += 1
        if self.polls == self.kill_at:
            raise KilledError
        return self.stop_at is not None and self.polls >= self.stop_at

    def steps(self):
        return [each["step"] for each in self.reports]


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    environment = dict(os.environ)
    gc.freeze()  # accelerate collects garbage in each training, which takes long among so many modules
    yield Attempts(tmp_path, monkeypatch)
    monkeypatch.undo()
    os.environ.clear()  # both libraries leave variables behind
    os.environ.update(environment)


@pytest.fixture
def seen():
    return []
