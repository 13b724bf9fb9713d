"""A training job's checkpoint on this machine, with the spec and the data's description that it carries."""

from pathlib import Path

from pydantic import ValidationError

from paceline.formats.checkpoint import WEIGHTS, CheckpointError, read_manifest
from paceline.spec import JobSpec
from paceline_trainers.datasets.description import Description


class StoredModel:
    def __init__(self, folder: Path, needed: tuple[str, ...] = (WEIGHTS,)) -> None:
        self.manifest = read_manifest(folder, needed)
        try:
            self.spec = JobSpec.model_validate(self.manifest.spec)
            self.data = Description.model_validate(self.manifest.data)
        except ValidationError:
            raise CheckpointError(f"{folder} was not made from a job spec of this release") from None
