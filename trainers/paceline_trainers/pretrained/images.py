"""A classifier's images, through its own image processor."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from paceline.formats.files.streams import DataError
from paceline.formats.pretrained import PROCESSOR
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray, mapped, npy_writer
from paceline_trainers.data.inputs import MAX_CHANNELS, ArrayInputs, image_layout
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.reading import Fitted, Reading
from paceline_trainers.engine import TensorSource
from paceline_trainers.pretrained.reading import LOCAL_AND_SAFE, explained, refusal

MAX_SIDE = 4096


class ImagePreprocessor:
    """The processor resizes and crops each image once, to uint8. Its scaling is done on the device, for each chunk."""

    def __init__(self, base: PretrainedBase, config: Any, alive: Alive = lambda: None) -> None:
        if PROCESSOR not in base.files:
            raise refusal(base, f"has no image processor ({PROCESSOR}); call save_pretrained on its processor too")
        self._alive, self.resize = alive, self
        self._mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
        self.key = f"{base.sha256} {transformers.__version__}"
        with explained(base, "an image processor"):
            # Pillow's backend, whether or not torchvision is installed, so that every worker gets the same pixels.
            self.processor = transformers.AutoImageProcessor.from_pretrained(
                base.folder, backend="pil", **LOCAL_AND_SAFE
            )
            if max(each or 0 for each in dict(self.processor.size or {}).values() or [0]) > MAX_SIDE:
                raise refusal(base, f"takes images of more than {MAX_SIDE:,} pixels a side")
            noise = np.random.default_rng(0).integers(256, size=(96, 64, 3), dtype=np.uint8)
            tall, wide = Image.fromarray(noise), Image.fromarray(noise.transpose(1, 0, 2))
            pixels, other = self(tall), self(wide)
            black, white = (
                self._processed(Image.new("RGB", tall.size, each)).mean((0, 1)) for each in ("black", "white")
            )
            self._std = 255 / (white.astype(float) - black)
            self._mean = -black * self._std
            difference = np.abs((pixels - self._mean) / self._std - self._processed(tall)).max()
        if pixels.shape != other.shape or not difference < 1e-3:
            raise refusal(base, "has an image processor that does more than resize to one size, crop and normalize")
        height, width, channels = pixels.shape
        self.shape = height, width, channels

    def _processed(self, image: Image.Image, **options: bool) -> NumpyArray:
        found = self.processor(image.convert(self._mode), return_tensors="np", **options)["pixel_values"][0]
        return np.asarray(found).transpose(1, 2, 0).astype(np.float64)

    def __call__(self, image: Image.Image) -> NumpyArray:
        return self._processed(image, do_rescale=False, do_normalize=False).round().clip(0, 255).astype(np.uint8)

    def fit(self, reading: Reading, rules: int) -> ArrayInputs:
        channels = self.shape[2]
        return ArrayInputs(
            array=reading.inputs_name,
            shape=self.shape,
            dtype="uint8",
            layout="hwc",
            whole=True,
            low=[0.0] * channels,
            high=[255.0] * channels,
            mean=self._mean.tolist(),
            std=self._std.tolist(),
            window=reading.images.window if reading.images else None,
            rules=rules,
        )

    def pixels(self, location: Location, reading: Reading) -> NumpyArray:
        """(rows, height, width, channels). Image files have been resized as they were decoded."""
        array = reading.inputs
        assert isinstance(array, Decoded)
        if reading.images:
            return array.values
        layout = image_layout(shape := array.values.shape[1:])
        channels = {"hwc": shape[-1:], "chw": shape[:1]}.get(layout, (1,))[0]
        if layout == "flat" or array.values.dtype != np.uint8 or channels not in (1, 3, MAX_CHANNELS):
            found = f"{array.origin} has {array.values.dtype} rows of shape {shape}"
            raise DataError(f"{found}; a pretrained model takes a table with text, image files, or images as uint8")

        def write(folder: Path) -> None:
            with npy_writer(folder / "pixels.npy", (len(array.values), *self.shape), np.uint8, array.origin) as file:
                for row in array.values:
                    row = row.transpose(1, 2, 0) if layout == "chw" else row
                    file.write(self(Image.fromarray(row.reshape(row.shape[:2]) if channels == 1 else row)).tobytes())
                    self._alive()

        return mapped(location.decoded(["resized", reading.inputs_name, self.key], write) / "pixels.npy")

    def source(self, location: Location, reading: Reading, fitted: Fitted, encode: bool) -> TensorSource:
        pixels = torch.from_numpy(self.pixels(location, reading))
        return TensorSource({"inputs": pixels}, encoder=fitted.encoder() if encode else None)
