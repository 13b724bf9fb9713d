"""Brings an image of any depth, and with any transparency, to 8 bits in which its content can be seen."""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from paceline_trainers.data.cache import NumpyArray

NEAR_WHITE = 224
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "I;16N", "F")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Window = tuple[float, float]


def is_deep_grey(image: Image.Image) -> bool:
    """Whether it is grey with more than 8 bits, which Pillow would clip at 255."""
    return image.mode.startswith(("I", "F"))


def lower_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Of 16-bit colour, Pillow loads each value's upper byte. With these tiles, if any, it loads the lower."""
    tiles = []
    for tile in image.tile:
        layout, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if layout == "LA;16B":  # which has no other byte order; as ARGB, the second of its four bytes is red
            layout = "ARGB"
        elif found := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(layout)):
            layout = found[1] + _OTHER_ORDER[found[2]]
        else:
            return []
        tiles.append(tile._replace(args=(layout, *rest) if rest else layout))
    return tiles


def deep_colours(upper: Image.Image, lower: Image.Image, tiles: list[Any]) -> NumpyArray:
    """(height, width, 3), from the two bytes of each value."""
    low = np.asarray(lower)[..., : 1 if tiles[0].args == "ARGB" else 3]
    return np.asarray(np.asarray(upper, np.float32)[..., :3] * 256 + low)


def white_of(image: Image.Image, peak: float) -> int:
    """The value that a viewer shows as white, in an image of more than 8 bits."""
    return 65_535 if image.mode not in ("I", "F") or peak > 255 else 1 if image.mode == "F" and peak <= 1 else 255


def window_for(ranges: NumpyArray, whites: set[int], all_deep: bool) -> Window | None:
    """None where a viewer's scale serves. `ranges` has each image's extremes, and between them those but for specks."""
    (lowest, low), (high, highest) = ranges[:, :2].min(0).tolist(), ranges[:, 2:].max(0).tolist()
    white = max(whites)
    if not all_deep:  # the others have a viewer's scale, so only what would be all but black gets another
        return (0.0, highest) if 0 < highest < white / 16 else None
    low, high = (low, high) if low < high else (lowest, highest)
    serves = len(whites) == 1 and lowest >= 0 and highest <= white and high - low >= white / 2
    return None if serves or low == high else (low, high)


def as_seen(image: Image.Image, deep: NumpyArray | None, window: Window | None, keeps_white: bool) -> Image.Image:
    """In mode L or RGB. `deep` has its values, if they have more than 8 bits."""
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if deep is not None:
        deep = np.nan_to_num(deep)
        black, white = window or (0, white_of(image, deep.max()))
        values = ((deep - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
        image = Image.fromarray(np.dstack([values, np.asarray(image)[..., 3]]) if image.mode == "RGBA" else values)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = "grey" if keeps_white and _is_lost_on_white(image) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == mode else image.convert(mode)


def _is_lost_on_white(image: Image.Image) -> bool:
    """Whether over a quarter of what it shows is about white."""
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    return bool(alpha.min() < 255 and 4 * alpha[pixels[..., :3].min(2) >= NEAR_WHITE].sum() > alpha.sum())
