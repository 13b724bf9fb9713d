"""The Python client."""

from paceline.client.client import Client
from paceline.client.transport import ApiError, UnreachableError

__all__ = ["ApiError", "Client", "UnreachableError"]
