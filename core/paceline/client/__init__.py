"""The Python client."""

from paceline.client.client import Client
from paceline.client.transport import ApiError, UnreachableError
from paceline.formats.files.code_folder import LeftBehindWarning
from paceline.formats.files.replacing import WouldReplaceError

__all__ = ["ApiError", "Client", "LeftBehindWarning", "UnreachableError", "WouldReplaceError"]
