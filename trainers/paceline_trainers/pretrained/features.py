"""What a frozen image model gives its head for each image. It is computed once, so that an epoch takes no time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from paceline_trainers.data.cache import Alive, Location, mapped, npy_writer
from paceline_trainers.data.pretrained import PretrainedBase

BLOCK_ROWS = 16
"""Fixed, as rounding depends on the rows that go through the model together."""


def head_inputs(
    location: Location,
    key: object,
    pixels: Tensor,
    encoder: nn.Module,
    base: PretrainedBase,
    build: Callable[[], Any],
    device: torch.device,
    alive: Alive,
) -> Tensor | None:
    """For each of `pixels`, which `key` tells apart. None if the model's logits are not simply its head's outputs."""

    @torch.no_grad()
    def write(folder: Path) -> None:
        model, seen = build().to(device).eval(), list[Tensor]()
        head = model.get_submodule(base.head[0])
        head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))

        def features_of(block: Tensor) -> Tensor | None:
            with torch.autocast(device.type, torch.bfloat16, enabled=base.half):
                logits = model(pixel_values=encoder.to(device)(block.to(device))).logits
                features = seen.pop()
                is_plain = not seen and torch.equal(head.forward(features), logits)
            alive()
            return features.float().cpu() if is_plain else None

        first, *others = pixels.split(BLOCK_ROWS)
        if (found := features_of(first)) is not None:
            with npy_writer(
                folder / "features.npy", (len(pixels), *found.shape[1:]), np.float32, location.name
            ) as file:
                file.write(found.numpy().tobytes())
                for block in others:
                    file.write(features_of(block).numpy().tobytes())  # type: ignore[union-attr]

    # With all that the bits depend on, as another job on this machine may have written the cache.
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    versions = [torch.__version__, transformers.__version__, torch.backends.cpu.get_cpu_capability()]
    path = location.decoded(["features", key, base.sha256, base.half, machine, versions], write) / "features.npy"
    return torch.from_numpy(mapped(path)) if path.exists() else None
