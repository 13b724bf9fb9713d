"""Placement, as a pure function and in a simulated cluster."""

import itertools
import sys
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.plan import Account, Node, plan
from paceline_control.scheduler.resource_pool import RunningJob


def node(name, devices, free=None, accelerator="cpu", platform="p"):
    return Node(name, accelerator, platform, devices, tuple(range(devices if free is None else free)))


def waiting(name, devices, priority=0, at=100, accelerator="auto", platform=None):
    return QueuedJob(name, priority, at, at, devices, accelerator, platform)


def running(name, devices, priority=0, at=0, stopping=False):
    return RunningJob(name, priority, at, at, devices, "cpu", stopping)


def test_priority_goes_first_and_then_age():
    queue = [waiting("young", 1, at=3), waiting("old", 1, at=1), waiting("urgent", 1, priority=1, at=9)]
    assert list(plan([node("a", 2)], [], queue).gangs) == ["urgent", "old"]


def test_a_job_takes_the_tightest_single_worker_and_spans_as_few_as_it_must():
    nodes = [node("small", 1), node("middle", 3), node("large", 4)]
    assert plan(nodes, [], [waiting("j", 3)]).gangs["j"] == {"middle": (0, 1, 2)}
    assert plan(nodes, [], [waiting("j", 5)]).gangs["j"] == {"large": (0, 1, 2, 3), "small": (0,)}


def test_auto_prefers_a_gpu_and_a_named_accelerator_is_honoured():
    nodes = [node("cpu", 2), node("gpu", 1, accelerator="cuda")]
    queue = [waiting("a", 1, at=1), waiting("b", 1, at=2, accelerator="cuda"), waiting("c", 1, at=3)]
    decided = plan(nodes, [], queue)
    assert decided.gangs == {"a": {"gpu": (0,)}, "c": {"cpu": (0,)}}
    assert decided.reasons == {"b": "waiting for 1 cuda device to come free"}


def test_a_later_attempt_prefers_the_platform_of_the_first():
    nodes = [node("other", 1, platform="q"), node("same", 4, platform="p")]
    assert list(plan(nodes, [], [waiting("j", 1, platform="p")]).gangs["j"]) == ["same"]
    assert list(plan(nodes[:1], [], [waiting("j", 1, platform="p")]).gangs["j"]) == ["other"]


def test_devices_that_are_coming_free_are_awaited_and_kept_from_later_jobs():
    queue = [waiting("urgent", 2, priority=1), waiting("later", 1, priority=-1)]
    decided = plan([node("a", 3, free=1)], [running("leaving", 1, stopping=True), running("other", 1)], queue)
    assert (decided.gangs, decided.preempted_for) == ({}, {})


def test_nothing_is_preempted_in_vain_or_by_an_equal():
    holders = [running("high", 1, priority=9), running("low", 1, at=5)]
    assert not plan([node("a", 2, free=0)], holders, [waiting("j", 2, priority=5)]).preempted_for
    older_but_only_now_waiting = replace(waiting("j", 1, at=1), queued_at=10)
    assert not plan([node("a", 2, free=0)], holders, [older_but_only_now_waiting]).preempted_for


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 2)), min_size=1, max_size=7), st.integers(1, 12))
def test_preemption_takes_the_lowest_priorities_and_of_those_the_fewest_devices(jobs, needed):
    holders = [running(str(index), devices, priority) for index, (devices, priority) in enumerate(jobs)]
    total = sum(job.devices for job in holders)
    victims = plan([node("a", total, free=0)], holders, [waiting("j", needed, priority=3)]).preempted_for

    def cost(subset):
        return max(job.priority for job in subset), sum(job.devices for job in subset)

    subsets = [each for size in range(1, 8) for each in itertools.combinations(holders, size)]
    enough = [subset for subset in subsets if cost(subset)[1] >= needed]
    assert bool(victims) == bool(enough)
    if enough:
        assert cost([job for job in holders if job.id in victims]) == min(map(cost, enough))


class Simulation:
    """A preempted job takes one tick to stop, and keeps the work that it has done."""

    def __init__(self, sizes, limits=None, moves=sys.maxsize):
        self.moves = moves
        self.owners = {name: Account(max_devices=limit) for name, limit in (limits or {}).items()}
        self.started = []
        self.nodes = {str(index): node(str(index), n, accelerator=kind) for index, (n, kind) in enumerate(sizes)}
        self.clock = 0
        self.queue, self.active, self.work, self.done = {}, {}, {}, set()

    def submit(self, name, devices, priority, accelerator, ticks, owner="ada"):
        self.clock += 1
        self.queue[name] = replace(waiting(name, devices, priority, self.clock, accelerator), owner=owner)
        self.work[name] = ticks

    def tick(self):
        self.clock += 1
        held = [(name, device) for *_, gang in self.active.values() for name in gang for device in gang[name]]
        assert len(held) == len(set(held)), "a device was given twice"
        nodes = [replace(m, free=tuple(d for d in m.free if (m.id, d) not in held)) for m in self.nodes.values()]
        states = [state for _, state, _ in self.active.values()]
        for name, owner in self.owners.items():
            assert sum(state.devices for state in states if state.owner == name) <= (owner.max_devices or 99)
        decided = plan(nodes, states, list(self.queue.values()), self.owners, limit=self.moves)
        assert len(decided.gangs) + len(decided.preempted_for) <= self.moves
        assert decided.cut_short or set(decided.gangs) ^ set(decided.reasons) == set(self.queue)
        self.queue |= {name: replace(self.queue[name], turn=turn) for name, turn in decided.turns.items()}
        self.owners |= {name: replace(self.owners.get(name, Account()), turn=n) for name, n in decided.served.items()}
        self.started += decided.gangs

        for name, (job, state, gang) in list(self.active.items()):
            self.work[name] -= not state.stopping
            if not self.work[name]:
                self.done.add(self.active.pop(name)[0].id)
            elif state.stopping:
                self.queue[name] = replace(self.active.pop(name)[0], queued_at=self.clock + 0.5)
            elif name in decided.preempted_for:
                assert job.priority <= self.queue[decided.preempted_for[name]].priority
                self.active[name] = (job, replace(state, stopping=True), gang)
        for name, gang in decided.gangs.items():
            job = self.queue.pop(name)
            (kind,) = {self.nodes[each].accelerator for each in gang}
            assert job.accelerator in ("auto", kind)
            assert sum(map(len, gang.values())) == job.devices, "a gang was half placed"
            assert all(set(devices) <= set(nodes[int(each)].free) for each, devices in gang.items())
            self.active[name] = (
                job,
                RunningJob(
                    name, job.priority, job.submitted_at, self.clock, job.devices, kind, False, job.owner, job.turn
                ),
                gang,
            )

    def fits(self, devices, accelerator):
        kinds = ("cpu", "cuda") if accelerator == "auto" else (accelerator,)
        return any(sum(m.devices for m in self.nodes.values() if m.accelerator == k) >= devices for k in kinds)


SIZES = st.lists(st.tuples(st.integers(1, 4), st.sampled_from(["cpu", "cuda"])), min_size=1, max_size=4)
JOBS = st.tuples(st.integers(1, 7), st.integers(-1, 1), st.sampled_from(["auto", "cpu", "cuda"]), st.integers(1, 5))
USERS = st.sampled_from("abc")


@settings(max_examples=300)
@given(
    SIZES, st.lists(st.tuples(JOBS, USERS, st.integers(0, 2)), max_size=15), st.dictionaries(USERS, st.integers(1, 6))
)
def test_no_device_is_given_twice_no_limit_is_passed_and_every_job_that_fits_ends(sizes, arrivals, limits):
    cluster = Simulation(sizes, limits)
    for index, (job, owner, pause) in enumerate(arrivals):
        cluster.submit(str(index), *job, owner)
        for _ in range(pause):
            cluster.tick()
    for _ in range(12 * len(arrivals)):
        cluster.tick()
    assert cluster.done == {
        str(index)
        for index, ((devices, _, accelerator, _), owner, _) in enumerate(arrivals)
        if cluster.fits(devices, accelerator) and devices <= limits.get(owner, devices)
    }


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.lists(st.integers(2, 9), min_size=1, max_size=5))
def test_an_endless_stream_of_small_jobs_does_not_starve_one_that_needs_the_whole_cluster(sizes, lengths):
    cluster = Simulation([(size, "cpu") for size in sizes])
    for index, ticks in zip(range(30), itertools.cycle(lengths), strict=False):
        if index == 3:
            cluster.submit("large", sum(sizes), 0, "auto", 1)
        cluster.submit(str(index), 1, 0, "auto", ticks if index >= 3 else 5)
        cluster.tick()
    assert "large" in cluster.done


@settings(max_examples=40)
@given(st.integers(2, 4), st.lists(st.tuples(USERS, st.integers(2, 9)), min_size=1, max_size=5), USERS, st.booleans())
def test_nor_do_the_small_jobs_of_several_users_even_older_ones_and_its_owners(size, stream, owner, limited):
    cluster = Simulation([(size + limited, "cpu")], {owner: size} if limited else {})
    backlog = [each for each in stream * 30 if each[0] != owner]
    for index, (user, ticks) in enumerate(backlog):
        cluster.submit(f"old-{index}", 1, 0, "auto", ticks, user)
    for index, (user, ticks) in zip(range(40), itertools.cycle(stream), strict=False):
        if index == 3:
            cluster.submit("large", size, 0, "auto", 1, owner)
        cluster.submit(str(index), 1, 0, "auto", ticks if index >= 3 else 1, user)
        cluster.tick()
    assert "large" in cluster.done


@given(st.integers(1, 3), st.lists(st.tuples(USERS, st.integers(1, 4)), max_size=20))
def test_users_take_turns_in_whatever_order_they_submitted_and_nothing_is_preempted_for_it(devices, jobs):
    cluster = Simulation([(devices, "cpu")])
    for index, (owner, ticks) in enumerate(jobs):
        cluster.submit(f"{owner}{index}", 1, 0, "auto", ticks, owner)
    while cluster.queue:
        cluster.tick()
    lines = {owner: [f"{owner}{index}" for index, job in enumerate(jobs) if job[0] == owner] for owner, _ in jobs}
    assert cluster.started == [name for each in itertools.zip_longest(*lines.values()) for name in each if name]


@given(
    SIZES, st.lists(st.tuples(JOBS, USERS), max_size=15), st.dictionaries(USERS, st.integers(1, 6)), st.integers(1, 3)
)
def test_plans_that_are_cut_short_start_the_same_jobs_in_the_same_order_as_one_that_is_not(sizes, jobs, limits, moves):
    whole, piecemeal = Simulation(sizes, limits), Simulation(sizes, limits, moves)
    for cluster, ticks in ((whole, 1), (piecemeal, len(jobs))):
        for index, ((devices, priority, accelerator, _), owner) in enumerate(jobs):
            cluster.submit(str(index), devices, priority, accelerator, 99, owner)
        for _ in range(ticks):
            cluster.tick()
    assert piecemeal.started == whole.started
    assert piecemeal.active.keys() == whole.active.keys()
    assert all(piecemeal.active[name][2] == gang for name, (_, _, gang) in whole.active.items())


def test_room_for_a_large_job_is_made_over_several_plans_and_nobody_behind_it_takes_any():
    holders = [running(str(index), 1, at=index) for index in range(6)]
    queue = [waiting("large", 6, priority=1), waiting("later", 1)]
    stopped = []
    for _ in range(3):
        now = [replace(job, stopping=job.id in stopped) for job in holders]
        decided = plan([node("a", 7, free=1)], now, queue, limit=2)
        assert not decided.gangs
        assert len(decided.preempted_for) <= 2
        stopped += decided.preempted_for
    assert (stopped, decided.cut_short) == (list("54321"), False)


def test_a_job_takes_back_what_was_borrowed_from_it_though_an_older_one_of_its_owner_cannot():
    borrower = running("borrower", 1, at=5)
    queue = [replace(waiting("requeued", 1, at=1), queued_at=9), waiting("j", 1, at=2)]
    assert plan([node("a", 1, free=0)], [borrower], queue).preempted_for == {"borrower": "j"}


def test_at_the_limit_a_user_makes_room_only_among_its_own_lower_priorities():
    holders = [replace(running("own", 1, priority=1), owner="ada"), replace(running("other", 1), owner="bob")]

    def decide(priority):
        job = replace(waiting("j", 1, priority), owner="ada")
        return plan([node("a", 3, free=1)], holders, [job], {"ada": Account(max_devices=1)})

    assert (decide(1).reasons, decide(1).preempted_for) == ({"j": "waiting within ada's devices limit of 1"}, {})
    assert (decide(2).gangs, decide(2).preempted_for) == ({}, {"own": "j"})


def test_a_job_does_not_preempt_one_that_would_then_start_before_it():
    borrower = replace(running("borrower", 1, at=50), owner="ada", turn=1)
    queue = [replace(waiting("too large", 2, at=1), turn=3), replace(waiting("behind it", 1, at=2), turn=0)]
    assert not plan([node("a", 1, free=0)], [borrower], queue).preempted_for
