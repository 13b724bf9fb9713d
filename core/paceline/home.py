"""The folder of an embedded service, and how clients on the same machine find that service."""

import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paceline.errors import ConflictError, PacelineError
from paceline.locks import locked

DATABASE = "paceline.db"
UNFINISHED = f"{DATABASE}.unfinished"
"""A backup's database, until all else has been copied."""
WRITTEN = "written.db"
"""The record of the results that this user's commands wrote."""
_FOLDERS = ("objects", "bases", "cache", "scratch")
_FILES = (f"{DATABASE}*", f"{WRITTEN}*", "token", "secret.key", "service.lock", "service.url", "worker.name")


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.token_file = path / "token"
        self.key_file = path / "secret.key"
        self._lock = path / "service.lock"
        self._address = path / "service.url"

    @classmethod
    def of_client(cls) -> "Home":
        """Found without `Settings`, so that a server's variable with a wrong value does not stop a download."""
        return cls(Path(os.environ.get("PACELINE_HOME") or "~/.paceline").expanduser().absolute())

    def create(self, database: bool = False, objects: bool = False) -> None:
        """Only the owner can read what is kept here, whatever the folder allowed before."""
        self._refuse_half_a_database()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ["bases", *["objects"] * objects]:
            (self.path / name).mkdir(mode=0o700, exist_ok=True)
        for path in [self._lock, *[self.path / DATABASE] * database]:
            if not path.exists():  # closing a database that this process has open would drop SQLite's locks
                path.touch(mode=0o600)
        ours = {path for pattern in (*_FOLDERS, *_FILES) for path in self.path.glob(pattern)}
        # A folder that also holds other things may be meant to be shared.
        for path in [*ours, *[self.path] * ours.issuperset(self.path.iterdir())]:
            with suppress(FileNotFoundError, PermissionError):  # such as a volume that is root's
                if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077 and not mode & stat.S_ISVTX:
                    path.chmod(mode & ~0o077)

    def _refuse_half_a_database(self) -> None:
        database = self.path / DATABASE
        # Earlier releases copied straight to this name, which SQLite would roll back to an empty database.
        is_copy = database.exists() and not self._lock.exists()
        is_torn = is_copy and (not database.stat().st_size or (self.path / f"{DATABASE}-journal").exists())
        if is_torn or (self.path / UNFINISHED).exists():
            raise PacelineError(f"{self.path} is an incomplete backup, which was stopped half way; restore another")

    def has_served(self) -> bool:
        """A backup lacks the folders that a worker makes."""
        return (self.path / "scratch").exists()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Be the one service of this home."""
        self.create()
        with ExitStack() as stack:
            for _ in range(10):  # a client that looks for a service holds the lock for an instant
                try:
                    stack.enter_context(locked(self._lock, wait=False))
                    break
                except BlockingIOError:
                    time.sleep(0.02)
            else:
                raise ConflictError(f"another Paceline service is running in {self.path}")
            self._address.unlink(missing_ok=True)
            stack.callback(self._address.unlink, missing_ok=True)
            yield

    def token(self) -> str | None:
        return self.token_file.read_text().strip() if self.token_file.exists() else None

    def keep_token(self, token: str | None) -> str:
        """Store `token`; with none, keep the stored one, or make one."""
        token = token or self.token() or secrets.token_urlsafe(32)
        self._write(self.token_file, token)
        return token

    def key(self) -> str | None:
        """The key for secrets, if it is kept here."""
        return self.key_file.read_text().strip() if self.key_file.exists() else None

    def make_key(self) -> str:
        self._write(self.key_file, key := secrets.token_hex(32))
        for path in (self.key_file, self.path):  # it is about to be the only way to read the secrets
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return key

    def worker_name(self) -> str:
        """The name of this home's worker: the same at each start, and unlike that of any other home's."""
        if not (path := self.path / "worker.name").exists():
            self._write(path, f"local-{secrets.token_hex(3)}")
        return path.read_text().strip()

    def announce(self, url: str) -> None:
        self._write(self._address, url)

    def service_url(self) -> str | None:
        """The address of the service that runs here now. A file left by a killed one does not count."""
        try:
            url = self._address.read_text().strip()
            with locked(self._lock, shared=True, wait=False):
                return None
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except BlockingIOError:
            return url

    def _write(self, path: Path, line: str) -> None:
        draft = path.with_suffix(".draft")
        draft.touch(mode=0o600)
        draft.write_text(line + "\n")
        draft.replace(path)
