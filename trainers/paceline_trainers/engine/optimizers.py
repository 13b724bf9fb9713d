"""One part's optimizer, with its schedule and its rules for clipping and skipping."""

from typing import Any

import torch
from torch import Tensor

from paceline.spec import OptimizerSpec, PartSpec, ScheduleSpec
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.schedules import rate_factor
from paceline_trainers.engine.trainer import Part

FUSED = ("Adam", "AdamW", "SGD")


class PartOptimizer:
    def __init__(self, name: str, part: Part, spec: PartSpec) -> None:
        self.name = name
        self.parameters = [parameter for parameter in part.module.parameters() if parameter.requires_grad]
        self.spec = spec
        self.rate = 0.0
        self._schedule = spec.schedule or ScheduleSpec()
        chosen = spec.optimizer or OptimizerSpec()
        self._peak = chosen.lr or 0.0
        arguments: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in chosen.args.items()}
        if chosen.name in FUSED:
            arguments["fused"] = True
        # Fused Adam can skip on the device. Fused SGD, skipping its first step, leaves its momentum unset.
        self._skips_on_device = chosen.name in ("Adam", "AdamW")
        try:
            self.optimizer = getattr(torch.optim, chosen.name)(self.parameters, lr=self._peak, **arguments)
        except (TypeError, ValueError) as error:
            raise TrainingError("user_code", f'{chosen.name} cannot train the part "{name}": {error}') from error

    def set_rate(self, step: int, total_steps: int) -> None:
        self.rate = self._peak * rate_factor(self._schedule, step, total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate

    def step(self, gradient: Tensor, loss: Tensor, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
        """Step on `gradient`, of which the parameters' own are views. Returns its norm, and if it was sound."""
        norm = torch.linalg.vector_norm(gradient)
        # A comparison with NaN is false, and 0 times a loss that is not finite is NaN.
        sound = norm + 0 * loss <= (self.spec.skip_norm or torch.finfo(norm.dtype).max)
        go = sound if wanted is None else sound & wanted
        if self.spec.clip_norm:
            gradient.mul_((self.spec.clip_norm / (norm + 1e-6)).clamp(max=1.0))
        if self._skips_on_device and go.is_cuda:
            self.optimizer.found_inf = (~go).float()
            self.optimizer.step()
        elif go.item():
            self.optimizer.step()
        return norm, sound
