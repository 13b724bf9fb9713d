"""The packages, variables and secrets that a job's own code runs with."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from paceline.spec.fields import Section, listed

MAX_VARIABLES = 200
MAX_VALUE_CHARACTERS = 30_000
"""In UTF-8 that stays below the 128 KiB that Linux allows one variable or argument."""

_REQUIREMENTS_FILE = re.compile(
    r"(?i:[^\s=<>@]+\.(txt|in|pip)|(.*/)?requirements[\w.-]*\.lock)|(.*/)?(pyproject\.toml|uv\.lock|setup\.(py|cfg))"
)
_OTHER_TOOLS_FILES = {
    r"poetry\.lock": "Run `poetry export -o requirements.txt`, and name that file",
    r"pdm\.lock": "Run `pdm export -o requirements.txt`, and name that file",
    r"Pipfile(\.lock)?": "Run `pipenv requirements > requirements.txt`, and name that file",
    # Not any .yaml or .lock, as ruamel.yaml and flufl.lock are packages.
    r".*\.(yml|toml)|(env|conda|pixi|meta|requirements).*\.(yaml|lock)": "List its packages in a requirements file",
}


def is_requirements_file(entry: str) -> bool:
    return bool(_REQUIREMENTS_FILE.fullmatch(entry))


def unreadable_file(entry: str) -> str | None:
    """The fault, if an entry of `packages` is the name of another tool's file. Anyone could own it in an index."""
    for pattern, advice in _OTHER_TOOLS_FILES.items():
        if re.fullmatch(rf"([^\s@]*/)?({pattern})", entry, re.IGNORECASE) and not is_requirements_file(entry):
            return f"{entry} is not a file that Paceline reads. {advice}"
    return None


def _as_typed(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


def _settable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
        raise ValueError("must be a variable's name: letters, digits and _, with no digit first")
    if name.startswith("PACELINE_") or name == "CUDA_VISIBLE_DEVICES":
        raise ValueError("is set by Paceline")
    return name


def _requirement(text: str) -> str:
    if text.startswith("-") or not text.isprintable():
        raise ValueError("must be a requirement, such as transformers==5.27.1; options go in a requirements file")
    return text


def _file_or_list(value: Any) -> Any:
    return [] if value is None else listed(value)


def is_empty(value: object) -> bool:
    return not value


Word = Annotated[
    str, StringConstraints(strip_whitespace=False, max_length=MAX_VALUE_CHARACTERS), BeforeValidator(_as_typed)
]
VariableName = Annotated[str, AfterValidator(_settable)]
Requirement = Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(_requirement)]
OR_EMPTY = BeforeValidator(lambda value: {} if value is None else value)


class EnvironmentSpec(Section):
    # An empty field is left out, so that a spec without them has the hash that it always had.
    packages: Annotated[list[Requirement], BeforeValidator(_file_or_list)] = Field(
        [], max_length=1000, exclude_if=is_empty, description="As for pip, or a requirements file or uv.lock in `code`."
    )
    env: Annotated[dict[VariableName, Word], OR_EMPTY] = Field(
        {}, max_length=MAX_VARIABLES, exclude_if=is_empty, description="Environment variables."
    )
    secrets: Annotated[list[VariableName], BeforeValidator(_file_or_list)] = Field(
        [], max_length=MAX_VARIABLES, exclude_if=is_empty, description="Your secrets that become variables."
    )

    def requirements_files(self) -> list[str]:
        return [each for each in self.packages if is_requirements_file(each)]

    def environment_faults(self, has_own_code: bool, has_code: bool) -> dict[tuple[str, ...], str]:
        wrong: dict[tuple[str, ...], str] = {}
        for name in EnvironmentSpec.model_fields:
            if getattr(self, name) and not has_own_code:
                wrong[name,] = "applies only to a command, or to a trainer with own code"
        for fault in filter(None, map(unreadable_file, self.packages)):
            wrong["packages",] = fault
        for file in self.requirements_files():
            if not has_code or file.startswith("/") or ".." in file.split("/"):
                wrong["packages",] = f"{file} must be a file within `code`"
        return wrong | {("env", name): "is also one of `secrets`" for name in self.secrets if name in self.env}
