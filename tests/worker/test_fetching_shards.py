"""What workers get of a trainer's checkpoint that is in shards."""

import hashlib
import io
from dataclasses import replace
from types import SimpleNamespace

import pytest

from paceline.formats.checkpoint import Sharding
from paceline.spec import JobChanges
from paceline.states import Outcome
from paceline_worker.attempt.fetching import Fetcher, needed_of
from paceline_worker.status import EndedEarlyError
from tests.api.acting import Running, stored
from tests.control.test_plane import services, submit  # noqa: F401

SHARDING = Sharding(ranks=2, rows=[7])
WEIGHTS = ["shards/model-common.safetensors", *(SHARDING.files_of(rank)[0] for rank in (0, 1))]
STATE = ["state.pt", *(SHARDING.files_of(rank)[1] for rank in (0, 1))]


@pytest.fixture
def job_id(services):  # noqa: F811
    """It has ended, with a checkpoint whose last file was changed in the store."""
    job_id, job, files = submit(services, shard_weights=True, epochs=5), Running(services), {}
    for number, name in enumerate(["manifest.json", *WEIGHTS, *STATE]):
        data = name.encode().ljust(1000)
        key = job.plane.write(job.ticket, "save", number, io.BytesIO(data.upper() if name == STATE[-1] else data))
        files[name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "key": key}
    record = stored(2, files, steps_per_epoch=2)
    record.fields["details"]["sharding"] = SHARDING.model_dump()
    job.report(record)
    job.claim.end(Outcome.FINISHED)
    return job_id


def test_a_warm_start_gets_every_shard_of_the_weights_and_none_of_the_state(services, job_id):  # noqa: F811
    submit(services, warm_start=job_id)
    job = Running(services)
    assert set(job.plane.input(job.ticket, "warm_start").files) == {"manifest.json", *WEIGHTS}


def test_a_worker_needs_room_for_only_its_share_of_the_checkpoint(services, job_id):  # noqa: F811
    assert services.jobs.resume(job_id, JobChanges(epochs=9)).disk_bytes == 7000  # half of it, and of the next one


def test_the_only_worker_to_read_a_damaged_shard_strikes_the_checkpoint_off(services, job_id, tmp_path):  # noqa: F811
    services.jobs.resume(job_id, JobChanges(epochs=9))
    job = Running(services)
    assignment = job.plane.claim(job.ticket)
    first, second = (
        needed_of(*assignment.checkpoints, replace(assignment, nodes=2, ranks=2, first_rank=rank)) for rank in (0, 1)
    )
    fetcher = Fetcher(job.plane, job.ticket, SimpleNamespace(record=job.report), lambda: None)
    assert fetcher.newest_whole([first], tmp_path / "first") == first
    with pytest.raises(EndedEarlyError) as ended:
        fetcher.exactly(second, tmp_path / "second")
    assert ended.value.status.message.endswith(f"{STATE[-1]} fails its SHA-256")
    assert not services.checkpoints.all(job_id)
