"""Placement by the estimates of a job's memory."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_control.scheduler.choices import Supply
from paceline_control.scheduler.demand import demand
from paceline_control.scheduler.fit import OnDevices
from paceline_control.scheduler.plan import plan
from paceline_control.scheduler.sizing import sized
from tests.control.scheduler.fleet import GB, job, machine, offer


def gpus(name, devices, gigabytes):
    return machine(name, devices, platform=name, accelerator="cuda", gpu_memory=gigabytes * GB)


def tuning(state, activations, devices=1, fewest=None, sharded=True, **more):
    """In gigabytes. On a CPU it takes the same."""
    counts = range(fewest or devices, devices + 1)
    shares = [(count, state * GB // (count if sharded else 1)) for count in counts]
    table = tuple(OnDevices(count, share, share + activations * GB) for count, share in shares)
    return job("j", devices, fewest=fewest, estimates=(("cuda", table), ("cpu", table)), **more)


def outcome(queued, nodes, busy=(), pools=(), ranks=0):
    """Its devices by node, or else why it waits."""
    queued = sized(queued, nodes, pools, ranks)
    decided = plan([replace(each, free=()) if each.id in busy else each for each in nodes], [], [queued], pools=pools)
    return {name: len(each) for name, each in decided.gangs["j"].items()} if decided.gangs else decided.reasons["j"]


L4, H100 = gpus("l4", 8, 24), gpus("h100", 2, 80)


def test_a_job_takes_the_devices_that_hold_it_and_waits_for_them_while_smaller_ones_are_idle():
    assert outcome(tuning(20, 30), [L4, H100]) == {"h100": 1}
    waiting = "waiting for 1 device with room for its estimated 50 GB to come free"
    assert outcome(tuning(20, 30), [L4, H100], busy=["h100"]) == waiting
    assert outcome(tuning(10, 10), [L4, H100], busy=["h100"]) == {"l4": 1}


def test_if_only_its_longest_rows_would_not_fit_it_tries_the_largest_devices():
    assert outcome(tuning(20, 100), [L4, H100]) == {"h100": 1}
    assert outcome(tuning(20, 100), [L4, machine("cpu", 1, memory=500 * GB, gpu_memory=0)]) == {"l4": 1}


def test_if_its_weights_and_optimizer_fit_nowhere_the_reason_has_the_estimate_and_the_way_out():
    assert outcome(tuning(128, 30), [L4, H100]) == (
        "no worker or pool has the 158 GB that it is estimated to need on each device "
        "(the most is 80 GB, and resources.gpu_memory overrides the estimate)"
    )


def test_on_a_cpu_the_ranks_share_their_workers_memory():
    small, large = (machine(name, 4, memory=size * GB, gpu_memory=0) for name, size in (("small", 16), ("large", 64)))
    assert outcome(tuning(10, 2), [small]) == {"small": 1}
    assert outcome(tuning(10, 2, devices=4, sharded=False), [small, large]) == {"large": 4}
    assert "resources.memory overrides" in outcome(tuning(10, 2, devices=4, sharded=False), [small])


def test_an_elastic_sharded_job_waits_for_the_fewest_devices_that_hold_it():
    elastic = tuning(100, 4, devices=8, fewest=1)
    assert sized(elastic, [L4], []).min_devices == 5
    assert plan([replace(L4, free=(0, 1, 2, 3))], [], [sized(elastic, [L4], [])]).gangs == {}
    assert outcome(elastic, [L4]) == {"l4": 8}


def test_a_job_that_has_trained_stays_on_its_platform_and_does_not_try_fewer_devices_than_fit():
    assert outcome(tuning(20, 30, platform="l4"), [L4, H100], ranks=1) == {"l4": 1}
    elastic = tuning(90, 8, devices=8, fewest=1, platform="l4")
    assert outcome(elastic, [gpus("l4", 4, 24)], ranks=8).startswith(
        "needs 6 devices with room for its estimated 23 GB"
    )
    assert outcome(elastic, [gpus("l4", 4, 24)], ranks=4) == {"l4": 4}


@pytest.mark.parametrize(("platform", "ranks"), [(None, 0), ("l4", 8)])
def test_an_elastic_job_keeps_its_minimum_if_more_devices_would_hardly_help(platform, ranks):
    assert sized(tuning(1, 40, devices=8, fewest=1, platform=platform), [L4], [], ranks).min_devices == 1


@pytest.mark.parametrize(("change", "wanted"), [({}, {"large": 1}), ({"given_up": True}, {}), ({"silent": True}, {})])
def test_a_pool_is_asked_for_devices_that_hold_it_unless_it_has_stopped_working(change, wanted):
    small, large = (
        Supply(name, offer(1, gpu_memory=size * GB), room=2, accelerator="cuda")
        for name, size in (("small", 24), ("large", 80))
    )
    pools = [small, replace(large, **change)]
    assert demand([L4], [], [sized(tuning(20, 30), [L4], pools)], pools).wanted == wanted


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 8), st.sampled_from([16, 24, 80])), min_size=1, max_size=4),
    st.integers(1, 400),
    st.integers(0, 100),
    st.lists(st.integers(1, 8), min_size=2, max_size=2).map(sorted),
    st.booleans(),
)
def test_on_an_idle_fleet_it_starts_if_it_could_fit_and_where_it_does_fit(workers, state, activations, span, sharded):
    nodes = [replace(gpus(str(size), count, size), id=str(at)) for at, (count, size) in enumerate(workers)]
    have = {size: sum(count for count, other in workers if other == size) for _, size in workers}
    options = [(n, size) for size, count in have.items() for n in range(span[0], min(span[1], count) + 1)]

    def holds(devices, size, beside):
        return state * GB // (devices if sharded else 1) + beside * GB <= size * GB

    placed = outcome(tuning(state, activations, span[1], span[0], sharded), nodes)
    assert isinstance(placed, dict) == any(holds(*each, 0) for each in options)
    if isinstance(placed, dict):
        got = sum(placed.values()), workers[int(next(iter(placed)))][1]
        assert holds(*got, activations if any(holds(*each, activations) for each in options) else 0)
