"""What a command finds in its image."""

import gzip
import json
import lzma
import os
import subprocess
from functools import partial

import pytest

from tests.e2e.commands import await_line, folder_of, log, output_of, paused, points, run
from tests.harness import images
from tests.harness.images import MadeImage, digest_of, entry, tar
from tests.harness.processes import clean_environment
from tests.harness.results import succeed, train
from tests.harness.services import Embedded, paceline

AWKWARD = "a $b `c` \"d\" 'e' \\ é"


def test_a_job_runs_in_an_image_with_no_python_and_no_bash_and_has_its_code_inputs_and_secrets(
    lab, registry, with_sh, tmp_path
):
    variables = {"ITS_OWN": AWKWARD, "CHANGED": "image", "PATH": "/opt/tools:/bin", "odd.name": "1", "UID": "5"}
    tool = entry("opt/tools/greet", b'#!/bin/sh\necho "$1 from the image"')
    name, digest = registry.push("team/plain:1", MadeImage(with_sh, tar(tool), variables=variables))
    lab.client.set_secret("KEY", key := f"{AWKWARD}\r\nsecond line")
    line = """
        greet "$(cat note)"; cat data/rows $PACELINE_INPUT_D/rows; echo "loss 0.5"
        if command -v python || command -v bash || touch data/new 2> /dev/null; then exit 1; fi
        printf '%s|' "$ITS_OWN" "$CHANGED" > $PACELINE_OUTPUT/variables
        [ "$KEY" = "$(cat key)" ] && echo "has the key"
        echo installed > /opt/tools/new; echo passing > /tmp/a
        echo shared > /dev/shm/$PACELINE_JOB; rm /dev/shm/$PACELINE_JOB
    """
    spec = {"image": name, "command": line, "code": folder_of({"note": "hello", "key": key.encode()}, tmp_path)}
    spec |= {"inputs": {"d": {"dataset": folder_of({"rows": "1 2\n"}, tmp_path), "at": "data"}}, "secrets": ["KEY"]}
    job = train(lab.client, spec | {"env": {"CHANGED": "spec"}, "metrics": {"loss": r"loss (\S+)"}})

    assert log(lab.client, job["id"]) == ["hello from the image", "1 2", "1 2", "loss 0.5", "has the key"]
    assert output_of(lab.client, job["id"]) == {"variables": f"{AWKWARD}|spec|".encode()}
    assert (job["image_digest"], points(lab.client, job["id"])[0][1]) == (digest, {"loss": 0.5})
    assert log(lab.client, train(lab.client, {"image": name, "command": "ls /opt/tools"})["id"]) == ["greet"]
    shown = paceline("status", job["id"], environment=lab.environment | {"COLUMNS": "200"}).stdout
    assert (name in shown, digest in shown) == (True, True)


@pytest.mark.parametrize(
    ("command", "said"),
    [("ls /missing; echo after", "exited with status 2"), (["python", "a.py"], "python"), ("kill -SEGV $$", "Segm")],
)
def test_a_command_that_fails_in_an_image_fails_its_job(lab, registry, with_sh, command, said):
    error = run(lab.client, {"image": registry.push("tools/sh:1", MadeImage(with_sh))[0], "command": command})["error"]
    assert (error["kind"], said in error["message"], "after" in error["message"]) == ("user_code", True, False), error


def test_an_image_with_no_shell_runs_words_and_refuses_a_shells_line(lab, registry):
    spec = {"image": registry.push("tools/bare:1", MadeImage(images.system()))[0]}
    job = train(lab.client, spec | {"command": "touch $PACELINE_OUTPUT/made"})
    assert output_of(lab.client, job["id"]) == {"made": b""}
    error = run(lab.client, spec | {"command": "ls | cat"})["error"]
    assert (error["kind"], "has no shell" in error["message"]) == ("environment", True)


def test_a_program_below_a_shell_has_time_to_save_and_the_job_goes_on_from_that(lab, with_bash):
    line = """
        if [[ $PACELINE_RESUMED ]]; then cat $PACELINE_OUTPUT/a; exit; fi
        (trap 'sleep 0.3; echo saved | tee $PACELINE_OUTPUT/a > /dev/null; exit' TERM; echo ready; sleep 600 & wait)
        echo after
    """
    job_id = lab.client.submit({"image": with_bash, "command": line})["id"]
    await_line(lab.client, job_id, "ready")
    paused(lab.client, job_id)
    succeed(lab.client, lab.client.resume(job_id)["id"])
    assert log(lab.client, job_id) == ["ready", "saved"]


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ("a=1234567890; for _ in {1..25}; do a=$a$a; done", "memory"),
        ("for n in {1..40}; do cat /bin/bash > /bin/copy-$n; done", "disk"),
        ("for n in {1..40}; do cat /bin/bash > /tmp/copy-$n; done", "disk"),
    ],
)
def test_a_job_in_an_image_is_held_to_its_limits(lab, with_bash, line, field):
    resources = {"memory": "250MB", "disk": "20MB"}
    error = run(lab.client, {"image": with_bash, "command": f"{line}; sleep 60", "resources": resources})["error"]
    assert f"resources.{field}" in error["message"]


@pytest.mark.parametrize("form", ["saved.tar", "saved.tar.gz", "oci.tar.xz", "made.sif"])
def test_a_local_image_is_uploaded_once_and_is_an_input_of_its_job(lab, with_sh, tmp_path, form):
    made = MadeImage(with_sh, variables={"FORM": form})
    (code := tmp_path / "code").mkdir()
    (file := code / form).write_bytes(made.as_oci_archive() if form.startswith("oci") else made.as_docker_save())
    if compress := {".gz": gzip.compress, ".xz": partial(lzma.compress, preset=0)}.get(file.suffix):
        file.write_bytes(compress(file.read_bytes()))
    if form.endswith(".sif"):
        words = ["apptainer", "build", "--disable-cache", file, f"docker-archive:{file.rename(tmp_path / 'saved')}"]
        subprocess.run(words, env={"PATH": images.PATH, "APPTAINER_CONFIGDIR": tmp_path}, check=True)
    (code / "job.yaml").write_text(json.dumps({"image": form, "code": ".", "command": "echo $FORM *; sleep 600"}))
    first, second = (lab.client.submit(code / "job.yaml") for _ in range(2))

    assert [await_line(lab.client, each["id"], form) for each in (first, second)] == [f"{form} job.yaml"] * 2
    assert lab.client.job(first["id"])["image_digest"] == digest_of(file.read_bytes())
    assert first["spec"]["image"] == second["spec"]["image"]
    assert "uses this dataset" in lab.http.delete(f"/v1/datasets/{first['spec']['image']}").text


@pytest.mark.slow
def test_run_takes_an_image_on_the_command_line_and_needs_no_service(with_bash, tmp_path):
    environment = clean_environment(PATH=images.PATH, PACELINE_HOME=tmp_path / "my home", TOOL=os.devnull, COLOUR="red")
    line = 'echo $COLOUR ${TOOL-none} $(ls /) > "$PACELINE_OUTPUT/seen"'
    words = ["run", "--image", f"docker://{with_bash}", "--out", tmp_path / "out", "--", line]
    paceline(*words, environment=environment, cwd=folder_of({"a": ""}, tmp_path))
    colour, tool, *top = (tmp_path / "out/seen").read_text().split()
    assert (colour, tool, "boot" in top, "bin" in top) == ("red", "none", False, True)


@pytest.mark.gpu
def test_an_image_gets_the_driver_and_only_its_jobs_gpu(tmp_path):
    images.require_tools()
    file = tmp_path / "image.tar"
    line = "nvidia-smi --list-gpus; ls /.singularity.d/libs/libcuda.so.1; echo visible $CUDA_VISIBLE_DEVICES"
    libc = [
        f"/lib/{os.uname().machine}-linux-gnu/lib{name}" for name in ("pthread.so.0", "m.so.6", "dl.so.2", "rt.so.1")
    ]
    file.write_bytes(MadeImage(images.system("sh"), tar(files=dict(zip(libc, libc, strict=True)))).as_docker_save())
    with Embedded(tmp_path, "--devices", 1, PACELINE_ALLOW_USER_CODE=True, PATH=images.PATH) as service:
        listed, *_, library, visible = log(
            service.client, train(service.client, {"image": file, "command": line})["id"]
        )
    assert (listed.startswith("GPU 0"), library.endswith("libcuda.so.1")) == (True, True)
    assert len(visible.split()[1].split(",")) == 1
