"""`paceline doctor --train`, on a sound installation and on ones that the tests break."""

import json
import re

import pytest

from paceline.formats.files.local import LocalSpec
from paceline.spec import KINDS
from paceline_worker.doctor import training
from paceline_worker.doctor.drills import drills
from tests.harness.processes import clean_environment, free_port
from tests.harness.services import paceline

BROKEN = """
import sys

if "paceline_worker.runtime.server" in sys.orig_argv:
    from paceline_trainers.engine.train_state import TrainState

    restore, step = TrainState.restore, TrainState.step

    def forgetting_the_optimizer(state, *arguments):
        restore(state, *arguments)
        if state.run._spec.name == "custom":
            state.optimizers["model"].optimizer.state.clear()

    def skipping_a_batch_on_several_ranks(state, *arguments):
        if state.run._spec.name == "routing":
            raise ZeroDivisionError("the test's own fault")
        state.run.draws += state.run._spec.name == "custom" and state._group.size > 1 and not state.run.step
        step(state, *arguments)

    TrainState.restore, TrainState.step = forgetting_the_optimizer, skipping_a_batch_on_several_ranks
"""


def doctor(folder, *options, **settings):
    (folder / "tmp").mkdir()
    environment = clean_environment(PACELINE_HOME=folder / "home", TMPDIR=folder / "tmp", **settings)
    done = paceline(
        "doctor", "--train", "--accelerator", "cpu", *options, environment=environment, cwd=folder, check=False
    )
    assert not (folder / "home").exists()
    assert not list((folder / "tmp").glob("paceline-*"))
    (report,) = folder.glob("paceline-doctor-*.txt")
    return done, report.read_text()


def test_every_family_has_a_job_that_the_service_would_take(tmp_path):
    specs = [LocalSpec(spec).check() for spec in drills(tmp_path).values()]
    assert {spec.kind for spec in specs} >= set(KINDS)
    assert any(network and network.lora for network in (spec.base_model() for spec in specs))


def test_it_passes_with_no_server_and_its_report_has_no_secret(tmp_path):
    nowhere = f"127.0.0.1:{free_port()}"
    settings = {"PACELINE_DATABASE_URL": f"postgresql+psycopg://me:hunter2@{nowhere}/db", "PACELINE_TOKEN": "hunter2"}
    settings |= {"PACELINE_URL": f"http://{nowhere}", "NCCL_KEY": "hunter2", "NCCL_P2P_DISABLE": 1}
    done, report = doctor(tmp_path, "--only", "custom", **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    row = re.search(r"^custom +same +(\d+) of (\d+) +same +[\d,]+ +[\d,]+$", done.stdout, re.MULTILINE)
    assert 0 < int(row[1]) < int(row[2])
    assert row[0] in report
    assert "NCCL_P2P_DISABLE: 1" in report
    assert "hunter2" not in report + done.stdout + done.stderr


@pytest.mark.thorough
def test_it_fails_when_resuming_or_the_ranks_are_broken_and_when_a_job_fails(tmp_path):
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks" / "sitecustomize.py").write_text(BROKEN)
    done, report = doctor(tmp_path, "--only", "custom", "--only", "routing", "--json", PYTHONPATH=tmp_path / "hooks")
    assert done.returncode == 1
    found = {each["name"]: (each["resumed"], each["on_several"]) for each in json.loads(done.stdout)["jobs"]}
    assert found == {"routing": ("FAILED", "FAILED"), "custom": ("DIFFERS", "DIFFERS")}
    assert "After the kill, its weights and metrics differ" in report
    assert "ZeroDivisionError: the test's own fault" in report


@pytest.mark.slow
def test_a_kill_that_comes_too_late_proves_nothing_and_fails(client, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "STRETCHES", (1,))
    monkeypatch.setattr(training, "CHECKPOINT_STEPS", 1000)  # its only checkpoint is then its last
    verdict = training.Examiner(client, 2).examine("late", drills(tmp_path)["custom"] | {"epochs": 0.5})
    assert (verdict.resumed, verdict.on_several, verdict.passed) == ("MISSED", "same", False)
