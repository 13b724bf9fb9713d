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
from typing import IO, Literal, Protocol

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from paceline.formats.files.streams import DataError, naming
from paceline.formats.inspection import is_image
from paceline.formats.rules import RULES, Since
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray, mapped, npy_writer
from paceline_trainers.data.images.labels import folder_labels
from paceline_trainers.data.images.pixels import Window as Window
from paceline_trainers.data.images.pixels import as_seen, deep_colours, is_deep_grey, lower_tiles, white_of, window_for

SAMPLE = 100
KEPT_SIDE = 128
"""Images that are all of one size, and no larger than this, keep it."""
DEFAULT_SIDE = 64
IMAGES_A_TASK = 32
MAX_PROCESSES = 16

# Not all that Pillow has: some of the others start another program to read a file.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")

Image.MAX_IMAGE_PIXELS = None  # the operator's own limit is checked for each image

Opener = Callable[[], IO[bytes]]
Size = tuple[int, int]


class Resize(Protocol):
    """A pretrained model's own way to bring an image to its size."""

    key: str
    """Tells it from any other, in the cache."""
    shape: tuple[int, int, int]

    def __call__(self, image: Image.Image) -> NumpyArray:
        """(height, width, channels) of uint8."""


@dataclass(frozen=True)
class Images:
    pixels: Decoded  # (rows, height, width, channels)
    names: list[str]
    others: list[str]
    """The files that are not images."""
    window: Window | None
    """If the images have more than 8 bits and use their range oddly, the values that became black and white."""

    def labels(self, required: bool, partial: bool, rules: int = RULES) -> Decoded | None:
        return folder_labels(self.names, self.pixels.origin, required, partial, rules)


class _ColourError(Exception):
    """An image has colour, where the sample had none."""


def read_images(
    location: Location,
    size: Size | None,
    channels: int | None,
    alive: Alive = lambda: None,
    window: Window | Literal["auto"] | None = "auto",
    resize: Resize | None = None,
    rules: int = RULES,
) -> Images:
    keeps_faint = rules >= Since.FAINT_IMAGES
    if resize:
        size, channels = resize.shape[:2], resize.shape[2]
    zipped = not any(map(is_image, location.files))
    origin = next(iter(location.files)) if zipped else location.name

    @contextmanager
    def reader() -> Iterator[_Reader]:
        with location.tree(zipped, alive) as tree:
            yield _Reader(tree, origin, location.limits.max_image_pixels, keeps_faint)

    def look(folder: Path) -> None:
        with reader() as images:
            (folder / "usual.json").write_text(json.dumps(images.usual()))

    def decode(folder: Path) -> None:
        with reader() as images:
            images.window, images.resize = chosen, resize
            try:
                images.write(folder, shape, channels or usual_channels, not channels, alive)
            except _ColourError:
                images.write(folder, shape, 3, False, alive)

    # Cached apart from the pixels, so that a spec into which the usual size has been written finds the same ones.
    key = ["images", zipped or sorted(location.files), *["faint"] * keeps_faint]
    usual_size, usual_channels, usual_window = json.loads((location.decoded(key, look) / "usual.json").read_text())
    shape = size or (usual_size[0], usual_size[1])
    chosen = usual_window and (usual_window[0], usual_window[1]) if window == "auto" else window
    folder = location.decoded([*key, shape, channels, chosen, *([resize.key] if resize else [])], decode)
    names, others = json.loads((folder / "names.json").read_text())
    return Images(Decoded(mapped(folder / "pixels.npy"), origin), names, others, chosen)


class _Reader:
    def __init__(self, files: Mapping[str, Opener], origin: str, max_pixels: int, keeps_faint: bool) -> None:
        """With `keeps_faint`, dark 16-bit colours and white shapes on a transparent ground are not erased."""
        self._files = {name: files[name] for name in sorted(files) if is_image(name)}
        self._others = sorted(set(files) - set(self._files))
        if not self._files:
            raise DataError(f"{origin} holds no images")
        self._origin = origin
        self._max_pixels, self._keeps_faint = max_pixels, keeps_faint
        self.window: Window | None = None
        self.resize: Resize | None = None

    def usual(self) -> tuple[Size, int, Window | None]:
        """The size, the number of channels and the window that suit a sample of the images."""
        names = list(self._files)
        sizes, grey, ranges, whites = set(), True, [], set()
        for name in (sample := names[:: math.ceil(len(names) / SAMPLE)]):
            image, deep = self._load(name, None, self._keeps_faint)
            if deep is not None and (values := deep[np.isfinite(deep)]).size:
                ranges.append(np.quantile(values, [0, 0.001, 0.999, 1]))
                whites.add(white_of(image, ranges[-1][-1]))
            image = as_seen(image, deep, None, self._keeps_faint)
            sizes.add((image.height, image.width))
            grey &= image.mode == "L"
        keep = len(sizes) == 1 and max(next(iter(sizes))) <= KEPT_SIDE
        window = window_for(np.array(ranges), whites, len(ranges) == len(sample)) if ranges else None
        return sizes.pop() if keep else (DEFAULT_SIDE, DEFAULT_SIDE), 1 if grey else 3, window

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
        image, deep = self._load(name, size, self._keeps_faint and self.window is not None)
        return as_seen(image, deep, self.window, self._keeps_faint)

    def _load(self, name: str, size: Size | None, all_bits: bool) -> tuple[Image.Image, NumpyArray | None]:
        """The image and, if they have more than 8 bits, its values. Without `all_bits`, colours have only 8."""
        with naming(f"{self._origin}: {name}", OSError), self._files[name]() as file:
            image = self._open(file)
            tiles = all_bits and lower_tiles(image)
            side = 2 * max(size or (KEPT_SIDE + 1,))
            if not self.resize:
                image.draft(None, (side, side))
            _load_upright(image)
            if not tiles:
                return image, np.asarray(image, np.float32) if is_deep_grey(image) else None
            file.seek(0)
            lower = self._open(file)
            lower.tile = tiles
            _load_upright(lower)
            return image, deep_colours(image, lower, tiles)

    def _open(self, file: IO[bytes]) -> ImageFile.ImageFile:
        try:
            image = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"it is not an image in any of {', '.join(_FORMATS)}") from None
        if (pixels := image.width * image.height) > self._max_pixels:
            raise ValueError(f"it has {pixels:,} pixels, and PACELINE_MAX_IMAGE_PIXELS is {self._max_pixels:,}")
        return image


def _load_upright(image: Image.Image) -> None:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)


_inherited: list[_Reader] = []


def _pixels(size: Size, channels: int, guessed: bool, names: list[str]) -> bytes:
    if resize := _inherited[0].resize:
        return b"".join(resize(_inherited[0].read(name, size)).tobytes() for name in names)
    images = (_inherited[0].read(name, size).resize(size[::-1], Image.Resampling.BILINEAR) for name in names)
    return b"".join(_in_channels(image, channels, guessed).tobytes() for image in images)


def _in_channels(image: Image.Image, channels: int, guessed: bool) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    if guessed and (image.mode, mode) == ("RGB", "L"):
        raise _ColourError
    return image if image.mode == mode else image.convert(mode)
