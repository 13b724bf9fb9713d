"""How training fails."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.errors import PacelineError

_NO_DETERMINISTIC_KERNEL = re.compile(r"(\S.*?) does not have a deterministic implementation")
_REPLACEMENTS = {
    "adaptive_avg_pool": "AvgPool with a fixed kernel, or a mean over the axes",
    "adaptive_max_pool": "MaxPool with a fixed kernel, or amax over the axes",
    "upsample": 'interpolation with mode="nearest"',
    "nll_loss2d": "the same loss on inputs reshaped to (positions, classes)",
}


class TrainingError(PacelineError):
    """A failure that a retry would only repeat. `kind` is one of the job's error kinds."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class PeerLostError(Exception):
    """Another rank has died, hung or been cut off. The job can go on from its last checkpoint."""


@contextmanager
def advising_on_determinism(own_code: bool) -> Iterator[None]:
    """torch's own message names a function that the user never called, and no setting of the spec."""
    try:
        yield
    except RuntimeError as error:
        if not (found := _NO_DETERMINISTIC_KERNEL.search(str(error))):
            raise
        instead = next((f" with {other}" for name, other in _REPLACEMENTS.items() if name in found[1]), "")
        remedy = f"Replace that operation{instead}" if own_code else "Use another network"
        message = (
            f"The model uses {found[1]}, for which torch has no kernel on this device that gives the same bits each "
            f"time. {remedy}, or set `deterministic: false`. The job then still resumes after a fault, but not to "
            "the same bits."
        )
        raise TrainingError("user_code" if own_code else "environment", message) from error
