"""How an image gets to a worker, and who gets it."""

import os
import random
import tarfile
import time
from pathlib import Path

import pytest

from paceline import Client
from tests.e2e.commands import await_line, log, paused, run
from tests.e2e.specs import story
from tests.harness.images import ARCHITECTURE, PASSWORD, USER, DockerRegistry, Gate, MadeImage, entry, link, tar
from tests.harness.processes import is_alive, until
from tests.harness.results import succeed, train

OTHER = {"amd64": "arm64", "arm64": "amd64"}[ARCHITECTURE]


def saying(layer, word, **more):
    return MadeImage(layer, variables={"WORD": word}, **more)


def evict(lab):
    """As on another worker."""
    for folder in filter(lambda each: each.is_dir(), lab.home.glob("cache/image-*")):
        folder.rename(lab.home.parent / f"{folder.name}-{random.random()}")


def test_a_job_keeps_its_digest_when_the_tag_moves_and_needs_no_registry_while_it_is_cached(lab, with_sh, tmp_path):
    client = lab.client
    with DockerRegistry(tmp_path / "registry") as registry:
        name, first = registry.push("team/moving:latest", saying(with_sh, "old"))
        spec = {"image": name.removesuffix(":latest"), "command": "echo $WORD; sleep 600"}
        await_line(client, job_id := client.submit(spec)["id"], "old")
        paused(client, job_id)
        second = registry.push("team/moving:latest", saying(with_sh, "new"))[1]
        evict(lab)
        registry.process.kill()
        client.resume(job_id)
        until(lambda: "waits, as its image" in story(client, job_id))
        registry.process.start()
        await_line(client, job_id, "old", count=2)
        paused(client, job_id)
        later = [train(client, {"image": each, "command": "echo $WORD"}) for each in (name, f"{name}@{first}")]
    assert [(log(client, job["id"]), job["image_digest"]) for job in later] == [(["new"], second), (["old"], first)]
    await_line(client, client.resume(job_id)["id"], "old", count=3)
    assert (log(client, job_id), client.job(job_id)["image_digest"]) == (["old"] * 3, first)


def test_the_trials_of_a_sweep_share_one_digest(lab, registry, with_sh):
    name, first = registry.push("team/swept:1", saying(with_sh, "1"))
    go = Path(f"/dev/shm/paceline-test-{os.getpid()}")
    line = f'echo "loss $WORD"; until [ -e {go} ]; do sleep 0.05; done'
    spec = {"image": name, "command": line, "metrics": {"loss": r"loss (\S+)"}, "resources": {"devices": 2}}
    spec |= {"sweep": {"metric": "loss", "search": "grid", "parameters": {"env.N": ["1", "2"]}}}
    sweep_id = lab.client.submit(spec)["id"]
    until(lambda: any(log(lab.client, job["id"]) for job in lab.client.jobs(sweep=sweep_id)))
    registry.push("team/swept:1", saying(with_sh, "2"))
    go.touch()
    try:
        lab.client.wait(sweep_id, 60)
    finally:
        go.unlink()
    assert [(job["image_digest"], job["metrics"]) for job in lab.client.jobs(sweep=sweep_id)] == [
        (first, {"loss": 1})
    ] * 2


def test_a_worker_takes_its_own_architecture_and_refuses_an_image_of_another(lab, registry, with_sh, tmp_path):
    foreign = saying(with_sh, "foreign", architecture=OTHER)
    name, digest = registry.push("team/both:1", foreign, saying(with_sh, "native"))
    job = train(lab.client, {"image": name, "command": "echo $WORD"})
    assert (log(lab.client, job["id"]), job["image_digest"]) == (["native"], digest)
    (file := tmp_path / "foreign.tar").write_bytes(foreign.as_docker_save())
    for image in (registry.push("team/foreign:1", foreign)[0], registry.push("team/list:1", foreign, foreign)[0], file):
        job = run(lab.client, {"image": image, "command": "true"})
        assert (job["error"]["kind"], job["attempt"]) == ("environment", 1), job["error"]
        assert all(word in job["error"]["message"] for word in ("architecture", ARCHITECTURE))


def test_two_jobs_share_one_pull_which_shows_its_progress_and_a_killed_pull_leaves_no_image(lab, registry, with_sh):
    client, noise = lab.client, random.Random(0).randbytes(4_000_000)
    made = MadeImage(tar(entry("noise", noise)), with_sh)
    registry.push("team/large:1", made)

    def downloaded(job_id):
        work = client.job(job_id)["progress"]["preparing"]
        return work and work["done_bytes"] > 1_000_000 and work

    with Gate(registry) as gate:
        spec = {"image": f"{gate.address}/team/large:1", "command": "cat /noise > $PACELINE_OUTPUT/noise"}
        cancelled = client.submit(spec)["id"]
        work = until(lambda: downloaded(cancelled))
        assert (work["activity"], work["field"]) == ("downloading", "image")
        assert work["total_bytes"] == sum(map(len, made.blobs.values())) - len(made.config)
        pulling = [each for each in lab.process.descendants() if is_alive(each) and each.name() == "skopeo"]
        assert client.wait(client.cancel(cancelled)["id"], 30)["state"] == "cancelled"
        assert (len(pulling), any(map(is_alive, pulling))) == (1, False)

        job_id = client.submit(spec)["id"]
        until(lambda: downloaded(job_id))
        lab.process.kill()
        gate.layers_asked = 0
        client = lab.start().client
        jobs = [job_id, client.submit(spec)["id"]]
        until(lambda: gate.layers_asked and any("getting the image already" in story(client, each) for each in jobs))
        attempts = [client.job(each)["attempt"] for each in jobs]
        time.sleep(int(lab.environment["PACELINE_STALL_SECONDS"]) + 1)  # a slow pull is no hang
        gate.opened.set()
        assert [succeed(client, each)["attempt"] for each in jobs] == attempts
        for each in jobs:
            assert client.checkpoints(each)[-1]["files"]["noise"]["size"] == len(noise)
        assert gate.layers_asked == len(made.layers)
    assert not list(lab.home.glob("cache/image-*/draft-*"))


@pytest.mark.parametrize("freed", ["after the pull", "during the pull"])
def test_a_job_that_waits_for_devices_has_its_image_pulled_meanwhile(lab, registry, with_sh, freed):
    client, name = lab.client, f"team/{freed.split()[0]}:1"
    registry.push(name, made := MadeImage(tar(entry("noise", random.Random(freed).randbytes(4_000_000))), with_sh))
    holder = client.submit({"command": "echo holds; sleep 600", "resources": {"devices": 2}})["id"]
    await_line(client, holder, "holds")
    with Gate(registry) as gate:
        job_id = client.submit({"image": f"{gate.address}/{name}", "command": "echo ran"})["id"]
        job = until(lambda: (job := client.job(job_id))["progress"]["preparing"] and job)
        assert (job["state"], job["progress"]["preparing"]["activity"]) == ("queued", "downloading")
        if freed == "during the pull":
            client.cancel(holder)
            until(lambda: "getting the image already" in story(client, job_id))
        gate.opened.set()
        if freed == "after the pull":
            until(lambda: f"The prefetch of {job_id} is over: finished" in lab.process.log.read_text())
            gate.shutdown()  # the attempt needs no registry at all
            client.cancel(holder)
        job = succeed(client, job_id)
        assert (job["attempt"], job["image_digest"], gate.layers_asked) == (1, made.digest, len(made.layers))
    assert (log(client, job_id), story(client, job_id).count(" pulls ")) == (["ran"], 1)


def test_a_private_image_goes_only_to_those_with_a_login_even_when_it_is_cached(
    lab, private_registry, registry, with_sh
):
    made = saying(with_sh, "private")
    name, digest = private_registry.push("team/private:1", made)
    spec = {"image": name, "command": "echo $WORD ${LOGIN-unseen}"}
    ada, bob = (Client(lab.url, lab.client.create_user(each)["token"]) for each in ("ada", "bob"))
    ada.set_secret("LOGIN", f"{USER}:{PASSWORD}\n")
    assert log(ada, train(ada, spec | {"image_secret": "LOGIN"})["id"]) == ["private unseen"]
    train(lab.client, spec)  # the administrator has the worker's login

    bob.set_secret("LOGIN", f"{USER}:a wrong guess")
    bob.set_secret("BARE", PASSWORD)
    tries = {
        "needs `image_secret`": spec,
        "a private one": spec | {"image": f"{name}@{digest}"},
        "and the secret": spec | {"image_secret": "LOGIN"},
        "USER:PASSWORD": spec | {"image_secret": "BARE"},
        "manifest unknown": spec | {"image": f"{registry.address}/team/private@{digest}"},
    }
    for said, each in tries.items():
        job = run(bob, each)
        assert (job["error"]["kind"], said in job["error"]["message"], log(bob, job["id"])) == (
            "environment",
            True,
            [],
        ), job["error"]
    kept = [path for path in lab.home.glob("[cs]*/*/*") if path.is_file()]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in [*kept, lab.process.log])


def test_no_entry_of_an_image_writes_outside_it(lab, with_sh, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("as it was")
    up = "../" * 20 + str(outside).lstrip("/")
    layers = [
        [entry(f"{up}/dots"), link("door", outside), entry("door/through")],
        [link("hard", f"{up}/kept", tarfile.LNKTYPE), entry("hard", b"changed")],
        [link(".singularity.d", outside)],
        [
            link("etc", outside),
            entry(".singularity.d", type=tarfile.DIRTYPE),
            link(".singularity.d/runscript", outside / "kept"),
        ],
    ]
    for number, entries in enumerate(layers):
        (file := tmp_path / f"{number}.tar").write_bytes(MadeImage(with_sh, tar(*entries)).as_docker_save())
        job = run(lab.client, {"image": file, "command": "true"})
        assert job["state"] == "succeeded" or job["error"]["kind"] in ("environment", "user_code"), job["error"]
        assert {path.name: path.is_file() and path.read_text() for path in outside.iterdir()} == {"kept": "as it was"}


@pytest.mark.parametrize("kind", ["recipe", "export", "cut", "bomb"])
def test_a_file_that_is_no_image_or_is_too_large_is_refused_and_leaves_nothing(lab, with_sh, tmp_path, kind):
    content, said = {
        "recipe": lambda: (f"Bootstrap: scratch\n%setup\ntouch {tmp_path}/ran\n".encode(), "docker save"),
        "export": lambda: (with_sh, "docker export"),
        "cut": lambda: (MadeImage(with_sh).as_oci_archive()[:500_000], "cannot be read"),
        "bomb": lambda: (MadeImage(tar(entry("zeros", bytes(201_000_000)))).as_oci_archive(), "PACELINE_CACHE_BYTES"),
    }[kind]()
    (file := tmp_path / "image.tar").write_bytes(content)
    job = run(lab.client, {"image": file, "command": "true"})
    assert (job["error"]["kind"], said in job["error"]["message"]) == ("environment", True), job["error"]
    assert not [*lab.home.glob(f"cache/{job['image_digest'][7:]}*/*/"), *tmp_path.glob("ran")]
