"""The servers' own log: a line of JSON for each record, or plain text."""

import json
import logging
import re
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

subject: ContextVar[Mapping[str, object]] = ContextVar("subject", default=MappingProxyType({}))
"""Fields for each record of this thread, such as the job and the attempt that it works on."""


def fields(**values: object) -> dict[str, object]:
    """The `extra` of one record."""
    return {"fields": {name: value for name, value in values.items() if value is not None}}


def _fields_of(record: logging.LogRecord) -> dict[str, object]:
    return {**subject.get(), **getattr(record, "fields", {})}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": record.getMessage()}
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(head | _fields_of(record) | trace, default=str)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        about = [f"{name}={value}" for name, value in _fields_of(record).items()]
        lines = [" ".join([self.formatTime(record), record.levelname, record.getMessage(), *about])]
        if record.exc_info:
            lines += [f"  {line}" for line in self.formatException(record.exc_info).splitlines()]
        # Messages quote users' text, which must neither forge a line nor steer a terminal.
        return "\n".join(_CONTROL.sub("\ufffd", line) for line in lines)


def start_logging(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in ("paceline", "paceline_api", "paceline_cli", "paceline_control", "paceline_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
