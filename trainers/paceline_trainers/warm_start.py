"""Begins a job from another job's weights, with what those weights take for granted: their network and scaling."""

from pathlib import Path

from torch import nn

from paceline.formats.checkpoint import WEIGHTS, CheckpointError
from paceline.spec import JobSpec
from paceline.spec.training.networks import AutoNetwork, CustomNetwork, TabularSpec
from paceline_trainers.data.description import Description, some
from paceline_trainers.data.targets import Target
from paceline_trainers.engine import Trainer, TrainingError
from paceline_trainers.engine.checkpoints import stored_weights, weights_of
from paceline_trainers.engine.parts import plain_key
from paceline_trainers.families.family import family_of
from paceline_trainers.families.supervised.thresholds import THRESHOLD
from paceline_trainers.stored import StoredModel


class WarmWeights(StoredModel):
    """Reads only the weights and the manifest, so no code of the earlier job runs."""

    def __init__(self, folder: Path, is_checked: bool = False) -> None:
        self._folder = folder
        try:
            super().__init__(folder, () if is_checked else (WEIGHTS,))
        except CheckpointError as error:
            raise TrainingError("data", f"warm_start: {error}") from None

    def inherit(self, spec: JobSpec) -> JobSpec:
        """A spec that names no network gets the earlier job's."""
        if spec.kind != self.spec.kind and not self._renaming(spec):
            return spec
        options = spec.trainer.inherit(self.spec.trainer)
        ours, theirs = (dict(each).get("network") for each in (options, self.spec.trainer))
        if isinstance(ours, AutoNetwork) and theirs:
            if isinstance(theirs, CustomNetwork):
                own = f"the earlier job's network is its own code, {theirs.factory}"
                raise TrainingError("user_code", f"warm_start: {own}; name it in trainer.network, and give its code")
            if isinstance(theirs, TabularSpec) and spec.kind != self.spec.kind:
                advice = "train the earlier job with `network: mlp`"
                raise TrainingError("data", f"warm_start: only a supervised job can use the tabular network; {advice}")
            options = options.replace(network=theirs if ours.dropout is None else theirs.replace(dropout=ours.dropout))
        return spec.replace(trainer=options)

    def _renaming(self, spec: JobSpec) -> tuple[str, str] | None:
        """Between two families that can share a network, the prefix of its weights there and here."""
        theirs, ours = family_of(self.spec).backbone, family_of(spec).backbone
        return (theirs, ours) if theirs and ours and spec.kind != self.spec.kind else None

    def _check_base(self, data: Description, unused: list[str]) -> None:
        """With a pretrained model, some of the earlier weights without the others would be a model that is wrong."""
        theirs, ours = self.data.base, data.base
        if not (theirs and ours):
            raise TrainingError("data", "warm_start: only one of the two jobs has a pretrained network")
        if unused or (theirs.needed and theirs.sha256 != ours.sha256):
            fault = f"this job does not train {some(unused)}" if unused else f"its base is {theirs.name}"
            raise TrainingError(
                "data",
                f"warm_start: the earlier job does not fit, as {fault}. Give both the same trainer.network; or give "
                "the earlier job's id as trainer.network.pretrained, in place of warm_start",
            )

    def load_into(self, trainer: Trainer, spec: JobSpec, data: Description) -> str:
        """Copy each weight that has the same name and shape, and say what was and was not."""
        stored, live = stored_weights(self._folder), weights_of(trainer.parts)
        live.pop(f"model.{THRESHOLD}", None)  # which is this job's own to set
        if self.data.base or data.base:
            self._check_base(data, [key for key in stored if key not in live and key != f"model.{THRESHOLD}"])
        if renaming := self._renaming(spec):
            stored = {_moved(key, *renaming): each for key, each in stored.items()}
        has_head = spec.trainer.labels != "partial"  # an encoder's labels shape none of its layers
        same_target = not renaming and _meaning(data.target) == _meaning(self.data.target)
        head = _head(trainer, data.outputs) if has_head and not same_target else set()
        anew: dict[str, list[str]] = {}
        from_base: set[str] = set()
        for key, tensor in live.items():
            if key not in stored and data.base and self.data.base and self.data.base.needed and "lora_" not in key:
                from_base.add(key)
            elif key not in stored:
                anew.setdefault("the checkpoint lacks them", []).append(key)
            elif key in head:
                anew.setdefault("the classes or the target differ", []).append(key)
            elif stored[key].shape != tensor.shape:
                anew.setdefault("their shapes differ", []).append(key)
            else:
                tensor.copy_(stored[key])
        left_out = from_base | {key for keys in anew.values() for key in keys}
        if not (loaded := [key for key in live if key not in left_out]):
            there, here = (some([f"{key} {tuple(each.shape)}" for key, each in one.items()]) for one in (stored, live))
            raise TrainingError(
                "user_code", f"warm_start: no weight fits. The checkpoint has {there}; this job has {here}"
            )
        sentences = [f"From the checkpoint of step {self.manifest.step}, loaded {some(loaded)}."]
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
