"""Classification by cross-entropy, and regression by squared error on standardised targets."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.formats.figures import Figure
from paceline.spec import JobSpec
from paceline.spec.fields import unknown
from paceline.spec.supervised import SupervisedSpec
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.targets import Target
from paceline_trainers.engine import Batch, Losses, Part, Run, Source, Trainer, TrainingError
from paceline_trainers.families import diagnosis
from paceline_trainers.families.family import Family
from paceline_trainers.networks import build_network, choose_network


class Supervised(Trainer):
    def __init__(self, spec: SupervisedSpec, data: Description) -> None:
        assert data.target
        self.data, self.target = data, data.target
        network = choose_network(spec.network, data.shape, data.train_rows)
        self.network = build_network(network, data.shape, data.outputs)
        self.parts = {"model": Part(self.network)}
        self.weights = _ClassWeights(spec, data.target) if spec.balance_classes or spec.class_weights else None
        self.state = {"class_weights": self.weights} if self.weights else {}

    def step(self, run: Run) -> None:
        run.update(self.objective, run.draw())

    def predict(self, batch: Batch) -> Tensor:
        outputs: Tensor = self.network(batch.inputs).float()
        if outputs.shape != (expected := (batch.inputs.shape[0], self.target.outputs)):
            if outputs.dim() == 1 == self.target.outputs:
                return outputs.unsqueeze(1)
            raise TrainingError(
                "user_code", f"the network gives the shape {tuple(outputs.shape)}, and must give {expected}"
            )
        return outputs

    def objective(self, chunk: Batch) -> Losses:
        outputs = self.predict(chunk)  # (rows, classes) or, like the targets, (rows, outputs)
        if self.target.task == "regression":
            return Losses(model=functional.mse_loss(outputs, chunk.targets))
        metrics = {"accuracy": (outputs.argmax(1) == chunk.targets).float().mean()}
        if not self.weights:
            return Losses(model=functional.cross_entropy(outputs, chunk.targets), metrics=metrics)
        weights = self.weights(chunk.targets)
        total = (weights * functional.cross_entropy(outputs, chunk.targets, reduction="none")).sum()
        return Losses(model=total / weights.sum().clamp(min=1e-30), metrics=metrics, denominator=weights.sum())

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        outputs = self.predict(batch)
        if self.target.task == "regression":
            return {"error": outputs - batch.targets, "target": batch.targets}
        loss = functional.cross_entropy(outputs, batch.targets, reduction="none")
        weight = self.weights(batch.targets) if self.weights else torch.ones_like(loss)
        probability, predicted = outputs.softmax(1).amax(1), outputs.argmax(1)
        return Batch(loss=loss, weight=weight, target=batch.targets, predicted=predicted, probability=probability)

    def score(self, outputs: Batch) -> Mapping[str, float]:
        if self.target.task == "classification":
            loss = (outputs.loss.double() * outputs.weight).sum() / outputs.weight.double().sum().clamp(min=1e-30)
            return {"loss": loss.item(), "accuracy": (outputs.predicted == outputs.target).double().mean().item()}
        squared = outputs.error.double().square().mean(0)  # (outputs,)
        variance = outputs.target.double().var(0, correction=0)
        in_units = squared * squared.new_tensor(self.target.std).square()
        r2 = 1 - squared / variance
        return {"loss": squared.mean().item(), "rmse": in_units.mean().sqrt().item(), "r2": r2.mean().item()}

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        if self.target.task == "regression":
            return {"predictions": diagnosis.predictions(self.target, outputs.target, outputs.target + outputs.error)}
        return {
            "confusion": diagnosis.confusion(self.target, outputs.target, outputs.predicted),
            "mistakes": diagnosis.mistakes(self.data, outputs, source),
        }


class _ClassWeights(nn.Module):
    def __init__(self, spec: SupervisedSpec, target: Target) -> None:
        super().__init__()
        if target.task != "classification":
            raise TrainingError("data", "class weights need classes, and the task is regression")
        labels = [str(label) for label in target.classes]
        for label in spec.class_weights.keys() - labels:
            raise TrainingError("data", f"trainer.class_weights: the data has {unknown('class', label, labels)}")
        weights = torch.tensor([spec.class_weights.get(label, 1.0) for label in labels])
        counts = torch.tensor(target.counts)
        self.by_class = nn.Buffer(weights * counts.float().mean() / counts if spec.balance_classes else weights)

    def forward(self, targets: Tensor) -> Tensor:
        return self.by_class[targets]


def _resolve(spec: JobSpec, options: SupervisedSpec, data: Description) -> JobSpec:
    network = choose_network(options.network, data.shape, data.train_rows)
    return spec.replace(trainer=options.replace(network=network, task=data.target and data.target.task))


FAMILY = Family(Supervised, _resolve, backbone="model.")
