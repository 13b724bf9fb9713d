from torch import Tensor, nn

from paceline.spec.training.networks import ResnetSpec
from paceline_trainers.networks.cnn import channels_last, group_norm

LARGE_SIDE = 96
"""From this size, the stem shrinks an image four times over."""


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, wider: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(channels, wider, 3, stride, padding=1, bias=False),
            group_norm(wider),
            nn.ReLU(),
            nn.Conv2d(wider, wider, 3, padding=1, bias=False),
            group_norm(wider),
        )
        self.shortcut = nn.Sequential()
        if stride != 1 or wider != channels:
            # Pooling and then a 1 x 1 convolution sees every pixel; a strided one would skip three in four.
            pool = nn.AvgPool2d(stride, ceil_mode=True)
            self.shortcut.extend([pool, nn.Conv2d(channels, wider, 1, bias=False), group_norm(wider)])

    def forward(self, images: Tensor) -> Tensor:
        total: Tensor = self.branch(images) + self.shortcut(images)
        return total.relu()


class GlobalMax(nn.Module):
    """After GroupNorm, a network learns much sooner from each channel's maximum than from its mean."""

    def forward(self, images: Tensor) -> Tensor:
        return images.amax(dim=(2, 3))


def resnet(spec: ResnetSpec, shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    channels = spec.channels[0]
    if min(shape[1:]) >= LARGE_SIDE:
        layers = nn.Sequential(nn.Conv2d(shape[0], channels, 7, 2, padding=3, bias=False), nn.MaxPool2d(3, 2, 1))
    else:
        layers = nn.Sequential(nn.Conv2d(shape[0], channels, 3, padding=1, bias=False))
    layers.extend([group_norm(channels), nn.ReLU()])
    for stage, wider in enumerate(spec.channels):
        for block in range(spec.blocks):
            layers.append(ResidualBlock(channels, wider, stride=2 if stage and not block else 1))
            channels = wider
    return channels_last(layers.extend([GlobalMax(), nn.Dropout(spec.dropout), nn.Linear(channels, outputs)]))
