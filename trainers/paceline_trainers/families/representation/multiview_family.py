"""The family of multi-view encoders."""

import math

from paceline.formats.files.streams import DataError
from paceline.spec import JobSpec
from paceline.spec.families.representation import MultiviewSpec
from paceline.spec.training.networks import AutoNetwork
from paceline_trainers.data.description import Description
from paceline_trainers.families.family import Family
from paceline_trainers.families.representation.dvib import Dvib
from paceline_trainers.families.representation.mib import Mib
from paceline_trainers.families.representation.networks import choose
from paceline_trainers.families.representation.trainer import EncoderPredictor, resolve_encoder


def _build(options: MultiviewSpec, data: Description) -> Dvib | Mib:
    return (Dvib if options.method == "dvib" else Mib)(options, data)


def _resolve(spec: JobSpec, options: MultiviewSpec, data: Description) -> JobSpec:
    if data.second:
        network = choose(options.second_network or AutoNetwork(), shape := data.second.network_shape)
        if network.name in ("cnn", "resnet") and len(shape) != 3:
            fault = f"{network.name} needs images, but the second view has rows of shape {shape}"
            raise DataError(f"trainer.second_network: {fault}; use mlp")
        options = options.replace(second_network=network)
    beta, start = (1.0, 0.1) if options.method == "dvib" else (0.01, 1e-4)
    weight = float(math.prod(data.shape))
    return spec.replace(trainer=resolve_encoder(options, data, beta=beta, beta_start=start, information_weight=weight))


FAMILY = Family(_build, _resolve, predictor=EncoderPredictor, backbone="encoder.first.")
