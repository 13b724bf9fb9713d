"""An exponential moving average (EMA) of a part's weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline_trainers.engine.distributed.slices import cut_like, local, own_part


class WeightEMA:
    def __init__(self, parameters: Sequence[Tensor], decay: float) -> None:
        self._parameters, self._live = parameters, list(map(local, parameters))
        self._aside = [parameter.clone() for parameter in self._live]
        self._decay = decay

    def update(self, step: int) -> None:
        # The decay starts low, so that a short job's average is not mostly its random first weights.
        torch._foreach_lerp_(self._aside, self._live, 1 - min(self._decay, (1 + step) / (10 + step)))

    def swap(self) -> None:
        """Put the average in the network and the trained weights aside, or the other way round."""
        for live, aside in zip(self._live, self._aside, strict=True):
            held = live.clone()
            live.copy_(aside)
            aside.copy_(held)

    def state_dict(self) -> dict[str, Any]:
        return {"aside": list(map(cut_like, self._aside, self._parameters))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for aside, stored, parameter in zip(self._aside, state["aside"], self._parameters, strict=True):
            aside.copy_(own_part(stored, parameter))
