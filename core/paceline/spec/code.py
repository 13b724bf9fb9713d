"""How a spec names the user's own code."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from paceline.spec.fields import Section


def _is_entry_point(text: str) -> str:
    module, _, name = text.partition(":")
    module = module.removesuffix(".py").replace("/", ".")
    if not all(word.isidentifier() for word in (*module.split("."), *name.split("."))):
        raise ValueError("must be module:name, such as my_model:build")
    return f"{module}:{name}"


def _finite(args: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(args, allow_nan=False)
    except ValueError:
        raise ValueError("must hold only finite numbers") from None
    return args


Arguments = Annotated[dict[str, Any], AfterValidator(_finite)]


class FactorySpec(Section):
    shorthand = "factory"

    factory: Annotated[str, Field(max_length=500), AfterValidator(_is_entry_point)] = Field(
        description="A class or a function, as module:name, from `code` or from a package on the workers."
    )
    args: Arguments = Field({}, description="Its keyword arguments.")
