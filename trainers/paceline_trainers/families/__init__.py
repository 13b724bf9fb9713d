"""The trainers, by the `trainer.kind` that names each. A spec and the data's description are enough to build one."""

from collections.abc import Callable
from typing import Any

from paceline.spec.generative import EnergySpec
from paceline.spec.off_policy import OffPolicySpec
from paceline.spec.representation import MultiviewSpec
from paceline.spec.routing import RoutingSpec
from paceline.spec.trainers import CustomSpec
from paceline_trainers.datasets.description import Description
from paceline_trainers.engine import Trainer
from paceline_trainers.families.contrastive import Contrastive
from paceline_trainers.families.contrastive_divergence import ContrastiveDivergence
from paceline_trainers.families.dvib import Dvib
from paceline_trainers.families.gan import Gan
from paceline_trainers.families.mib import Mib
from paceline_trainers.families.off_policy.dqn import Dqn
from paceline_trainers.families.off_policy.sac import Sac
from paceline_trainers.families.off_policy.weighted import Awac, Awr
from paceline_trainers.families.routing.dynamic_attention import DynamicAttention
from paceline_trainers.families.routing.trainer import Pomo
from paceline_trainers.families.score_matching import ScoreMatching
from paceline_trainers.families.supervised import Supervised
from paceline_trainers.families.vae import Vae
from paceline_trainers.families.vae_gan import VaeGan
from paceline_trainers.own_code import call_factory


def _energy(spec: EnergySpec, data: Description) -> Trainer:
    return (ScoreMatching if spec.method == "score_matching" else ContrastiveDivergence)(spec, data)


def _multiview(spec: MultiviewSpec, data: Description) -> Trainer:
    return (Dvib if spec.method == "dvib" else Mib)(spec, data)


def _off_policy(spec: OffPolicySpec, data: Description) -> Trainer:
    methods: dict[str, type[Dqn | Sac | Awr | Awac]] = {"dqn": Dqn, "sac": Sac, "awr": Awr, "awac": Awac, "crr": Awac}
    return methods[spec.method](spec, data)


def _routing(spec: RoutingSpec, data: Description) -> Trainer:
    return (Pomo if spec.method == "pomo" else DynamicAttention)(spec)


def _custom(spec: CustomSpec, data: Description) -> Trainer:
    return call_factory(spec, Trainer, data)  # type: ignore[type-abstract]


FAMILIES: dict[str, Callable[[Any, Description], Trainer]] = {
    "supervised": Supervised,
    "vae": Vae,
    "gan": Gan,
    "vae_gan": VaeGan,
    "energy": _energy,
    "contrastive": Contrastive,
    "multiview": _multiview,
    "off_policy": _off_policy,
    "routing": _routing,
    "custom": _custom,
}
