"""The Hugging Face example, killed in mid-epoch and undisturbed. It downloads its model."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.setting import embedded
from paceline_trainers import load
from tests.e2e.specs import kill_in_mid_epoch
from tests.harness.compose import ROOT
from tests.harness.results import result_of
from tests.harness.services import HOOKS

SETTINGS = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(HOOKS), os.environ.get("PYTHONPATH")])),
    "PACELINE_ALLOW_USER_CODE": True,
    "PACELINE_RANK_ENV": "HF_*,SSL_CERT_*",
}


def main():
    with tempfile.TemporaryDirectory() as folder, embedded(**SETTINGS) as service:
        example, client = shutil.copytree(ROOT / "examples" / "hugging-face", Path(folder, "example")), service.client
        subprocess.run([sys.executable, example / "make_data.py"], check=True)
        spec = client.dry_run(example / "job.yaml") | {"checkpoint": {"every_steps": 10}}
        killed, undisturbed = kill_in_mid_epoch(client, spec, folder, step=24, seconds=900)
        same = result_of(client, killed["id"]) == result_of(client, undisturbed["id"])
        first_step, steps = client.attempts(killed["id"])[-1]["first_step"], killed["progress"]["total_steps"]
        print(
            f"killed at step 24 of {steps}, it went on from {first_step}:",
            "the same bits" if same else "DIFFERENT BITS",
        )

        client.download(killed["id"], example / "model")
        (example / "new.csv").write_text("text\nyou took my money two times\nwhere is my package\nlogin fails\n")
        predictions = load(example / "model", trust_code=True).predict_dataset(example / "new.csv")
        print(f"validation accuracy {killed['metrics']['val/accuracy']:.3f}; three new tickets go to {predictions}")
        return not same


if __name__ == "__main__":
    sys.exit(main())
