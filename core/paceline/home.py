"""The folder of an embedded service, and how clients on the same machine find that service."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paceline.errors import ConflictError
from paceline.locks import locked


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.token_file = path / "token"
        self._lock = path / "service.lock"
        self._address = path / "service.url"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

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
