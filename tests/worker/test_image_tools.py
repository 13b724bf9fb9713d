"""Whether a machine can run images, and what `doctor` says if it cannot."""

import os
import shutil
import subprocess

import pytest

from paceline.settings import Settings
from paceline_worker.doctor.checks import run_checks
from paceline_worker.doctor.host import image_checks
from paceline_worker.images.toolbox import Toolbox
from paceline_worker.runtime.image import STARTUP, Unpacked
from paceline_worker.runtime.policy import CodePolicy
from paceline_worker.runtime.view import Exposure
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


@pytest.mark.parametrize("mode", [True, "sandboxed"])
def test_with_no_overlay_an_image_is_read_only_and_still_gets_its_folders_and_the_drivers_programs(
    tmp_path, monkeypatch, mode
):
    images.require_tools()
    root, work, driver = (tmp_path / name for name in ("root", "a, b:c", "driver"))
    for folder in (root / STARTUP, work, driver):
        folder.mkdir(parents=True)
    subprocess.run(["tar", "-xC", root], input=images.system("sh"), check=True)
    (driver / "nvidia-smi").write_text("#!/bin/sh\necho of the host")
    (driver / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{driver}:{images.PATH}")
    settings = Settings(allow_user_code=mode, sandbox_network="host", sandbox_paths=[str(driver)])
    tools = Toolbox(settings, policy := CodePolicy(settings))
    tools.is_writable = False
    image = tools.image(Unpacked(root=root), tmp_path / "own")

    line = "touch /bin/new /tmp/new new 2> /dev/null; ls /bin/new /tmp/new new 2> /dev/null; /usr/bin/nvidia-smi"
    words = image.enter(["/bin/sh", "-c", line], "", Exposure(writable={work}, gpus=["any"]), work, policy.is_sandboxed)
    runtime = tools.fit(policy.runtime()).showing([root], [work, image.folder])
    printed = runtime.spawn(words, image.host_variables, stdout=subprocess.PIPE, text=True).communicate()[0]
    assert printed.splitlines() == ["/tmp/new", "new", "of the host"]
