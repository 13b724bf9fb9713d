"""Imports and calls the user's own code. This is no sandbox: the code can do whatever this process can."""

import importlib
import sys
from pathlib import Path
from typing import TypeVar

from paceline.formats.files.archives import write_zip
from paceline.formats.files.local import local_files
from paceline.spec.code import FactorySpec
from paceline_trainers.data.cache import Location
from paceline_trainers.engine.errors import TrainingError

Made = TypeVar("Made")

_roots: list[str] = []


def unpack(code: Location) -> Path:
    """Make the code importable in place of any earlier job's, and return it as a zip."""
    folder = code.raw_folder(lambda: None, unwrap=False)
    # A zip's one top folder may be a package, or just what the files were wrapped in.
    inside = list(folder.iterdir())
    roots = [folder, *(inside if len(inside) == 1 and inside[0].is_dir() else [])]
    for name, module in list(sys.modules.items()):
        if _roots and str(getattr(module, "__dict__", {}).get("__file__")).startswith(_roots[0]):
            del sys.modules[name]
    sys.path[:] = [*map(str, roots), *(entry for entry in sys.path if entry not in _roots)]
    _roots[:] = map(str, roots)

    def pack(into: Path) -> None:
        with (into / "code.zip").open("wb") as file:
            write_zip(local_files([folder]), file)

    return code.decoded(["code", sorted(code.files)], pack) / "code.zip"


def call_factory(spec: FactorySpec, expected: type[Made], *arguments: object) -> Made:
    module_name, _, name = spec.factory.partition(":")
    module = importlib.import_module(module_name)
    uploaded = any(Path(root, f"{module_name}.py").exists() for root in _roots)
    if uploaded and not str(getattr(module, "__file__", "")).startswith(_roots[0]):
        raise TrainingError("user_code", f"{module_name}.py has the name of a module that is already in use; rename it")
    factory: object = module
    for attribute in name.split("."):
        factory = getattr(factory, attribute)
    made = factory(*arguments, **spec.args) if callable(factory) else factory
    if not isinstance(made, expected):
        raise TrainingError(
            "user_code", f"{spec.factory} must give a {expected.__name__}, and gave a {type(made).__name__}"
        )
    return made
