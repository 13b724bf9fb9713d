"""How many workers pools are asked for."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_control.scheduler.choices import Supply
from paceline_control.scheduler.demand import demand
from paceline_control.scheduler.plan import Account, plan
from paceline_control.scheduler.zones import Node
from tests.control.scheduler.fleet import GB, MACHINES, OFFERED, Simulation, job, machine, offer, queues


def pool(name="a", devices=2, room=4, offered=None, **more):
    return Supply(name, offer(devices, **offered or {}), room, **{"accelerator": "cpu", "platform": "p"} | more)


def wanted(queue, pools, nodes=(), **more):
    return dict(demand(nodes, [], queue, pools, **more).wanted)


@pytest.mark.parametrize(
    ("queue", "workers"),
    [
        ([], 0),
        ([job(name, 1) for name in "xyz"], 2),
        ([job(str(number), 1) for number in range(100)], 4),
        ([job("gang", 5)], 3),
        ([job("gang", 9)], 0),
        ([job("gang", 3, max_workers=1)], 0),
        ([job("gang", 6), job("second", 6, at=1), job("small", 1, at=2)], 4),
        ([job("elastic", 6, fewest=1)], 3),
        ([job("elastic", 64, fewest=1)], 4),
        ([job("elastic", 64, fewest=1, max_workers=2)], 2),
        ([job(name, 1, memory=5 * GB) for name in "xy"], 2),
        ([job(name, 0) for name in "xyz"], 1),
        ([job("picky", 1, require={"disk": "ssd"})], 0),
        ([job("gpu", 1, accelerator="cuda")], 0),
    ],
)
def test_a_pool_of_up_to_four_workers_of_two_devices_is_asked_for_what_the_queue_can_use(queue, workers):
    assert wanted(queue, [pool()]).get("a", 0) == workers


def test_no_worker_is_started_for_a_job_that_its_owners_limits_or_the_token_keep_out():
    queue = [job(str(number), 2, owner="ada") for number in range(4)]
    assert wanted(queue, [pool()], owners={"ada": Account(max_devices=4)}) == {"a": 2}
    assert wanted(queue, [pool()], owners={"ada": Account(barred="disabled")}) == {}
    assert wanted([job("elastic", 8, fewest=1, owner="ada")], [pool()], owners={"ada": Account(max_devices=3)}) == {
        "a": 2
    }
    assert wanted(queue, [pool(offered={"projects": ["x"]})]) == {}


def test_one_job_gets_one_pool_and_stays_with_the_one_that_has_a_pilot_coming():
    assert wanted([job("j", 2)], [pool("a"), pool("b")]) == {"a": 1}
    assert wanted([job("j", 2)], [pool("a"), pool("b", coming=1)]) == {"b": 1}
    assert wanted([job("j", 2), job("k", 2)], [pool("a", room=1), pool("b")]) == {"a": 1, "b": 1}


def test_a_failing_pool_is_asked_last_and_a_silent_one_never():
    failing, silent = pool("a", coming=1, fault="No module named torch"), pool("b", silent=True)
    assert wanted([job("j", 1)], [failing, silent, pool("c")]) == {"c": 1}
    found = demand([], [], [job("j", 1)], [failing, silent])
    assert found.wanted == {"a": 1}
    assert found.reasons["j"].endswith('the pool "a", which cannot start a worker: No module named torch')
    assert wanted([job("j", 1)], [silent]) == {}
    assert "which has stopped reporting" in plan([], [], [job("j", 1)], pools=[silent]).reasons["j"]


def test_a_job_that_has_begun_waits_for_the_pool_of_its_platform_unless_that_is_hopeless():
    begun, other = [job("j", 1, platform="p")], [machine("idle", 1, platform="q")]
    pools = [pool("a", platform="q"), pool("b"), pool("new", platform=None)]
    assert not plan(other, [], begun, pools=pools).gangs
    assert wanted(begun, pools, other) == {"b": 1}
    assert not plan(other, [], begun, pools=[pool(fault="full")]).gangs
    assert plan(other, [], begun, pools=[pool(fault="full", given_up=True)]).gangs
    assert wanted(begun, pools[:1], away={"p": 1}) == {}
    assert wanted(begun, pools[:1]) == {"a": 1}


def test_one_worker_is_started_to_learn_what_a_pool_has_not_said():
    unknown = pool(platform=None, offered={"memory": None})
    queue = [job(str(number), 2, memory=GB) for number in range(3)]
    assert wanted(queue, [unknown, replace(unknown, name="b")]) == {"a": 1}
    assert wanted(queue, [unknown, pool("b")]) == {"b": 3}


def test_the_first_worker_of_a_gang_is_kept_for_the_second_but_not_for_ever():
    nodes = [machine("first", 2, site="a"), machine("elsewhere", 2, site="b")]
    slow = pool(room=1, coming=1, offered={"site": "a"})
    found = demand(nodes, [], [job("gang", 4)], [slow])
    assert (found.wanted, found.awaited) == ({"a": 1}, {"first"})
    assert not demand(nodes, [], [job("gang", 5)], [slow]).awaited
    assert not demand(nodes, [], [job("gang", 4)], [replace(slow, fault="full", given_up=True)]).awaited


def test_an_urgent_gang_gets_the_worker_that_it_lacks_beside_the_one_that_it_can_clear():
    simulation = Simulation([machine("first", 2)])
    simulation.submit(job("humble", 2))
    simulation.settle()
    simulation.submit(job("equal", 4))
    assert not demand(*simulation.state(), [pool(room=1)]).wanted
    simulation.submit(job("urgent", 4, priority=1))
    assert demand(*simulation.state(), [pool(room=1)]).wanted == {"a": 1}


def test_a_running_elastic_job_gets_more_workers_of_its_own_platform_and_site():
    simulation = Simulation([machine("first", 2)])
    simulation.submit(job("elastic", 6, fewest=1))
    simulation.settle()
    pools = [pool("a", platform="q"), pool("b", offered={"site": "far"}), pool("c")]
    assert demand(*simulation.state(), pools).wanted == {"c": 2}


def test_an_elastic_job_that_can_grow_at_another_site_moves_there_and_no_worker_is_started():
    simulation = Simulation([machine("small", 1)])
    simulation.submit(job("elastic", 2, fewest=1))
    simulation.settle()
    simulation.nodes.append(machine("large", 2, site="far"))
    assert not demand(*simulation.state(), [pool()]).wanted
    simulation.settle()
    assert simulation.gangs == {"elastic": {"large": (0, 1)}}


def test_elastic_jobs_that_start_together_take_the_sites_where_each_can_have_all_that_it_wants():
    simulation = Simulation(
        [machine("a", 3, site="near"), machine("b", 1, site="near"), machine("c", 3), machine("d", 3)]
    )
    simulation.submit(job("first", 3, fewest=2))
    simulation.submit(job("urgent", 3, fewest=1, priority=1))
    assert [simulation.step(), simulation.step()] == [True, False]
    assert [sum(map(len, gang.values())) for gang in simulation.gangs.values()] == [3, 3]


POOLS = st.lists(st.tuples(OFFERED, st.sampled_from("pq"), st.integers(0, 4)), min_size=1, max_size=3).map(
    lambda drawn: [
        Supply(f"pool{number}", offer(**offered), room, accelerator="cpu", platform=platform)
        for number, (offered, platform, room) in enumerate(drawn)
    ]
)


def workers_from(supply, count, first=0):
    size = supply.offer.devices
    names = (f"{supply.name}-{number}" for number in range(first, first + count))
    return [Node(name, "cpu", supply.platform, size, tuple(range(size)), supply.offer) for name in names]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(MACHINES, queues(), POOLS)
def test_pools_stay_within_their_limits_and_pending_pilots_count_as_capacity(nodes, queue, pools):
    first = wanted(queue, pools, nodes)
    assert all(first.get(each.name, 0) <= each.room for each in pools)
    assert wanted(queue, [replace(each, coming=first.get(each.name, 0)) for each in pools], nodes) == first


@settings(max_examples=300, deadline=None, derandomize=True)
@given(MACHINES, queues(), POOLS)
def test_pools_grow_until_no_job_waits_that_one_could_start_and_only_for_jobs_that_then_run(nodes, queue, pools):
    simulation = Simulation(list(nodes), pools=pools)
    for each in queue:
        simulation.submit(each)
    simulation.settle()
    while asked := demand(*simulation.state(), pools, simulation.accounts).wanted:
        new = [node for each in pools for node in workers_from(each, asked[each.name], len(simulation.nodes))]
        simulation.pools = pools = [replace(each, room=each.room - asked[each.name]) for each in pools]
        simulation.nodes += new
        simulation.settle()
        assert {node.id for node in new} & {name for gang in simulation.gangs.values() for name in gang}
    for each in pools:
        grown = replace(simulation, nodes=simulation.nodes + workers_from(each, each.room, 100))
        assert not [waiting for waiting in simulation.state()[2] if grown.could_start(waiting)]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(MACHINES, queues(elastic=False), POOLS)
def test_a_lone_job_gets_workers_of_one_pool_and_could_do_with_none_fewer(nodes, queue, pools):
    asked = wanted(queue[:1], pools, nodes)
    assert len(asked) <= 1
    for each in (each for each in pools if each.name in asked):
        assert Simulation(nodes + workers_from(each, asked[each.name])).could_start(queue[0])
        assert not Simulation(nodes + workers_from(each, asked[each.name] - 1)).could_start(queue[0])
