"""Dark 16-bit colours, and white shapes on a transparent ground, reach the model."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from paceline_trainers import load
from paceline_trainers.data.images.decoding import read_images
from tests.trainers.data.test_images import saved
from tests.trainers.data.test_table_cases import location_of
from tests.trainers.jobs import train_on, written

DARK = np.random.default_rng(0).integers(0, 256, (6, 8, 3)) * 3
DARK[0, :2] = [[0] * 3, [765] * 3]
OPAQUE = np.full((6, 8, 1), 65_535)


def png(values):
    """Pillow writes no colours of 16 bits."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def tiff(values, order, deflated):
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    height, width, channels = values.shape
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 8 if deflated else 1,
        262: 2,
        273: 110,
        277: channels,
        279: len(strip),
    }
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags)) + entries + bytes(4) + strip


DEEP = {
    "PNG": (png(DARK), DARK),
    "PNG with alpha": (png(np.dstack([DARK, OPAQUE])), DARK),
    "grey PNG with alpha": (png(np.dstack([DARK[..., 0], OPAQUE])), DARK[..., [0, 0, 0]]),
    "TIFF": (tiff(DARK, "<", False), DARK),
    "big-endian TIFF": (tiff(DARK, ">", False), DARK),
    "compressed TIFF": (tiff(DARK, ">", True), DARK),
}


@pytest.mark.parametrize(("content", "values"), DEEP.values(), ids=DEEP)
def test_dark_colours_of_16_bits_are_stretched_except_under_the_earlier_rules(content, values, tmp_path):
    location = location_of({"a.png": content}, tmp_path)
    np.testing.assert_array_equal(read_images(location, None, None, rules=2).pixels.values[0], values >> 8)
    np.testing.assert_allclose(read_images(location, None, None).pixels.values[0], values / 3, atol=2)


def test_colours_that_use_their_16_bits_are_those_of_8_bits(tmp_path):
    location = location_of({"a.png": png(DARK // 3 * 257)}, tmp_path)
    np.testing.assert_array_equal(read_images(location, None, None).pixels.values[0], DARK // 3)


def icon(shade, upright, place=3, mode="RGBA"):
    pixels = np.full((8, 8, 4), shade, np.uint8)
    pixels[..., 3] = 0
    pixels[place, :, 3] = 255
    return saved(Image.fromarray(pixels.transpose(1, 0, 2) if upright else pixels).convert(mode))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("shade", "rules", "ground"), [(255, 3, 128), (240, 3, 128), (0, 3, 255), (255, 2, 255)])
def test_a_transparent_ground_is_white_unless_that_would_hide_the_shape(mode, shade, rules, ground, tmp_path):
    location = location_of({"a.png": icon(shade, False, mode=mode)}, tmp_path)
    assert read_images(location, None, None, rules=rules).pixels.values[0, 2:4, 0, 0].tolist() == [ground, shade]


@pytest.mark.parametrize(
    "draw",
    [lambda kind, n: icon(255, kind, n % 8), lambda kind, n: png(DARK // 9 + n + 120 * kind)],
    ids=["icons", "dark"],
)
def test_faint_images_are_learned_and_later_files_are_read_alike(draw, tmp_path):
    files = {f"{kind}/{number}.png": draw(kind, number) for kind in range(2) for number in range(16)}
    model = load(train_on(files, tmp_path, {"epochs": 20, "batch_size": 8}).latest)
    for kind in range(2):
        assert model.predict(written({"a.png": draw(kind, 3)}, tmp_path)).tolist() == [str(kind)]
