"""How things look in a terminal. Results go to stdout, and all else to stderr."""

import json
import re
import shlex
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType
from rich.table import Table

Json = dict[str, Any]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[
    bool, typer.Option("--force", help="Also replace files that Paceline did not write, or that changed.")
]

# Names and log lines are users' text: no markup, and no escape sequences.
notes = Console(stderr=True, markup=False, emoji=False, highlight=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MINOR = ("grad_norm", "/lr", "/skipped", "/rested", "/beta", "/brier")


def plain(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else _CONTROL.sub("\ufffd", str(value))


def say(text: str, style: str | None = None) -> None:
    notes.print(plain(text), style=style, soft_wrap=True)


@contextmanager
def saying_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", style="yellow")
        yield


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def table_of(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> Table:
    table = Table(*map(plain, header or ()), box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        table.add_row(*map(plain, row))
    for column in table.columns:
        column.overflow = "fold"
    if header:
        table.columns[0].no_wrap = True  # ids are there to be copied
    return table


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    console.print(table_of(header, rows))


def local_time(stamp: str | None) -> str:
    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S") if stamp else ""


def byte_size(count: int) -> str:
    return filesize.decimal(count)


def share_done(what: str, done: int, total: int) -> str:
    return f"{what}: {byte_size(done)} of {byte_size(total)} ({done * 100 // max(total, 1)}%)"


class TransferLine:
    """A client's `progress`. In a terminal it is one line that changes; elsewhere, a line every few seconds."""

    def __init__(self) -> None:
        self._seconds = 0.2 if notes.is_terminal else 2.0
        self._due_at: float | None = None
        self._is_shown = False

    def __call__(self, what: str, done: int, total: int) -> None:
        clock, is_over = time.monotonic(), done >= total
        self._due_at = self._due_at or clock + self._seconds
        if self._is_shown if is_over else clock >= self._due_at:
            if self._is_shown and notes.is_terminal:
                notes.control(Control.move(y=-1), Control((ControlType.ERASE_IN_LINE, 2)))
            notes.print(plain(share_done(what, done, total)), style="dim", no_wrap=True, overflow="ellipsis")
            self._due_at, self._is_shown = clock + self._seconds, True
        if is_over:
            self._due_at, self._is_shown = None, False


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def scores(values: Mapping[str, float | None]) -> str:
    """The metrics that say how good the model is."""
    return "  ".join(f"{name} {plain(value) or 'nan'}" for name, value in values.items() if not name.endswith(_MINOR))


def preparing(job: Json) -> Json | None:
    """What a worker is doing with the job's data before the first step, if anything."""
    return job["progress"].get("preparing") if job["state"] in ("queued", "running") else None


def true_epoch(job: Json, epoch: int) -> float:
    """Epochs are numbered from 1, so the last of 6.5 is the seventh, and yet it ends at 6.5."""
    epochs = job["spec"].get("epochs")
    return epochs if isinstance(epochs, float) and epochs < epoch else epoch


def position(job: Json) -> str:
    progress = job["progress"]
    if work := preparing(job):
        return share_done(f"{work['activity']} {work['field']}", work["done_bytes"], work["total_bytes"])
    if not progress["total_steps"]:
        return f"step {progress['step']}" if progress["step"] else ""
    epochs = job["spec"].get("epochs")
    epoch = f"epoch {true_epoch(job, progress['epoch']):g}/{epochs:g}, " if epochs else ""
    return f"{epoch}{'row' if job.get('kind') == 'predict' else 'step'} {progress['step']}/{progress['total_steps']}"


def pace(job: Json) -> str:
    progress = job["progress"]
    if job["state"] != "running" or progress["eta_seconds"] is None:
        return ""
    rows = progress["samples_per_second"]
    speed = "" if rows is None else f"{rows:,.{int(rows < 10)}f} rows/s, "
    speed += f"{progress['tokens_per_second']:,.0f} tokens/s, " if progress.get("tokens_per_second") else ""
    return f"{speed}{duration(progress['eta_seconds'])} left"


def profile(job: Json) -> dict[str, str]:
    seconds, peaks = (job["progress"].get(name) or {} for name in ("seconds", "peak_memory_bytes"))
    total = sum(seconds.values())
    return {
        "time": ", ".join(f"{phase} {each / total:.0%}" for phase, each in seconds.items() if total and each),
        "peak memory": ", ".join(f"{place} {byte_size(size)}" for place, size in peaks.items()),
    }


def _datasets_of(spec: Json) -> dict[str, str]:
    """Each id stands for one version."""
    data = {role: spec.get("data", {}).get(role) for role in ("train", "validation", "test")}
    named = data | {"input": spec.get("predict", {}).get("data")} | spec.get("inputs", {})
    return {
        name: each if isinstance(each, str) else each.get("dataset") or each["job"]
        for name, each in named.items()
        if each
    }


def print_job(job: Json, system: Mapping[str, str] | None = None) -> None:
    from paceline.spec.decisions import Decision  # the spec's schema is slow to import

    error = job["error"]
    rows = {
        "id": job["id"],
        "name": job["name"],
        "kind": job.get("kind"),
        "sweep": job.get("sweep"),
        "command": command if isinstance(command := job["spec"].get("command", ""), str) else shlex.join(command),
        "image": job["spec"].get("image"),
        "image digest": job.get("image_digest"),
        "commit": (git := job["spec"].get("git")) and git["commit"] + (", with changes" if git["dirty"] else ""),
        "data": ", ".join(f"{name} {dataset}" for name, dataset in _datasets_of(job["spec"]).items()),
        "packages": " ".join(job.get("packages", ())),
        "owner": job["owner"],
        "project": job.get("project"),
        "tags": ", ".join(job.get("tags", ())),
        "state": ": ".join(filter(None, [job["state"], job["reason"]])),
        "error": error and f"{error['kind']}: {error['message']}",
        "warnings": "\n".join(each["message"] for each in job.get("warnings", ())),
        "progress": ", ".join(filter(None, [position(job), pace(job)])),
        "metrics": scores(job["metrics"]),
        "best metrics": "epochs" in job["spec"] and scores(job.get("best_metrics", {})),  # an older service has none
        **profile(job),
        **(system or {}),
        "tracker": "\n".join(each["url"] for each in job.get("tracker_runs", ())),
        "attempt": job["attempt"] and f"{job['attempt']}, on {', '.join(job['workers'])}; ranks: {job['ranks']}",
        "exact": not job.get("exact", True) and "no; it went on with another platform, so its bits may differ",
        "created": local_time(job["created_at"]),
        "finished": local_time(job["finished_at"]),
    }
    decided = [f"{path}: {Decision(**each)}" for path, each in job.get("decided", {}).items()]
    print_table(None, [row for row in (rows | {"decided": "\n".join(decided)}).items() if row[1]])
