"""Asks a registry about an image, and copies it from there, with the access that the job's owner has."""

import base64
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

from paceline.errors import PacelineError
from paceline.plane.interface import Digest
from paceline.spec.image import Reference
from paceline_worker.images.draft import Draft, ToolError, refusal
from paceline_worker.images.toolbox import POLICY, REGISTRIES
from paceline_worker.images.unpacking import ARCHITECTURE, AS_LAYERS, LAYERS, check_platform
from paceline_worker.lines import Masker

_PASSED = ("*_PROXY", "*_proxy", "SSL_CERT_*", REGISTRIES)
_OF_A_LOGIN = ("HOME", "XDG_*", "DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "DBUS_SESSION_BUS_ADDRESS")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
_DENIED = re.compile(r"unauthorized|denied|authentication required|invalid username|forbidden", re.IGNORECASE)
_MAY_PASS = re.compile(
    r"connection (refused|reset)|timeout|timed out|EOF|too ?many ?requests|(status|code)\D{0,30}5\d\d\b|unreachable|"
    r"no route|misbehaving|temporary failure",
    re.IGNORECASE,
)


class RegistryDownError(PacelineError):
    """Another try, or another attempt, may do better."""


class _Inspected(BaseModel):
    Digest: Digest
    Architecture: str = ""
    Os: str = ""


class _Descriptor(BaseModel):
    digest: Digest
    size: NonNegativeInt
    platform: dict[str, Any] = {}


class _Manifest(BaseModel):
    layers: list[_Descriptor] = []
    manifests: list[_Descriptor] = []
    """If it lists an image for each of several platforms."""


Answer = TypeVar("Answer", bound=BaseModel)


@dataclass(frozen=True)
class Login:
    secret: str | None
    """USER:PASSWORD."""
    is_workers: bool
    """Whether it may use the worker's own `docker login`, if it has no secret."""


class Registry:
    def __init__(self, draft: Draft, reference: Reference, login: Login, neighbours: list[str]) -> None:
        self._draft, self._reference, self._login = draft, reference, login
        self._runtime = draft.tools.online(neighbours)

    def digest(self) -> str:
        """The registry answers only those who may pull it."""
        found = self._inspect(_Inspected, "--no-tags", self._reference)
        check_platform(found.Os, found.Architecture)
        return self._reference.digest or found.Digest

    def size(self) -> int:
        """Of its layers for this machine."""
        found = self._inspect(_Manifest, "--raw", self._reference)
        if ours := [each.digest for each in found.manifests if each.platform.get("architecture") == ARCHITECTURE]:
            found = self._inspect(_Manifest, "--raw", self._reference._replace(digest=ours[0]))
        return sum(each.size for each in found.layers)

    def _inspect(self, answer: type[Answer], option: str, reference: Reference) -> Answer:
        try:
            return answer.model_validate_json(
                self._skopeo(["inspect", option, *self._access("--"), f"docker://{reference}"])
            )
        except ValidationError:
            raise refusal(f"{reference} is not a container image") from None

    def copy(self, on_look: Callable[[], None]) -> None:
        words = [*["--insecure-policy"] * (not POLICY.exists()), "copy", "--retry-times", "3", *AS_LAYERS]
        self._skopeo([*words, *self._access("--src-"), f"docker://{self._reference}", f"oci:{LAYERS}"], on_look)

    def _access(self, prefix: str) -> list[str]:
        # As for Docker, a registry on this machine needs no TLS.
        words = [f"{prefix}tls-verify=false"] if _LOOPBACK.fullmatch(self._reference.registry) else []
        if not (secret := self._login.secret):
            return words if self._login.is_workers else [*words, f"{prefix}no-creds"]
        logins = {self._reference.registry: {"auth": base64.b64encode(secret.encode()).decode()}}
        (path := self._draft.folder / "login.json").unlink(missing_ok=True)
        with path.open("x") as file:
            json.dump({"auths": logins}, file)
        return [*words, f"{prefix}authfile", path.name]

    def _skopeo(self, words: Sequence[str], on_look: Callable[[], None] = lambda: None) -> str:
        passed = _PASSED + _OF_A_LOGIN * (self._login.is_workers and not self._login.secret)
        variables = {name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in passed)}
        settings = ["--registries-conf", variables[REGISTRIES]] if REGISTRIES in variables else []
        try:
            return self._draft.run(self._runtime, "skopeo", [*settings, *words], variables, on_look)
        except ToolError as error:
            raise self._ending(str(error)) from None
        finally:
            (self._draft.folder / "login.json").unlink(missing_ok=True)

    def _ending(self, said: str) -> Exception:
        reference, secret = self._reference, self._login.secret
        fault = f"{reference} cannot be pulled ({Masker([secret, secret.partition(':')[2]] if secret else [])(said)})"
        said = said.replace(reference.path, "")  # which may have any of these words
        if _DENIED.search(said):
            remedy = (
                "Check its name, and the secret" if secret else "Check its name; a private one needs `image_secret`"
            )
            return refusal(f"{fault}. {remedy}.")
        network = self._runtime.network
        may_be_closed = network and reference.registry not in {f"{host}:{port}" for host, port in network.services}
        if may_be_closed and "connection refused" in said:
            fault += ". A registry on the worker's own machine must be in PACELINE_SANDBOX_OPEN"
            if _LOOPBACK.fullmatch(reference.registry):
                return refusal(f"{fault}.")
        return RegistryDownError(f"its image {fault}") if _MAY_PASS.search(said) else refusal(f"{fault}.")
