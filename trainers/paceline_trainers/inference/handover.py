"""Exports a checkpoint for the job that builds on it. A worker runs this as a program, for a script's input."""

import json
import os
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from paceline.errors import PacelineError
from paceline.formats.pretrained import LINK
from paceline_trainers.data.cache import Location
from paceline_trainers.inference.loading import Model


def export_checkpoint(sources: Mapping[str, Path], folder: Path) -> None:
    """`sources` are as `sources_of` names them. No code of the job's runs, and nothing is unpickled."""
    below = {name.removeprefix(f"{LINK}/"): path for name, path in sources.items() if name.startswith(f"{LINK}/")}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpoint = Path(scratch, "checkpoint")
        for name in (each for each in sources if not each.startswith(f"{LINK}/")):
            (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
            (checkpoint / name).symlink_to(sources[name].absolute())
        Model(checkpoint, base=Location(LINK, Path(scratch), below), unread=True).write_pretrained(folder)


def _end_with_the_worker() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    paths = {name: Path(path) for name, path in json.loads(sys.stdin.readline()).items()}
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    try:
        export_checkpoint(paths, Path(sys.argv[1]))
    except PacelineError as error:
        print(*str(error).split(), file=sys.stderr)
        sys.exit(os.EX_DATAERR)
