"""A job on several workers, of which one takes long to fetch what it needs."""

import time
from contextlib import ExitStack

from paceline.locks import locked
from tests.e2e.specs import WINE
from tests.harness.processes import until
from tests.harness.results import succeed
from tests.harness.services import ranks_of


def test_no_rank_starts_and_so_none_stalls_while_another_worker_still_fetches(cluster):
    client, holds = cluster.client, {name: ExitStack() for name in cluster.workers}
    with ExitStack() as stack:
        for name, hold in holds.items():  # a worker waits for this lock as it would for a download
            stack.enter_context(hold).enter_context(locked(cluster.folder / name / "cache" / "builtin-wine.lock"))
        job_id = client.submit(WINE | {"resources": {"devices": 3}})["id"]
        first, _ = until(lambda: client.attempts(job_id))[0]["workers"]
        holds[first].close()
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            assert not ranks_of(cluster.workers[first])
            time.sleep(0.05)
    assert succeed(client, job_id)["attempt"] == 1
