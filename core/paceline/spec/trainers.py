"""The registry of families. A family's spec class names the rest of it."""

from functools import cache, reduce
from operator import or_
from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema, TypeAdapter

from paceline.plugins import plugins
from paceline.spec.families.kind import KindSpec
from paceline.spec.fields import tagged

KINDS: dict[str, type[KindSpec]] = {
    "supervised": resolve_name("paceline.spec.families.supervised:SupervisedSpec"),
    "language_model": resolve_name("paceline.spec.families.language_model:LanguageModelSpec"),
    "vae": resolve_name("paceline.spec.families.generative:VaeSpec"),
    "gan": resolve_name("paceline.spec.families.generative:GanSpec"),
    "vae_gan": resolve_name("paceline.spec.families.generative:VaeGanSpec"),
    "energy": resolve_name("paceline.spec.families.generative:EnergySpec"),
    "contrastive": resolve_name("paceline.spec.families.representation:ContrastiveSpec"),
    "multiview": resolve_name("paceline.spec.families.representation:MultiviewSpec"),
    "off_policy": resolve_name("paceline.spec.families.off_policy:OffPolicySpec"),
    "routing": resolve_name("paceline.spec.families.routing:RoutingSpec"),
    "custom": resolve_name("paceline.spec.families.supervised:CustomSpec"),
}
"""The built-in families."""


@cache
def kinds() -> dict[str, type[KindSpec]]:
    """The built-in families, and those of installed packages. These import `paceline.spec`, so they load late."""
    return KINDS | {kind: spec for kind, spec in plugins("paceline.families").items() if kind not in KINDS}


@cache
def trainer_adapter() -> TypeAdapter[KindSpec]:
    return TypeAdapter(TrainerSpec)


def _schema_of_any_kind(_: object, handler: GetCoreSchemaHandler) -> Any:
    union = reduce(or_, kinds().values())
    return handler.generate_schema(Annotated[union, Field(discriminator="kind"), tagged("kind")])


TrainerSpec = Annotated[KindSpec, GetPydanticSchema(_schema_of_any_kind)]
"""A model with such a field needs `defer_build`."""
