"""What a user should know about a job's target and rows before trusting its results."""

import numpy as np

from paceline.spec.families.supervised import SupervisedSpec
from paceline_trainers.data.description import Description, some
from paceline_trainers.data.targets import Target

IMBALANCE = 5
"""The commonest class has more than so many times the rows of the rarest."""
MANY_CLASSES, MANY_UNNAMED_CLASSES = 10, 5


class CutTextsWarning(UserWarning):
    """Some of the texts to predict for are longer than the model reads."""


def advice_on_target(options: SupervisedSpec, data: Description) -> list[str]:
    """`options` are as the user gave them."""
    if not (target := data.target) or target.task == "regression":
        return []
    events = []
    if options.task == "auto" and not data.has_images and _looks_like_a_quantity(target):
        span = f"{target.outputs} whole numbers from {min(map(int, target.classes))} to {max(map(int, target.classes))}"
        events.append(
            f'The target "{target.name}" looks like a quantity, as it holds {span}. Each is taken for a class. '
            "To predict it as a number, set trainer.task: regression."
        )
    if unseen := [str(label) for label, count in zip(target.classes, target.counts, strict=True) if not count]:
        events.append(f"No training row has {some(unseen)}, which the model therefore cannot learn to predict.")
    if imbalance := _imbalance(options, target, data.train_rows):
        events.append(imbalance)
    return events


def _looks_like_a_quantity(target: Target) -> bool:
    named_as_classes = any(word in target.name.lower() for word in ("class", "label", "categor", "type"))
    whole = target.task == "classification" and all(type(label) is int for label in target.classes)
    return whole and target.outputs > (MANY_CLASSES if named_as_classes or target.name == "y" else MANY_UNNAMED_CLASSES)


def _imbalance(options: SupervisedSpec, target: Target, rows: int) -> str | None:
    if options.threshold or options.balance_classes or options.class_weights:
        return None
    counts = np.array([count or rows for count in target.counts])
    rarest = counts.argmin()
    commonest = rows - counts[rarest] if target.task == "multilabel" else max(target.counts)
    if commonest <= IMBALANCE * counts[rarest]:
        return None
    remedy = "trainer.balance_classes: true"
    remedy = f"trainer.threshold: auto, or {remedy}" if target.takes_threshold else remedy
    return (
        f'The classes are far from balanced: "{target.classes[rarest]}" has {counts[rarest]:,} of {rows:,} training '
        f"rows ({100 * counts[rarest] / rows:.2g}%). With such imbalance, judge the model by val/average_precision, "
        f"val/f1 or val/balanced_accuracy, and not by its accuracy. To have it predict rare classes more often, set "
        f"{remedy}."
    )
