"""Finds the address of a job's run in Weights & Biases or MLflow, which both of them print."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from paceline.plane.records import MAX_TRACKER_RUNS, TrackerRun

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_ANNOUNCED = re.compile(r"View run (?:.{0,500}? )?at:? (https?://)(?:[^\s/]*@)?(\S+)")
_OF_MLFLOW = re.compile(r"/experiments/[^/]+/runs/")


class TrackerWatch:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def runs(self, lines: Iterable[str]) -> Iterator[TrackerRun]:
        """Those that are new. An address loses any password, and the key that W&B gives an anonymous run."""
        for line in lines:
            if "View run " not in line or len(self._seen) >= MAX_TRACKER_RUNS:
                continue
            if match := _ANNOUNCED.search(line := _COLOUR.sub("", line)):
                url, is_wandb = match[1] + match[2], "wandb: " in line
                url = url.partition("?")[0] if is_wandb else url
                if url not in self._seen and (is_wandb or _OF_MLFLOW.search(url)):
                    with suppress(ValueError):
                        run = TrackerRun(tracker="wandb" if is_wandb else "mlflow", url=url)
                        self._seen.add(url)
                        yield run
