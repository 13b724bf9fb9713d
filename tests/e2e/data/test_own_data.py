"""The user's own data and own code, through the service."""

import csv
import json
import shutil
import subprocess
import sys

import obstore
import onnx
import psutil
import pytest

from paceline.client import ApiError
from tests.e2e.specs import WINE, story
from tests.harness.compose import ROOT
from tests.harness.results import train
from tests.harness.services import paceline
from tests.trainers.data.test_images import FILES, PIXELS, saved
from tests.trainers.data.test_tables import CLEAN
from tests.trainers.jobs import written


def example(name, tmp_path):
    folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
    if (folder / "make_data.py").exists():
        subprocess.run([sys.executable, folder / "make_data.py"], check=True)
    return folder


def test_the_table_example_goes_from_a_csv_to_predictions_in_two_commands(service, tmp_path):
    options = {"environment": service.environment, "cwd": example("table", tmp_path)}
    job = json.loads(paceline("run", "job.yaml", "--out", "model", "--json", **options).stdout)
    paceline("predict", "model", "rentals.csv", "--out", "out.csv", "--keep", "rentals", **options)

    predicted = csv.DictReader((options["cwd"] / "out.csv").read_text().splitlines())
    errors = [abs(float(row["rentals"]) - float(row["prediction"])) for row in predicted]
    assert len(errors) == 1000
    assert sum(errors) / 1000 < 30  # the data's own noise gives 16, and guessing the mean about 100
    assert "Left out: id (an index)." in story(service.client, job["id"])
    contents = service.http.get(f"/v1/datasets/{job['spec']['data']['train']}").json()["contents"]
    assert (contents["rows"], contents["columns"]["day"], contents["left_out"]) == (1000, "date", {"id": "an index"})


@pytest.mark.slow
def test_the_image_example_uploads_its_folder_once_and_learns(client, tmp_path):
    spec = example("images", tmp_path) / "job.yaml"
    job = train(client, spec)
    assert job["metrics"]["val/accuracy"] > 0.9
    assert client.dry_run(spec)["data"]["train"] == job["spec"]["data"]["train"]
    assert client.datasets("shapes")[0]["contents"]["classes"] == {"circle": 200, "square": 200, "triangle": 200}


@pytest.mark.slow
def test_the_custom_trainer_trains_and_is_exported_only_on_trust(service, tmp_path):
    client, folder = service.client, example("custom-trainer", tmp_path)
    assert len((folder / "mixup.py").read_text().splitlines()) < 40
    job_id = train(client, client.dry_run(folder / "job.yaml") | {"epochs": 1})["id"]
    client.download(job_id, tmp_path / "model")
    command = ("export", tmp_path / "model", "--out", tmp_path / "model.onnx")
    assert "--trust-code" in paceline(*command, environment=service.environment, check=False).stderr
    paceline(*command, "--trust-code", environment=service.environment)
    assert (tmp_path / "model.onnx").stat().st_size > 4 * 64 * 128
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["lineage"])["job"] == job_id


def with_network(source, tmp_path):
    return WINE | {
        "code": written({"mine.py": source}, tmp_path),
        "trainer": {"kind": "supervised", "network": "mine:build"},
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_package", "No module named 'no_such_package'. It is not in the job's code"),
        ("def build(shape, outputs):\n    open('absent.txt')", "FileNotFoundError"),
        ("def build(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_an_exception_in_own_code_is_user_code_with_its_traceback(client, tmp_path, source, message):
    job = client.wait(client.submit(with_network(source, tmp_path))["id"], 60)
    assert (job["error"]["kind"], job["attempt"]) == ("user_code", 1)
    assert message in job["error"]["message"]
    assert any('mine.py", line' in each["line"] for each in client.logs(job["id"]))


def test_own_code_prints_to_the_logs_and_sees_only_the_listed_variables(service, tmp_path):
    source = "import os, torch\nprint(*sorted(os.environ))\nbuild = lambda shape, n: torch.nn.Linear(*shape, n)"
    job = train(service.client, with_network(source, tmp_path))
    (seen,) = (each["line"].split() for each in service.client.logs(job["id"]) if "PATH" in each["line"])
    assert {"HF_TOKEN", "UNLISTED"} <= set(psutil.Process(service.process.popen.pid).environ())
    assert "HF_TOKEN" in seen
    assert not [name for name in seen if name.startswith(("UNLISTED", "PACELINE_"))]


def test_a_registered_folder_trains_where_it_lies_and_a_later_change_is_noticed(service, tmp_path):
    many = FILES | {f"2/more-{number}.png": saved(PIXELS[0] + number) for number in range(100)}
    options = {"environment": service.environment}
    dataset = json.loads(paceline("register", written(many, tmp_path), "--name", "lying", "--json", **options).stdout)
    assert (dataset["form"], dataset["file_count"]) == ("images", 112)
    assert "Read 101 training" in story(service.client, train(service.client, WINE | {"data": "lying"})["id"])
    assert [path.name for path in (service.home / "objects" / "datasets" / dataset["id"]).iterdir()] == ["files.json"]

    (folder := tmp_path / "table").mkdir()
    (folder / "t.csv").write_text(CLEAN + "\n\n")
    service.client.register(str(folder), "changing")
    (folder / "t.csv").write_text(CLEAN)
    error = service.client.wait(service.client.submit(WINE | {"data": "changing"})["id"], 60)["error"]
    assert (error["kind"], f"{folder}/t.csv has changed since" in error["message"]) == ("data", True)


def test_a_registered_s3_prefix_trains_and_no_other_prefix_can_be_named(cluster):
    client, root = cluster.client, cluster.settings["PACELINE_STORAGE_URL"]
    obstore.put(cluster.store(), "shared/sales/t.csv", CLEAN.encode())
    assert client.register(f"{root}/shared/sales/", "sales")["columns"][0] == "size"
    train(client, WINE | {"data": "sales"})
    for source in (f"{root}/jobs", f"{root}/shared/../jobs", f"{root}/shared/%2e%2e/jobs", f"{root}/shared-not"):
        with pytest.raises(ApiError, match="PACELINE_DATA_ROOTS"):
            client.register(source, "other")
