"""Builds the Dockerfile with buildah, and runs the compose file's commands and some jobs in that image. It needs root.

The base is a Debian that mmdebstrap makes here, with Debian's Python, so that no registry of images is needed. What
follows `--` goes to `buildah bud`, such as a `--volume` with pip's settings. Nor is a container engine needed: the
image runs in namespaces, as its own user and with no capability, but under no seccomp or AppArmor profile.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import yaml

from benchmarks.setting import embedded
from paceline import Client
from tests.e2e.commands import folder_of, log
from tests.harness.compose import ROOT, SERVICES, Compose
from tests.harness.network import OWN, PROBE, STUB, Site
from tests.harness.processes import Process
from tests.harness.results import result_of, succeed, train
from tests.harness.services import ranks_of

MAIN = yaml.safe_load((ROOT / "examples/digits.yaml").read_text())
MAIN |= {"chunk_size": 32, "resources": {"max_threads": 1}}  # so that one rank and two compute alike
MAIN |= {"epochs": 60, "early_stopping": False}  # long enough to be killed
CONTAINER = f"""
set -e; root=$1 volume=$2 user=$3 masked=$4; shift 4
mount --bind "$root" "$root"; cd "$root"
mount -t proc proc proc; mount -t sysfs -o ro sysfs sys; mount -t tmpfs -o mode=755 tmpfs dev
mkdir -m 755 dev/net dev/shm; mount -t tmpfs -o size=2g tmpfs dev/shm; mknod -m 666 dev/net/tun c 10 200
for name in null zero full random urandom tty; do cp -a /dev/$name dev; done
ln -s /proc/self/fd dev/fd; ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr
echo nameserver {STUB} > etc/resolv.conf; printf '127.0.0.1 localhost\\n{OWN} %s\\n' "$(hostname)" > etc/hosts
[ -d "$volume" ] || cp -a var/lib/paceline "$volume"; mount --bind "$volume" var/lib/paceline
[ -z "$masked" ] || mount --bind -o ro proc/sys proc/sys
pivot_root . mnt; umount --lazy mnt; cd /var/lib/paceline
exec setpriv --reuid "$user" --regid "$user" --clear-groups --bounding-set -all --no-new-privs "$@"
"""
"""With `masked`, a part of /proc is covered, as Docker covers several without `systempaths=unconfined`."""


class BuiltImage:
    def __init__(self, folder, options):
        """What an earlier run left in `folder` is used again."""
        self._folder = folder
        if not (base := folder / "base.tar").exists():
            python = '--customize-hook=chroot "$1" python3 -m venv /usr/local'
            packages = "--include=ca-certificates,python3-dev,python3-venv"
            subprocess.run(["mmdebstrap", "--variant=minbase", packages, python, "bookworm", base], check=True)
        if "paceline" not in self._buildah("images", "--format", "{{.Name}}"):
            began = time.monotonic()
            self._buildah("add", empty := self._buildah("from", "scratch"), base, "/")
            self._buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", empty)
            self._buildah("commit", "--rm", empty, "base")
            words = ["--isolation", "chroot", "--pull-never", "--from", "localhost/base", "--tag", "paceline"]
            self._buildah("bud", *words, *options, ROOT)
            print(f"built in {time.monotonic() - began:.0f} s")
        print(self._buildah("images", "--format", "{{.Name}} has {{.Size}}", "paceline"))
        self.config = json.loads(self._buildah("inspect", "--type", "image", "paceline"))["OCIv1"]["config"]

    def _buildah(self, *words):
        storage = ["--root", self._folder / "storage", "--runroot", self._folder / "run"]
        done = subprocess.run(["buildah", *storage, *words], stdout=subprocess.PIPE, text=True)
        assert not done.returncode, done.stdout[-4000:]
        return done.stdout.strip()

    def __enter__(self):
        self._container = self._buildah("from", "--pull-never", "paceline")
        self._root = self._buildah("mount", self._container)
        self._volumes = tempfile.TemporaryDirectory(dir=self._folder)
        return self

    def __exit__(self, *_):
        self._volumes.cleanup()
        self._buildah("rm", self._container)

    def start(self, name, words, settings, masked=False):
        volume, user = Path(self._volumes.name, name), self.config["User"]
        variables = dict(each.split("=", 1) for each in self.config["Env"]) | {"HOME": f"/home/{user}"} | settings
        namespaces = ["unshare", "--mount", "--ipc", "--pid", "--fork", "--kill-child"]
        # The shell stays as the first process, to reap orphans as `init: true` would.
        inside = ["sh", "-c", f"{shlex.join(words)}; exit $?"]
        command = [*namespaces, "sh", "-c", CONTAINER, "sh", self._root, volume, user, "1" * masked, *inside]
        return Process(command, variables, self._folder / f"{name}.log").start()

    def run(self, words, settings, masked=False):
        (self._folder / "run.log").unlink(missing_ok=True)
        process = self.start("run", words, settings, masked)
        return process.popen.wait(), process.log.read_text()


def ready(process, url, token):
    def answers():
        try:
            return httpx.get(f"{url}/readyz", trust_env=False).is_success
        except httpx.TransportError:
            return False

    process.await_(answers, 200)
    assert "<html" in httpx.get(url, trust_env=False).text  # the dashboard's files are in the package
    return Client(url, token)


def as_its_default_command(image, expected):
    with ExitStack() as stack:
        service = image.start("up", image.config["Cmd"], {"PACELINE_TOKEN": (token := "for-the-benchmark")})
        stack.callback(service.kill)
        client = ready(service, "http://127.0.0.1:8470", token)
        assert result_of(client, train(client, MAIN, 300)["id"]) == expected
        print("`paceline up`: the main job has the bits that it has outside the image")
        job = train(client, MAIN | {"epochs": 1, "compile": True}, 600)
        (event,) = (each["message"] for each in client.events(job["id"]) if each["kind"] == "compile")
        assert "was compiled" in event, event
        print(f"`paceline up`: {event}")


def as_the_compose_file(image, expected):
    with Compose() as compose, ExitStack() as stack:
        for name in ("redis", "seaweedfs"):
            compose.server(name)
        boxed = {"PACELINE_ALLOW_USER_CODE": "sandboxed", "PACELINE_DATABASE_URL": compose.new_database()}
        settings = {name: compose.settings(name) | boxed for name in ("migrate", "api", "worker")}
        status, said = image.run(SERVICES["migrate"]["command"], settings["migrate"])
        assert not status, said
        api, worker = (image.start(name, SERVICES[name]["command"], settings[name]) for name in ("api", "worker"))
        stack.callback(api.kill)
        stack.callback(worker.kill)
        client = ready(api, "http://127.0.0.1:8470", compose.secrets["PACELINE_TOKEN"])

        train(client, MAIN | {"epochs": 1}, 300)  # SeaweedFS takes seconds over its first object
        on_two = {"resources": MAIN["resources"] | {"devices": 2}, "checkpoint": {"every_steps": 20}}
        job_id = client.submit(MAIN | on_two)["id"]
        worker.await_(lambda: client.checkpoints(job_id), 300)
        max(ranks_of(worker), key=lambda each: each.create_time()).kill()
        assert succeed(client, job_id, 300)["attempt"] == 2
        assert result_of(client, job_id) == expected
        print("compose's commands: the main job has the same bits on two ranks, of which one was killed")

        probe = f"{PROBE}\nprint([each for each in ('127.0.0.1', {OWN!r}, 'any.name') if reaches(each)])"
        with tempfile.TemporaryDirectory() as folder:
            code = folder_of({"probe.py": probe}, folder)
            job = train(client, {"command": "torchrun probe.py", "code": code}, 300)
        assert "['any.name']" in log(client, job["id"]), log(client, job["id"])
        print("compose's commands: a sandboxed script resolves a name and dials out, but not to its worker")


def doctor(image):
    for masked in (False, True):
        status, said = image.run(["paceline", "doctor"], {"PACELINE_ALLOW_USER_CODE": "sandboxed"}, masked)
        assert bool(status) == masked, said
        print(f"`paceline doctor`{' with a part of /proc covered' * masked}:\n{said}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the base and the image for later runs")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        BuiltImage(arguments.keep or Path(folder), arguments.options) as image,
    ):
        with embedded("--accelerator", "cpu") as outside:
            expected = result_of(outside.client, train(outside.client, MAIN, 300)["id"])
        with Site() as site, site.machine():
            doctor(image)
            as_its_default_command(image, expected)
            as_the_compose_file(image, expected)


if __name__ == "__main__":
    main()
