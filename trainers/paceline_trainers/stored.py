"""A training job's checkpoint on this machine, with the spec and the data's description that it carries."""

from pathlib import Path

from pydantic import ValidationError

from paceline.formats.checkpoint import WEIGHTS, CheckpointError, read_manifest
from paceline.spec import JobSpec, SpecError, validate
from paceline_trainers.data.description import Description


class StoredModel:
    def __init__(self, folder: Path, needed: tuple[str, ...] = (WEIGHTS,)) -> None:
        self.manifest = read_manifest(folder, needed)
        try:
            self.spec = validate(JobSpec, self.manifest.spec)
            self.data = Description.model_validate(self.manifest.data)
        except (SpecError, ValidationError) as error:
            raise CheckpointError(f"{folder} needs another release, or a family's package: {error}") from None
