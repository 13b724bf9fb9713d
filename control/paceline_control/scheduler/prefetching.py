"""Has workers get the images of the next jobs while those wait, so that no device waits for a pull."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.states import State
from paceline_control.scheduler.choices import choose
from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.plan import zones_of
from paceline_control.scheduler.zones import Node, Zone, ZoneKey
from paceline_control.store.models import Job, Prefetch

MAX_JOBS = 4
"""The images of jobs further back might push these out of the caches."""
MAX_LOOKED_AT = 100
"""Jobs that no worker could run are passed over, but not without end."""
WORKERS = 8
"""Nobody knows which devices will come free. So many workers get an image, or twice as many as its job takes."""


@lru_cache(maxsize=1024)
def has_image(needs: str | None) -> bool:
    """For a job's `needs` as text."""
    return bool(needs and json.loads(needs).get("image"))


def offer(session: Session, nodes: Sequence[Node], waiting: Iterable[QueuedJob]) -> None:
    """`waiting` has the jobs with an image that stay queued, in the queue's order. A worker gets one at a time."""
    if not (first := list(islice(waiting, MAX_LOOKED_AT))):
        return
    zones = zones_of(nodes, [], [], [])
    wanted = dict(islice(((job.id, found) for job in first if (found := _likely_workers(job, zones))), MAX_JOBS))
    rows = session.scalars(select(Prefetch).where(Prefetch.job_id.in_(wanted) | ~Prefetch.is_over)).all()
    busy = {row.worker_id for row in rows if not row.is_over}
    for job_id, (most, workers) in wanted.items():
        asked = {row.worker_id for row in rows if row.job_id == job_id}.intersection(workers)
        new = [each for each in workers if each not in asked and each not in busy][: max(0, most - len(asked))]
        queued = select(Job.image_digest).where(Job.id == job_id, Job.state == State.QUEUED)
        if new and (job := session.execute(queued.with_for_update(key_share=True)).first()):
            # One worker looks the tag up. The others then ask the registry only if they lack the image.
            new = new if job.image_digest else [] if asked else new[:1]
            session.add_all(Prefetch(job_id=job_id, worker_id=each) for each in new)
            busy.update(new)


def _likely_workers(job: QueuedJob, zones: Mapping[ZoneKey, Zone]) -> tuple[int, list[str]] | None:
    """How many are to have its image, and all that could run it, with the most free devices first."""
    fewest = replace(job, devices=job.min_devices or job.devices)
    suitable = [node for zone in choose(fewest, zones, [], {}, 0).zones for node in zone.suitable(job.needs).values()]
    if not suitable:
        return None
    most = max(WORKERS, 2 * math.ceil(job.devices / max(node.devices for node in suitable)))
    return most, list(dict.fromkeys(node.id for node in sorted(suitable, key=lambda node: -len(node.free))))
