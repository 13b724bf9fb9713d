"""The options of an autoencoder. The API imports this module, so it must not import torch."""

from typing import Literal

from paceline.spec import KindSpec
from paceline.spec.fields import Count


class AutoencoderSpec(KindSpec):
    """A linear autoencoder. It predicts each row's embedding."""

    family = "autoencoder:FAMILY"
    part_names = ("model",)
    unsupervised = True

    kind: Literal["autoencoder"]
    latent: Count | None = None

    @property
    def labels(self):
        return "unused"

    def metric_names(self, validated=True):
        return ["train/loss", "val/loss"] if validated else ["train/loss"]
