"""The options of the trainers whose models draw new rows. One that is None is decided by the data."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from paceline.spec.code import FactorySpec
from paceline.spec.families.kind import Labels, adam
from paceline.spec.families.unsupervised import UnsupervisedSpec
from paceline.spec.fields import ANY_CASE, Count, Name, NonNegative, Positive, Share, refuse
from paceline.spec.training.networks import Width

CRITIC_RATE = 2e-3

Repeats = Annotated[Count, Field(le=10_000)]
Latent = Annotated[Width | None, Field(description="The width of the code.")]
_TWICE = "differentiates twice, which torch.compile cannot"

Conditional = Annotated[bool, Field(description="Learn each class of the target apart, so that one can be asked for.")]
Reader = Annotated[FactorySpec | None, Field(description="Your own: `factory(shape, outputs, **args)`.")]
Maker = Annotated[FactorySpec | None, Field(description="Your own: `factory(shape, inputs, **args)`.")]


class GenerativeSpec(UnsupervisedSpec):
    own_networks: ClassVar[tuple[str, ...]]

    @model_validator(mode="after")
    def _network_fits(self) -> Self:
        if self.network.name == "resnet":
            refuse({("network",): f"a {self.kind} takes mlp or cnn, and not resnet"})
        if self.network.name == "custom" and "network" not in self.own_networks:
            fields = ", ".join(f"trainer.{name}" for name in self.own_networks)
            refuse({("network",): f"a {self.kind} has several networks; name your own in {fields}"})
        return self

    @property
    def labels(self) -> Labels:
        return "needed" if getattr(self, "conditional", False) else "unused"

    def inherit(self, earlier: Any) -> Self:
        return self.fill(**earlier.model_dump(include={"latent"}))

    def reported(self) -> tuple[list[str], list[str]]:
        """The metrics of training and those of validation, without their prefixes."""
        raise NotImplementedError

    def metric_names(self, validated: bool = True) -> list[str]:
        training, validation = self.reported()
        scored = [*validation, "sample_distance"]
        rest = [f"val/{name}" for name in scored] if validated else ["train/sample_distance"]
        return [*(f"train/{name}" for name in training), *rest]

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        # In bf16, noise and penalties on gradients would drown in rounding.
        return {"precision": "fp32"} | super().with_defaults(given)


class VaeSpec(GenerativeSpec):
    """A variational autoencoder."""

    family = "paceline_trainers.families.generative.vae:FAMILY"
    part_names = ("model",)
    own_networks = ("encoder", "decoder")

    kind: Literal["vae"]
    latent: Latent = None
    likelihood: Annotated[Literal["auto", "bernoulli", "gaussian"], ANY_CASE] = "auto"
    beta: NonNegative = Field(1.0, description="The weight of the KL term in training.")
    beta_ramp_epochs: NonNegative = Field(0.0, description="Beta rises from 0 over so many epochs.")
    conditional: Conditional = False
    encoder: Reader = None
    decoder: Maker = None

    def job_defaults(self) -> dict[str, Any]:
        return {"optimizer": adam(3e-3), "clip_norm": 200}

    def reported(self) -> tuple[list[str], list[str]]:
        terms = ["loss", "reconstruction", "kl"]
        return terms, terms


class GanSpec(GenerativeSpec):
    """A generative adversarial network."""

    family = "paceline_trainers.families.generative.gan:FAMILY"
    part_names = ("generator", "discriminator")
    own_networks = part_names

    kind: Literal["gan"]
    method: Annotated[Literal["non_saturating", "wgan_gp"], ANY_CASE] = "non_saturating"
    latent: Latent = None
    penalty: NonNegative | None = Field(None, description="The weight of R1, or of the gradient penalty.")
    critic_steps: Repeats | None = Field(None, description="Updates of the discriminator in a step.")
    generator_steps: Repeats = 1
    conditional: Conditional = False
    generator: Maker = None
    discriminator: Reader = None

    @property
    def loss_guides_rate(self) -> bool:
        return False

    @property
    def compile_obstacle(self) -> str | None:
        return None if self.penalty == 0 else f"the gradient penalty {_TWICE}; it is off with trainer.penalty: 0"

    def job_defaults(self) -> dict[str, Any]:
        optimizer = adam(3e-4, 0.0, 0.99) if self.method == "wgan_gp" else adam(5e-4, 0.5, 0.99)
        return {"optimizer": optimizer, "ema_decay": 0.995}

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """A Wasserstein critic that lags lets the generator circle each cluster, whose average then shrinks."""
        parts = given.get("parts") or {}
        if self.method == "wgan_gp" and not given.get("optimizer") and isinstance(parts, dict):
            critic = parts.get("discriminator") or {}
            if isinstance(critic, dict):
                given = given | {"parts": parts | {"discriminator": {"optimizer": {"lr": CRITIC_RATE}} | critic}}
        return super().with_defaults(given)

    def reported(self) -> tuple[list[str], list[str]]:
        return ["generator/loss", "discriminator/loss", "real", "fake", "penalty"], []


class VaeGanSpec(GenerativeSpec):
    """A VAE whose reconstructions are judged in the features of a discriminator."""

    family = "paceline_trainers.families.generative.vae_gan:FAMILY"
    part_names = ("encoder", "decoder", "discriminator")
    own_networks = part_names

    kind: Literal["vae_gan"]
    latent: Latent = None
    alpha: Share | None = Field(None, description="The adversarial share of the decoder's loss.")
    feature_layer: Name | None = Field(None, description="A module of the discriminator, whose outputs are compared.")
    equilibrium: Positive = 0.68
    margin: Positive = Field(0.4, description="A part rests when a cross-entropy is so far from the equilibrium.")
    encoder: Reader = None
    decoder: Maker = None
    discriminator: Reader = None

    @property
    def loss_guides_rate(self) -> bool:
        return False

    def job_defaults(self) -> dict[str, Any]:
        return {"optimizer": adam(1e-3, 0.5, 0.99), "ema_decay": 0.995}

    def reported(self) -> tuple[list[str], list[str]]:
        terms = ["kl", "reconstruction", "reconstruction_mse"]
        return [*(f"{part}/loss" for part in self.part_names), *terms, "real", "fake"], terms


class EnergySpec(GenerativeSpec):
    """An energy-based model."""

    family = "paceline_trainers.families.generative.energy:FAMILY"
    part_names = ("model",)
    own_networks = ("network",)
    only_for: ClassVar = {
        "contrastive_divergence": ("step_size", "noise", "alpha", "buffer_size", "fresh_share"),
        "score_matching": ("levels", "max_sigma", "min_sigma"),
    }

    kind: Literal["energy"]
    method: Annotated[Literal["contrastive_divergence", "score_matching"], ANY_CASE] = "contrastive_divergence"
    langevin_steps: Repeats | None = Field(None, description="For each batch of negatives, or at each noise level.")
    step_size: Positive | None = Field(None, description="A Langevin step goes this many gradients downhill.")
    noise: NonNegative | None = Field(None, description="The spread of the noise that a Langevin step adds.")
    alpha: NonNegative | None = Field(None, description="The weight of the squared energies.")
    buffer_size: Annotated[Count, Field(le=10_000_000)] | None = Field(None, description="Chains that are kept.")
    fresh_share: Annotated[Share, Field(ge=0.001)] | None = Field(None, description="Chains that start from noise.")
    levels: Annotated[Count, Field(ge=2, le=10_000)] | None = Field(None, description="Of noise, in equal ratios.")
    max_sigma: Positive | None = None
    min_sigma: Positive | None = None

    @model_validator(mode="after")
    def _levels_fall(self) -> Self:
        if self.max_sigma and self.min_sigma and self.max_sigma <= self.min_sigma:
            refuse({("max_sigma",): f"must be above min_sigma, which is {self.min_sigma:g}"})
        return self

    @property
    def loss_guides_rate(self) -> bool:
        return self.method == "score_matching"

    @property
    def compile_obstacle(self) -> str | None:
        return f"score matching {_TWICE}" if self.method == "score_matching" else None

    def job_defaults(self) -> dict[str, Any]:
        if self.method == "score_matching":
            return {"optimizer": adam(3e-3, 0.9, 0.99), "ema_decay": 0.995}
        return {"optimizer": adam(1e-3, 0.0, 0.99), "ema_decay": 0.995}

    def reported(self) -> tuple[list[str], list[str]]:
        if self.method == "score_matching":
            return ["loss"], ["loss"]
        return ["loss", "data_energy", "negative_energy", "regulariser"], ["energy"]
