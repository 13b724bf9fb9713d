import hashlib
import io

import pytest

from paceline.states import Outcome
from paceline_control.releasing import release_due
from paceline_control.scheduler.rounds import place
from paceline_control.sweeps.driver import advance
from tests.api.acting import FILES, Running, stored


class Stage:
    """Plays the service's background work, and a worker with one device."""

    def __init__(self, backend):
        self.backend = backend
        backend.jobs._allow_user_code, backend.jobs._max_queued = True, 1000

    def settle(self):
        services = self.backend
        while release_due(services.database, services.jobs, services.sweeps, list) | advance(
            services.database, services.jobs
        ):
            pass

    def start(self):
        self.settle()
        return Running(self.backend)

    def nothing_starts(self):
        self.settle()
        return not place(self.backend.database)

    def save(self, attempt, files=FILES, step=2):
        """All in one pack, as a worker stores small files."""
        pack, listed = b"".join(files.values()), {}
        key = attempt.plane.write(attempt.ticket, f"step-{step}", 0, io.BytesIO(pack))
        for name, data in files.items():
            place_in_pack = {"key": key, "offset": pack.index(data), "pack": len(pack)}
            listed[name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} | place_in_pack
        attempt.report(stored(step, listed, steps_per_epoch=2))

    def finish(self, files=FILES, outcome=Outcome.FINISHED, attempt=None):
        """Run the next job to its end, and return its id."""
        attempt = attempt or self.start()
        if files:
            self.save(attempt, files)
        attempt.claim.end(outcome, "a bad row", "data")
        self.settle()
        return attempt.ticket.job_id

    def read(self, attempt, field):
        """The input's files, as the attempt's worker gets them."""
        files = attempt.plane.input(attempt.ticket, field).files
        spans = {name: (each["key"], each["offset"], each["offset"] + each["size"]) for name, each in files.items()}
        return {name: attempt.plane.read(attempt.ticket, field, *span) for name, span in spans.items()}


@pytest.fixture
def stage(backend):
    return Stage(backend)
