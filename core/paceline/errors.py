"""The errors whose messages are written for users."""

import difflib
import errno
import re
from collections.abc import Iterable, Sequence

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""How a file system says that it will not hold a file."""
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def printable(text: str) -> str:
    """With an escape in place of each lone surrogate, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def first_few(words: Sequence[str], shown: int) -> str:
    return ", ".join(words[:shown]) + (f" and {len(words) - shown:,} more" if len(words) > shown else "")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` most likely misspells."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:200].lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    """Say that `word` is not known, which word was likely meant, and what there is."""
    names = list(known)
    likely = nearest(word, names)
    hint = f'; did you mean "{likely}"?' if likely else "."
    choices = f" Choose from: {', '.join(names[:50])}" if names else ""
    return f'no {what} "{word[:200]}"{hint}{choices}'


def storable(text: str) -> str:
    """PostgreSQL refuses NUL, and UTF-8 has no lone surrogates, so both are written as Python would escape them."""
    return _UNSTORABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class PacelineError(Exception):
    """Something that the user can put right; the message says how."""


class NotFoundError(PacelineError):
    """No job, dataset, checkpoint or file has that name."""


class MissingObjectError(NotFoundError):
    """The object store answered, and has no such object."""


class ChangedObjectError(MissingObjectError):
    """The object is there, but it is not the version that was asked for."""


class OutageError(PacelineError):
    """A server did not answer, or refused. Trying again later may work."""


class ForbiddenError(PacelineError):
    """The user may see it, but not do this to it."""


class LimitError(PacelineError):
    """There is too much of something for now."""


class NoRoomError(PacelineError):
    """A user stores as much as is allowed. Waiting will not help."""


class ConflictError(PacelineError):
    """The request is well formed, but the present state forbids it."""
