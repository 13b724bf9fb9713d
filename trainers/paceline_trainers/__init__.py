"""The training engine and the built-in trainers. Nothing here needs the service."""

from paceline_trainers.models import Model, load

__all__ = ["Model", "load"]
