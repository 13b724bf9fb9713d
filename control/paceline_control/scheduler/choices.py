"""Where a job could ever run, among the workers and the pools, and the reason to give while it does not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paceline.spec.resources import shown_bytes
from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.fit import Offer, suits, what_is_missing
from paceline_control.scheduler.zones import Zone, ZoneKey, most_of


@dataclass(frozen=True, eq=False)
class Supply:
    """The workers that a pool could add."""

    name: str
    offer: Offer
    room: int
    """How many more it may have than those that take jobs now."""
    coming: int = 0
    """Its pilots whose workers have yet to join."""
    detail: str = ""
    """Why the oldest of them is pending."""
    accelerator: str = "auto"
    platform: str | None = None
    """Known once one of its workers has joined."""
    fault: str | None = None
    given_up: bool = False
    """Its fault has lasted so long that nothing is held back for it."""
    silent: bool = False

    @property
    def zone(self) -> ZoneKey:
        return ZoneKey(self.accelerator, self.platform or f"that of {self.name}", self.offer.site)


class Prospects(NamedTuple):
    zones: list[Zone]
    """Those that could hold the job as they are."""
    pools: list[Supply]
    """Those that could, with more workers."""
    reason: str
    most: int | None = None
    """If it lacks nothing but a number of devices, the most that it could get."""


def choose(
    job: QueuedJob, zones: Mapping[ZoneKey, Zone], pools: Sequence[Supply], away: Mapping[str, int], drained: int
) -> Prospects:
    needs, wanted = job.needs, max(1, job.devices)
    allowed = [zone for zone in zones.values() if job.accelerator in ("auto", zone.key.accelerator) and zone.nodes]
    allowed = allowed if job.devices else allowed[::-1]  # it leaves the GPUs' machines alone if it can
    pools = [pool for pool in pools if {job.accelerator, pool.accelerator} != {"cpu", "cuda"}]
    sizes = {zone: most_of(zone.sizes(needs), needs) for zone in allowed}
    reach = {
        pool: most_of([*zones[pool.zone].sizes(needs), *[pool.offer.devices] * min(pool.room, wanted)], needs)
        for pool in pools
        if suits(pool.offer, needs)
    }
    large = [zone for zone in allowed if sizes[zone] >= wanted]
    able = [pool for pool, most in reach.items() if most >= wanted and not pool.silent]
    is_one_kind = job.accelerator == "auto" or all(
        key.accelerator == job.accelerator for key, zone in zones.items() if zone.nodes
    )
    devices = f"{job.devices} {'' if is_one_kind else f'{job.accelerator} '}device{'' if job.devices == 1 else 's'}"
    devices += f" with room for its estimated {shown_bytes(needs.estimated.total)}" if needs.estimated else ""

    if not (large or able):
        if silent := [pool.name for pool, most in reach.items() if most >= wanted]:
            return Prospects([], [], f'needs a worker of the pool "{silent[0]}", which has stopped reporting')
        offers = [node.offer for zone in allowed for node in zone.nodes.values()]
        offers += [pool.offer for pool in pools if not pool.silent]
        also = f", and {drained} on drained workers" if drained else ""
        if offers and not any(suits(offer, needs) for offer in offers):
            return Prospects([], [], f"no worker or pool has {what_is_missing(offers, needs)}")
        if not job.devices:
            return Prospects([], [], f"needs a worker{'' if job.accelerator == 'auto' else f' with {job.accelerator}'}")
        most = max(sizes.values(), default=0)
        if (with_pools := max((each for pool, each in reach.items() if not pool.silent), default=0)) > most:
            also += f", and a pool could make that {with_pools}"
        reason = f"needs {devices}{(bounds := _bounds(job, allowed))}; the cluster has {most}{also}"
        return Prospects([], [], reason, None if bounds or needs.estimated else max(most, with_pools))

    amounts = [name for name, amount in (("cores", needs.cpus), ("memory", needs.memory)) if amount]
    busy = f"waiting for {' and '.join([devices, *amounts] if job.devices else amounts or ['a core'])} to come free"
    own = [zone for zone in large if zone.key.platform == job.platform]
    own_pools = [pool for pool in able if pool.platform == job.platform]
    if job.platform and (own, own_pools) != (large, able):
        why = f"as only its own platform, {job.platform}, keeps its bits"
        if own:
            return Prospects(own, own_pools, f"{busy}, {why}")
        present = max((sizes[zone] for zone in allowed if zone.key.platform == job.platform), default=0)
        if present + away.get(job.platform, 0) >= wanted or not all(pool.given_up for pool in own_pools):
            return Prospects([], own_pools, f"waiting for a worker to come back, {why}")
    return Prospects(large, able, busy)


def _bounds(job: QueuedJob, allowed: Sequence[Zone]) -> str:
    """What keeps it from having all of the cluster's devices."""
    keys = [zone.key for zone in allowed if zone.suitable(job.needs)]
    kinds, most = len({key.accelerator for key in keys}), job.needs.max_workers
    bounds = {
        " that meet its requirements": any(len(zone.suitable(job.needs)) < len(zone.nodes) for zone in allowed),
        " of one platform": len({key[:2] for key in keys}) > kinds,
        " at one site": len({(key.accelerator, key.site) for key in keys}) > kinds,
        " on one worker" if most == 1 else f" on at most {most} workers": most,
    }
    return "".join(words for words, applies in bounds.items() if applies)
