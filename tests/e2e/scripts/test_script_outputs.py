"""What a script's checkpoint holds, from the script's own folder to a download."""

import io
import json
import tarfile
from pathlib import Path

import httpx
import pytest

from paceline import Client
from paceline.client import ApiError
from tests.e2e.commands import folder_of, log, output_of, python, run
from tests.e2e.specs import WINE, story
from tests.harness.processes import until
from tests.harness.results import succeed, train


def test_models_saved_beside_the_script_and_above_it_are_stored_put_back_and_downloaded_with_their_links(
    client, tmp_path
):
    source = """
        if attempt == 1:
            for name in ("model.pt", "../checkpoints/last.pt", "scratch.tmp", out / "step-2/model.bin"):
                pathlib.Path(name).parent.mkdir(exist_ok=True)
                pathlib.Path(name).write_text(os.path.basename(name))
            (out / "best.pt").symlink_to(os.path.abspath("model.pt"))
            (out / "latest").symlink_to("step-2")
            with open("model.pt") as file:
                raise KeyError("after saving")
        print(open("model.pt").read(), os.listdir("../checkpoints"), (out / "best.pt").is_symlink())
    """
    code = folder_of({".gitignore": "*.pt", ".pacelineignore": "*.tmp"}, tmp_path)
    job_id = run(client, python(source, code=code))["id"]
    succeed(client, client.resume(job_id)["id"])
    assert log(client, job_id)[-1] == "model.pt ['last.pt'] True"
    assert output_of(client, job_id) == {
        "best.pt": b"model.pt",
        "step-2/model.bin": b"model.bin",
        "workdir/model.pt": b"model.pt",
        "workdir/__parent__/checkpoints/last.pt": b"last.pt",
    }
    for _ in range(2):
        client.download(job_id, tmp_path / "got")
    assert (tmp_path / "got/latest").readlink() == Path("step-2")


def test_a_resume_gets_the_whole_checkpoint_that_an_exception_cut_off(client, tmp_path):
    source = """
        import os, time
        path = os.environ["PACELINE_OUTPUT"] + "/ckpt.txt"
        if os.path.exists(path):
            raise SystemExit(print(open(path).read()))
        open(path, "w").write("WHOLE step 100")
        while not os.path.exists({go!r}):
            time.sleep(0.05)
        with open(path, "w") as file:
            file.write("HAL")
            raise MemoryError
    """
    code = folder_of({"a.py": source.format(go=str(tmp_path / "go"))}, tmp_path)
    job_id = client.submit({"command": "python a.py", "code": code, "checkpoint": {"every_seconds": 0.2}})["id"]
    until(lambda: client.checkpoints(job_id))
    (tmp_path / "go").touch()
    assert client.wait(job_id)["error"]["kind"] == "user_code"
    assert output_of(client, job_id) == {"ckpt.txt": b"WHOLE step 100"}
    succeed(client, client.resume(job_id)["id"])
    assert log(client, job_id)[-1] == "WHOLE step 100"


@pytest.mark.thorough
def test_over_ten_thousand_small_files_are_stored_in_few_objects_and_all_come_back(service, client):
    source = """
        if attempt == 1:
            (out / "samples").mkdir()
            for n in range(10_001):
                (out / f"samples/{n}.txt").write_text(str(n // 10))
            sys.exit(1)
        print(sum(int(path.read_text()) for path in (out / "samples").iterdir()))
        (out / "model.bin").write_text("weights")
    """
    job_id = run(client, python(source), 300)["id"]
    succeed(client, client.resume(job_id)["id"], 300)
    assert log(client, job_id) == [str(sum(n // 10 for n in range(10_001)))]
    assert len(list((service.home / "objects/jobs" / job_id).rglob("data"))) == 2
    address = f"{service.url}/v1/jobs/{job_id}/checkpoints/latest"
    with httpx.Client(headers={"Authorization": f"Bearer {service.token}"}, timeout=120) as http:
        archive = http.get(f"{address}/archive").content
        assert http.get(f"{address}/files/samples/7770.txt", headers={"Range": "bytes=1-"}).content == b"77"
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        found = {member.name: tar.extractfile(member).read() for member in tar}
    assert json.loads(found.pop(".paceline-lineage.json"))["job"] == job_id
    assert found == {f"samples/{n}.txt": b"%d" % (n // 10) for n in range(10_001)} | {"model.bin": b"weights"}


def test_an_offline_wandb_run_is_stored_though_its_files_stay_open(client):
    """The layout is that of W&B's own runs."""
    source = """
        run = pathlib.Path("wandb/offline-run-1-abc")
        (run / "logs").mkdir(parents=True)
        kept_open = [open(run / name, "w", buffering=1) for name in ("run-abc.wandb", "logs/debug.log", "summary.json")]
        os.symlink(run.name, "wandb/latest-run")
        os.symlink(f"{run.name}/logs/debug.log", "wandb/debug.log")
        while True:
            for file in kept_open:
                print("record", file=file)
            time.sleep(0.02)
    """
    job_id = client.submit(python(source, checkpoint={"every_seconds": 0.2}))["id"]
    stored = until(lambda: [each for each in client.checkpoints(job_id) if each["links"]])[-1]
    client.wait(client.cancel(job_id)["id"])
    assert stored["links"] == {"workdir/wandb/latest-run": "offline-run-1-abc"}
    assert "workdir/wandb/offline-run-1-abc/run-abc.wandb" in stored["files"]


@pytest.fixture
def team(service, client, request):
    """The owner of a secret, another member of her project, and the project."""
    name = f"p{abs(hash(request.node.name))}"
    tokens = [client.create_user(f"{name}-{each}")["token"] for each in ("owner", "member")]
    with Client(service.url, tokens[0]) as owner, Client(service.url, tokens[1]) as member:
        owner.create_project(name)
        owner.add_member(name, f"{name}-member")
        owner.set_secret("MY_TOKEN", "tok-12345")
        yield owner, member, name, tokens[1]


def test_only_the_owner_gets_a_file_that_holds_a_secret_even_after_the_secret_is_replaced(service, client, team):
    owner, member, project, token = team
    source = """
        with open(out / "config.json", "a") as file:
            file.write(os.environ["MY_TOKEN"] if attempt == 1 else " and more")
        if attempt == 1:
            (out / "model").write_text("weights")
            (out / ("run-" + os.environ["MY_TOKEN"])).write_text("named so")
        sys.exit(2 - attempt)
    """
    job_id = run(owner, python(source, secrets=["MY_TOKEN"], project=project))["id"]
    owner.set_secret("MY_TOKEN", "another")
    succeed(owner, owner.resume(job_id)["id"])
    assert output_of(owner, job_id)["config.json"] == b"tok-12345 and more"
    assert "config.json holds the secret MY_TOKEN" in story(owner, job_id)
    with httpx.Client(base_url=f"{service.url}/v1/jobs/{job_id}", headers={"Authorization": f"Bearer {token}"}) as http:
        for each in member.checkpoints(job_id):
            assert each["withheld"] == ["***", "config.json"]
            assert (
                output_of(member, job_id, each["id"]) == output_of(client, job_id, each["id"]) == {"model": b"weights"}
            )
            assert http.get(f"/checkpoints/{each['id']}/files/config.json").status_code == 403
            for route in ("", "/archive", "/files/run"):
                assert b"tok-12345" not in http.get(f"/checkpoints/{each['id']}{route}").content


@pytest.mark.slow
def test_nobody_else_starts_from_or_predicts_with_a_model_that_holds_a_secret(team, tmp_path):
    owner, member, project, _ = team
    source = """
        import os, torch
        def build(shape, outputs):
            network = torch.nn.Linear(shape[0], outputs)
            network.register_buffer("token", torch.tensor(list(os.environ["MY_TOKEN"].encode()), dtype=torch.uint8))
            return network
    """
    spec = WINE | {"trainer": {"kind": "supervised", "network": "net:build"}, "epochs": 1, "compile": False}
    spec |= {"code": folder_of({"net.py": source}, tmp_path), "secrets": ["MY_TOKEN"], "project": project}
    job_id = train(owner, spec)["id"]
    (tmp_path / "new.csv").write_text("a\n1\n")
    for using in (
        WINE | {"warm_start": {"job": job_id}},
        {"predict": {"job": job_id, "data": tmp_path / "new.csv", "trust_code": True}},
    ):
        with pytest.raises(ApiError, match=r"model\.safetensors may hold one of the secrets"):
            member.submit(using)
    assert owner.dry_run(WINE | {"warm_start": {"job": job_id}})
