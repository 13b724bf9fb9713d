"""Where elastic jobs are placed, and when they move."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.spec import JobChanges, SpecError, parse_job
from paceline_control.scheduler import elastic
from paceline_control.scheduler.plan import Account, plan
from tests.control.scheduler.test_plan import node, running, waiting
from tests.e2e.specs import WINE


def asking(name, fewest, most, **more):
    return replace(waiting(name, most, **more), min_devices=fewest)


def holding(name, fewest, held, most, **more):
    return replace(running(name, held, **more), surplus=held - fewest, wanted=most - held, platform="p")


def sizes(decided):
    return {name: sum(map(len, gang.values())) for name, gang in decided.gangs.items()}


def test_it_starts_on_its_minimum_and_gets_only_what_the_whole_queue_leaves():
    queue = [asking("elastic", 1, 4, priority=9, at=1), waiting("later", 2, at=2)]
    assert [sizes(plan([node("a", devices)], [], queue)) for devices in (1, 4, 8)] == [
        {"elastic": 1},
        {"elastic": 2, "later": 2},
        {"elastic": 4, "later": 2},
    ]


def test_any_job_takes_a_surplus_before_anything_is_preempted():
    holders, full = [holding("elastic", 1, 3, 3, priority=9), running("low", 1, priority=-1)], [node("a", 4, free=0)]
    decided = plan(full, holders, [waiting("j", 2)])
    assert (decided.preempted_for, decided.shrunk) == ({"elastic": "j"}, {"elastic"})
    decided = plan(full, holders, [waiting("j", 3)])
    assert (set(decided.preempted_for), decided.shrunk) == ({"elastic", "low"}, {"elastic"})
    assert not plan(full, holders, [waiting("j", 4)]).preempted_for
    assert not plan(full, holders, [waiting("j", 4, priority=10)]).shrunk


def test_while_it_moves_only_its_surplus_counts_as_coming_free():
    moving = replace(holding("elastic", 1, 2, 2, priority=9, stopping=True), resizing=True)
    full, low = [node("a", 3, free=0)], running("low", 1, priority=-1)
    assert [plan(full, [moving, low], [waiting("j", n)]).preempted_for for n in (1, 2)] == [{}, {"low": "j"}]


def test_it_grows_only_within_its_platform_its_owners_limit_and_what_no_other_job_is_promised():
    job, nodes = holding("elastic", 1, 1, 8), [node("a", 4, free=3), node("other", 4, platform="q")]
    assert plan(nodes, [job], []).growth == {"elastic": 3}
    assert plan(nodes, [job], [], {"": Account(max_devices=2)}).growth == {"elastic": 1}
    assert sizes(plan(nodes, [], [asking("new", 1, 8, platform="p")])) == {"new": 3}
    leaving = running("leaving", 1, stopping=True)
    assert plan([node("a", 4, free=2)], [job, leaving], [waiting("j", 3)]).growth == {}


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4), st.integers(0, 2)), max_size=8), st.integers(1, 12))
def test_growth_never_keeps_a_job_from_starting(jobs, devices):
    def started(grows):
        queue = [asking(str(n), a, a + b * grows, priority=p, at=n) for n, (a, b, p) in enumerate(jobs)]
        return plan([node("a", devices // 2), node("b", devices - devices // 2)], [], queue)

    rigid, grown = started(False), started(True)
    taken = [(name, device) for gang in grown.gangs.values() for name, each in gang.items() for device in each]
    assert (set(grown.gangs), len(set(taken))) == (set(rigid.gangs), len(taken))
    assert len(taken) == min(devices, sum(sum(jobs[int(name)][:2]) for name in grown.gangs))


def test_a_job_that_keeps_losing_what_it_took_stops_taking_it():
    """For an hour, another job wants the device every 10 s."""
    bounces = moves = 0
    for _ in range(360):
        if (wait := elastic.wait_seconds(0.3, bounces)) < 10:
            bounces, moves = elastic.bounces_after(bounces, 10 - wait, 0.3), moves + 2
    assert moves == 6
    assert elastic.bounces_after(bounces, 3600, 0.3) == 0


def test_a_minimum_is_refused_above_the_devices_and_on_a_script_and_follows_a_resume_down():
    for spec in (WINE | {"resources": {"min_devices": 2}}, {"command": "a", "resources": {"min_devices": 1}}):
        with pytest.raises(SpecError, match=r"^resources\.min_devices: "):
            parse_job(spec)
    spec = parse_job(WINE | {"resources": {"devices": 4, "min_devices": 3}})
    smaller, _ = spec.resumed(JobChanges(devices=2), None, False)
    assert (smaller.resources.min_devices, smaller.chunk_size) == (2, spec.chunk_size)
    with pytest.raises(SpecError, match="above devices"):
        spec.resumed(JobChanges(min_devices=5), None, False)
