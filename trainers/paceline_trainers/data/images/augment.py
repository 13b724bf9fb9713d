"""Random changes to a whole chunk of images at once, on its device. The engine has seeded the noise for the chunk."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.spec.data import AugmentSpec

ERASED_SIDE = (0.15, 0.5)


class Augment(nn.Module):
    def __init__(self, spec: AugmentSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, images: Tensor) -> Tensor:
        """(rows, channels, height, width), in the data's own units."""
        spec = self.spec
        if spec.flip:
            images = torch.where(_uniform(images, 0, 1) < 0.5, images.flip(3), images)
        if spec.crop < 1 or spec.shift:
            images = self._move(images)
        if spec.color:
            brightness, contrast, saturation = (_uniform(images, 1 - spec.color, 1 + spec.color) for _ in range(3))
            images = torch.lerp(images.mean(1, keepdim=True), images, saturation)
            images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast) * brightness
        if spec.erase:
            erased = (_uniform(images, 0, 1) < spec.erase) & _band(images, 2) & _band(images, 3)
            images = torch.where(erased, images.mean((2, 3), keepdim=True), images)
        return images

    def _move(self, images: Tensor) -> Tensor:
        rows, _, height, width = images.shape
        zoom = _uniform(images, self.spec.crop, 1).sqrt().flatten()
        theta = images.new_zeros(rows, 2, 3)
        for axis, side in enumerate((width, height)):
            pixels = torch.randint(-self.spec.shift, self.spec.shift + 1, (rows,), device=images.device)
            theta[:, axis, axis] = zoom
            theta[:, axis, 2] = (1 - zoom) * _uniform(images, -1, 1).flatten() + 2 * pixels / side
        with torch.autocast(images.device.type, enabled=False):  # a grid in bf16 would miss the pixels' centres
            grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    """(rows, 1, 1, 1)"""
    return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)


def _band(images: Tensor, dimension: int) -> Tensor:
    """For each image, a random run of its rows or its columns."""
    side = images.shape[dimension]
    length = _uniform(images, *ERASED_SIDE) * side
    start = _uniform(images, 0, 1) * (side - length)
    centres = (torch.arange(side, device=images.device) + 0.5).view((-1, 1) if dimension == 2 else (-1,))
    return (centres >= start) & (centres < start + length)
