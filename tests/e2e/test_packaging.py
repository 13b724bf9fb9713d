"""The installed package and the compose file."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest

from tests.harness.compose import COMPOSE_FILE, ROOT, SECRETS, program
from tests.harness.processes import clean_environment


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_migrates_and_trains(source, tmp_path):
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
    if source == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=copy)
        (wanted,) = copy.glob("dist/*.whl")
    else:
        git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All of it"]):
            call(*git, *words, cwd=copy)
        wanted = f"git+{copy.as_uri()}"
    call(
        python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", wanted
    )
    shutil.rmtree(copy)

    assert call(python, "-c", "import paceline; print(paceline.__file__)", cwd=tmp_path).startswith(str(environment))
    shutil.copy(ROOT / "examples" / "digits.yaml", tmp_path)
    command = [environment / "bin" / "paceline", "run", "digits.yaml", "--json"]
    job = json.loads(call(*command, cwd=tmp_path, env=clean_environment(PACELINE_HOME=tmp_path / "home")))
    assert job["metrics"]["val/accuracy"] > 0.95
    assert (tmp_path / job["checkpoint"]["folder"] / "model.safetensors").exists()


def compose_config(secrets):
    command = [program("docker-compose"), "--file", COMPOSE_FILE, "--env-file", "/dev/null", "--profile", "gpu"]
    environment = {name: f"secret-{name}" for name in secrets}
    return subprocess.run([*command, "config", "--format", "json"], env=environment, capture_output=True, text=True)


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


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_for_a_secret(missing):
    done = compose_config(set(SECRETS) - {missing})
    assert done.returncode
    assert missing in done.stderr
