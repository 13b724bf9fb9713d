"""Makes sure that the service has a job's base model. The first job to name a commit of the hub's stores it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from paceline.errors import NoRoomError
from paceline.retries import retry
from paceline.spec.training.pretrained import BASE_FIELD, PretrainedSpec
from paceline.states import Outcome
from paceline_worker.attempt.downloader import DownloadRequest, DownloadResult
from paceline_worker.attempt.monitor import TICK_SECONDS
from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.lines import Masker
from paceline_worker.runtime.forkserver import kill_tree
from paceline_worker.status import EndedEarlyError

MAX_LIMITED_SECONDS = 3600
"""How long an attempt waits in all for the hub's rate limit, whose window is five minutes."""
_PASSED = ("HF_*", "XDG_CACHE_HOME", "*_PROXY", "*_proxy", "SSL_CERT_*", "*_CA_BUNDLE", "HOME", "LANG", "*PATH")


class BaseStocker:
    def __init__(self, scope: AttemptScope) -> None:
        self._plane, self._settings, self._ticket = scope.context.plane, scope.context.settings, scope.ticket
        self._assignment, self._scratch, self._check = scope.assignment, scope.scratch, scope.check
        self._tell = partial(scope.outbox.event, "base")

    def stock(self, network: PretrainedSpec, token: Callable[[], str | None]) -> str:
        """Make a hub's model the job's input, and return its ID@COMMIT. The hub is asked unless that is stored."""
        known = retry(partial(self._plane.stored_models, self._ticket, network.repository), self._check)
        if network.pretrained in known:
            return self._use(network.pretrained, {})
        self._tell(f"Looking up {network.pretrained} on the hub. A commit that is not stored yet is downloaded now.")
        assignment, settings = self._assignment, self._settings
        with TemporaryDirectory(dir=self._scratch) as folder, ExitStack() as stack:
            request = DownloadRequest(
                reference=network.pretrained,
                # The worker's own login belongs to whoever runs the service, and is not lent to other users.
                token=token() or (None if assignment.by_admin else False),
                folder=Path(folder, "model"),
                stored=known,
                max_bytes=min(settings.max_upload_bytes, sys.maxsize if assignment.room is None else assignment.room),
            )
            result = self._download(request, Path(folder))
            if result.fault and result.may_pass and known and not network.revision:
                self._tell(f"{result.fault}, so the job takes the last commit that was stored, {known[-1]}.")
                return self._use(known[-1], {})
            deadline = time.monotonic() + MAX_LIMITED_SECONDS
            while (
                result.reset_seconds is not None and (reset := time.monotonic() + result.reset_seconds + 1) < deadline
            ):
                self._tell(
                    f"The hub has had too many requests. Waiting {result.reset_seconds} s for its limit to be reset."
                )
                while time.monotonic() < reset:
                    self._check()
                    time.sleep(TICK_SECONDS)
                result = self._download(request, Path(folder))
            if result.fault and result.may_pass:
                raise EndedEarlyError(Outcome.LOST, result.fault)
            if result.fault:
                raise EndedEarlyError(Outcome.FAILED, f"{BASE_FIELD}: {result.fault}", "data")
            files = {name: stack.enter_context(path.open("rb")) for name, path in result.files.items()}
            return self._use(result.reference, files)

    def _use(self, name: str, files: Mapping[str, IO[bytes]]) -> str:
        try:
            retry(partial(self._plane.use_model, self._ticket, name, files), self._check)
        except NoRoomError as error:
            raise EndedEarlyError(Outcome.FAILED, f"{BASE_FIELD}: {error}", "data") from None
        return name

    def _download(self, request: DownloadRequest, folder: Path) -> DownloadResult:
        variables = {name: value for name, value in os.environ.items() if any(map(partial(fnmatchcase, name), _PASSED))}
        command = [
            sys.executable,
            "-P",
            "-m",
            "paceline_worker.attempt.downloader",
            str(answer := folder / "result.json"),
        ]
        mask = Masker([request.token] if isinstance(request.token, str) else [])
        with (
            (folder / "output").open("w+", errors="replace") as output,
            subprocess.Popen(
                command,
                env=variables | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as process,
        ):
            try:
                given: bytes | None = request.model_dump_json().encode()
                while process.returncode is None:
                    self._check()
                    with suppress(subprocess.TimeoutExpired):
                        process.communicate(given, TICK_SECONDS)
                    given = None
            finally:
                if process.poll() is None:
                    kill_tree(process.pid)
            if process.returncode:
                output.seek(0)
                raise EndedEarlyError(Outcome.LOST, f"the model's download failed: {mask(output.read())[-500:]}")
        result = DownloadResult.model_validate_json(answer.read_bytes())
        return result.model_copy(update={"fault": result.fault and mask(result.fault)})
