"""What a supervised trainer does differently for classes, for several labels, and for numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.errors import unknown
from paceline.formats.figures import Figure
from paceline.formats.rules import RULES, Since
from paceline.spec.families.supervised import SupervisedSpec
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.tables.categories import label_finder
from paceline_trainers.engine import Batch, Losses, Source, TrainingError
from paceline_trainers.families.supervised import baseline, diagnosis, scores
from paceline_trainers.families.supervised.scores import ClassCounts, Ranking, macro, mean_over, total_over
from paceline_trainers.families.supervised.thresholds import add_threshold, decide, threshold_of, thresholds_of_others

MAX_RANKED = 1000
"""With more classes than this, each row's probabilities are not kept, and there is no AUC or average precision."""


class SupervisedTask(ABC):
    weights: nn.Module | None = None

    def __init__(self, spec: SupervisedSpec, data: Description, network: nn.Module) -> None:
        assert data.target
        self.spec, self.data, self.target, self.network = spec, data, data.target, network
        if spec.threshold and not self.target.takes_threshold:
            task = "the task is regression" if not self.target.classes else f"there are {self.target.outputs:,} classes"
            raise TrainingError("data", f"trainer.threshold is for two classes or for multi-label, and {task}")
        if spec.threshold:
            add_threshold(network, self.target, spec.threshold)
        if spec.balance_classes or spec.class_weights:
            self.weights = _ClassWeights(spec, data)

    @abstractmethod
    def pool(self, members: Tensor) -> Tensor:
        """An ensemble's outputs (rows, outputs), from those of its members (members, rows, outputs)."""

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Losses: ...

    @abstractmethod
    def evaluate(self, outputs: Tensor, targets: Tensor) -> Batch: ...

    @abstractmethod
    def score(self, parts: Sequence[Batch]) -> dict[str, float]:
        """From what `evaluate` gave. A prediction job's rows come in parts, of which one is in memory at a time."""

    @abstractmethod
    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]: ...

    @abstractmethod
    def compare(self, outputs: Batch, draws: int) -> baseline.Comparison: ...


class Regression(SupervisedTask):
    def pool(self, members: Tensor) -> Tensor:
        return members.mean(0)

    def losses(self, outputs: Tensor, targets: Tensor) -> Losses:
        return Losses(model=functional.mse_loss(outputs, targets))

    def evaluate(self, outputs: Tensor, targets: Tensor) -> Batch:
        return Batch(error=outputs - targets, target=targets)

    def score(self, parts: Sequence[Batch]) -> dict[str, float]:
        squared = mean_over(parts, lambda each: each.error.double().square())  # (outputs,)
        centre, std = mean_over(parts, lambda each: each.target), squared.new_tensor(self.target.std)
        variance = mean_over(parts, lambda each: (each.target - centre).square())
        return {
            "loss": squared.mean().item(),
            "rmse": (squared * std.square()).mean().sqrt().item(),
            "mae": (mean_over(parts, lambda each: each.error.abs()) * std).mean().item(),
            "r2": (1 - squared / variance).mean().item(),
        }

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        drawn = diagnosis.predictions(self.target, outputs.target, outputs.target + outputs.error)
        return {"predictions": drawn, "residuals": diagnosis.residuals(drawn)}

    def compare(self, outputs: Batch, draws: int) -> baseline.Comparison:
        return baseline.compare_numbers(
            self.target, _numpy(outputs.target.double()), _numpy(outputs.error.double()), draws
        )


class Labelling(SupervisedTask):
    """What one class a row and several labels a row share. `evaluate` gives `probabilities`, if they are kept."""

    @property
    def scored(self) -> list[int]:
        """The classes over which scores are averaged."""
        return list(range(self.target.outputs))

    @abstractmethod
    def has(self, actual: NumpyArray, number: int) -> NumpyArray:
        """Which rows have this class."""

    def predicted(self, outputs: Batch) -> Tensor:
        if "decided" in outputs:
            return outputs.decided
        probabilities, threshold = outputs.probabilities, threshold_of(self.network)
        return decide(self.target, probabilities, None if threshold is None else threshold.to(probabilities.device))

    def counts(self, outputs: Batch) -> ClassCounts:
        actual, predicted = (
            _numpy(each.bool() if each.dim() == 2 else each) for each in (outputs.target, self.predicted(outputs))
        )
        return ClassCounts.of(actual, predicted, self.target.outputs)

    def rankings(self, outputs: Batch, classes: list[int]) -> Iterator[Ranking]:
        if "probabilities" in outputs:
            probabilities, actual = _numpy(outputs.probabilities), _numpy(outputs.target)
            yield from (Ranking.of(probabilities[:, at], self.has(actual, at)) for at in classes)

    def choose_threshold(self, outputs: Batch) -> None:
        """The model gets the threshold of all these rows. To be scored, each is `decided` by that of the others."""
        if (threshold := threshold_of(self.network)) is None:
            return
        threshold.copy_(torch.tensor([each.best_threshold for each in self.rankings(outputs, self.scored)]))
        if getattr(self.data.inputs, "rules", RULES) >= Since.HELD_OUT_THRESHOLDS and "probabilities" in outputs:
            probabilities, actual = _numpy(outputs.probabilities), _numpy(outputs.target)
            others = [thresholds_of_others(probabilities[:, at], self.has(actual, at)) for at in self.scored]
            each_row = torch.from_numpy(np.stack(others, 1)).to(outputs.probabilities)  # (rows, scored)
            outputs["decided"] = decide(self.target, outputs.probabilities, each_row)

    def _areas(self, parts: Sequence[Batch], rows: int, number: int) -> tuple[float, float]:
        columns = ((_numpy(each.probabilities[:, number]), self.has(_numpy(each.target), number)) for each in parts)
        if len(parts) > 1 and rows > scores.RANKED_ROWS:
            return scores.areas(Ranking.slices(columns))
        copies = [(probabilities.copy(), actual.copy()) for probabilities, actual in columns]  # a view holds its part
        return scores.areas([Ranking.of(*map(np.concatenate, zip(*copies, strict=True)))])

    def ranking_scores(self, parts: Sequence[Batch], counts: ClassCounts) -> dict[str, float]:
        ranked = self.scored if "probabilities" in parts[0] else []
        areas = np.array([self._areas(parts, counts.rows, each) for each in ranked]).reshape(-1, 2)
        found = {
            "auc": macro(areas[:, 0]),
            "average_precision": macro(areas[:, 1]),
            "f1": macro(counts.f1[self.scored]),
        }
        threshold = threshold_of(self.network)
        return found | ({"threshold": threshold.item()} if threshold is not None and len(threshold) == 1 else {})

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        counts, threshold = self.counts(outputs), threshold_of(self.network)
        listed = diagnosis.hardest(counts, diagnosis.MAX_REPORTED)
        thresholds = {} if threshold is None else dict(zip(self.scored, threshold.tolist(), strict=True))
        report = diagnosis.report(self.target, counts, listed, self.rankings(outputs, listed), thresholds)
        drawn = self.scored if len(self.scored) == 1 else diagnosis.hardest(counts, diagnosis.MAX_CURVES)
        return {
            "report": report,
            **diagnosis.curves(self.target, counts, dict(zip(drawn, self.rankings(outputs, drawn), strict=False))),
        }

    @property
    def rebalanced(self) -> bool:
        return bool(self.weights or self.spec.threshold)


class Classification(Labelling):
    @property
    def scored(self) -> list[int]:
        return [self.target.positive] if self.target.outputs == 2 else super().scored

    def has(self, actual: NumpyArray, number: int) -> NumpyArray:
        return np.asarray(actual == number)

    def predicted(self, outputs: Batch) -> Tensor:
        return super().predicted(outputs) if self.spec.threshold else outputs.likeliest

    def pool(self, members: Tensor) -> Tensor:
        return members.log_softmax(2).logsumexp(0)

    def losses(self, outputs: Tensor, targets: Tensor) -> Losses:
        metrics = {"accuracy": (outputs.argmax(1) == targets).float().mean()}
        if not self.weights:
            return Losses(model=functional.cross_entropy(outputs, targets), metrics=metrics)
        weights = self.weights(targets)
        total = (weights * functional.cross_entropy(outputs, targets, reduction="none")).sum()
        return Losses(model=total / weights.sum().clamp(min=1e-30), metrics=metrics, denominator=weights.sum())

    def evaluate(self, outputs: Tensor, targets: Tensor) -> Batch:
        loss, probabilities = functional.cross_entropy(outputs, targets, reduction="none"), self.target.finish(outputs)
        weight = self.weights(targets) if self.weights else torch.ones_like(loss)
        brier = probabilities.square().sum(1) - 2 * probabilities.gather(1, targets[:, None])[:, 0] + 1
        rows = Batch(loss=loss, weight=weight, brier=brier, target=targets, likeliest=outputs.argmax(1))
        rows["probability"] = probabilities.amax(1)
        return Batch(rows, probabilities=probabilities) if self.target.outputs <= MAX_RANKED else rows

    def score(self, parts: Sequence[Batch]) -> dict[str, float]:
        total = total_over(parts, lambda each: each.weight).clamp(min=1e-30)
        loss = (total_over(parts, lambda each: each.loss.double() * each.weight) / total).item()
        brier = (total_over(parts, lambda each: each.brier.double() * each.weight) / total).item()
        counts = reduce(add, map(self.counts, parts))
        found = {"loss": loss, "accuracy": counts.both.sum() / counts.rows, "balanced_accuracy": macro(counts.recall)}
        return found | self.ranking_scores(parts, counts) | {"brier": brier / 2 if self.target.outputs == 2 else brier}

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        rows = Batch(outputs, predicted=(predicted := self.predicted(outputs)))
        if self.spec.threshold:
            rows["probability"] = outputs.probabilities.gather(1, predicted[:, None])[:, 0]
        return {
            "confusion": diagnosis.confusion(self.target, outputs.target, predicted),
            "mistakes": diagnosis.mistakes(self.data, rows, source),
            **super().figures(outputs, source),
        }

    def compare(self, outputs: Batch, draws: int) -> baseline.Comparison:
        return baseline.compare_classes(self.target, self.counts(outputs), self.rebalanced, draws)


class Multilabel(Labelling):
    def has(self, actual: NumpyArray, number: int) -> NumpyArray:
        return actual[:, number]

    def pool(self, members: Tensor) -> Tensor:
        return functional.logsigmoid(members).logsumexp(0) - functional.logsigmoid(-members).logsumexp(0)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(rows,). A label's weight is that of the rows that have it."""
        loss = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return (loss * self._weight(targets)).mean(1)

    def _weight(self, targets: Tensor) -> Tensor | float:
        return 1 + targets * (self.weights(slice(None)) - 1) if self.weights else 1.0

    def losses(self, outputs: Tensor, targets: Tensor) -> Losses:
        accuracy = ((outputs >= 0) == targets.bool()).all(1).float().mean()
        return Losses(model=self._loss(outputs, targets).mean(), metrics={"accuracy": accuracy})

    def evaluate(self, outputs: Tensor, targets: Tensor) -> Batch:
        probabilities = self.target.finish(outputs)
        brier = ((probabilities - targets).square() * self._weight(targets)).mean(1)
        return Batch(loss=self._loss(outputs, targets), brier=brier, target=targets, probabilities=probabilities)

    def score(self, parts: Sequence[Batch]) -> dict[str, float]:
        counts = reduce(add, map(self.counts, parts))
        return {
            "loss": mean_over(parts, lambda each: each.loss).item(),
            "accuracy": mean_over(parts, lambda each: (self.predicted(each) == each.target).all(1)).item(),
            "brier": mean_over(parts, lambda each: each.brier).item(),
            "balanced_accuracy": macro((counts.recall + counts.specificity) / 2),
        } | self.ranking_scores(parts, counts)

    def compare(self, outputs: Batch, draws: int) -> baseline.Comparison:
        return baseline.compare_labels(self.counts(outputs), self.rebalanced, draws)


TASKS: dict[str, type[SupervisedTask]] = {
    "regression": Regression,
    "classification": Classification,
    "multilabel": Multilabel,
}


class _ClassWeights(nn.Module):
    def __init__(self, spec: SupervisedSpec, data: Description) -> None:
        super().__init__()
        if not (target := data.target) or target.task == "regression":
            raise TrainingError("data", "class weights need classes, and the task is regression")
        labels = [str(label) for label in target.classes]
        find, weights, counts = label_finder(labels), torch.ones(len(labels)), torch.tensor(target.counts).clamp(min=1)
        for label, weight in spec.class_weights.items():
            if (number := find(label)) is None:
                raise TrainingError("data", f"trainer.class_weights: the data has {unknown('class', label, labels)}")
            weights[number] = weight
        others = (data.train_rows - counts).clamp(min=1) if target.task == "multilabel" else counts.float().mean()
        self.by_class = nn.Buffer(weights * others / counts if spec.balance_classes else weights)

    def forward(self, classes: Tensor | slice) -> Tensor:
        return self.by_class[classes]


def _numpy(values: Tensor) -> NumpyArray:
    return values.cpu().numpy()
