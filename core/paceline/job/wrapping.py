"""Changes to a library's objects that last for one training, at the points for which its callbacks have no hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    was_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before) if was_own else delattr(owner, name)


def wrapped(owner: Any, method: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """`around` is called in the method's place, with a function that makes the original call."""
    original: Any = getattr(owner, method, None)
    return replaced(owner, method, lambda *args, **kwargs: around(lambda: original(*args, **kwargs)))
