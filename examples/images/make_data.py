"""Draws circles, squares and triangles, of mixed sizes and colours, into a folder for each below shapes/."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

chance = random.Random(0)
for shape, sides in {"circle": 64, "square": 4, "triangle": 3}.items():
    (folder := Path(__file__).with_name("shapes") / shape).mkdir(parents=True, exist_ok=True)
    for number in range(200):
        side = chance.randrange(40, 100)
        image = Image.new("RGB", (side, side), tuple(chance.randrange(180, 256) for _ in "rgb"))
        circle = (side * chance.uniform(0.4, 0.6), side * chance.uniform(0.4, 0.6), side * chance.uniform(0.25, 0.38))
        colour = tuple(chance.randrange(120) for _ in "rgb")
        ImageDraw.Draw(image).regular_polygon(circle, sides, rotation=chance.uniform(-15, 15), fill=colour)
        image.save(folder / f"{number:03}.{chance.choice(['png', 'jpg'])}")
