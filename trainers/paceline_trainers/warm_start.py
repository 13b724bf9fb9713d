"""Begins a job from another job's weights, with what those weights take for granted: their network and scaling."""

from pathlib import Path

import safetensors.torch
from pydantic import ValidationError
from torch import nn

from paceline.formats.checkpoint import WEIGHTS, CheckpointError, read_manifest
from paceline.spec import JobSpec
from paceline.spec.generative import GanSpec, VaeGanSpec, VaeSpec
from paceline.spec.networks import AutoNetwork, CustomNetwork
from paceline.spec.routing import RoutingSpec
from paceline.spec.trainers import CustomSpec
from paceline_trainers.datasets.description import Description, some
from paceline_trainers.datasets.targets import Target
from paceline_trainers.engine import Trainer, TrainingError
from paceline_trainers.engine.checkpoints import weights_of
from paceline_trainers.engine.parts import plain_key

_ENCODERS = {"supervised": "model.", "contrastive": "model.encoder.", "multiview": "encoder.first."}
"""The kinds that can begin from each other's network, and where each keeps it."""


class WarmStart:
    """Reads only the weights and the manifest, so no code of the earlier job runs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._manifest = read_manifest(folder, needed=(WEIGHTS,))
            self._spec = JobSpec.model_validate(self._manifest.spec)
            self.data = Description.model_validate(self._manifest.data)
        except (CheckpointError, ValidationError) as error:
            raise TrainingError("data", f"warm_start: {error}") from None

    def lend_network(self, spec: JobSpec) -> None:
        """A spec that names no network gets the earlier job's."""
        ours, theirs = spec.trainer, self._spec.trainer
        if isinstance(ours, CustomSpec) or isinstance(theirs, CustomSpec):
            return
        if ours.kind != theirs.kind and not (ours.kind in _ENCODERS and theirs.kind in _ENCODERS):
            return
        if isinstance(ours, RoutingSpec) or isinstance(theirs, RoutingSpec):
            if isinstance(ours, RoutingSpec) and isinstance(theirs, RoutingSpec) and ours.has_default_network:
                ours.network = theirs.network
            return
        if isinstance(ours, VaeSpec | GanSpec | VaeGanSpec):
            ours.latent = ours.latent or getattr(theirs, "latent", None)
        if isinstance(ours.network, AutoNetwork):
            if isinstance(theirs.network, CustomNetwork):
                own = f"the earlier job's network is its own code, {theirs.network.factory}"
                raise TrainingError("user_code", f"warm_start: {own}; name it in trainer.network, and give its code")
            dropout = {} if ours.network.dropout is None else {"dropout": ours.network.dropout}
            ours.network = theirs.network.model_copy(update=dropout)

    def load_into(self, trainer: Trainer, kind: str, data: Description) -> str:
        """Copy each weight that has the same name and shape, and say what was and was not."""
        stored, live = safetensors.torch.load_file(self._folder / WEIGHTS), weights_of(trainer.parts)
        head = _head(trainer, data.outputs) if _meaning(data.target) != _meaning(self.data.target) else set()
        if (theirs := self._spec.trainer.kind) != kind and kind in _ENCODERS and theirs in _ENCODERS:
            stored = {_moved(key, _ENCODERS[theirs], _ENCODERS[kind]): each for key, each in stored.items()}
            head = _head(trainer, data.outputs) if kind == "supervised" else set()
        elif kind in _ENCODERS.keys() - {"supervised"}:
            head = set()  # an encoder's labels shape none of its layers
        anew: dict[str, list[str]] = {}
        for key, tensor in live.items():
            if key not in stored:
                anew.setdefault("the checkpoint lacks them", []).append(key)
            elif key in head:
                anew.setdefault("the classes or the target differ", []).append(key)
            elif stored[key].shape != tensor.shape:
                anew.setdefault("their shapes differ", []).append(key)
            else:
                tensor.copy_(stored[key])
        left_out = {key for keys in anew.values() for key in keys}
        if not (loaded := [key for key in live if key not in left_out]):
            there, here = (some([f"{key} {tuple(each.shape)}" for key, each in one.items()]) for one in (stored, live))
            raise TrainingError(
                "user_code", f"warm_start: no weight fits. The checkpoint has {there}; this job has {here}"
            )
        sentences = [f"From the checkpoint of step {self._manifest.step}, loaded {some(loaded)}."]
        sentences += [f"Made anew, as {why}: {some(keys)}." for why, keys in anew.items()]
        if unused := [key for key in stored if key not in live]:
            sentences.append(f"Not used: {some(unused)}.")
        return " ".join(sentences)


def _moved(key: str, source: str, destination: str) -> str:
    return destination + key.removeprefix(source) if key.startswith(source) else key


def _meaning(target: Target | None) -> object:
    """What a network's outputs stand for."""
    return target and ([str(label) for label in target.classes] or (target.name, target.outputs))


def _head(trainer: Trainer, outputs: int) -> set[str]:
    """The weights of each part's last layer that gives a number for each output."""
    keys: set[str] = set()
    for name, part in trainer.parts.items():
        layers = [
            {plain_key(key) for key in module.state_dict(prefix=f"{path}.")}
            for path, module in part.module.named_modules(prefix=name)
            if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.shape[:1] == (outputs,)
        ]
        keys.update(*layers[-1:])
    return keys
