"""How `run` and `submit` make a spec: from a file, or from the command after `--`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.errors import PacelineError


def _repeated(flag: str, metavar: str, about: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{about} Repeatable.")


Target = Annotated[
    list[str], typer.Argument(metavar="SPEC | -- COMMAND...", help="A YAML or JSON file, or a command after --.")
]
Assignments = Annotated[
    list[str] | None, _repeated("--set", "PATH=VALUE", "Change a field of the spec, such as optimizer.lr=1e-4.")
]
Devices = Annotated[int | None, typer.Option(help="How many devices the job gets.", show_default="1")]
Inputs = Annotated[
    list[str] | None,
    _repeated(
        "--input",
        "NAME=PATH",
        "Data for the command, as the folder $PACELINE_INPUT_NAME. Add ,at=PATH to have it in the working folder too, "
        "or ,copy=false to get the address of a dataset in S3.",
    ),
]
Image = Annotated[
    str | None, typer.Option(help="The container image to run in: a registry's reference, a local file or a dataset.")
]
ImageSecret = Annotated[
    str | None, typer.Option(metavar="NAME", help="Your secret that has USER:PASSWORD for the image's registry.")
]
Packages = Annotated[list[str] | None, _repeated("--package", "P", "A package to install, or a requirements file.")]
Variables = Annotated[list[str] | None, _repeated("--env", "NAME=VALUE", "An environment variable.")]
SecretNames = Annotated[list[str] | None, _repeated("--secret", "NAME", "One of your secrets, as a variable.")]


def spec_and_overrides(
    target: list[str],
    assignments: list[str] | None,
    devices: int | None,
    inputs: list[str] | None,
    packages: list[str] | None,
    variables: list[str] | None,
    secrets: list[str] | None,
    image: str | None,
    image_secret: str | None,
) -> tuple[Path | dict[str, Any], dict[str, Any]]:
    from paceline.spec.overrides import parse_overrides

    overrides: dict[str, Any] = {} if devices is None else {"resources.devices": devices}
    for name, value in _pairs("--input", "NAME=PATH", inputs):
        overrides[f"inputs.{name}"], *options = re.split(r",(at|copy)=", value)
        overrides |= {f"inputs.{name}.{key}": each for key, each in zip(options[::2], options[1::2], strict=True)}
    overrides |= {f"env.{name}": value for name, value in _pairs("--env", "NAME=VALUE", variables)}
    fields = {"packages": packages, "secrets": secrets, "image": image, "image_secret": image_secret}
    overrides |= {field: value for field, value in fields.items() if value}
    overrides |= parse_overrides(assignments or [])
    is_spec_file = len(target) == 1 and target[0].lower().endswith((".yaml", ".yml", ".json"))
    if sys.argv[-len(target) - 1 :] == ["--", *target] and not is_spec_file:
        # One word with a space in it is a line for the shell, as it is for ssh.
        return {"command": target[0] if len(target) == 1 and " " in target[0] else target, "code": "."}, overrides
    if len(target) > 1 or target[0].endswith((".py", ".sh")):
        raise PacelineError("give one spec file, or put -- before a command, as in: paceline run -- python train.py")
    return Path(target[0]), overrides


def _pairs(flag: str, form: str, given: list[str] | None) -> list[tuple[str, str]]:
    if wrong := [each for each in given or [] if "=" not in each]:
        raise PacelineError(f'{flag} takes {form}, and not "{wrong[0]}"')
    return [(name, value) for name, _, value in (each.partition("=") for each in given or [])]
