"""Trains a spec in this process, for the benchmarks of quality."""

import contextlib
import io
import time
from pathlib import Path
from typing import NamedTuple

from paceline_trainers import Model, load, train


class Trained(NamedTuple):
    model: Model
    printed: str
    cpu_seconds: float


def trained(spec, folder, checkpoint="best"):
    """It goes on from whatever an earlier run has left in `folder`."""
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        best = train(spec, folder, resume=True)
    model = load(best if checkpoint == "best" else Path(folder, checkpoint))
    return Trained(model, printed.getvalue(), time.process_time() - began)
