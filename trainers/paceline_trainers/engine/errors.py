"""How training fails."""

from paceline.errors import PacelineError


class TrainingError(PacelineError):
    """A failure that a retry would only repeat. `kind` is one of the job's error kinds."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class PeerLostError(Exception):
    """Another rank has died, hung or been cut off. The job can go on from its last checkpoint."""
