"""The job of benchmarks.quality.fashion_mnist, on the same pictures as zips of PNG files in a folder for each class."""

import tempfile
import zipfile
from pathlib import Path

from PIL import Image

from benchmarks.quality.fashion_mnist import SPEC
from benchmarks.setting import embedded, fashion
from tests.harness.results import train


def write_pngs(path, images, labels):
    with zipfile.ZipFile(path, "w") as archive:
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            with archive.open(f"{label}/{row:05}.png", "w") as file:
                Image.fromarray(image).save(file, "PNG", compress_level=1)
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, embedded() as service:
        for split, name in (("train", "fashion-train"), ("t10k", "fashion-test")):
            service.client.upload(write_pngs(Path(folder, f"{name}.zip"), *fashion(split)), name)
        print(f"accuracy from PNG files: {train(service.client, SPEC, seconds=1800)['metrics']['val/accuracy']:.4f}")
