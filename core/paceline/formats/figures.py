"""The data of a job's artifacts. Ranks report only these; the plots are drawn when somebody asks for one."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

CURVES = "curves"
COMPLETIONS = "completions"

Numbers = list[float | None]


class _Figure(BaseModel):
    def as_json(self) -> dict[str, Any]:
        """With null for each number that is not finite."""
        return dict(json.loads(self.model_dump_json()))


class Curves(_Figure):
    """Each value is the mean over the steps since the point before, or None if none of them had one."""

    kind: Literal["curves"] = "curves"
    steps: list[int]
    values: dict[str, Numbers]


class RateSurvey(_Figure):
    kind: Literal["survey"] = "survey"
    rates: list[float]
    losses: Numbers
    smoothed: Numbers
    suggested_lr: float
    ending: str


class Confusion(_Figure):
    kind: Literal["confusion"] = "confusion"
    classes: list[str]
    counts: list[list[int]]
    """Rows of the data, by their actual class and then by the predicted one."""


class Mistake(BaseModel):
    row: str
    actual: str
    predicted: str
    probability: float | None
    """That the model gave to the predicted class."""
    image: str | None = None
    """A PNG, in base64."""


class Mistakes(_Figure):
    """The wrong predictions with the largest losses, the worst first."""

    kind: Literal["mistakes"] = "mistakes"
    items: list[Mistake]


class Predictions(_Figure):
    """In the target's own units, for each of its first outputs."""

    kind: Literal["predictions"] = "predictions"
    target: str
    actual: list[Numbers]
    predicted: list[Numbers]
    names: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)
    """Of the outputs, if they are a table's columns."""


class Residuals(_Figure):
    """Each actual value less its prediction, for the rows and outputs of `Predictions`."""

    kind: Literal["residuals"] = "residuals"
    target: str
    names: list[str]
    predicted: list[Numbers]
    residuals: list[Numbers]


def _defined(value: float | None) -> float | None:
    return value if value == value else None


Score = Annotated[float | None, AfterValidator(_defined)]
"""None where it is not defined, as the precision of a class that is never predicted."""


class ClassScores(BaseModel):
    label: str
    rows: int
    predicted: int
    precision: Score
    recall: Score
    f1: Score
    auc: Score
    average_precision: Score
    threshold: Score


class ClassReport(_Figure):
    kind: Literal["report"] = "report"
    classes: list[ClassScores]
    left_out: int
    """How many more classes there are, all with fewer mistakes."""


class ClassCurve(BaseModel):
    label: str
    x: list[float]
    y: list[float]
    area: float
    point: tuple[Score, Score]
    """Where the model's own predictions lie."""
    share: float
    """Of the rows, those that have the class."""


class ClassCurves(_Figure):
    """For each class against all the others: recall by false positive rate, or precision by recall."""

    kind: Literal["class_curves"] = "class_curves"
    plot: Literal["roc", "precision-recall"]
    curves: list[ClassCurve]


class Grid(_Figure):
    """Pictures side by side, as one PNG in base64."""

    kind: Literal["grid"] = "grid"
    image: str
    rows: list[str]
    """A caption for each row of pictures."""


class Scatter(_Figure):
    kind: Literal["scatter"] = "scatter"
    axes: tuple[str, str]
    points: dict[str, tuple[Numbers, Numbers]]
    """By the name of each group."""
    grey: list[str] = Field(default_factory=list)
    """The groups that are only a background, and take none of the ten colours."""


class RoutePlan(BaseModel):
    name: str
    cost: float
    depot: tuple[float, float]
    routes: list[list[tuple[float, float]]]
    """For each, the places of its customers in the order in which they are served."""


class Routes(_Figure):
    kind: Literal["routes"] = "routes"
    plans: list[RoutePlan]


class Completion(BaseModel):
    row: str
    prompt: str
    expected: str
    completion: str
    stopped: bool
    """Whether the model ended it by itself."""


class Completions(_Figure):
    """What a language model writes for a few prompts."""

    kind: Literal["completions"] = "completions"
    items: list[Completion]

    def as_text(self) -> str:
        return "\n".join(
            f"=== {each.row} ===\n{each.prompt}\n--- expected ---\n{each.expected}\n"
            f"--- the model{'' if each.stopped else ', cut off before it stopped'} ---\n{each.completion}\n"
            for each in self.items
        )


Figure = (
    Curves
    | Completions
    | RateSurvey
    | Confusion
    | Mistakes
    | Predictions
    | Residuals
    | ClassReport
    | ClassCurves
    | Grid
    | Scatter
    | Routes
)

FIGURE = TypeAdapter[Figure](Annotated[Figure, Field(discriminator="kind")])


def stem_of(name: str) -> str:
    """A figure's name, which own code may have chosen, made safe for a path or a header."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:100]


def files_of(name: str, with_svg: bool = False) -> dict[str, str]:
    """The artifacts that a figure gives, with their media types."""
    stem = stem_of(name)
    is_text = re.fullmatch(rf"{COMPLETIONS}(-epoch-\d+)?", stem)
    shown = {f"{stem}.txt": "text/plain"} if is_text else {f"{stem}.png": "image/png"}
    if with_svg and not is_text:
        shown[f"{stem}.svg"] = "image/svg+xml"
    return shown | {f"{stem}.json": "application/json"}
