"""Streamed images. A block holds them as they are stored, and each rank decodes only those of its own chunks."""

import io
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from paceline.formats.files.archives import wrapper_of
from paceline.formats.files.ranged import RangedFiles
from paceline.formats.files.streams import DataError
from paceline.formats.roles import choose_fields, choose_image
from paceline.formats.shards import CLASS, Sample, class_name, is_image, is_metadata
from paceline.formats.tables.json_rows import cell_of
from paceline.spec import JobSpec
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.forked import Forked, share_of_cores
from paceline_trainers.data.images.decoding import IMAGES_A_TASK, ImageDecoder, Images
from paceline_trainers.data.images.labels import field_classes, holds_classes
from paceline_trainers.data.labels import encode_targets
from paceline_trainers.data.reading import DatasetReader, Reading
from paceline_trainers.data.splits import fingerprints
from paceline_trainers.data.streaming import census
from paceline_trainers.data.streaming.image_formats import FOLDERS, read_block
from paceline_trainers.data.streaming.index import Block
from paceline_trainers.data.streaming.records import KEPT, Records, batch_of, records_of
from paceline_trainers.data.streaming.rows import Decoding
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.data.streaming.withholding import Sides, among
from paceline_trainers.data.tables.categories import label_finder
from paceline_trainers.data.tables.cells import TEXT_GAPS
from paceline_trainers.data.tables.targets import NoTargetError
from paceline_trainers.data.targets import Target
from paceline_trainers.engine import Batch


class ImageBlocks:
    """Decodes blocks into each image's name, its bytes and its target. `reader` gave the `reading` of the sample."""

    def __init__(
        self,
        spec: JobSpec,
        stream: Stream,
        reader: DatasetReader,
        reading: Reading,
        target: Target | None,
        sides: Sides,
    ) -> None:
        assert reading.images
        self._spec, self._stream, self._reader, self._reading, self._sides = spec, stream, reader, reading, sides
        self._images, self._layout = reading.images, stream.form.shards
        self._target = target if spec.trainer.labels != "partial" else None  # only a probe reads those, in the sample
        self._image, self._chosen, self._whole = None, None, None
        if not self._layout:
            self._whole = self._label_folder()
        elif self._layout.images:
            self._image = choose_image(self._layout, reader.data)
            chosen = choose_fields(self._layout, reader.data, "train", reader.labels)
            self._chosen = replace(chosen, targets=chosen.targets if self._target else [])
        self._wrapper = wrapper_of(self._images.samples.listed["paths"]) if self._images.samples else ""

    def complete(self) -> None:
        """Add the classes that the sample lacks."""
        target, stream, layout = self._target, self._stream, self._layout
        if not (target and (target.task == "classification" or target.separator)):
            return
        if self._whole:
            assert self._whole.target
            census.add_classes(target, self._whole.target, np.ones(self._stream.index.rows, int), exact=True)
            return
        assert layout
        name = self._chosen.targets[0] if self._chosen and self._chosen.targets else FOLDERS
        if layout.is_parquet:
            cells = [(json.loads(cell), count) for cell, count in census.cells_of(stream, name, self._reader.alive)]
        else:
            cells = stream.index.extra["cells"].get(name, [])
        samples, counts = [], []
        for value, count in cells:
            try:
                value = class_name("", name, value, layout.labels[name]) if name in layout.labels else value
                samples.append(Sample("", b"", {name: value}, f"{value}" * (name == FOLDERS)))
                counts.append(count)
            except DataError:  # it is refused when training meets it, as its row is known then
                continue
        if samples and (found := self._targets_of(samples)):
            census.add_classes(target, found, np.array(counts), exact=name in (FOLDERS, CLASS, *layout.labels))

    def decoding(self, encoder: nn.Module) -> Decoding:
        sides, reading, self._held = self._sides, self._reading, np.zeros(0, np.uint64)
        if sides.keeps_copies:
            self._held = sides.held_keys(fingerprints.of_bytes(self._sample_contents()))
        if whole := self._whole:
            self._folder = self._columns(whole.target, whole.split_by, self._stream.index.rows)
        split = [str(self._reader.location.cache), sides.held_out.tolist(), sides.split.model_dump()]
        key = ["images", self._image, reading.target_names, self._target and self._target.model_dump(), split]
        is_tar = self._layout and not self._layout.is_parquet  # whose headers are parsed in Python
        return Decoding(self, key, {"inputs": encoder}, Pixels(self._images.decoder), share_of_cores() if is_tar else 0)

    def __call__(self, files: RangedFiles, block: Block) -> Records:
        wanted = [*self._chosen.targets, *filter(None, [self._chosen.split])] if self._chosen else []
        samples = read_block(self._stream, files, block, self._image, wanted)
        if self._whole:
            columns = {name: each[block.first : block.first + block.rows] for name, each in self._folder.items()}
        else:
            columns = self._columns(self._targets_of(samples), self._split_of(samples), len(samples))
        if len(self._held):
            columns[KEPT] = columns[KEPT] & ~among(fingerprints.of_bytes(each.image for each in samples), self._held)
        stored = pa.array([each.image for each in samples], pa.large_binary())
        return records_of({"names": pa.array([each.name for each in samples]), "images": stored, **columns})

    def _label_folder(self) -> Reading:
        """A folder's names are all known, so each image's target is found at once, as if it were not streamed."""
        listed = [file.name for file in self._stream.files.listing]
        names, tables = list(filter(is_image, listed)), list(filter(is_metadata, listed))
        pixels = Decoded(np.empty((len(names), 0)), self._stream.name)
        reader = replace(self._reader, location=replace(self._reader.location, place=None))
        return reader.labelled(Images(pixels, names, tables, self._images.decoder))

    def _sample_contents(self) -> Iterator[bytes]:
        if not (samples := self._images.samples):
            yield from (self._reader.location.files[name].read_bytes() for name in self._images.names)
            return
        with samples.openers() as openers:
            yield from (open_image().read() for _, open_image in openers)

    def _columns(self, found: Decoded | None, split_by: Decoded | None, rows: int) -> dict[str, NumpyArray]:
        """Whether each row is trained on, and its target."""
        kept = ~self._withheld(split_by) if split_by and len(self._sides.held_out) else np.ones(rows, bool)
        if not (target := self._target):
            return {KEPT: kept}
        if not (found and len(found.values)):
            shape = () if target.task == "classification" else (target.outputs,)
            targets = np.zeros((rows, *shape), np.float32 if shape else np.int64)
            return {KEPT: kept & bool(target.separator), "targets": targets}
        encoded = encode_targets(self._spec, target, found, rows)
        assert encoded is not None
        has_one = found.rows is None or np.isin(np.arange(rows), found.rows)
        return {KEPT: kept & has_one, "targets": encoded.numpy()}

    def _withheld(self, split_by: Decoded) -> NumpyArray:
        sides, ours = self._sides, self._reading.split_by
        assert ours
        if sides.by_time:
            if (gaps := np.isnan(split_by.values)).any():
                where = split_by.where(int(gaps.argmax()))
                raise DataError(f"{split_by.origin} is data.split.time, and has a gap in {where}. Fill it in")
            return np.asarray(split_by.values >= ours.values[sides.held_out].min())
        groups, held = (fingerprints.of_words(each.names)[each.values] for each in (split_by, ours))
        return among(groups, sides.held_keys(held))

    def _targets_of(self, samples: Sequence[Sample]) -> Decoded | None:
        """Classes and plain numbers do without the reader of tables, which takes longer than decoding a block."""
        target, layout, names = self._target, self._layout, [each.name for each in samples]
        if not (target and layout):
            return None
        origin = self._stream.name
        if not (self._chosen and (columns := self._chosen.targets)):
            folders = [each.path.removeprefix(self._wrapper).partition("/") for each in samples]
            for sample, (_, slash, _) in zip(samples, folders, strict=True):
                if not (slash and sample.path.startswith(self._wrapper)) and sample.name:
                    raise DataError(f"{sample.name} is not in the folder of a class; move it, or remove it")
            return Decoded(np.array([each[0] for each in folders]), origin, place=names.__getitem__)
        values = [each.fields.get(columns[0]) for each in samples]
        if target.task == "classification" and holds_classes(layout, columns, values):
            return field_classes(values, columns[0] in layout.labels, origin, names, partial=False)
        if len(columns) == 1 and target.task == "classification":
            find, cells = label_finder(list(map(str, target.classes))), [cell_of(each).strip() for each in values]
            gaps = {*TEXT_GAPS, *(each.lower() for each in self._reader.data.missing or [])}
            cells = ["" if cell.lower() in gaps and find(cell) is None else cell for cell in cells]
            return field_classes(cells, isinstance(target.classes[0], str), origin, names, False, unlabelled="")
        if len(columns) == 1 and not self._reader.data.missing and all(type(each) in (int, float) for each in values):
            return Decoded(numbers := np.array(values, float), origin).only(np.isfinite(numbers))
        try:
            return self._through_table(samples, columns, None)[0]
        except NoTargetError:
            return None

    def _split_of(self, samples: Sequence[Sample]) -> Decoded | None:
        return self._through_table(samples, [], self._chosen.split)[1] if self._chosen and self._chosen.split else None

    def _through_table(
        self, samples: Sequence[Sample], targets: list[str], split: str | None
    ) -> tuple[Decoded | None, Decoded | None]:
        assert self._layout
        assert self._chosen
        chosen, names = replace(self._chosen, targets=targets, split=split), [each.name for each in samples]
        rows = [{name: each.fields.get(name) for name in [*targets, *filter(None, [split])]} for each in samples]
        with tempfile.TemporaryDirectory(dir=self._reader.location.cache) as folder:
            location = replace(self._reader.location, name=self._stream.name, cache=Path(folder))
            return replace(self._reader, location=location, alive=lambda: None).read_fields(
                self._layout, chosen, rows, names
            )


class Pixels:
    """Decodes a chunk's images, in processes that are forked now."""

    def __init__(self, decoder: ImageDecoder) -> None:
        self._shape, self._count = (*decoder.size, decoder.channels), share_of_cores()
        self._processes = Forked(partial(_decode, decoder), self._count)
        self.close = self._processes.close

    def __call__(self, records: Records) -> Batch:
        images = list(zip(records["names"].to_pylist(), records["images"].to_pylist(), strict=True))
        step = max(IMAGES_A_TASK, math.ceil(len(images) / self._count))
        tasks = (images[at : at + step] for at in range(0, len(images), step))
        pixels = torch.frombuffer(bytearray().join(self._processes.map(tasks)), dtype=torch.uint8)
        return Batch(batch_of(records.drop_columns(["names", "images"])), inputs=pixels.view(-1, *self._shape))


def _decode(decoder: ImageDecoder, images: list[tuple[str, Any]]) -> bytes:
    return b"".join(decoder.pixels(name, partial(io.BytesIO, content)) for name, content in images)
