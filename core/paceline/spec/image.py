"""How a spec names a container image: by a registry's reference, or as a dataset."""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, Field

IMAGE = "image"
"""Its field, and its role among a job's uploads."""
FORMS = "one file: an OCI archive, the output of `docker save`, or a .sif"
FILE_ENDINGS = (".sif", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.zst")

_LABEL, _PART = r"[A-Za-z0-9][A-Za-z0-9-]*", r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_HOST = rf"(?:{_LABEL}(?:\.{_LABEL})+|localhost|{_LABEL}(?=:)|\[[0-9a-f:]+\])(?::[0-9]{{1,5}})?"
_REFERENCE = re.compile(
    rf"(?:({_HOST})/)?({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII
)
_DOCKER_HUB = "docker.io"


class Reference(NamedTuple):
    """An image in a registry, with Docker's defaults filled in."""

    registry: str
    path: str
    tag: str
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for a bare word, which is a dataset's name."""
        if not (re.search("[/:@]", text) and (found := _REFERENCE.fullmatch(text))):
            return None
        registry, path, tag, digest = found.groups()
        registry = _DOCKER_HUB if registry in (None, "index.docker.io") else registry.lower()
        return cls(
            registry,
            f"library/{path}" if registry == _DOCKER_HUB and "/" not in path else path,
            tag or "latest",
            digest,
        )

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    def __str__(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag}"


def as_official(word: str) -> str | None:
    """What a bare word such as `ubuntu` means, if no dataset has that name."""
    is_of_a_dataset = word.startswith("ds-") or word.endswith(FILE_ENDINGS)
    return tagged if not is_of_a_dataset and Reference.parse(tagged := f"{word}:latest") else None


def _image_name(text: str) -> str:
    if (name := text.removeprefix("docker://")) != text and not Reference.parse(name):
        name = f"{name}:latest"
    if re.search("[/:@]", name) and not Reference.parse(name):
        raise ValueError("must be a reference in lower case, such as pytorch/pytorch:TAG, or a dataset or a local file")
    return name


ImageName = Annotated[str, Field(min_length=1, max_length=500), AfterValidator(_image_name)]
