"""Each kind of own code in a network of its own, on a service whose machine is a `Site`'s; and the users' caches."""

import pytest

from paceline import Client
from tests.e2e.commands import folder_of, log, points, run
from tests.harness.compose import program
from tests.harness.network import OUTSIDE, OWN, PROBE, STUB, Site, asking
from tests.harness.results import train
from tests.harness.services import Embedded
from tests.trainers.streaming.shards import SMALL, columns, sharded

LOOKING = f"""{PROBE}

def look():
    found = [each for each in ("127.0.0.1", {OWN!r}, "@mock", {OUTSIDE!r}) if reaches(each)]
    print("reaches %s\\n" % found, end="", flush=True)  # in one write, as the ranks share a pipe

def build(shape, outputs):
    import torch
    look()
    return torch.nn.Linear(shape[0], outputs)

if __name__ == "__main__":
    import torch, torch.distributed as dist
    from paceline import job
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1.0))
    look()
    job.report(dict(total=total), 1)
    dist.destroy_process_group()
"""
ONLY_OUTSIDE = f"reaches {[OUTSIDE]}"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The operator has named an interface for ranks, which their own network does not have."""
    program("bwrap")
    settings = {"PACELINE_ALLOW_USER_CODE": "sandboxed", "GLOO_SOCKET_IFNAME": "cable", "UV_OFFLINE": 1}
    settings |= {"PACELINE_DATA_ROOTS": tmp_path_factory.getbasetemp()}
    service = Embedded(folder := tmp_path_factory.mktemp("site"), "--devices", 2, "--accelerator", "cpu", **settings)
    service.process.command[:0] = asking(STUB, folder)
    with Site() as site, site.machine(), service:
        yield service


def test_ranks_under_torchrun_meet_and_report_but_reach_only_what_is_outside(service, tmp_path):
    code = folder_of({"looking.py": LOOKING}, tmp_path)
    job = train(service.client, {"command": "torchrun looking.py", "code": code, "resources": {"devices": 2}})
    assert log(service.client, job["id"]).count(ONLY_OUTSIDE) == 2
    assert points(service.client, job["id"]) == [(1, {"total": 3.0})]


def test_an_own_trainer_streams_on_two_ranks_and_reaches_only_what_is_outside(service, tmp_path):
    client, code = service.client, folder_of({"looking.py": LOOKING}, tmp_path)
    data = {"train": client.register(sharded(tmp_path, columns(600), 3), "rows")["id"], "stream": True}
    spec = SMALL | {"trainer": {"kind": "supervised", "network": "looking:build"}, "code": code / "looking.py"}
    job = train(client, spec | {"data": data, "epochs": 1, "batch_size": 60, "resources": {"devices": 2}})
    assert {line for line in log(client, job["id"]) if line.startswith("reaches")} == {ONLY_OUTSIDE}
    assert (job["attempt"], job["ranks"]) == (1, 2)


def test_the_building_of_a_package_reaches_only_what_is_outside(service, tmp_path):
    build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    backend = "import looking; looking.look(); raise SystemExit(1)"
    code = folder_of({"p/looking.py": LOOKING, "p/backend.py": backend, "p/pyproject.toml": build}, tmp_path)
    error = run(service.client, {"command": "true", "code": code, "packages": ["./p"]})["error"]
    assert ONLY_OUTSIDE in error["message"]


def test_what_a_job_downloads_is_there_for_its_owners_later_jobs_alone(service):
    line = """
        for home in $HF_HOME $TORCH_HOME; do mkdir -p $home; echo $PACELINE_JOB >> $home/model; done
        cat $HF_HOME/../../downloads-*/*/model
    """
    client = service.client
    with Client(service.url, client.create_user("neighbour")["token"]) as other:
        first, theirs, second = (train(each, {"command": line})["id"] for each in (client, other, client))
    assert (log(client, theirs), log(client, second)) == ([theirs] * 2, [first, second] * 2)
    assert len(list(service.home.glob("cache/downloads-*/*/model"))) == 4
