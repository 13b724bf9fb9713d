"""What uv installs for a job, from wheels and repositories that the tests make."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version

import pytest
from uv import find_uv_bin

from paceline.spec import SpecError, parse_job
from paceline_worker.disk import Disk
from paceline_worker.limits.allowance import JobAllowance
from paceline_worker.limits.cgroups import JobCgroup
from paceline_worker.limits.enclosure import Enclosure
from paceline_worker.runtime.packages import Installer
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.status import EndedEarlyError
from tests.e2e.commands import folder_of
from tests.e2e.scripts.test_sandbox import publish
from tests.harness.compose import program

TORCH = version("torch")
BACKEND = """
    import pathlib, zipfile

    def build_wheel(folder, *_, **__):
        name = pathlib.Path("NAME").read_text()
        info = f"{name}-1.0.dist-info"
        with zipfile.ZipFile(f"{folder}/{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.write("source.py", f"{name}.py")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
            wheel.writestr(f"{info}/RECORD", "")
        return f"{name}-1.0-py3-none-any.whl"

    build_editable = build_wheel
"""


def project(name, text, at=""):
    build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {"NAME": name, "source.py": f"version = {text!r}", "backend.py": BACKEND}
    files["pyproject.toml"] = f'[project]\nname = "{name}"\nversion = "1.0"\n{build}'
    return {at + file: content for file, content in files.items()}


def commit(repository):
    git = [program("git"), "-c", "user.name=t", "-c", "user.email=t@example.org", "-C", repository]
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "m"]):
        subprocess.run([*git, *words], check=True)
    return repository


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{folder}"]')
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    publish(folder, "torch", "99.0")
    publish(folder, "torchvision", "1.0", needs=[f"torch=={TORCH.partition('+')[0]}"])
    publish(folder, "torchvision", "2.0", needs=["torch==99.0"])
    for each in ("1.0", "2.0"):
        publish(folder, "gadget", each)
    return folder


@pytest.fixture
def install(tmp_path, wheels):
    """Each call is on a new worker. It gives the pins, and the `version` of each module that was installed."""

    def call(packages, code=None, pins=None):
        disk, scratch = Disk(folder_of({}, tmp_path), 1 << 30), folder_of({}, tmp_path)
        installer = Installer(Enclosure(JobAllowance(), JobCgroup(), disk, scratch), Runtime(), "owner", lambda: None)
        spec = parse_job({"command": "true", "code": "code", "packages": packages})
        with ExitStack() as held:
            built, pins = installer.environment(spec, code or folder_of({}, tmp_path), pins, held)
            modules = (each for each in built.glob("lib/*/site-packages/*.py") if not each.name.startswith("_"))
            return pins, {each.stem: each.read_text().split("'")[1] for each in modules}

    return call


@pytest.mark.parametrize("packages", [["torchvision"], ["torch", "torchvision"], ["torch>=2", "torchvision"]])
def test_a_package_gets_the_version_that_fits_the_workers_torch(install, packages):
    assert install(packages)[1] == {"torchvision": "1.0"}


UV_WITH_LOCAL_BUILDS = """#!/bin/bash
case "$*" in *"--torch-backend {build} "*) set -- "$@" --find-links "{builds}";; esac
exec "{uv}" "$@"
"""


@pytest.mark.skipif("+" not in TORCH, reason="the index's builds fit this torch")
def test_a_build_that_does_not_import_over_the_workers_torch_is_replaced_in_every_attempt(
    install, wheels, tmp_path, monkeypatch
):
    build, builds, uv = TORCH.partition("+")[2], tmp_path / "builds", tmp_path / "uv.sh"
    builds.mkdir()
    uv.write_text(UV_WITH_LOCAL_BUILDS.format(build=build, builds=builds, uv=find_uv_bin()))
    uv.chmod(0o755)
    monkeypatch.setattr("paceline_worker.runtime.packages.find_uv_bin", lambda: str(uv))
    publish(wheels, "torchvision", "1.5", source="raise RuntimeError")
    assert "--extra-index-url" in install(["torchvision"])[0].warning
    publish(builds, "torchvision", f"1.5+{build}")
    pins, found = install(["torchvision"])
    assert (pins.warning, pins.packages, found) == (None, ["torchvision==1.5"], {"torchvision": f"1.5+{build}"})
    assert install(["torchvision"], pins=pins)[1] == found


def test_where_none_fits_the_refusal_says_what_to_ask_for(install):
    with pytest.raises(EndedEarlyError) as refusal:
        install(["torchvision==2.0"])
    assert f"The worker has torch {TORCH}" in refusal.value.status.message
    assert "torch==VERSION" in refusal.value.status.message
    assert "torch==99.0" in refusal.value.status.message


@pytest.mark.parametrize(
    ("packages", "files"),
    [
        (["torchvision", "Torch>50"], {}),
        (["r.txt"], {"r.txt": "torchvision\n-r more/a.txt", "more/a.txt": "-c b.txt", "more/b.txt": "torch==99.0 # !"}),
        (["r.txt"], {"r.txt": "torchvision\r\ntorch==99.0 \\\r\n ; os_name == 'posix'\r\n".encode("utf-16")}),
    ],
)
def test_a_job_that_asks_for_another_torch_gets_it(install, tmp_path, packages, files):
    assert install(packages, folder_of(files, tmp_path))[1] == {"torch": "99.0", "torchvision": "2.0"}


def test_editable_lines_install_and_a_repository_stays_at_its_first_commit(install, tmp_path):
    repository = commit(folder_of(project("remote", "first"), tmp_path))
    lines = {"requirements.txt": f"-e git+file://{repository}#egg=remote\n--editable .\n"}
    code = folder_of(project("local", "own") | lines, tmp_path)
    pins, found = install(["requirements.txt"], code)
    assert found == {"remote": "first", "local": "own"}
    (repository / "source.py").write_text("version = 'second'")
    commit(repository)
    assert install(["requirements.txt"], code, pins)[1] == found


def test_a_change_to_a_nested_file_counts_as_a_new_request(install, tmp_path):
    code = folder_of({"requirements.txt": "-r more/base.txt", "more/base.txt": "gadget==1.0"}, tmp_path)
    pins, _ = install(["requirements.txt"], code)
    (code / "more/base.txt").write_text("gadget>=1.0")
    assert install(["requirements.txt"], code, pins)[1] == {"gadget": "2.0"}


def test_a_job_that_began_with_one_plain_file_keeps_its_request(install, tmp_path):
    pins, _ = install(["r.txt"], folder_of({"r.txt": "gadget"}, tmp_path))
    assert pins.request == hashlib.sha256(json.dumps([["r.txt"], [b"gadget".hex()]]).encode()).hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("named", ["uv.lock", "pyproject.toml", "sub/uv.lock"])
def test_a_lock_gives_its_versions_and_spares_the_libraries_of_the_workers_torch(install, wheels, tmp_path, named):
    publish(wheels, "torch", TORCH.partition("+")[0], needs=["cuda_libraries"])
    publish(wheels, "cuda_libraries", "1.0")
    repository, at = commit(folder_of(project("remote", "first"), tmp_path)), named.rpartition("/")[0] or "."
    text = f"""
        [project]
        name = "shop"
        version = "1"
        requires-python = ">=3.11"
        dependencies = ["gadget", "torchvision<2", "remote", "local"]
        [tool.uv.sources]
        remote = {{git = "file://{repository}"}}
        local = {{path = "libs/local", editable = true}}
    """
    code = folder_of({f"{at}/pyproject.toml": text} | project("local", "own", f"{at}/libs/local/"), tmp_path)
    subprocess.run([find_uv_bin(), "lock", "--quiet", "--python", sys.executable], cwd=code / at, check=True)
    publish(wheels, "gadget", "3.0")
    (repository / "source.py").write_text("version = 'second'")
    commit(repository)
    pins, found = install([named], code)
    assert found == {"gadget": "2.0", "torchvision": "1.0", "remote": "first", "local": "own"}
    assert install([named], code, pins)[1] == found


@pytest.mark.parametrize(
    "name", ["poetry.lock", "Pipfile", "Pipfile.lock", "environment.yml", "envs/conda.yaml", "pylock.toml", "pixi.lock"]
)
def test_another_tools_file_is_refused_with_the_spec(name):
    with pytest.raises(SpecError, match=f"{name} is not a file that Paceline reads"):
        parse_job({"command": "true", "code": "c", "packages": [name]})


def test_packages_that_look_like_files_are_packages():
    names = ["ruamel.yaml", "flufl.lock", "discord.py", "wheels/a-1-py3-none-any.whl"]
    assert parse_job({"command": "true", "packages": names}).requirements_files() == []


@pytest.mark.parametrize(
    ("packages", "files"),
    [(["deps.yaml"], {"deps.yaml": "a"}), (["r.txt"], {"r.txt": "base.txt"}), (["setup.py"], {}), (["uv.lock"], {})],
)
def test_a_files_name_is_not_installed_though_an_index_has_it(install, wheels, tmp_path, packages, files):
    for name in ("deps_yaml", "base_txt", "setup_py", "uv_lock"):
        publish(wheels, name, "1.0")
    with pytest.raises(EndedEarlyError) as refusal:
        install(packages, folder_of(files, tmp_path))
    assert refusal.value.status.message.startswith("packages: ")
