"""The built-in networks' options."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paceline.spec.code import FactorySpec
from paceline.spec.fields import ANY_CASE, NOT_BOOLEAN, Fraction, Section, tagged
from paceline.spec.training.pretrained import PretrainedSpec

Width = Annotated[int, Field(ge=1, le=65_536), NOT_BOOLEAN]
Hidden = Annotated[list[Width], Field(max_length=64, description="The width of each hidden layer.")]
Channels = Annotated[list[Width], Field(min_length=1, max_length=8, description="The channels of each stage.")]


class _Network(Section):
    dropout: Fraction = 0.0


class AutoNetwork(Section):
    """`cnn` for images, `tabular` for a supervised job on a table, and `mlp` for anything else."""

    name: Literal["auto"] = "auto"
    dropout: Fraction | None = Field(None, description="By default, it suits the network and the data.")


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


class TabularSpec(Section):
    """An embedding for each column, and an ensemble of small MLPs. What is left out follows the table's size."""

    name: Literal["tabular"] = "tabular"
    hidden: Annotated[Hidden, Field(min_length=1)] | None = None
    members: Annotated[int, Field(ge=1, le=64), NOT_BOOLEAN] | None = Field(None, description="MLPs in the ensemble.")
    bins: Annotated[int, Field(ge=1, le=256), NOT_BOOLEAN] | None = Field(None, description="Quantiles of a number.")
    embedding: Annotated[int, Field(ge=1, le=256), NOT_BOOLEAN] | None = Field(None, description="Values a column.")
    activation: Annotated[Literal["relu", "silu"], ANY_CASE] | None = None
    dropout: Fraction | None = None


class CustomNetwork(FactorySpec):
    """Your own: `factory(shape, outputs, **args)` returns a torch module."""

    name: Literal["custom"] = "custom"


_TELLING_OPTIONS = dict.fromkeys(("pretrained", "lora", "frozen"), "pretrained")
_TELLING_OPTIONS |= {"factory": "custom", "blocks": "resnet", "channels": "cnn"}
_TELLING_OPTIONS |= dict.fromkeys(("members", "bins", "embedding"), "tabular") | {"hidden": "mlp"}


def _name_from_options(value: Any) -> Any:
    if isinstance(value, str) and ":" in value:
        value = {"factory": value}
    if isinstance(value, dict) and "name" not in value:
        for option, name in _TELLING_OPTIONS.items():
            if option in value:
                return {"name": name, **value}
    return value


_Any = AutoNetwork | MlpSpec | CnnSpec | ResnetSpec | CustomNetwork
_BY_NAME, _NAMED = tagged("name", default="auto"), BeforeValidator(_name_from_options)

NetworkSpec = Annotated[_Any, Field(discriminator="name"), _BY_NAME, _NAMED]
SupervisedNetworkSpec = Annotated[_Any | TabularSpec | PretrainedSpec, Field(discriminator="name"), _BY_NAME, _NAMED]
