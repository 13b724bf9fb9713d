"""Paceline as users run it: `paceline up`, or a cluster of `paceline api` and `paceline worker`."""

import subprocess
from pathlib import Path

import httpx
import obstore

from paceline import Client
from paceline.home import Home
from tests.harness.compose import program, s3_store
from tests.harness.processes import Process, clean_environment, free_port, is_alive, until

HOOKS = Path(__file__).with_name("hooks")
LEASE_SECONDS = 6
"""Of the cluster that the tests share."""


def paceline(*arguments, environment, check=True, **options):
    command = [program("paceline"), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


_TLS = httpx.create_ssl_context(trust_env=False)


def http_client(url, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120, verify=_TLS)


def ranks_of(worker):
    """The living processes below a worker's fork server."""
    servers = {each.pid for each in worker.descendants() if is_alive(each) and each.ppid() == worker.popen.pid}
    return [each for each in worker.descendants() if each.pid not in servers and is_alive(each)]


def token_worker(url, token, folder, name, *options, prefix=(), **settings):
    """Start a worker that has only an address and a token. It has one CPU device, unless `options` say otherwise."""
    given = {"PACELINE_URL": url, "PACELINE_WORKER_TOKEN": token, "PACELINE_HOME": folder / name}
    usual = ["--name", name, "--devices", 1, "--accelerator", "cpu", "--advertise", "127.0.0.1"]
    command = [*prefix, program("paceline"), "worker", *usual, *options]
    return Process(command, clean_environment(**given | settings), folder / f"{name}.log").start()


def joined(client, worker, name):
    """Wait until a worker that has been started is listed."""
    return worker.await_(lambda: next((each for each in client.workers() if each["name"] == name), None))


class Embedded:
    def __init__(self, folder, *arguments, **settings):
        self.home = folder / "home"
        self.environment = clean_environment(PACELINE_HOME=self.home, **settings)
        command = [program("paceline"), "up", "--port", free_port(), *arguments]
        self.process = Process(command, self.environment, folder / "up.log")

    def start(self):
        self.url = self.process.start().await_(Home(self.home).service_url)
        self.token = Home(self.home).token()
        self.client = Client(self.url, self.token)
        self.http = http_client(self.url, self.token)
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.process.kill()


class Cluster:
    """Compose's migration, API and workers, on a database and a storage prefix of their own."""

    def __init__(self, compose, folder, **settings):
        self.compose = compose
        self.folder = folder
        self.token = compose.secrets["PACELINE_TOKEN"]
        self.apis = []
        self.workers = {}
        compose.server("redis")
        self.settings = {"PACELINE_DATABASE_URL": compose.new_database(), **compose.new_storage(), **settings}
        subprocess.run(compose.command("migrate"), env=self._environment("migrate"), check=True, capture_output=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.apis, *self.workers.values()]:
            process.kill()

    def _environment(self, service, **more):
        return clean_environment(**self.compose.settings(service) | self.settings | more)

    def add_api(self):
        ports = {"8470": str(free_port())}
        log = self.folder / f"api-{len(self.apis)}.log"
        api = Process(self.compose.command("api", **ports), self._environment("api"), log).start()
        api.url = f"http://{self.compose.host}:{ports['8470']}"
        api.client = Client(api.url, self.token)
        api.healthy = lambda: self.compose.healthy("api", **ports)
        self.apis.append(api)
        api.await_(api.healthy)
        return api

    @property
    def client(self):
        return until(lambda: [api for api in self.apis if api.running], what="an API to run")[0].client

    def add_worker(self, name, devices, prefix=(), advertise="127.0.0.1"):
        options = ["--name", name, "--devices", devices, "--advertise", advertise]
        environment = self._environment("worker", PACELINE_HOME=self.folder / name)
        command = [*prefix, *self.compose.command("worker"), *options]
        self.workers[name] = Process(command, environment, self.folder / f"{name}.log").start()

    def add_token_worker(self, name, devices, *options, url=None, **settings):
        """With a token of its own, which has its name. Of the cluster's settings it gets only the tests' hooks."""
        token = self.client.create_worker_token(name)["token"]
        settings = {key: value for key, value in self.settings.items() if key == "PYTHONPATH"} | settings
        arguments = (url or self.apis[0].url, token, self.folder, name, "--devices", devices, *options)
        self.workers[name] = worker = token_worker(*arguments, **settings)
        return worker

    def await_workers(self):
        """Start again the workers that have ended, and wait until all of them hold a lease."""
        stale = set()
        for name, worker in self.workers.items():
            if not worker.running:
                stale |= {each["id"] for each in self.client.workers() if each["name"] == name}
                worker.start()
        for name, worker in self.workers.items():
            worker.await_(
                lambda name=name: any(w["name"] == name and w["id"] not in stale for w in self.client.workers())
            )

    def store(self):
        """The cluster's objects, reached without Paceline's code."""
        return s3_store(self.settings)

    def objects(self, prefix):
        return {each["path"] for batch in obstore.list(self.store(), prefix) for each in batch}


def assert_nothing_is_left(client, workers):
    """After any test: no job is live, no device is held, and no rank is left."""
    for job in client.jobs():
        if job["state"] in ("queued", "running", "stopping"):
            client.cancel(job["id"])
            client.wait(job["id"], 30)
    until(lambda: all(worker["free_devices"] == worker["devices"] for worker in client.workers()), 20)
    until(lambda: not any(map(ranks_of, workers)), 20)
