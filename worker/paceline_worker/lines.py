"""Turns what a process prints into the lines of a log, as a terminal would show them, and masks secrets in them."""

import re
import time
from collections import deque
from collections.abc import Iterable

from paceline.spec.environment import MAX_VALUE_CHARACTERS

MAX_LOG_LINES = 100_000
MAX_LOG_BYTES = 32 << 20
"""These two are of one attempt on one worker. Under a quota, the log also takes no more than half of the room left."""
TAIL_SHARE = 0.1
"""Of a log that passes them, this share is its end."""
MAX_LINE_CHARACTERS = 4000
_KEPT_BYTES = 4 * (MAX_LINE_CHARACTERS + MAX_VALUE_CHARACTERS)
"""A line is cut to its length only after masking, so that the cut leaves no part of a secret."""
REDRAW_SECONDS = 30
"""A progress bar that has not ended its line is logged so often."""
MASK = "***"

_NESTED_BAR = re.compile(rb"(?:\x1b\[A)+\n+")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LineSplitter:
    def __init__(self) -> None:
        self._pending = b""
        self._shown = ""
        self._shown_at = time.monotonic()

    def feed(self, data: bytes) -> list[str]:
        """The lines that `data` completes. No data means the end of the output."""
        *lines, pending = _NESTED_BAR.sub(b"\r", self._pending + (data or b"\n")).split(b"\n")
        drawn = pending.rstrip(b"\r")
        self._pending = _last_drawn(drawn)[:_KEPT_BYTES] + (b"\r" if drawn != pending else b"")
        if lines:
            self._shown_at = time.monotonic()
        return [text for line in lines if (text := _text(line))]

    def unfinished(self) -> list[str]:
        """The line that is still being drawn, if it has changed and it is time to log it."""
        if time.monotonic() < self._shown_at + REDRAW_SECONDS or (text := _text(self._pending)) in ("", self._shown):
            return []
        self._shown, self._shown_at = text, time.monotonic()
        return [text]


def _last_drawn(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _text(line: bytes) -> str:
    text = _last_drawn(line)[:_KEPT_BYTES].decode(errors="replace").replace("\0", "\ufffd")
    return text if (text := _ESCAPE.sub("", text)).strip() else ""


class LineThinner:
    """Past a log's limits only its end is kept, so of a flood only the latest lines need to reach the worker."""

    def __init__(self) -> None:
        self._lines_left, self._bytes_left = MAX_LOG_LINES, MAX_LOG_BYTES
        self._held = deque[str](maxlen=int(MAX_LOG_LINES * TAIL_SHARE))

    def feed(self, lines: list[str]) -> list[str]:
        """Those to pass on at once."""
        if min(self._lines_left, self._bytes_left) < 0:
            self._held.extend(lines)
            return []
        self._lines_left, self._bytes_left = self._lines_left - len(lines), self._bytes_left - sum(map(len, lines))
        return lines

    def held(self) -> list[list[str]]:
        """The others, in batches that fit a message."""
        lines = list(self._held)
        self._held.clear()
        return [lines[start : start + 500] for start in range(0, len(lines), 500)]


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        """A secret of several lines, such as a private key, is masked line by line, and as Python's repr shows it."""
        forms = set()
        for secret in secrets:
            forms |= {secret, secret.strip(), repr(secret)[1:-1]}
            forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) > 3}
        self._forms = sorted(filter(str.strip, forms), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, MASK)
        return text
