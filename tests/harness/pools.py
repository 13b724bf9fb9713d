"""`paceline pool` as users run it, and its process against a service that a test plays."""

from contextlib import ExitStack, suppress

from paceline.client.transport import ApiError
from paceline.plane.pools import PoolInfo, PoolOrders
from paceline_cli.pools.backend import Recipe
from paceline_cli.pools.process import PoolProcess
from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment, until
from tests.harness.services import HOOKS, paceline

TOKEN = "plw_0123456789abcdef"


class Pools(ExitStack):
    """The pools of one test. Its jobs run only on them, as they require their site."""

    def __init__(self, service, folder):
        super().__init__()
        self.client, self.folder, self.name = service.client, folder, folder.name
        self.token = self.client.create_worker_token(self.name)["token"]
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.settings = {"PACELINE_URL": service.url, "PACELINE_WORKER_TOKEN": self.token, "PYTHONPATH": HOOKS}
        self.settings |= {"PACELINE_HOME": folder / "home", "TMPDIR": self.scratch}
        self.callback(self.revoke)

    def revoke(self):
        with suppress(ApiError):
            self.client.revoke_worker_token(self.folder.name)

    def arguments(self, backend, *more):
        usual = ["--name", self.name, "--max-workers=2", "--devices=1", "--idle-seconds=3", "--poll-seconds=0.5"]
        return ["pool", backend, *usual, *more]

    def start(self, backend, *more, **settings):
        return self.run([program("paceline"), *self.arguments(backend, *more)], **settings)

    def run(self, command, **settings):
        log = self.folder / f"pool-{len(list(self.folder.glob('pool-*.log')))}.log"
        process = Process(command, clean_environment(**self.settings | settings), log).start()
        self.callback(lambda: print(log.read_text()))
        self.callback(process.kill)
        process.await_(lambda: "starts up to" in log.read_text())
        return process

    def refusal(self, backend, *more, **settings):
        environment = clean_environment(**self.settings | settings)
        done = paceline(*self.arguments(backend, *more), environment=environment, check=False)
        assert (done.returncode, "Traceback" in done.stderr, self.token in done.stderr) == (1, False, False)
        return done.stderr

    def submit(self, spec, **resources):
        spec = spec | {"resources": spec.get("resources", {}) | {"require": {"site": self.name}} | resources}
        job_id = self.client.submit(spec)["id"]
        self.callback(lambda: self.client.job(job_id)["state"] == "queued" and self.client.cancel(job_id))
        return job_id

    def await_reason(self, job_id, words):
        return until(lambda: words in (reason := self.client.job(job_id)["reason"] or "") and reason, what=words)

    def workers(self):
        return [each for each in self.client.workers() if each["pool"] == self.name]


def recipe(home, pool="gpus", options=()):
    return Recipe(pool, "http://127.0.0.1:1", TOKEN, list(options), home)


class Steered:
    """A pool's process, step by step and on the test's clock. Its service wants `wanted` pilots."""

    def __init__(self, recipe, backend, wanted):
        self.wanted, self.now, self.joined, self.unwanted, self.report = wanted, 0.0, [], [], None
        info = PoolInfo(id="one", name=recipe.pool, backend="any", max_workers=10, devices=1)
        self._process = PoolProcess(info, recipe, backend, self._answer, 10, lambda: self.now)

    def _answer(self, report):
        self.report = report
        return PoolOrders(start=max(0, self.wanted - len(report.pilots or [])), stop=self.unwanted, joined=self.joined)

    def step(self, seconds=10):
        self.now += seconds
        self._process.step()
        return self.report
