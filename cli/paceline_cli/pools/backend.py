"""What a pool's process asks of Slurm, of Kubernetes or of a cloud's tool, and what it gives them."""

import hashlib
import os
import re
import secrets
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

TOKEN_VARIABLE = "PACELINE_WORKER_TOKEN"
LAST_LINES = 8
KEPT_LOGS = 50
_NOT_FOR_WORKERS = {f"PACELINE_{name}" for name in ("TOKEN", "DATABASE_URL", "BROKER_URL", "STORAGE_URL", "SECRET_KEY")}


class Sighting(NamedTuple):
    state: Literal["pending", "running", "stopping", "ended"]
    detail: str = ""


class Backend(Protocol):
    """Each method raises a PacelineError with the backend's own words if it fails."""

    def check(self) -> None:
        """Refuse now what would fail for every pilot."""

    def start(self, pilot: str) -> None: ...

    def pilots(self) -> dict[str, Sighting]:
        """Every pilot, from one query, whichever process started it. One that has ended stays until it is stopped."""

    def stop(self, pilot: str) -> None:
        """End it if it lives, and give up whatever it holds."""

    def output(self, pilot: str) -> str:
        """The end of what it printed."""


@dataclass(frozen=True)
class Recipe:
    """What all of a pool's pilots have in common."""

    pool: str
    url: str
    token: str = field(repr=False)
    options: list[str]
    """Of `paceline worker`."""
    home: Path

    @property
    def key(self) -> str:
        """The pool's name in letters that every backend takes. One user may have pools of that name in two services."""
        stem = re.sub(r"[^a-z0-9]+", "-", self.pool.lower())[:20].strip("-")
        digest = hashlib.sha256(f"{self.url} {self.pool}".encode()).hexdigest()[:4]
        return "-".join(filter(None, ["paceline", stem, digest]))

    def new_pilot(self) -> str:
        return f"{self.key}-{secrets.token_hex(3)}"

    def is_pilot(self, name: str) -> bool:
        return bool(re.fullmatch(f"{self.key}-[0-9a-f]{{6}}", name))

    def command(self, pilot: str) -> list[str]:
        return ["paceline", "worker", f"--pool={self.pool}", f"--pilot={pilot}", *self.options]

    def environment(self) -> dict[str, str]:
        """Ours, less the worker's token under any name, and less what an administrator's shell may hold."""
        ours = os.environ.items()
        kept = {name: value for name, value in ours if name not in _NOT_FOR_WORKERS and self.token not in value}
        return kept | {"PACELINE_URL": self.url, "PATH": own_path()}


class PilotFiles:
    """A pool's folder. It has a record of each pilot, which is written before the pilot starts, and their logs."""

    def __init__(self, recipe: Recipe) -> None:
        self.folder = recipe.home / "pools" / recipe.key
        for folder in (recipe.home, self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def record(self, pilot: str) -> Path:
        return self.folder / f"{pilot}.pilot"

    def log(self, pilot: str) -> Path:
        return self.folder / f"{pilot}.log"

    def pilots(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.pilot"))

    def output(self, pilot: str) -> str:
        if not self.log(pilot).exists():
            return ""
        with self.log(pilot).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
            return log.read().decode(errors="replace")

    def forget(self, pilot: str) -> None:
        for path in set(self.folder.glob(f"{pilot}.*")) - {self.log(pilot)}:
            path.unlink(missing_ok=True)
        ended = [log for log in self.folder.glob("*.log") if not self.record(log.stem).exists()]
        for log in sorted(ended, key=lambda log: log.stat().st_mtime)[:-KEPT_LOGS]:
            log.unlink(missing_ok=True)


def own_path() -> str:
    """Ours, on which `paceline` is this installation even if its environment was not activated."""
    path, scripts = os.environ.get("PATH", os.defpath), Path(sysconfig.get_path("scripts"))
    return f"{scripts}:{path}" if (scripts / "paceline").exists() else path


def last_lines(output: str, count: int = LAST_LINES) -> str:
    return "\n".join([line.rstrip() for line in output.splitlines() if line.strip()][-count:])
