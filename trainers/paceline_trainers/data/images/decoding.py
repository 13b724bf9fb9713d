"""Decodes image files into one uint8 array of the same size for all."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Literal, Protocol

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from paceline.formats.files.streams import DataError, naming
from paceline.formats.rules import RULES, Since
from paceline.formats.shards import is_image
from paceline.machine import usable_cores
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray, mapped, npy_writer
from paceline_trainers.data.forked import MAX_PROCESSES, Forked
from paceline_trainers.data.images.labels import folder_labels, shard_labels
from paceline_trainers.data.images.pixels import Window as Window
from paceline_trainers.data.images.pixels import as_seen, deep_colours, is_deep_grey, lower_tiles, white_of, window_for
from paceline_trainers.data.images.shards import Samples

SAMPLE = 100
KEPT_SIDE = 128
"""Images that are all of one size, and no larger than this, keep it."""
DEFAULT_SIDE = 64
IMAGES_A_TASK = 32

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
    decoder: "ImageDecoder"
    """It decodes further images as these were."""
    samples: Samples | None = None
    """If the images lie in shards."""

    @property
    def window(self) -> Window | None:
        """If the images have more than 8 bits and use their range oddly, the values that became black and white."""
        return self.decoder.window

    def labels(self, required: bool, partial: bool, rules: int = RULES) -> Decoded | None:
        if not self.samples:
            return folder_labels(self.names, self.pixels.origin, required, partial, rules)
        paths, origin = self.samples.listed["paths"], self.pixels.origin
        found = shard_labels(paths, self.samples.layout, origin, required, partial)
        return found and replace(found, place=self.names.__getitem__)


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
    samples: Samples | None = None,
) -> Images:
    """Those of `samples`, or else the dataset's image files in the order of their names."""
    decoder = ImageDecoder(location.limits.max_image_pixels, keeps_faint=rules >= Since.FAINT_IMAGES)
    if resize:
        size, channels = resize.shape[:2], resize.shape[2]
    zipped = not (samples or any(map(is_image, location.files)))
    origin = next(iter(location.files)) if zipped else location.name

    @contextmanager
    def reader() -> Iterator[_Reader]:
        if samples:
            with samples.openers() as openers:
                yield _Reader(openers, samples.listed["others"], origin, "")
            return
        with location.tree(zipped, alive) as tree:
            images = [(name, tree[name]) for name in sorted(tree) if is_image(name)]
            yield _Reader(images, sorted(name for name in tree if not is_image(name)), origin, f"{origin}: ")

    def look(folder: Path) -> None:
        with reader() as images:
            (folder / "usual.json").write_text(json.dumps(images.usual(decoder)))

    def decode(folder: Path) -> None:
        with reader() as images:
            try:
                images.write(folder, replace(fitted, guessed=not channels), alive)
            except _ColourError:
                images.write(folder, replace(fitted, channels=3), alive)

    # Cached apart from the pixels, so that a spec into which the usual size has been written finds the same ones.
    files = samples.folder.name if samples else zipped or sorted(location.files)
    key = ["images", files, *["faint"] * decoder.keeps_faint]
    usual_size, usual_channels, usual_window = json.loads((location.decoded(key, look) / "usual.json").read_text())
    shape = size or (usual_size[0], usual_size[1])
    chosen = usual_window and (usual_window[0], usual_window[1]) if window == "auto" else window
    fitted = replace(decoder, size=shape, channels=channels or usual_channels, window=chosen, resize=resize)
    folder = location.decoded([*key, shape, channels, chosen, *([resize.key] if resize else [])], decode)
    names, others = json.loads((folder / "names.json").read_text())
    pixels = mapped(folder / "pixels.npy")
    return Images(Decoded(pixels, origin), names, others, replace(fitted, channels=pixels.shape[3]), samples)


@dataclass(frozen=True)
class ImageDecoder:
    """Turns one image file into pixels. A `place` is how the user would find that file."""

    max_pixels: int
    keeps_faint: bool
    """Whether dark 16-bit colours, and white shapes on a transparent ground, are not erased."""
    size: Size = (DEFAULT_SIDE, DEFAULT_SIDE)
    channels: int = 3
    guessed: bool = False
    """Whether `channels` comes from a sample, so that an image in colour overturns it."""
    window: Window | None = None
    resize: Resize | None = None

    def pixels(self, place: str, open_file: Opener) -> bytes:
        """(height, width, channels) of uint8, as a viewer shows the image."""
        image, deep = self.load(place, open_file, self.size, self.keeps_faint and self.window is not None)
        image = as_seen(image, deep, self.window, self.keeps_faint)
        if self.resize:
            return self.resize(image).tobytes()
        if image.size != self.size[::-1]:
            image = image.resize(self.size[::-1], Image.Resampling.BILINEAR)
        mode = "L" if self.channels == 1 else "RGB"
        if self.guessed and (image.mode, mode) == ("RGB", "L"):
            raise _ColourError
        return (image if image.mode == mode else image.convert(mode)).tobytes()

    def load(
        self, place: str, open_file: Opener, size: Size | None, all_bits: bool
    ) -> tuple[Image.Image, NumpyArray | None]:
        """The image and, if they have more than 8 bits, its values. Without `all_bits`, colours have only 8.

        With `size`, a JPEG may come smaller, which is quicker.
        """
        with naming(place, OSError, remedy="Replace that image, or remove it"), open_file() as file:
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
        if (pixels := image.width * image.height) > self.max_pixels:
            raise ValueError(f"it has {pixels:,} pixels, and PACELINE_MAX_IMAGE_PIXELS is {self.max_pixels:,}")
        return image


class _Reader:
    def __init__(self, images: list[tuple[str, Opener]], others: list[str], origin: str, prefix: str) -> None:
        """In a message, `prefix` stands before an image's name."""
        if not images:
            raise DataError(f"{origin} holds no images")
        self._images, self._others, self._origin, self._prefix = images, others, origin, prefix

    def usual(self, decoder: ImageDecoder) -> tuple[Size, int, Window | None]:
        """The size, the number of channels and the window that suit a sample of the images."""
        sizes, grey, ranges, whites = set(), True, [], set()
        for name, open_file in (sample := self._images[:: math.ceil(len(self._images) / SAMPLE)]):
            image, deep = decoder.load(self._prefix + name, open_file, None, decoder.keeps_faint)
            if deep is not None and (values := deep[np.isfinite(deep)]).size:
                ranges.append(np.quantile(values, [0, 0.001, 0.999, 1]))
                whites.add(white_of(image, ranges[-1][-1]))
            image = as_seen(image, deep, None, decoder.keeps_faint)
            sizes.add((image.height, image.width))
            grey &= image.mode == "L"
        keep = len(sizes) == 1 and max(next(iter(sizes))) <= KEPT_SIDE
        window = window_for(np.array(ranges), whites, len(ranges) == len(sample)) if ranges else None
        return sizes.pop() if keep else (DEFAULT_SIDE, DEFAULT_SIDE), 1 if grey else 3, window

    def write(self, folder: Path, decoder: ImageDecoder, alive: Alive) -> None:
        tasks, shape = range(0, len(self._images), IMAGES_A_TASK), (len(self._images), *decoder.size, decoder.channels)
        # Processes, as most of the time for a small image is Python's. They inherit the open zip with its index.
        count = min(len(tasks), MAX_PROCESSES, usable_cores())
        with (
            closing(Forked(partial(self._pixels, decoder), count)) as pool,
            npy_writer(folder / "pixels.npy", shape, np.uint8, self._origin) as file,
        ):
            for start in range(0, len(tasks), step := 8 * count):  # a few at a time, to keep memory bounded
                for block in pool.map(tasks[start : start + step]):
                    file.write(block)
                    alive()
        (folder / "names.json").write_text(json.dumps([[name for name, _ in self._images], self._others]))

    def _pixels(self, decoder: ImageDecoder, first: int) -> bytes:
        images = self._images[first : first + IMAGES_A_TASK]
        return b"".join(decoder.pixels(self._prefix + name, open_file) for name, open_file in images)


def _load_upright(image: Image.Image) -> None:
    image.load()
    if image.format != "JPEG" or "exif" in image.info or "xmp" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
