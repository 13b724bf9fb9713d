"""The errors whose messages are written for users."""

import errno

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""How a file system says that it will not hold a file."""


def printable(text: str) -> str:
    """With an escape in place of each lone surrogate, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


class PacelineError(Exception):
    """Something that the user can put right; the message says how."""


class NotFoundError(PacelineError):
    """No job, dataset, checkpoint or file has that name."""


class ForbiddenError(PacelineError):
    """The user may see it, but not do this to it."""


class LimitError(PacelineError):
    """There is too much of something for now."""


class NoRoomError(PacelineError):
    """A user stores as much as is allowed. Waiting will not help."""


class ConflictError(PacelineError):
    """The request is well formed, but the present state forbids it."""
