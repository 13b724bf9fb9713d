"""The program with which a worker exports a checkpoint for a script's input."""

import json
import os
import sys
import threading
from pathlib import Path

from paceline.errors import PacelineError
from paceline_trainers.inference.loading import export_checkpoint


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
