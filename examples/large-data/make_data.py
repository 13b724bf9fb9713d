"""Draws circles, squares and triangles into WebDataset shards below shards/. They are sorted by class."""

import io
import json
import random
import sys
import tarfile
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES, SHARDS = {"circle": 64, "square": 4, "triangle": 3}, 12
images = int(sys.argv[1]) if sys.argv[1:] else 30_000
chance = random.Random(0)


def draw(sides):
    image = Image.new("RGB", (48, 48), tuple(chance.randrange(180, 256) for _ in "rgb"))
    circle = (chance.uniform(20, 28), chance.uniform(20, 28), chance.uniform(12, 18))
    colour = tuple(chance.randrange(120) for _ in "rgb")
    ImageDraw.Draw(image).regular_polygon(circle, sides, rotation=chance.uniform(-15, 15), fill=colour)
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


(folder := Path(__file__).with_name("shards")).mkdir(exist_ok=True)
for shard in range(SHARDS):
    shape, sides = list(SHAPES.items())[shard * len(SHAPES) // SHARDS]
    with tarfile.open(folder / f"shapes-{shard:03}.tar", "w") as tar:
        for number in range(shard * images // SHARDS, (shard + 1) * images // SHARDS):
            fields = json.dumps({"label": shape, "id": number}).encode()
            # The files of a sample have one name, and follow one another.
            for ending, content in (("jpg", draw(sides)), ("json", fields)):
                entry = tarfile.TarInfo(f"{number:08}.{ending}")
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
