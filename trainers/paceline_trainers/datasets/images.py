"""Decodes image files, in the order of their names, into one uint8 array of the same size for all."""

import json
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from paceline.formats.archives import wrapper_of
from paceline.formats.streams import DataError, naming
from paceline.formats.survey import is_image
from paceline_trainers.datasets.cache import Alive, Decoded, Location, mapped, npy_writer

SAMPLE = 100
KEPT_SIDE = 128
"""Images that are all of one size, and no larger than this, keep it."""
DEFAULT_SIDE = 64
IMAGES_A_TASK = 32
MAX_PROCESSES = 16

# Not all that Pillow has: some of the others start another program to read a file.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "I;16N", "F")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}

Image.MAX_IMAGE_PIXELS = None  # the operator's own limit is checked for each image

Opener = Callable[[], IO[bytes]]
Size = tuple[int, int]


@dataclass(frozen=True)
class Images:
    pixels: Decoded  # (rows, height, width, channels)
    names: list[str]
    others: list[str]
    """The files that are not images."""

    def labels(self, required: bool, partial: bool) -> Decoded | None:
        """Each image's class, which is the name of its folder. If they are `partial`, a loose image's is empty."""
        origin, wrapper = self.pixels.origin, wrapper_of(self.names)
        paths = [name.removeprefix(wrapper).split("/") for name in self.names]
        if all(len(path) == 1 for path in paths):
            if required and not wrapper:
                raise DataError(f"{origin} has no classes; put each image in a folder that is named after its class")
            return Decoded(np.array([wrapper.split("/")[-2]] * len(paths)), origin) if required else None
        if loose := next((name for name, path in zip(self.names, paths, strict=True) if len(path) == 1), None):
            if required:
                raise DataError(f"{origin}: {loose} is not in the folder of a class")
            if not partial:
                return None
        if {path[0].lower() for path in paths} <= _SPLITS:
            folders = " and ".join(sorted({path[0] for path in paths}))
            raise DataError(
                f"{origin} has the folders {folders}; make each a dataset, for data.train and data.validation"
            )
        return Decoded(np.array([path[0] if path[1:] else "" for path in paths]), origin)


class _ColourError(Exception):
    """An image has colour, where the sample had none."""


def read_images(location: Location, size: Size | None, channels: int | None, alive: Alive = lambda: None) -> Images:
    zipped = not any(map(is_image, location.files))
    origin = next(iter(location.files)) if zipped else location.name

    @contextmanager
    def reader() -> Iterator[_Reader]:
        with location.tree(zipped) as tree:
            yield _Reader(tree, origin, location.limits.max_image_pixels)

    def look(folder: Path) -> None:
        with reader() as images:
            (folder / "usual.json").write_text(json.dumps(images.usual()))

    def decode(folder: Path) -> None:
        with reader() as images:
            try:
                images.write(folder, shape, channels or usual_channels, not channels, alive)
            except _ColourError:
                images.write(folder, shape, 3, False, alive)

    # Cached apart from the pixels, so that a spec into which the usual size has been written finds the same ones.
    key = ["images", zipped or sorted(location.files)]
    usual_size, usual_channels = json.loads((location.decoded(key, look) / "usual.json").read_text())
    shape = size or (usual_size[0], usual_size[1])
    folder = location.decoded([*key, shape, channels], decode)
    return Images(Decoded(mapped(folder / "pixels.npy"), origin), *json.loads((folder / "names.json").read_text()))


class _Reader:
    def __init__(self, files: Mapping[str, Opener], origin: str, max_pixels: int) -> None:
        self._files = {name: files[name] for name in sorted(files) if is_image(name)}
        self._others = sorted(set(files) - set(self._files))
        if not self._files:
            raise DataError(f"{origin} holds no images")
        self._origin = origin
        self._max_pixels = max_pixels

    def usual(self) -> tuple[Size, int]:
        """The size and the number of channels that suit a sample of the images."""
        names = list(self._files)
        sizes, grey = set(), True
        for name in names[:: math.ceil(len(names) / SAMPLE)]:
            image = self.read(name, None)
            sizes.add((image.height, image.width))
            grey &= image.mode == "L"
        keep = len(sizes) == 1 and max(next(iter(sizes))) <= KEPT_SIDE
        return sizes.pop() if keep else (DEFAULT_SIDE, DEFAULT_SIDE), 1 if grey else 3

    def write(self, folder: Path, size: Size, channels: int, guessed: bool, alive: Alive) -> None:
        names = list(self._files)
        tasks = [names[start : start + IMAGES_A_TASK] for start in range(0, len(names), IMAGES_A_TASK)]
        decode = partial(_pixels, size, channels, guessed)
        # Processes, as most of the time for a small image is Python's. They inherit the open zip with its index.
        count = min(len(tasks), MAX_PROCESSES, os.cpu_count() or 1)
        with (
            ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _inherited.append, (self,)) as pool,
            npy_writer(folder / "pixels.npy", (len(names), *size, channels), np.uint8, self._origin) as file,
        ):
            for start in range(0, len(tasks), step := 8 * count):  # a few at a time, to keep memory bounded
                for block in pool.map(decode, tasks[start : start + step]):
                    file.write(block)
                    alive()
        (folder / "names.json").write_text(json.dumps([names, self._others]))

    def read(self, name: str, size: Size | None) -> Image.Image:
        """The image as a viewer shows it, in mode L or RGB. With `size`, a JPEG may come smaller, which is quicker."""
        with naming(f"{self._origin}: {name}", OSError), self._files[name]() as file:
            try:
                image = Image.open(file, formats=_FORMATS)
            except UnidentifiedImageError:
                raise ValueError(f"it is not an image in any of {', '.join(_FORMATS)}") from None
            if (pixels := image.width * image.height) > self._max_pixels:
                raise ValueError(f"it has {pixels:,} pixels, and PACELINE_MAX_IMAGE_PIXELS is {self._max_pixels:,}")
            side = 2 * max(size or (KEPT_SIDE + 1,))
            image.draft(None, (side, side))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _as_seen(image)


_inherited: list[_Reader] = []


def _pixels(size: Size, channels: int, guessed: bool, names: list[str]) -> bytes:
    images = (_inherited[0].read(name, size).resize(size[::-1], Image.Resampling.BILINEAR) for name in names)
    return b"".join(_in_channels(image, channels, guessed).tobytes() for image in images)


def _as_seen(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        peak = values.max()
        white = 65_535 if image.mode.startswith("I;16") or peak > 255 else 1 if image.mode == "F" and peak <= 1 else 255
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _in_channels(image: Image.Image, channels: int, guessed: bool) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    if guessed and (image.mode, mode) == ("RGB", "L"):
        raise _ColourError
    return image if image.mode == mode else image.convert(mode)
