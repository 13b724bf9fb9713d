"""The recipe SFT, DPO, evaluation: submitted once by a client that then exits, with the service killed in each stage.

It exits with 1 if a stage started over or failed, if a model's bytes passed through the client or were stored twice, or
if any stage ends with other bits than in a calm run.
"""

import argparse
import runpy
import selectors
import shutil
import socket
import socketserver
import sys
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

from benchmarks.setting import embedded
from tests.harness.compose import ROOT
from tests.harness.processes import clean_environment, until
from tests.harness.results import succeed, train
from tests.harness.services import paceline

STAGES = {"sft": "model.safetensors", "dpo": "dpo/model.safetensors", "evaluate": "predictions/"}
"""With the start of the names of their results."""
OFTEN = ["jobs.sft.checkpoint.every_steps=4"]
OFTEN += [f"jobs.{name}.checkpoint.every_seconds=0.1" for name in ("dpo", "evaluate")]
MOST_CLIENT_BYTES = 300_000
"""The rows and the code take about 50,000."""


@contextmanager
def counting_relay(url):
    """An address that leads to `url`, and a list of the sizes of all that passes either way."""
    sizes, target = [], urlsplit(url)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((target.hostname, target.port)) as far, selectors.DefaultSelector() as ends:
                ends.register(self.request, selectors.EVENT_READ, far)
                ends.register(far, selectors.EVENT_READ, self.request)
                while block := (ready := ends.select()[0][0]).fileobj.recv(1 << 16):
                    sizes.append(len(block))
                    ready.data.sendall(block)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", sizes
        finally:
            server.shutdown()


def submit(service, folder, overrides):
    """The stages' ids, and the bytes that the client sent and received."""
    with counting_relay(service.url) as (url, sizes):
        environment = clean_environment(
            PACELINE_URL=url, PACELINE_TOKEN=service.token, PACELINE_HOME=folder.parent / "laptop"
        )
        paceline("submit", folder / "jobs.yaml", *(f"--set={each}" for each in overrides), environment=environment)
    newest_first = list(service.client.jobs())
    return {name: next(job["id"] for job in newest_first if job["name"] == name) for name in STAGES}, sum(sizes)


def kill_within(service, job_id):
    def has_saved():
        job = service.client.job(job_id)
        assert not job["finished_at"], (job["name"], job["state"], job["error"], service.client.logs(job_id)[-30:])
        return any(each["step"] for each in service.client.checkpoints(job_id))

    until(has_saved, 1800, pause=0.1)
    service.process.kill()
    service.start()


def results(client, ids):
    files = {name: client.checkpoints(succeed(client, ids[name], 1800)["id"])[-1]["files"] for name in STAGES}
    return {
        name: {file: facts["sha256"] for file, facts in files[name].items() if file.startswith(start)}
        for name, start in STAGES.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as jobs.sft.trainer.network.pretrained=OWNER/NAME")
    parser.add_argument("--skip-calm", action="store_true", help="compare with no calm run, in half the time")
    options, began = parser.parse_args(), time.monotonic()
    with embedded("--devices", 1, "--accelerator", "cpu", PACELINE_ALLOW_USER_CODE=True) as service:
        folder = shutil.copytree(ROOT / "examples/recipes/preferences", service.home.parent / "recipe")
        runpy.run_path(folder / "make_data.py")["write"](folder / "data")
        ids, passed = submit(service, folder, OFTEN + options.overrides)
        for job_id in ids.values():
            kill_within(service, job_id)
        client, shaken = service.client, results(service.client, ids)
        failed = passed > MOST_CLIENT_BYTES or not all(shaken.values())
        for name, job_id in ids.items():
            attempts = [(each["first_step"], each["last_step"], each["outcome"]) for each in client.attempts(job_id)]
            failed |= len(attempts) != 2 or not attempts[1][0]
            size = sum(each["size"] for each in client.checkpoints(job_id)[-1]["files"].values())
            print(f"{name}: attempts, from step to step: {attempts}; its last checkpoint has {size:,} bytes")
        scores, stored = (
            client.job(ids["evaluate"])["metrics"],
            {each["name"]: each["size"] for each in client.datasets()},
        )
        failed |= "test/exact_match" not in scores or len(stored) != 5
        print(f"scores: {scores}\n{passed:,} bytes passed through the client\ndatasets: {stored}")
        print(f"{time.monotonic() - began:.0f} s; results: {shaken}", flush=True)
        with_sft = client.job(ids["evaluate"])["spec"]["predict"] | {"job": ids["sft"], "checkpoint": "best"}
        before = train(client, {"predict": with_sft}, 1800)
        print(f"before DPO: {before['metrics']}", flush=True)
        if not options.skip_calm:
            calm = results(client, submit(service, folder, OFTEN + options.overrides)[0])
            print("the same bits as a calm run:", {name: shaken[name] == calm[name] for name in STAGES})
            failed |= shaken != calm
    return failed


if __name__ == "__main__":
    sys.exit(main())
