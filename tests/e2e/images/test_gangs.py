"""A distributed script in an image with torch, on two workers that have only tokens."""

import pytest

from tests.e2e.commands import folder_of, log, output_of
from tests.harness import images
from tests.harness.images import MadeImage
from tests.harness.results import succeed
from tests.harness.services import Embedded, joined, token_worker

SCRIPT = """
import os, pathlib, sys, time
import torch, torch.distributed as dist
from paceline import job

def train(first, last, state=None, after=lambda step, state: None):
    torch.manual_seed(0)
    network = torch.nn.Linear(4, 1)
    if state:
        network.load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(network)
    for step in range(first, last + 1):
        rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))
        model.zero_grad()
        (model(rows) - rows.sum(1, keepdim=True)).square().mean().backward()
        for each in model.parameters():
            each.data -= 0.05 * each.grad
        after(step, network.state_dict())
    return network.weight.tolist()

def after(step, state):
    job.report({"weight": state["weight"].sum().item()}, step=step)
    if step == 10:
        if rank == 0:
            torch.save(state, saved)
        job.save(step)
    if step == 15 and not is_resumed:
        print("holds")
        time.sleep(600)

dist.init_process_group("gloo")
rank, saved = dist.get_rank(), pathlib.Path(os.environ["PACELINE_OUTPUT"], "model.pt")
is_resumed = saved.exists()
print("rank", rank, "of", dist.get_world_size(), torch.__file__, "resumes" if is_resumed else "begins")
weights = train(11, 20, torch.load(saved), after) if is_resumed else train(1, 20, after=after)
print("same", weights == train(1, 20))
dist.destroy_process_group()
"""


@pytest.mark.thorough
def test_a_ddp_script_in_an_image_spans_two_workers_and_resumes_in_the_same_image_after_a_kill(registry, tmp_path):
    layers = images.system("sh"), images.python_with_torch()
    name, digest = registry.push("team/torch:1", MadeImage(*layers, variables=images.TORCH_VARIABLES, compress=False))
    settings = {"PACELINE_ALLOW_USER_CODE": True, "PACELINE_LEASE_SECONDS": 6}
    workers = {}
    with Embedded(tmp_path, "--devices", 1, "--accelerator", "cpu", PATH="/usr/bin:/bin", **settings) as service:
        client = service.client
        spec = {"image": name, "command": "torchrun train.py", "code": folder_of({"train.py": SCRIPT}, tmp_path)}
        job_id = client.submit(spec | {"resources": {"devices": 2, "require": {"site": "lab"}}})["id"]
        token = client.create_worker_token("lab")["token"]
        try:
            for each in ("east", "west"):
                workers[each] = token_worker(
                    service.url, token, tmp_path, each, "--label", "site=lab", PATH=images.PATH
                )
            for each, worker in workers.items():
                assert joined(client, worker, each)["runs_images"]
            workers["east"].await_(lambda: log(client, job_id).count("holds") == 2 and client.checkpoints(job_id), 300)
            registry.push("team/torch:1", MadeImage(layers[0]))
            workers["west"].kill()
            workers["west"].start()
            job = succeed(client, job_id, 200)
        finally:
            for worker in workers.values():
                worker.kill()
        assert (job["attempt"], sorted(job["workers"]), job["image_digest"]) == (2, ["east", "west"], digest)
        said = [line for line in log(client, job_id) if line.startswith(("rank", "same"))]
        inside = "of 2 /opt/packages/torch/__init__.py"
        assert (
            sorted(said)
            == [f"rank {n} {inside} {how}" for n in (0, 1) for how in ("begins", "resumes")] + ["same True"] * 2
        )
        assert [each["step"] for each in client.metrics(job_id)] == list(range(1, 21))
        assert list(output_of(client, job_id)) == ["model.pt"]
