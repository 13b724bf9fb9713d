"""A job stays on its platform while that exists, and one attempt never spans two."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.plane.interface import WorkerInfo
from paceline.states import Outcome
from paceline_control.scheduler.plan import plan
from paceline_control.scheduler.platforms import RETURN_SECONDS
from paceline_control.store.models import Job, Worker
from tests.control.scheduler.test_plan import node, running, waiting
from tests.control.test_store import World, checkpoint


@pytest.fixture
def world(database_url):
    yield (world := World(database_url))
    world.database.engine.dispose()


def stored(world, job_id):
    with world.database.read() as session:
        return session.query(Job).filter_by(id=job_id).one()


@pytest.fixture
def begun(world):
    """A job with a checkpoint from the worker `a`, which has handed it back and is leaving. `b` is idle, and unlike."""
    offer = world.worker("a", platform="one CPU")
    job_id = world.submit()
    (claim,) = world.start()
    claim.write(1, [checkpoint(claim, 5)])
    other = world.worker("b", platform="another")
    world.workers.renew(offer, draining=True)
    claim.end(Outcome.STOPPED)
    return job_id, offer, other


def test_a_job_waits_for_its_busy_platform_and_lets_others_use_the_rest():
    nodes = [node("same", 1, free=0), node("other", 1, platform="q")]
    decided = plan(nodes, [running("busy", 1)], [waiting("begun", 1, at=1, platform="p"), waiting("new", 1, at=2)])
    assert decided.gangs == {"new": {"other": (0,)}}
    assert decided.reasons == {
        "begun": "waiting for 1 device to come free, as only its own platform, p, keeps its bits"
    }


def test_it_preempts_only_on_its_own_platform():
    nodes = [node("other", 1, free=0, platform="q"), node("same", 1, free=0)]
    holders = [replace(running("there", 1, priority=-2), platform="q"), replace(running("here", 1), platform="p")]
    assert plan(nodes, holders, [waiting("j", 1, priority=1, platform="p")]).preempted_for == {"here": "j"}


def test_it_does_not_wait_for_a_platform_that_is_too_small():
    nodes = [node("same", 1), node("other", 2, platform="q")]
    assert plan(nodes, [], [waiting("j", 2, platform="p")]).gangs == {"j": {"other": (0, 1)}}


def test_a_job_that_fits_only_across_platforms_says_so():
    decided = plan([node("a", 2), node("b", 2, platform="q")], [], [waiting("j", 3)])
    assert decided.reasons == {"j": "needs 3 devices of one platform; the cluster has 2"}


@given(
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from("pqr")), min_size=1, max_size=5),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3), st.sampled_from([None, *"pqrs"])), max_size=6),
)
def test_no_gang_spans_platforms_or_leaves_one_that_could_hold_it(machines, asked):
    nodes = [node(str(number), size, platform=platform) for number, (size, platform) in enumerate(machines)]
    queue = [
        replace(waiting(str(number), fewest + more, platform=platform), min_devices=fewest if more else None)
        for number, (fewest, more, platform) in enumerate(asked)
    ]
    for job_id, gang in plan(nodes, [], queue).gangs.items():
        (used,) = {machines[int(name)][1] for name in gang}
        fewest, _, own = asked[int(job_id)]
        assert used == own or sum(size for size, platform in machines if platform == own) < fewest


def test_it_waits_out_a_restart_of_its_worker_and_stays_exact(world, begun):
    job_id, offer, _ = begun
    assert not world.start()
    world.workers.retire(offer.id)
    assert not world.start()
    assert stored(world, job_id).reason.startswith("waiting for a worker to come back, as only its own platform, one")
    world.workers.register(replace(offer, id="again"))
    world.start()
    assert (stored(world, job_id).workers, stored(world, job_id).exact) == (["a"], True)


@pytest.mark.parametrize("fate", ["left", "vanished", "drained", "upgraded"])
def test_once_its_platform_is_gone_it_goes_on_and_is_no_longer_exact(world, begun, fate):
    job_id, offer, other = begun
    if fate == "drained":
        world.workers.set_draining("a", True)
    elif fate == "upgraded":
        world.workers.register(replace(offer, id="again", platform="another"))
    else:
        world.workers.retire(offer.id) if fate == "left" else world.age(offer.lease_seconds)
        world.age(RETURN_SECONDS)
        world.workers.renew(other, draining=False)
    assert world.start()
    job = stored(world, job_id)
    assert (job.exact, [each["kind"] for each in job.warnings]) == (False, ["platform_changed"])
    assert world.events(job_id)[-1] == (
        "The job began on one CPU, and now uses another: its bits may differ. It is no longer exact."
    )


def test_a_job_with_no_checkpoint_moves_at_once_and_is_exact(world):
    offer, job_id = world.worker("a", platform="one CPU"), world.submit()
    (claim,) = world.start()
    world.worker("b", platform="another")
    world.workers.renew(offer, draining=True)
    claim.end(Outcome.STOPPED)
    world.start()
    assert (stored(world, job_id).platform, stored(world, job_id).exact) == ("another", True)


def test_a_worker_with_unlike_gpus_gives_each_job_alike_ones(world):
    world.workers.register(WorkerInfo("id", "mixed", "cuda", 3, "A100 + T4", 1, 60))
    with world.database.write() as session:
        session.get_one(Worker, "id").device_platforms = ["A100", "T4", "A100"]
    too_large, pair, single = (world.submit(devices) for devices in (3, 2, 1))
    world.start()
    assert {each.job_id: each.devices for each in world.workers.listed()[0].allocations} == {pair: [0, 2], single: [1]}
    assert [stored(world, each).platform for each in (too_large, pair, single)] == [None, "A100", "T4"]
