"""The installed package and the compose file."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.harness.compose import COMPOSE_FILE, ROOT, SECRETS, program
from tests.harness.processes import clean_environment


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def source_of(files):
    return {name: content for name, content in files.items() if not re.search(r"\.dist-info/|__pycache__", name)}


@pytest.mark.thorough
def test_installed_from_git_outside_the_checkout_it_has_the_files_of_the_wheel_and_migrates_and_trains(tmp_path):
    copy, environment = tmp_path / "source", tmp_path / "environment"
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for package in packages["packages"]:
        shutil.copytree(ROOT / package, copy / package)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)

    # The new environment borrows this one's libraries by a plain path, which leaves out the editable install.
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin" / "python"
    next(environment.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All of it"]):
        call(*git, *words, cwd=copy)
    wanted = f"git+{copy.as_uri()}"
    call(
        python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", wanted
    )
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=copy)
    (wheel,) = map(zipfile.ZipFile, copy.glob("dist/*.whl"))
    (installed,) = metadata.distributions(path=list(map(str, environment.glob("lib/*/site-packages"))))
    files = {str(each): each.read_binary() for each in installed.files if each.parts[0] != ".."}
    assert source_of(files) == source_of({name: wheel.read(name) for name in wheel.namelist()})
    shutil.rmtree(copy)

    assert call(python, "-c", "import paceline; print(paceline.__file__)", cwd=tmp_path).startswith(str(environment))
    shutil.copy(ROOT / "examples" / "digits.yaml", tmp_path)
    command = [environment / "bin" / "paceline", "run", "digits.yaml", "--json"]
    job = json.loads(call(*command, cwd=tmp_path, env=clean_environment(PACELINE_HOME=tmp_path / "home")))
    assert job["metrics"]["val/accuracy"] > 0.95
    assert (tmp_path / job["checkpoint"]["folder"] / "model.safetensors").exists()


def test_the_client_wheel_submits_a_script_with_only_its_own_dependencies(service, tmp_path):
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT / "client")
    (wheel,) = tmp_path.glob("paceline_client-*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    (ours,) = metadata.distributions(path=[str(site)])
    needed, size = list(map(Requirement, ours.requires)), 0
    for requirement in needed:  # which grows
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            found = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__", *os.listdir(site)}:  # noqa: PTH208
                (site / top).symlink_to(found.locate_file(top))
                size += sum(file.locate().stat().st_size for file in found.files if file.parts[0] == top)
            needed += map(Requirement, found.requires or [])
    assert 10e6 < size < 55e6

    (code := tmp_path / "code").mkdir()
    (code / "a.sh").write_text("echo light > $PACELINE_OUTPUT/result")
    command = [sys.executable, "-S", "-m", "paceline_cli"]
    environment = clean_environment(PYTHONPATH=site, PACELINE_HOME=tmp_path / "home")
    refused = subprocess.run([*command, "up"], env=environment, capture_output=True, text=True)
    assert (refused.returncode, "only Paceline's client is installed" in refused.stderr) == (1, True)
    environment |= {"PACELINE_URL": service.url, "PACELINE_TOKEN": service.token}
    call(*command, "run", "--out", tmp_path / "out", "--", "sh", "a.sh", cwd=code, env=environment)
    assert (tmp_path / "out/result").read_text() == "light\n"
    call(*command, "run", ROOT / "examples/digits.yaml", "--set", "epochs=1", cwd=tmp_path, env=environment)


def compose_config(secrets, *options):
    command = [program("docker-compose"), "--file", COMPOSE_FILE, "--env-file", "/dev/null", "--profile", "gpu"]
    environment = {name: f"secret-{name}" for name in secrets}
    return subprocess.run(
        [*command, *options, "config", "--format", "json"], env=environment, capture_output=True, text=True
    )


def test_compose_accepts_the_file_and_it_publishes_only_the_api():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert {name for name, service in services.items() if "ports" in service} == {"api"}
    assert {name for name, service in services.items() if "secret-PACELINE_TOKEN" in str(service)} == {"api"}
    for name in ("postgres", "redis", "seaweedfs"):
        assert services[name]["image"].partition(":")[2][0].isdigit()
        assert services[name]["healthcheck"]["test"]
    assert services["gpu-worker"]["profiles"] == ["gpu"]
    assert int(services["gpu-worker"]["shm_size"]) >= 1 << 30


def test_the_file_for_the_sandbox_loosens_only_the_workers_and_closes_the_servers_to_jobs():
    done = compose_config(SECRETS, "--file", ROOT / "deploy/compose/sandbox.yml")
    assert (done.returncode, done.stderr) == (0, "")
    config = json.loads(done.stdout)
    loosened = {name: each for name, each in config["services"].items() if "security_opt" in each}
    assert loosened.keys() == {"worker", "gpu-worker"}
    (network,) = config["networks"]["default"]["ipam"]["config"]
    for each in loosened.values():
        assert (each["cap_drop"], each["environment"]["PACELINE_SANDBOX_CLOSED"]) == (["ALL"], network["subnet"])
    for each in (config["services"]["api"], *loosened.values()):
        assert each["environment"]["PACELINE_ALLOW_USER_CODE"] == "sandboxed"


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_for_a_secret(missing):
    done = compose_config(set(SECRETS) - {missing})
    assert done.returncode
    assert missing in done.stderr
