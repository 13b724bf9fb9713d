"""The families of trainers. `paceline.spec.trainers` has their registry."""

from pkgutil import resolve_name

from paceline.spec import KINDS
from paceline_trainers.families.family import Family

FAMILIES: dict[str, Family] = {kind: resolve_name(spec.family) for kind, spec in KINDS.items() if spec.preloaded}
"""The built-in ones that need no transformers. They are imported now, for ranks to inherit from the fork server."""
