"""The built-in networks' options."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paceline.spec.code import FactorySpec
from paceline.spec.fields import NOT_BOOLEAN, Fraction, Section, tagged

Width = Annotated[int, Field(ge=1, le=65_536), NOT_BOOLEAN]
Hidden = Annotated[list[Width], Field(max_length=64, description="The width of each hidden layer.")]
Channels = Annotated[list[Width], Field(min_length=1, max_length=8, description="The channels of each stage.")]


class _Network(Section):
    dropout: Fraction = 0.0


class AutoNetwork(Section):
    """`cnn` for images and `mlp` for anything else."""

    name: Literal["auto"] = "auto"
    dropout: Fraction | None = Field(None, description="By default 0.5 for a small table, and else 0.")


class MlpSpec(_Network):
    """Linear layers with ReLU between them."""

    name: Literal["mlp"] = "mlp"
    hidden: Hidden = Field([256, 128])


class CnnSpec(_Network):
    """Stages of convolution, pooling, GroupNorm and ReLU, and then an MLP."""

    name: Literal["cnn"] = "cnn"
    channels: Channels = Field([32, 64])
    hidden: Hidden = Field([128])


class ResnetSpec(_Network):
    """Stages of residual blocks with GroupNorm. Each stage after the first halves the image."""

    name: Literal["resnet"] = "resnet"
    channels: Channels = Field([32, 64, 128])
    blocks: Annotated[int, Field(ge=1, le=64, description="Blocks in each stage."), NOT_BOOLEAN] = 2


class CustomNetwork(FactorySpec):
    """Your own: `factory(shape, outputs, **args)` returns a torch module."""

    name: Literal["custom"] = "custom"


def _name_from_options(value: Any) -> Any:
    if isinstance(value, str) and ":" in value:
        value = {"factory": value}
    if isinstance(value, dict) and "name" not in value:
        for option, name in (("factory", "custom"), ("blocks", "resnet"), ("channels", "cnn"), ("hidden", "mlp")):
            if option in value:
                return {"name": name, **value}
    return value


NetworkSpec = Annotated[
    AutoNetwork | MlpSpec | CnnSpec | ResnetSpec | CustomNetwork,
    Field(discriminator="name"),
    tagged("name", default="auto"),
    BeforeValidator(_name_from_options),
]
