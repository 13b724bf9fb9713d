"""A prediction job on a GPU keeps its bits through a fault."""

import os
import signal

import numpy as np
import pytest
from pyarrow import parquet

from paceline_trainers import load
from tests.harness.processes import until
from tests.harness.results import succeed, train
from tests.harness.services import Embedded, ranks_of

pytestmark = pytest.mark.gpu
DEVICE, ROWS = "cuda", 200_000


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_job_whose_rank_is_killed_gives_the_bits_of_predict(precision, tmp_path):
    rows = np.random.default_rng(0).normal(size=(ROWS, 4)).astype(np.float32)
    np.savez(known := tmp_path / "known.npz", x=rows[:300], y=(rows[:300, 0] > 0).astype(int))
    np.savez(new := tmp_path / "new.npz", x=rows)
    (tmp_path / "service").mkdir()
    with Embedded(tmp_path / "service", "--devices", 1, "--accelerator", DEVICE) as service:
        client, trainer = service.client, {"kind": "supervised", "network": "mlp"}
        model = train(client, {"trainer": trainer, "data": {"train": known}, "epochs": 1, "batch_size": 32})["id"]
        wanted = {"job": model, "data": new, "precision": precision}
        job_id = client.submit({"predict": wanted, "checkpoint": {"every_seconds": 0.02}})["id"]
        until(lambda: client.checkpoints(job_id), pause=0.005)
        os.kill(ranks_of(service.process)[0].pid, signal.SIGKILL)
        assert succeed(client, job_id)["spec"]["predict"]["precision"] == precision.replace("auto", "fp32")
        assert 0 < client.attempts(job_id)[1]["first_step"] < ROWS
        client.download(model, tmp_path / "model")
        client.download(job_id, tmp_path / "out")
    found = parquet.read_table(tmp_path / "out/predictions")
    for name, column in load(tmp_path / "model", device=DEVICE, precision=precision).report(new).items():
        np.testing.assert_array_equal(found[name].to_numpy(), column)
