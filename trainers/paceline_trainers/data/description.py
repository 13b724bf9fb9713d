"""What a job's data is like. It is fitted on the training rows, and travels in every checkpoint."""

from collections import Counter
from typing import Annotated, Any

from pydantic import BaseModel, Field

from paceline.errors import first_few
from paceline.formats.files.streams import DataError
from paceline.spec.families.kind import Labels
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.own import OwnInputs
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.tabular import TabularEncoding
from paceline_trainers.data.targets import Target
from paceline_trainers.data.world import World

SHOWN = 12


Inputs = Annotated[ArrayInputs | TableInputs | OwnInputs, Field(discriminator="form")]


class HeldOut(BaseModel):
    """How the validation rows were picked, so that a job that goes on from these weights keeps each row on its side."""

    by: str
    """Such as `rows`, `time`, or `group` and the column."""
    seed: int
    fraction: float
    groups: int | None = None
    """How many groups, or different rows, were held out, if rows were kept together."""
    cutoffs: list[tuple[str, float]] = []
    """By class, from the rarest, the lot below which a row or a group is held out."""


class Streamed(BaseModel):
    lanes: int
    """The most blocks that are shuffled together."""
    sample_rows: int
    """The most that the sample has."""
    sample: str
    """It stands for the rows from which all the rest was fitted."""


class Description(BaseModel):
    inputs: Inputs = OwnInputs()
    second: Inputs | None = None
    """If the data has two views, `inputs` is the first. A batch has this one as `second`."""
    target: Target | None = None
    world: World | None = None
    """Of an off-policy job, whose `inputs` are the observations."""
    base: PretrainedBase | None = Field(None, exclude_if=lambda base: base is None)
    """The pretrained model that the network begins as."""
    held_out: HeldOut | None = Field(None, exclude_if=lambda way: way is None)
    """None for a plain shuffle, and in a job from before rules 3."""
    streamed: Streamed | None = Field(None, exclude_if=lambda way: way is None)
    train_rows: int = 0
    validation_rows: int = 0
    detected: dict[str, Any] = Field({}, exclude=True)
    """What the files decide in the spec's `data`, such as `features`. A checkpoint has these in its spec."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row of a batch's `inputs`."""
        return self.inputs.network_shape

    @property
    def outputs(self) -> int:
        """The number of classes, or of targets a row."""
        return self.target.outputs if self.target else 0

    @property
    def tabular(self) -> TabularEncoding | None:
        """If the inputs are encoded for the network of that name."""
        return None if isinstance(self.inputs, OwnInputs) else self.inputs.tabular

    @property
    def has_images(self) -> bool:
        return len(self.shape) == 3

    def check_has_inputs(self) -> None:
        if not self.shape:
            raise DataError("each row of data.dataset must be a tensor, or a pair of a tensor and a target")

    def summary(self, labels: Labels) -> str:
        rows = f"Read {self.train_rows:,} training and {self.validation_rows:,} validation"
        rows = rows.replace("Read", "There are") if self.streamed else rows
        if isinstance(self.inputs, TableInputs):
            kinds = Counter(feature.kind for feature in self.inputs.features)
            names = {kind: [each.name for each in self.inputs.features if each.kind == kind] for kind in kinds}
            text = f"{rows} rows. Columns by kind: {'; '.join(f'{kind}: {some(names[kind])}' for kind in kinds)}."
        else:
            text = f"{rows} {'images' if self.has_images else 'rows'}" + (
                f" of shape {self.shape}." if self.shape else "."
            )
        if self.second:
            text += f" The second view has rows of shape {self.second.network_shape}."
        if not (target := self.target):
            return text
        if target.task == "regression":
            return f'{text} The task is regression on "{target.name}".'
        counts = [f"{label} ({count:,})" for label, count in zip(target.classes, target.counts, strict=True)]
        if target.task == "multilabel":
            return f'{text} The task is multilabel, with {len(counts):,} labels from "{target.name}": {some(counts)}.'
        use = f"{sum(target.counts):,} rows are labelled" if labels == "partial" else "The task is classification"
        return f'{text} {use} by "{target.name}", into {len(counts):,} classes: {some(counts)}.'


def some(words: list[str]) -> str:
    return first_few(words, SHOWN)
