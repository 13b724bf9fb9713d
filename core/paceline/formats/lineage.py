"""What a checkpoint was made from. It travels with the checkpoint, so it has only ids and hashes, and no names."""

from typing import Literal

from pydantic import BaseModel, Field

LINEAGE = ".paceline-lineage.json"
"""In an exported folder, and in the download of a script's checkpoint, which has no manifest.

It is hidden, as pandas and `datasets` then pass over it when they read a whole folder.
"""


class Ingredient(BaseModel):
    kind: Literal["job", "data", "code", "base", "image"]
    field: str = Field(description="Where the spec names it.")
    id: str = Field(description="Of a job or a dataset; or a built-in dataset's name, or an image's reference.")
    checkpoint: str | None = Field(None, description="Which of that job's checkpoints was read.")
    sha256: str | None = None
    replaced: bool = Field(False, description="It was used until the job was resumed with other code.")


class Lineage(BaseModel):
    job: str
    parents: list[Ingredient]

    def as_file(self) -> bytes:
        return f"{self.model_dump_json(indent=1, exclude_defaults=True)}\n".encode()
