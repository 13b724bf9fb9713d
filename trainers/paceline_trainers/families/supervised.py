"""Classification by cross-entropy, and regression by squared error on standardised targets."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from paceline.spec import JobSpec
from paceline.spec.networks import AutoNetwork, CnnSpec, MlpSpec, ResnetSpec
from paceline_trainers.datasets.decoding import NumpyArray
from paceline_trainers.datasets.loading import Description
from paceline_trainers.engine import Batch, Losses, Part, Run
from paceline_trainers.families.family import Family
from paceline_trainers.networks import build_network


def _network(spec: JobSpec, data: Description) -> MlpSpec | CnnSpec | ResnetSpec:
    if not isinstance(network := spec.trainer.network, AutoNetwork):
        return network
    return (MlpSpec if data.inputs.layout == "table" else CnnSpec)(dropout=network.dropout)


class Supervised(Family):
    def __init__(self, spec: JobSpec, data: Description) -> None:
        self.target = data.target
        self.network = build_network(_network(spec, data), data.inputs.network_shape, data.target.outputs)
        self.parts = {"model": Part(self.network)}

    @classmethod
    def resolve(cls, spec: JobSpec, data: Description) -> None:
        spec.trainer.task, spec.trainer.network = data.target.task, _network(spec, data)

    def step(self, run: Run) -> None:
        run.update(self.objective, run.draw())

    def objective(self, chunk: Batch) -> Losses:
        outputs = self.network(chunk.inputs).float()  # (rows, classes) or, like the targets, (rows, outputs)
        if self.target.task == "regression":
            return Losses(model=functional.mse_loss(outputs, chunk.targets))
        accuracy = (outputs.argmax(1) == chunk.targets).float().mean()
        return Losses(model=functional.cross_entropy(outputs, chunk.targets), metrics={"accuracy": accuracy})

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        outputs = self.network(batch.inputs).float()
        if self.target.task == "regression":
            return {"error": outputs - batch.targets, "target": batch.targets}
        loss = functional.cross_entropy(outputs, batch.targets, reduction="none")
        return {"loss": loss, "accuracy": (outputs.argmax(1) == batch.targets).float()}

    def score(self, outputs: Batch) -> Mapping[str, float]:
        if self.target.task == "classification":
            return super().score(outputs)
        squared = outputs.error.double().square().mean(0)  # (outputs,)
        variance = outputs.target.double().var(0, correction=0)
        in_units = squared * squared.new_tensor(self.target.std).square()
        r2 = 1 - squared / variance
        return {"loss": squared.mean().item(), "rmse": in_units.mean().sqrt().item(), "r2": r2.mean().item()}

    def predict(self, inputs: Tensor) -> NumpyArray:
        return self.target.decode(self.network(inputs).float().cpu())
