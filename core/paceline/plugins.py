"""What other installed packages add to Paceline, through entry points."""

from importlib.metadata import entry_points
from typing import Any


def plugins(group: str) -> dict[str, Any]:
    """The objects of an entry point group, such as `paceline.workloads`, by name."""
    return {entry.name: entry.load() for entry in sorted(entry_points(group=group), key=lambda entry: entry.name)}
