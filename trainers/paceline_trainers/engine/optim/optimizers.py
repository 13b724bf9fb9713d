"""One part's optimizer, with its groups, its schedule and its rules for clipping and skipping."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import unknown
from paceline.spec import OptimizerSpec, PartSpec, TrainingSpec
from paceline.spec.training.optimizers import FUSED, GroupSpec
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.optim.adam import DirectAdam
from paceline_trainers.engine.optim.norms import BY_ROWS_FROM, whole_norm
from paceline_trainers.engine.optim.schedules import Settings
from paceline_trainers.engine.optim.shards import Shards, is_by_weight
from paceline_trainers.engine.optim.sliced_state import SlicedState
from paceline_trainers.engine.parts import Part, plain_key


def _group_of(groups: Sequence[GroupSpec], part: str, key: str) -> int | None:
    """The first group that matches a parameter or a module that holds it, with or without the part's name."""
    for index, group in enumerate(groups):
        patterns = (group.match, f"{group.match}.*")
        if any(fnmatchcase(name, pattern) for name in (key, f"{part}.{key}") for pattern in patterns):
            return index
    return None


def _parameters(part: Part) -> dict[str, nn.Parameter]:
    return {plain_key(key): parameter for key, parameter in part.module.named_parameters()}


def check_groups(spec: TrainingSpec, parts: Mapping[str, Part]) -> None:
    for path, (optimizer, names) in spec.optimizers(parts).items():
        keys = [(name, key) for name in names for key in _parameters(parts[name])]
        used = {_group_of(optimizer.groups, *each) for each in keys}
        for index, group in enumerate(optimizer.groups):
            if index not in used:
                shadowed = any(_group_of([group], *each) == 0 for each in keys)
                fault = (
                    f'all that "{group.match}" matches belongs to earlier groups; put it before them'
                    if shadowed
                    else unknown("parameter matches", group.match, dict.fromkeys(key for _, key in keys))
                )
                raise TrainingError("user_code", f"{path}.groups.{index}.match: {fault}")


class PartOptimizer:
    def __init__(
        self,
        name: str,
        part: Part,
        spec: PartSpec,
        shard_over: Group | None = None,
        strides: Mapping[Tensor, Sequence[int]] | None = None,
    ) -> None:
        """If the weights are sharded too, `strides` are those that they would have whole."""
        self.name = name
        self.module = part.module
        self.spec = spec
        self.rates: dict[str, float] = {}
        """The current learning rates, by the ends of their metrics' names."""
        self._chosen = chosen = spec.optimizer or OptimizerSpec()
        members: dict[int | None, list[nn.Parameter]] = {}
        for key, parameter in _parameters(part).items():
            index = _group_of(chosen.groups, name, key)
            if index is not None and chosen.groups[index].frozen:
                parameter.requires_grad_(False)
            if parameter.requires_grad:
                members.setdefault(index, []).append(parameter)
        if not members:
            raise TrainingError("user_code", f'the part "{name}" has no parameter that is not frozen')
        self.parameters = [parameter for each in members.values() for parameter in each]
        self._indices = list(members)
        self._own_rates = [
            index is not None and bool(chosen.groups[index].lr or chosen.groups[index].lr_scale) for index in members
        ]
        groups = list(members.values())
        self.slices = SlicedState(groups, strides, shard_over) if shard_over and strides else None
        self.shards = Shards(groups, shard_over) if shard_over and shard_over.size > 1 and not strides else None
        self._divided = divided = self.slices or self.shards
        stepped = zip(members, divided.own_groups if divided else groups, strict=True)
        self.optimizer = self._make(list(stepped), {"fused": True} if chosen.name in FUSED else {})
        if divided:
            divided.optimizer = self.optimizer
        self.norm_by_rows = sum(each.numel() for each in self.parameters) >= BY_ROWS_FROM
        # Fused Adam can skip on the device. Fused SGD, skipping its first step, leaves its momentum unset.
        self._adam = DirectAdam(self.optimizer) if chosen.name in ("Adam", "AdamW") else None
        self._largest_norm = spec.skip_norm or torch.finfo(torch.float32).max

    def _make(self, members: list[tuple[int | None, list[nn.Parameter]]], more: dict[str, Any]) -> Any:
        chosen = self._chosen
        groups = [{"params": parameters, **self._options(index, chosen.peak)} for index, parameters in members]
        arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in chosen.args.items()}
        try:
            return getattr(torch.optim, chosen.name)(groups, lr=chosen.peak, **arguments, **more)
        except (TypeError, ValueError) as error:
            raise TrainingError("user_code", f'{chosen.name} cannot train the part "{self.name}": {error}') from error

    def _options(self, index: int | None, peak: float) -> dict[str, float]:
        if index is None:
            return {"lr": peak}
        group = self._chosen.groups[index]
        decay = {} if group.weight_decay is None else {"weight_decay": group.weight_decay}
        return {"lr": group.lr or peak * (group.lr_scale or 1), **decay}

    def blank(self) -> Any:
        """The same optimizer on throwaway weights, with an extra first group that has the spec's base rate."""
        return self._make([(index, [nn.Parameter(torch.zeros(1))]) for index in (None, *self._indices)], {})

    def at_peak(self, peak: float | None) -> Settings:
        """The settings of the groups of `blank` at this peak rate, which is by default the spec's."""
        return [{"lr": self._options(index, peak or self._chosen.peak)["lr"]} for index in (None, *self._indices)]

    def set(self, settings: Settings) -> None:
        """`settings` are for the groups of `blank`."""
        self.rates = {"lr": settings[0]["lr"]}
        for position, group in enumerate(self.optimizer.param_groups):
            group.update(settings[position + 1])
            if self._own_rates[position]:
                self.rates[f"group_{self._indices[position]}/lr"] = group["lr"]

    def state_dict(self) -> dict[str, Any]:
        return (self._divided or self.optimizer).state_dict()

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        (self._divided or self.optimizer).load_state_dict(stored)
        # A fused optimizer walks a weight and its state in the order of memory, which a sharded checkpoint forgets.
        for weight, known in self.optimizer.state.items() if self._chosen.name in FUSED else ():
            for key, value in known.items():
                if is_by_weight(key, value) and value.stride() != weight.stride():
                    known[key] = torch.empty_like(weight).copy_(value)

    def step(self, gradient: Tensor, loss: Tensor, wanted: Tensor | None) -> tuple[Tensor, Tensor | bool]:
        """Clip the flat `gradient` and step, if `wanted`. Returns its norm, and whether the step was safe to take."""
        if not self.shards:
            return self._step(gradient, loss, wanted)
        self.shards.use(gradient)
        outcome = self._step(gradient, loss, wanted)
        self.shards.share_weights()
        return outcome

    def _step(self, gradient: Tensor, loss: Tensor, wanted: Tensor | None) -> tuple[Tensor, Tensor | bool]:
        by_rows = self.norm_by_rows
        norm = self.slices.norm(by_rows) if self.slices else whole_norm(gradient, self.parameters, by_rows)
        if self.spec.clip_norm:
            gradient.mul_((self.spec.clip_norm / (norm + 1e-6)).clamp(max=1.0))
        with self.slices.stepping() if self.slices else nullcontext():
            return norm, self._step_if_sound(norm, loss, wanted)

    def _step_if_sound(self, norm: Tensor, loss: Tensor, wanted: Tensor | None) -> Tensor | bool:
        # A comparison with NaN is false, and 0 times a loss that is not finite is NaN.
        if self._adam and norm.is_cuda:
            on_device = norm + 0 * loss <= self._largest_norm
            self._adam.step(skip=(~(on_device if wanted is None else on_device & wanted)).float())
            return on_device
        if (sound := norm.item() + 0 * loss.item() <= self._largest_norm) and (wanted is None or wanted.item()):
            self._adam.step(skip=None) if self._adam else self.optimizer.step()
        return sound
