"""Processes that this run started, and so may signal."""

import os
import random
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil


def until(condition, seconds=60, what=None, pause=None):
    """Poll until `condition` gives something true, and return that. A long wait leaves the cores to what it awaits."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"after {seconds} s, still waiting for {what or condition}")
        time.sleep(pause or min(max(waited / 20, 0.03), 0.15))
    return result


_given_ports = set()


def free_port():
    """A port outside the kernel's ephemeral range, so that it is still free when its server restarts.

    Each test process has every eighth port, as another could not tell that one is taken while its server is down.
    SeaweedFS also opens each of its ports plus 10000.
    """
    own = (int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1").removeprefix("gw")) + 1) % 8
    while True:
        port = random.SystemRandom().randrange(12_000 + own, 22_000, 8)
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 10_000)),
        ):
            if port not in _given_ports:
                _given_ports.add(port)
                return port


def clean_environment(**settings):
    """The caller's environment, without any setting that could lead to a server of theirs."""
    foreign = ("PACELINE_", "AWS_", "PG", "CELERY_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(foreign) and not k.lower().endswith("_proxy")}
    kept["PACELINE_CGROUPS"] = "false"  # a worker that a test kills would leave its jobs' cgroups on this machine
    return kept | {name: str(value) for name, value in settings.items()}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Process:
    """A command that can be started, signalled and started again. Its output goes to `log`."""

    def __init__(self, command, environment, log, **options):
        self.command = [str(word) for word in command]
        self.environment = environment
        self.log = log
        self.options = {"cwd": log.parent} | options
        self.popen = None

    def start(self):
        with self.log.open("a") as output:
            self.popen = subprocess.Popen(
                self.command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **self.options,
            )
        return self

    @property
    def running(self):
        return self.popen is not None and self.popen.poll() is None

    def await_(self, condition, seconds=90):
        def ready():
            assert self.running, f"{self.command[:2]} exited:\n{self.log.read_text()[-4000:]}"
            return condition()

        return until(ready, seconds, what=f"{self.command[:2]} to be ready", pause=0.2)

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.popen.pid).children(recursive=True) if self.running else []
        return []

    def signal_all(self, number):
        """Signal it and all that it has started, as the loss or the freeze of a machine would."""
        for process in [psutil.Process(self.popen.pid), *self.descendants()] if self.running else []:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self, number=signal.SIGTERM, seconds=60):
        """Signal this one process, and return its exit status."""
        self.popen.send_signal(number)
        return self.popen.wait(seconds)

    def kill(self):
        if self.popen:
            doomed = self.descendants()
            self.signal_all(signal.SIGKILL)
            self.popen.wait()
            until(lambda: not any(map(is_alive, doomed)))
