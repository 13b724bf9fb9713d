"""Turns an image's layers, or a .sif, into a folder. The programs for that have no network, and see only the draft."""

import os
import platform
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from paceline.spec.image import FORMS
from paceline_worker.disk import open_within, remove_tree
from paceline_worker.images.draft import INSIDE, Draft, ToolError, refusal, size_of
from paceline_worker.runtime.image import STARTUP, Unpacked

UPLOAD, LAYERS, FILES = "upload", "layers", "files"
"""In a draft."""
AS_LAYERS = ("--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers")
_SIF, _GZIP = b"SIF_MAGIC\0", b"\x1f\x8b"
_COMPRESSIONS = {_GZIP: ("gzip", "gz"), b"\xfd7zXZ": ("xz", "xz"), b"\x28\xb5\x2f\xfd": ("zstd", "zst")}
_SIF_FILES = re.compile(r"\|(\d+)-\d+ *\|FS \(Squashfs/\*System/(\w+)\)")
_IN_A_HOME = {"PYTHONUSERBASE": ".local", "HF_HOME": ".cache/huggingface", "TORCH_HOME": ".cache/torch"}
"""A job has a home of its own, so these variables lead to what the image's build left in its user's."""
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


class _ImageSettings(BaseModel):
    Env: list[str] | None = None
    User: str = ""


class _ImageConfig(BaseModel):
    architecture: str = ""
    os: str = ""
    config: _ImageSettings | None = None


def check_platform(system: str, architecture: str) -> None:
    ours = f"linux/{ARCHITECTURE}"
    if architecture and (theirs := f"{system or 'linux'}/{architecture}") != ours:
        remedy = f"Build it with `--platform {ours}`, or keep it to other workers with `resources.require`."
        raise refusal(f"it is built for {theirs[:100]}, and its worker's architecture is {ours}. {remedy}")


def _has(root: Path, folder: str) -> bool:
    """Not by way of a link, which would be followed on the host."""
    path = root / folder.lstrip("/")
    return os.path.isdir(path) and path.resolve() == path  # noqa: PTH112 - which takes any text


class Unpacker:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._runtime = draft, draft.tools.offline()
        self._source, self._variables = f"oci:{LAYERS}", dict[str, str]()
        self._home = self._offset = ""

    def read_upload(self) -> None:
        """Apptainer never gets the file itself: it would take one that is no image for a recipe, and run it."""
        with (self._draft.folder / UPLOAD).open("rb") as file:
            start = file.read(32 + len(_SIF))
        if start[32:] == _SIF:
            self._source = UPLOAD
            return
        try:
            for magic, (program, ending) in _COMPRESSIONS.items():
                if start.startswith(magic):  # only newer releases of skopeo do this themselves
                    (self._draft.folder / UPLOAD).rename(packed := self._draft.folder / f"{UPLOAD}.{ending}")
                    self._draft.run(self._runtime, program, ["--decompress", packed.name])
                    packed.unlink(missing_ok=True)
            self._to_layers()
        except ToolError as error:
            raise refusal(f"it must be {FORMS}, with one image. It cannot be read: {error}") from None

    def _to_layers(self) -> None:
        run, upload = partial(self._draft.run, self._runtime), self._draft.folder / UPLOAD
        copy = ["--insecure-policy", "--tmpdir", INSIDE / "tmp", "copy", *AS_LAYERS]
        names = {name.removeprefix("./") for name in run("tar", ["--list", "--file", UPLOAD]).splitlines()}
        if "manifest.json" in names:
            run("skopeo", [*copy, f"docker-archive:{UPLOAD}", self._source])
            upload.unlink()
        elif "index.json" in names:  # skopeo's own reader would give the files their owners, which only root may
            (layout := self._draft.folder / "layout").mkdir()
            run("tar", ["--extract", "--no-same-owner", "--file", UPLOAD, "--directory", layout.name])
            upload.unlink()
            run("skopeo", [*copy, f"oci:{layout.name}", self._source])
            remove_tree(layout)
        else:
            raise ToolError("it lists no image, and may be the output of `docker export`")

    def describe(self) -> int:
        """Check that it is for this machine. Returns about how many bytes it unpacks to; a .sif does not say."""
        if self._source == UPLOAD:
            if not (found := _SIF_FILES.search(self._run("apptainer", ["sif", "list", UPLOAD]))):
                raise refusal("its files are encrypted, or are not in SquashFS; build it again with `apptainer build`")
            self._offset = found[1]
            check_platform("linux", found[2])
            return (self._draft.folder / UPLOAD).lstat().st_size
        try:
            about = _ImageConfig.model_validate_json(self._run("skopeo", ["inspect", "--config", self._source]))
        except ValidationError:
            raise refusal("it is not a container image") from None
        check_platform(about.os, about.architecture)
        settings = about.config or _ImageSettings()
        self._variables = {name: value for name, _, value in (each.partition("=") for each in settings.Env or ())}
        user = settings.User.partition(":")[0]
        self._home = self._variables.get("HOME", "/root" if user in ("", "0", "root") else f"/home/{user}")
        return sum(map(self._expanded, self._draft.folder.glob(f"{LAYERS}/blobs/*/*")))

    def _expanded(self, layer: Path) -> int:
        """A gzip file ends in the last 32 bits of its content's size, unless it has several members, as eStargz has."""
        with open_within(self._draft.folder, str(layer)) as file:
            is_gzip, size = file.read(2) == _GZIP, file.seek(0, os.SEEK_END)
            least = size * 9 // 10
            file.seek(max(0, size - 4))
            stated = least + (int.from_bytes(file.read(4), "little") - least) % 2**32
        return min(stated, 4 * size) if is_gzip else size

    def unpack(self, target: Path, progress: Callable[[int], None]) -> Unpacked:
        (files := self._draft.folder / FILES).mkdir()
        if self._source == UPLOAD:  # Apptainer would run the same in a container, which no sandbox lets it start
            program = "unsquashfs"
            words = ["-offset", self._offset, "-no-xattrs", "-no-progress", "-no-exit-code", "-dest"]
        else:
            program, words = "apptainer", ["--silent", "build", "--sandbox", "--disable-cache", "--fix-perms"]
        self._run(program, [*words, f"{FILES}/root", self._source], lambda: progress(size_of(files)))
        if not _has(root := files / "root", STARTUP):
            raise refusal(f"its /{STARTUP} is not a folder, as Apptainer needs it to be")
        self._draft.check_size(size_of(root))
        if self._source != UPLOAD:  # Apptainer's own copy of ENV, in which it garbles $, ` and "
            (root / STARTUP / "10-docker2singularity.sh").unlink(missing_ok=True)
            kept = {name: f"{self._home}/{each}" for name, each in _IN_A_HOME.items()}
            self._variables = {name: path for name, path in kept.items() if _has(root, path)} | self._variables
        folders = [root / name for name in ("bin", "usr/bin", "usr/local/bin") if _has(root, name)]
        shell = next((name for name in ("bash", "sh") if any(os.path.lexists(each / name) for each in folders)), None)
        root.chmod(0o755)
        root.rename(target)
        return Unpacked(root=target, variables=self._variables, shell=shell)

    def _run(self, program: str, words: list[str], on_look: Callable[[], None] = lambda: None) -> str:
        try:
            return self._draft.run(self._runtime, program, words, on_look=on_look)
        except ToolError as error:
            raise refusal(f"it cannot be unpacked ({error})") from None
