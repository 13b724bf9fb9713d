"""A mixed fleet, simulated round by round. What suits a job is worked out here anew, with no code of the scheduler."""

from dataclasses import dataclass, field, replace
from fractions import Fraction

from hypothesis import strategies as st

from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.fit import Needs, Offer
from paceline_control.scheduler.plan import Account, plan
from paceline_control.scheduler.resource_pool import Hold, RunningJob
from paceline_control.scheduler.zones import Node

GB = 10**9


def offer(devices, cpus=8, memory=8 * GB, gpu_memory=None, projects=None, **labels):
    return Offer("", devices, labels, gpu_memory, memory, cpus, projects=projects)


def machine(name, devices, platform="p", accelerator="cpu", **offered):
    return Node(name, accelerator, platform, devices, tuple(range(devices)), offer(devices, **offered))


def job(name, devices, priority=0, at=0, fewest=None, owner="", platform=None, accelerator="auto", **needs):
    require = tuple((label, tuple(each.split("|"))) for label, each in needs.pop("require", {}).items())
    return QueuedJob(
        name, priority, at, at, devices, accelerator, platform, owner, None, fewest, Needs(require, **needs)
    )


def is_suited(offered, needs):
    has_labels = all(offered.labels.get(label) in values for label, values in needs.require)
    is_large = needs.cpus <= offered.cpus and needs.memory <= offered.memory
    return has_labels and is_large and (offered.projects is None or needs.project in offered.projects)


@dataclass
class Simulation:
    """A job that is asked to stop holds its devices for one more round. No job ends, or leaves its first platform."""

    nodes: list
    jobs: list = field(default_factory=list)
    owners: dict = field(default_factory=dict)
    gangs: dict = field(default_factory=dict)
    placed_at: dict = field(default_factory=dict)
    stopping: dict = field(default_factory=dict)
    turns: dict = field(default_factory=dict)
    pools: list = field(default_factory=list)
    clock: int = 0

    def submit(self, new):
        self.clock += 1
        self.jobs.append(replace(new, submitted_at=self.clock, queued_at=self.clock))

    def state(self):
        """The nodes, the running jobs and the queue."""
        nodes = {node.id: node for node in self.nodes}
        running = []
        for each in (each for each in self.jobs if each.id in self.gangs):
            gang = self.gangs[each.id]
            first, count = nodes[next(iter(gang))], sum(map(len, gang.values()))
            held = RunningJob(each.id, each.priority, each.submitted_at, self.placed_at[each.id], count, "cpu")
            room = {"surplus": count - each.min_devices, "wanted": each.devices - count} if each.min_devices else {}
            held = replace(
                held, owner=each.owner, turn=each.turn, needs=each.needs, platform=first.platform, site=first.offer.site
            )
            held = replace(held, stopping=each.id in self.stopping, resizing=self.stopping.get(each.id, False), **room)
            running.append(replace(held, on=tuple(Hold(name, len(devices)) for name, devices in gang.items())))
            for name, devices in gang.items():
                nodes[name] = replace(nodes[name], free=tuple(sorted(set(nodes[name].free) - set(devices))))
        return list(nodes.values()), running, [each for each in self.jobs if each.id not in self.gangs]

    @property
    def accounts(self):
        served = {name: replace(self.owners.get(name, Account()), turn=turn) for name, turn in self.turns.items()}
        return self.owners | served

    def step(self):
        self.clock += 1
        decided = plan(*self.state(), self.accounts, pools=self.pools)
        self.turns |= decided.served
        self.jobs = [replace(each, turn=decided.turns.get(each.id, each.turn)) for each in self.jobs]
        self.gangs |= decided.gangs
        platforms = {name: node.platform for name, gang in self.gangs.items() for node in self.nodes if node.id in gang}
        self.jobs = [replace(each, platform=platforms.get(each.id, each.platform)) for each in self.jobs]
        self.placed_at |= dict.fromkeys(decided.gangs, self.clock)
        self.check()
        stopped, self.clock = self.stopping, self.clock + 1
        self.gangs = {name: gang for name, gang in self.gangs.items() if name not in stopped}
        self.jobs = [replace(each, queued_at=self.clock) if each.id in stopped else each for each in self.jobs]
        asked = dict.fromkeys(decided.growth, True) | {name: name in decided.shrunk for name in decided.preempted_for}
        self.stopping = {name: resizing for name, resizing in asked.items() if name in self.gangs}
        return bool(decided.gangs or stopped or self.stopping)

    def settle(self):
        assert not all(self.step() for _ in range(40)), "jobs are moved for ever"

    def is_overfull(self, node, more=()):
        there = [
            (each, len(self.gangs[each.id][node.id])) for each in self.jobs if node.id in self.gangs.get(each.id, ())
        ]
        there += more
        return sum(devices for _, devices in there) > node.devices or any(
            sum(getattr(each.needs, name) or Fraction(whole * devices, node.devices) for each, devices in there) > whole
            for name, whole in (("cpus", node.offer.cpus), ("memory", node.offer.memory))
        )

    def check(self):
        nodes = {node.id: node for node in self.nodes}
        for node in self.nodes:
            held = [device for gang in self.gangs.values() for device in gang.get(node.id, ())]
            assert len(held) == len(set(held))
            assert not self.is_overfull(node)
        for each in (each for each in self.jobs if each.id in self.gangs):
            used = [nodes[name] for name in self.gangs[each.id]]
            assert (each.min_devices or each.devices) <= sum(map(len, self.gangs[each.id].values())) <= each.devices
            assert all(is_suited(node.offer, each.needs) for node in used)
            assert len({(node.platform, node.offer.labels.get("site")) for node in used}) == 1
            assert len(used) <= (each.needs.max_workers or len(nodes))
        for name, account in self.owners.items():
            gangs = [self.gangs.get(each.id, {}) for each in self.jobs if each.owner == name]
            assert sum(len(devices) for gang in gangs for devices in gang.values()) <= account.max_devices

    def could_start(self, waiting):
        zones = {}
        suited = (node for node in self.nodes if is_suited(node.offer, waiting.needs))
        for node in (node for node in suited if waiting.platform in (None, node.platform)):
            sizes = [
                n for n in range(bool(waiting.devices), node.devices + 1) if not self.is_overfull(node, [(waiting, n)])
            ]
            if sizes:
                zones.setdefault((node.platform, node.offer.labels.get("site")), []).append(max(sizes))
        most = waiting.needs.max_workers or None
        return any(
            sum(sorted(each)[::-1][:most]) >= (waiting.min_devices or waiting.devices) for each in zones.values()
        )


OFFERED = st.fixed_dictionaries(
    {"devices": st.integers(1, 4)},
    optional={"site": st.sampled_from("ab"), "disk": st.just("ssd"), "projects": st.just(["x"]), "cpus": st.just(12)},
)
MACHINES = st.lists(st.tuples(OFFERED, st.sampled_from("ppq")), max_size=5).map(
    lambda drawn: [machine(f"n{number}", platform=platform, **each) for number, (each, platform) in enumerate(drawn)]
)
_ASKED = {
    "priority": st.integers(0, 2),
    "owner": st.just("ada"),
    "require": st.sampled_from([{"disk": "ssd"}, {"site": "a"}, {"site": "a|b"}]),
    "cpus": st.integers(1, 10),
    "memory": st.sampled_from([GB, 5 * GB]),
    "max_workers": st.integers(1, 2),
    "project": st.just("x"),
}


@st.composite
def jobs(draw, elastic=True):
    # Not a set, whose order would give each process other examples.
    names = draw(st.lists(st.sampled_from(sorted(_ASKED)), max_size=3, unique=True))
    asked = {name: draw(_ASKED[name]) for name in names}
    devices = draw(st.integers(0, 6))
    fewest = draw(st.none() | st.integers(1, devices)) if elastic and devices else None
    return job("", devices, fewest=fewest, **asked)


def queues(elastic=True):
    drawn = st.lists(jobs(elastic), min_size=1, max_size=7)
    return drawn.map(lambda each: [replace(one, id=f"j{number}") for number, one in enumerate(each)])
