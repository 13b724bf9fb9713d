"""A job's metrics as a TensorBoard run."""

import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from paceline_cli.display import Json


def write_run(folder: Path, job: Json, items: Sequence[Json]) -> None:
    """One point for each item of the metrics. An earlier export of the job to this folder is replaced."""
    from tensorboardX import SummaryWriter

    suffix = f".{Path(job['id']).name}"
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob("events.out.tfevents.*"):
        if earlier.name.endswith(suffix):
            earlier.unlink()
    # Time spent paused or queued is left out, so the relative axis shows training time.
    clock = datetime.fromisoformat(job["started_at"] or job["created_at"]).timestamp()
    with SummaryWriter(str(folder.absolute()), filename_suffix=suffix) as writer:
        for item in items:
            clock += item["seconds"]
            for name, value in item["values"].items():
                writer.add_scalar(name, math.nan if value is None else value, item["step"], walltime=clock)
