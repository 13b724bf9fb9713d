"""Placement by labels, memory, cores and sites."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_control.scheduler.plan import Account, plan
from tests.control.scheduler.fleet import GB, MACHINES, Simulation, job, machine, queues


def settled(nodes, *jobs):
    simulation = Simulation(nodes)
    for each in jobs:
        simulation.submit(each)
        simulation.settle()
    return simulation


def workers_of(simulation):
    return {name: sorted(gang) for name, gang in simulation.gangs.items()}


@pytest.mark.parametrize(
    ("model", "matching", "others"),
    [
        ("NVIDIA H100 80GB HBM3", ["H100", "h100", "H100-80GB", "NVIDIA H100 80GB HBM3", "A100|H100"], ["H10", "H200"]),
        ("NVIDIA A100-SXM4-40GB", ["A100", "a100 40gb"], ["A10", "A100-80GB", "100", "-"]),
        ("NVIDIA A10G", ["A10G"], ["A10"]),
        ("NVIDIA L40S", ["L40S"], ["L4", "L40"]),
        ("NVIDIA GeForce RTX 4090", ["RTX4090", "RTX 4090", "4090"], ["RTX 3090"]),
        ("RTX4090", ["RTX 4090"], []),
    ],
)
def test_a_gpu_goes_by_whole_words_of_its_name(model, matching, others):
    queue = [job(wanted, 1, require={"gpu": wanted}) for wanted in (*matching, *others)]
    assert list(plan([machine("a", 16, gpu=model)], [], queue).gangs) == matching


def test_a_gpu_has_the_memory_that_it_is_sold_with():
    l4 = machine("l4", 2, gpu_memory=23_583_784_960)
    assert list(plan([l4], [], [job("24", 1, gpu_memory=24 * GB), job("25", 1, gpu_memory=25 * GB)]).gangs) == ["24"]


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (job("j", 1, require={"gpu": "H100|B200"}), "no worker or pool has the label gpu=H100|B200"),
        (job("j", 1, gpu_memory=80 * GB), "no worker or pool has 80 GB of memory on a GPU (the most is 40 GB)"),
        (job("j", 1, cpus=9, require={"site": "a"}), "no worker or pool has 9 cores (the most is 8)"),
        (
            job("j", 1, memory=9 * GB, require={"gpu": "A100"}),
            "no worker or pool has 9 GB of memory and the label gpu=A100 together",
        ),
        (job("j", 5), "needs 5 devices at one site; the cluster has 4"),
        (job("j", 3, max_workers=1), "needs 3 devices at one site on one worker; the cluster has 2"),
        (job("j", 3, require={"gpu": "T4"}), "needs 3 devices that meet its requirements; the cluster has 2"),
        (job("j", 0, accelerator="cuda"), "needs a worker with cuda"),
    ],
)
def test_the_reason_names_what_no_worker_has(asked, reason):
    nodes = [machine(name, 2, gpu="A100", gpu_memory=40 * GB, site="a") for name in "12"]
    nodes.append(machine("3", 2, gpu="T4", gpu_memory=16 * GB, memory=64 * GB, site="b"))
    assert plan(nodes, [], [asked]).reasons == {"j": reason}


def test_a_worker_whose_token_has_projects_runs_no_other_job():
    queue = [job("ours", 1, project="x"), job("theirs", 1, project="y"), job("loose", 1)]
    decided = plan([machine("a", 4, projects=["x"])], [], queue)
    assert list(decided.gangs) == ["ours"]
    assert decided.reasons["theirs"] == "no worker or pool has a token for the project y"


def test_a_job_that_takes_more_than_its_share_leaves_less_for_others():
    simulation = settled([machine("a", 4)], job("large", 1, memory=6 * GB), job("one", 1), job("two", 1))
    assert list(simulation.gangs) == ["large", "one"]
    simulation.submit(job("frugal", 0))
    simulation.settle()
    assert list(simulation.gangs) == ["large", "one", "frugal"]


def test_scripts_with_no_device_run_beside_busy_devices_and_a_full_quota_one_for_each_core():
    nodes, owners = [machine("a", 1, cpus=2)], {"": Account(max_devices=1)}
    decided = plan(nodes, [], [job("trainer", 1), *(job(name, 0, at=1) for name in "xyz")], owners)
    assert decided.gangs == {"trainer": {"a": (0,)}, "x": {"a": ()}, "y": {"a": ()}}
    assert decided.reasons == {"z": "waiting for a core to come free"}


def test_a_script_with_no_device_prefers_a_worker_with_no_gpu():
    assert plan([machine("g", 1, accelerator="cuda"), machine("c", 1)], [], [job("j", 0)]).gangs == {"j": {"c": ()}}


def test_a_job_preempts_only_where_it_could_then_run():
    nodes = [machine("plain", 2), machine("fast", 2, disk="ssd")]
    there = [job(name, 1, -1, require={"disk": "ssd"}) for name in ("old", "young")]
    simulation = settled(nodes, *there, job("lowest", 2, -2))
    simulation.submit(job("urgent", 1, require={"disk": "ssd"}))
    assert plan(*simulation.state()).preempted_for == {"young": "urgent"}


def test_a_job_that_needs_one_machine_clears_one_and_keeps_it_from_later_jobs():
    nodes = [machine("a", 2, rack="a"), machine("b", 2, rack="b")]
    simulation = settled(nodes, job("on a", 1, -1, require={"rack": "a"}), job("on b", 1, 1, require={"rack": "b"}))
    simulation.submit(job("whole", 2, max_workers=1))
    simulation.submit(job("later", 1, -1, require={"rack": "a"}))
    decided = plan(*simulation.state())
    assert (decided.gangs, decided.preempted_for) == ({}, {"on a": "whole"})


def test_a_job_preempts_for_memory_although_devices_are_free():
    simulation = settled([machine("a", 4)], job("small", 1, -1, memory=GB), job("hog", 0, -1, memory=6 * GB))
    simulation.submit(job("urgent", 1, memory=4 * GB))
    assert plan(*simulation.state()).preempted_for == {"hog": "urgent"}


def test_an_elastic_job_that_shrinks_for_another_leaves_it_the_worker_that_it_needs():
    nodes = [machine("a", 4), machine("b", 2, disk="ssd")]
    simulation = settled(nodes, job("elastic", 6, fewest=2), job("picky", 2, require={"disk": "ssd"}))
    assert workers_of(simulation) == {"elastic": ["a"], "picky": ["b"]}


@settings(max_examples=300, deadline=None, derandomize=True)
@given(MACHINES, queues(), st.integers(1, 12), st.booleans())
def test_any_fleet_settles_with_no_rule_broken_and_no_job_waiting_that_could_start(nodes, queue, limit, one_by_one):
    simulation = Simulation(nodes, owners={"ada": Account(max_devices=limit)})
    for each in queue:
        simulation.submit(each)
        if one_by_one:
            simulation.settle()
    simulation.settle()
    assert not [each for each in simulation.state()[2] if each.owner != "ada" and simulation.could_start(each)]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(MACHINES, queues(elastic=False))
def test_the_most_urgent_job_starts_if_the_idle_fleet_could_hold_it_and_preempts_none_in_vain(nodes, queue):
    urgent = replace(queue.pop(), priority=9)
    simulation, fits = settled(nodes, *queue), Simulation(nodes).could_start(urgent)
    simulation.submit(urgent)
    victims = [victim for victim, heir in plan(*simulation.state()).preempted_for.items() if heir == urgent.id]
    assert not victims or (fits and not simulation.could_start(urgent))
    simulation.settle()
    assert (urgent.id in simulation.gangs) == fits
