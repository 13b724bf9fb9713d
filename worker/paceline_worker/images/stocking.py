"""Makes sure that this worker's cache has a job's image, at the digest that the job is pinned to."""

import ctypes
import hashlib
import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from paceline.locks import locked
from paceline.retries import retry
from paceline.spec.image import IMAGE, Reference
from paceline.spec.resources import shown_bytes
from paceline_worker.attempt.monitor import TICK_SECONDS
from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.disk import WAITING, remove_tree
from paceline_worker.images.draft import Draft, refusal, size_of
from paceline_worker.images.registry import Login, Registry, RegistryDownError
from paceline_worker.images.unpacking import LAYERS, UPLOAD, Unpacker
from paceline_worker.inputs.gathering import Inputs
from paceline_worker.inputs.remote import Meter
from paceline_worker.runtime.image import Unpacked

MAX_PAUSE_SECONDS = 60
SEAL = "image.json"
"""Written last. A folder without it is what a pull left behind."""

Result = TypeVar("Result")


class ImageStocker:
    def __init__(self, scope: AttemptScope, inputs: Inputs) -> None:
        self._scope, self._inputs, self._grant = scope, inputs, f"granted-{scope.owner_key}"
        self._context, self._assignment, self._check = scope.context, scope.assignment, scope.check

    def stock(self, name: str, secret: str | None) -> Unpacked:
        """It stays in the cache while `held`."""
        if not (reference := Reference.parse(name)):
            return self._uploaded(name)
        if secret is not None and ":" not in secret:
            raise refusal("the secret that `image_secret` names must be USER:PASSWORD, or USER:TOKEN")
        # The worker's own login belongs to whoever runs the service, and is not lent to other users.
        login = Login(secret and secret.strip(), self._assignment.by_admin and not self._context.policy.is_sandboxed)
        pinned = self._assignment.image_digest
        reference = reference._replace(digest=pinned or reference.digest)
        # A job that was given the image here goes on with it, even if the registry is down or has dropped it.
        if pinned and (folder := self._folder_of(reference)).joinpath(self._grant).exists():
            return _sealed(folder)
        asking = Draft(self._scope, self._scope.scratch / "registry")
        digest = self._patiently(Registry(asking, reference, login, self._assignment.neighbours).digest)
        reference = reference._replace(digest=self._pin(digest))
        folder = self._folder_of(reference)
        image = self._once(folder, partial(self._pull, reference, login))
        (folder / self._grant).touch()
        return image

    def _folder_of(self, reference: Reference) -> Path:
        """By its repository too, as anyone's registry can claim to have a digest."""
        key = hashlib.sha256(str(reference).encode()).hexdigest()[:32]
        return self._scope.held.enter_context(self._context.disk.cached(f"image-{key}"))

    def _pin(self, digest: str) -> str:
        return retry(partial(self._context.plane.pin_image, self._scope.ticket, digest), self._check)

    def _pull(self, reference: Reference, login: Login, draft: Draft) -> Unpacker:
        registry = Registry(draft, reference, login, self._assignment.neighbours)
        draft.check_size(size := self._patiently(registry.size))
        self._inputs.await_room({"the layers of its image": size, "unpacking them": 2 * size})
        self._tell(f"pulls {reference.repository}, which has {shown_bytes(size)}")
        with self._metered("downloading", size) as progress:
            self._patiently(partial(registry.copy, lambda: progress(size_of(draft.folder / LAYERS))))
        return Unpacker(draft)

    def _patiently(self, call: Callable[[], Result]) -> Result:
        """A job that has had its image waits out the registry's outage. A new one may just have a wrong address."""
        deadline = time.monotonic() + self._context.settings.stall_seconds * bool(self._assignment.image_digest)
        pause = 1
        while True:
            try:
                return call()
            except RegistryDownError as error:
                if (next_at := time.monotonic() + pause) > deadline:
                    raise
                if pause == 1:
                    self._tell(f"waits, as {error}")
                pause = min(2 * pause, MAX_PAUSE_SECONDS)
            while time.monotonic() < next_at:
                self._check()
                time.sleep(TICK_SECONDS)

    def _uploaded(self, name: str) -> Unpacked:
        key, listed, copy = self._inputs.lone_file(IMAGE, name)

        def fetch(draft: Draft) -> Unpacker:
            draft.check_size(listed.size)
            self._inputs.await_room({"a copy of its image": listed.size, "unpacking that": 2 * listed.size})
            self._tell(f'fetches the image "{listed.name}", which has {shown_bytes(listed.size)}')
            copy(draft.folder / UPLOAD)
            (unpacker := Unpacker(draft)).read_upload()
            return unpacker

        self._pin(f"sha256:{listed.sha256}")
        return self._once(self._scope.held.enter_context(self._context.disk.cached(f"{key}-image")), fetch)

    def _once(self, folder: Path, fetch: Callable[[Draft], Unpacker]) -> Unpacked:
        """Of the jobs that want an image at one time, one gets it for all. If that one ends, the next begins anew."""
        if not (folder / SEAL).exists():
            with self._in_turn(folder):
                if not (folder / SEAL).exists():
                    self._fill(folder, fetch)
        return _sealed(folder)

    @contextmanager
    def _in_turn(self, folder: Path) -> Iterator[None]:
        with ExitStack() as stack:
            for tries in itertools.count():
                with suppress(BlockingIOError):
                    stack.enter_context(locked(folder / "filling.lock", wait=False))
                    break
                if not tries:
                    self._tell("is getting the image already")
                    (self._scope.scratch / WAITING).touch()  # or the other might wait for this job's room
                self._check()
                time.sleep(TICK_SECONDS)
            (self._scope.scratch / WAITING).unlink(missing_ok=True)
            yield

    def _fill(self, folder: Path, fetch: Callable[[Draft], Unpacker]) -> None:
        for left in filter(Path.is_dir, folder.iterdir()):
            remove_tree(left)
        draft = Draft(self._scope, folder / f"draft-{secrets.token_hex(6)}")
        try:
            unpacker = fetch(draft)
            self._inputs.await_room({"unpacking its image": (size := unpacker.describe())})
            with self._metered("unpacking", size) as progress:
                image = unpacker.unpack(folder / "root", progress)
        finally:
            remove_tree(draft.folder)
        with (sealing := folder / "sealing").open("w") as file:
            file.write(image.model_dump_json(exclude={"root"}))
            file.flush()
            ctypes.CDLL(None).syncfs(file.fileno())  # else a power cut could leave the seal, and empty files
        sealing.rename(folder / SEAL)

    @contextmanager
    def _metered(self, activity: str, size: int) -> Iterator[Callable[[int], None]]:
        """`size` may be too low."""
        meter = Meter(self._scope.outbox, activity, IMAGE)
        try:
            yield lambda done: meter.set(done, max(size, done + 1))
        finally:
            meter.set(0, 0)

    def _tell(self, what: str) -> None:
        self._scope.outbox.event("image", f'The worker "{self._context.info.name}" {what}.')


def _sealed(folder: Path) -> Unpacked:
    return Unpacked(root=folder / "root", **json.loads((folder / SEAL).read_bytes()))
