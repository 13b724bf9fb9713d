"""Paceline's core: the spec, the store, the scheduler, storage and the client. It never imports torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline.client import Client

__all__ = ["Client"]
__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    # Trainers import this package for the spec alone, and must not need an HTTP library for that.
    if name == "Client":
        from paceline.client import Client

        return Client
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")
