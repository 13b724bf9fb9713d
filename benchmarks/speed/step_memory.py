"""A rank's resident memory over 100,000 steps, with a validation every 1,000 and a checkpoint every 5,000."""

import sys
from functools import partial

from benchmarks.setting import embedded, memory
from tests.harness.processes import until
from tests.harness.services import ranks_of

JOB = {
    "trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [32]}},
    "data": {"train": "builtin:digits", "validation_fraction": 0.443},  # leaves 1,000 rows or so
    "batch_size": 1,
    "epochs": 200,
    "checkpoint": {"every_steps": 5000},
}

if __name__ == "__main__":
    with embedded() as service:
        job_id, found = service.client.submit(JOB)["id"], []

        def has_reached(step):
            return service.client.job(job_id)["progress"]["step"] >= step

        for step in (10_000, 50_000, 100_000):
            until(partial(has_reached, step), 1800, pause=1)
            (rank,) = ranks_of(service.process)
            found.append(memory(rank.pid, "VmRSS"))
            print(f"after {step:,} steps: {found[-1]:.1f} MB", flush=True)
    sys.exit(found[-1] > 1.02 * found[0])
