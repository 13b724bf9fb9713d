"""What a job or a worker uses of its cores, memory, disk and GPUs."""

from collections.abc import Sequence
from typing import Annotated

import typer

import paceline
from paceline_cli.display import AsJson, Json, byte_size, local_time, print_json, print_table


def system(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The job's id.")] = None,
    worker: Annotated[str | None, typer.Option(help="Only this worker. With no job, all that it runs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the cores, memory, disk and GPUs that a job or a worker has used over time."""
    if job_id:
        points = [each for each in paceline.Client().system(job_id) if worker in (None, each["worker"])]
    elif worker:
        points = paceline.Client().worker_system(worker)
    else:
        raise typer.BadParameter("give a job's id, or --worker NAME")
    if as_json:
        return print_json(points)
    names = list(dict.fromkeys(name for each in points for name in each["values"]))
    rows = [(local_time(p["time"]), p["worker"], *(_shown(name, p["values"]) for name in names)) for p in points]
    print_table(("time", "worker", *(name.removesuffix("_bytes").replace("/", " ") for name in names)), rows)


def system_rows(job: Json, points: Sequence[Json]) -> dict[str, str]:
    """For `status`: what a running job uses now, and the most memory that it has had on one worker or GPU."""
    is_running = job["state"] == "running"
    latest = {each["worker"]: each["values"] for each in points if is_running and each["attempt"] == job["attempt"]}
    peaks: dict[str, float] = {}
    for name, value in (item for each in points for item in each["values"].items()):
        if name.endswith("memory_bytes"):
            place = "device" if name.startswith("gpu/") else "host"
            peaks[place] = max(value, peaks.get(place, 0))
    own = job["progress"].get("peak_memory_bytes") or {}  # a trainer knows of peaks between two samples
    peaks |= {place: max(size, peaks.get(place, 0)) for place, size in own.items()}
    return {
        "using": "\n".join(line for worker, values in sorted(latest.items()) for line in _lines(worker, values)),
        "peak memory": ", ".join(f"{place} {byte_size(int(size))}" for place, size in peaks.items()),
    }


def _lines(worker: str, values: Json) -> list[str]:
    cores, memory, disk = (_shown(name, values) for name in ("cpu", "memory_bytes", "disk_bytes"))
    gpus: dict[str, list[str]] = {}
    for name in (name for name in values if name.startswith("gpu/")):
        gpus.setdefault(name.split("/")[1], []).append(_shown(name, values))
    lines = (f"  GPU {index}: {', '.join(each)}" for index, each in gpus.items())
    return [f"{cores} cores, {memory} of memory and {disk} of disk on {worker}", *lines]


def _shown(name: str, values: Json) -> str:
    if (value := values.get(name)) is None:
        return ""
    if name.endswith("_bytes"):
        return byte_size(int(value))
    return f"{value:.2f}" if name == "cpu" else f"{value:.0f}{' W' if name.endswith('watts') else '%'}"
