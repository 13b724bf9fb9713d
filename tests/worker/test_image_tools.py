"""Whether a machine can run images, and what `doctor` says if it cannot."""

import os
import shutil

import pytest

from paceline.settings import Settings
from paceline_worker.doctor.checks import run_checks
from paceline_worker.doctor.host import image_checks
from paceline_worker.images.toolbox import Toolbox
from paceline_worker.runtime.policy import CodePolicy
from tests.harness import images

REFUSING = 'case $1 in --version) echo "version 1.10";; *) echo "FATAL: user namespaces are off" >&2; exit 255;; esac'


@pytest.mark.parametrize(
    ("changed", "status", "said"),
    [
        ({}, "ok", "Apptainer runs an image."),
        ({"apptainer": None, "skopeo": None}, "warning", "it lacks apptainer and skopeo; install them"),
        ({"skopeo": "echo skopeo version 1.4.1"}, "warning", "it needs skopeo 1.9 or later"),
        ({"apptainer": REFUSING}, "warning", "Apptainer does not work (user namespaces are off); allow unprivileged"),
        ({"bwrap": REFUSING}, "warning", "bubblewrap, in which images are unpacked, does not work"),
    ],
)
def test_doctor_says_why_a_worker_runs_no_image(tmp_path, monkeypatch, changed, status, said):
    images.require_tools()
    (programs := tmp_path / "bin").mkdir()
    for name in {"apptainer", "skopeo", "bwrap", "find", "rm", "chmod"} - changed.keys():
        (programs / name).symlink_to(shutil.which(name, path=images.PATH))
    for name in filter(changed.get, changed):
        (programs / name).write_text(f"#!/bin/sh\n{changed[name]}")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    (finding,) = run_checks(image_checks(Settings(home=tmp_path / "home", allow_user_code=True)))
    assert (finding.status, said in finding.message) == (status, True), finding
    assert os.listdir(tmp_path) == ["bin"]  # noqa: PTH208


def test_a_worker_that_runs_no_own_code_runs_no_image():
    settings = Settings()
    assert "PACELINE_ALLOW_USER_CODE" in Toolbox(settings, CodePolicy(settings)).fault
