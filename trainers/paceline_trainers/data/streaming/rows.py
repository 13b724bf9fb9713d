"""The rows of a streamed dataset. Its sample is split and fitted as any dataset is, and the rest follows the sample."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from torch import nn

from paceline.formats.files.streams import DataError
from paceline.formats.inspection import stream_format
from paceline.formats.limits import image_sample_bytes
from paceline.formats.roles import choose_image
from paceline.formats.shards import ShardLayout, compressed_tar, is_tar_name, layout_of
from paceline.spec import JobSpec
from paceline_trainers.data.cache import Location, NumpyArray
from paceline_trainers.data.description import Description, Streamed
from paceline_trainers.data.images.decoding import DEFAULT_SIDE
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.reading import Fitted, takes_images
from paceline_trainers.data.streaming.blocks import Decode
from paceline_trainers.data.streaming.image_formats import FOLDER, shard_format
from paceline_trainers.data.streaming.index import patiently
from paceline_trainers.data.streaming.lines import JSON_LINES
from paceline_trainers.data.streaming.parquet import PARQUET
from paceline_trainers.data.streaming.records import Records
from paceline_trainers.data.streaming.source import StreamSource
from paceline_trainers.data.streaming.stream import Stream, StreamFormat
from paceline_trainers.data.streaming.tables import has_rare_class, is_clustered
from paceline_trainers.engine import Batch, Source

FORMATS: dict[str | None, StreamFormat] = {"parquet": PARQUET, "jsonl": JSON_LINES}
WIDER, LARGER = 3, 10
"""How many times a window grows if the files are sorted, and the sample if a class is rare."""
SAMPLED_TEXTS = 10_000
"""Of a language model's rows, which take long to tokenise and to score."""
LEAST_IMAGES, LEAST_IMAGE_BYTES = 500, 32 * 10**6
"""A sample of images is cut down to neither of these, as it must leave enough to validate on."""
PRETRAINED_SIDE = 224
"""The usual one. The model's own is not known yet when the sample is drawn."""


@dataclass(frozen=True)
class Decoding:
    """How blocks become batches. See `DecodedBlocks` and `StreamSource`."""

    decode: Decode
    key: object
    encoders: Mapping[str, nn.Module] = field(default_factory=dict)
    collate: Callable[[Records], Batch] | None = None
    processes: int = 0


class SampleRows(Protocol):
    """What a loader has made of the sample."""

    training: NumpyArray

    def training_sources(self, spec: JobSpec) -> dict[str, Source]: ...

    def source(self, spec: JobSpec, role: str) -> Source: ...

    def fit_to_stream(self, spec: JobSpec, stream: Stream) -> None:
        """Complete the description with what the sample cannot show."""

    def decoding(self, spec: JobSpec, stream: Stream) -> Decoding: ...


def format_of(location: Location, spec: JobSpec, like: Fitted | None = None) -> StreamFormat:
    """As the job reads it, or a model that was trained `like` that."""
    files = location.ranged
    assert files
    kind = stream_format(names := [file.name for file in files.listing])
    if spec.trainer.reads != "rows" and kind in FORMATS:
        return replace(FORMATS[kind], sample_rows=min(FORMATS[kind].sample_rows, SAMPLED_TEXTS))
    if spec.trainer.reads == "rows" and kind == "images":
        return FOLDER
    if spec.trainer.reads == "rows" and kind in ("parquet", "webdataset"):
        layout = layout_of(names, lambda name: files.open(files.listing[names.index(name)]), location.limits)
        layout = layout or (ShardLayout() if kind == "webdataset" else None)
        if layout and takes_images(layout, spec.data, like):
            return shard_format(layout, choose_image(layout, spec.data) if layout.images else None, location.limits)
    if kind in FORMATS:
        return FORMATS[kind]
    if not kind and (packed := next((name for name in names if is_tar_name(name) and name[-4:] != ".tar"), None)):
        raise DataError(compressed_tar(packed))
    raise DataError(f"{location.name} is not in a format that this job can stream; set `stream` to false")


def _has_images(form: StreamFormat) -> bool:
    return form is FOLDER or bool(form.shards)


def _sample_rows(spec: JobSpec, stream: Stream) -> int:
    """Of a training set."""
    form, index = stream.form, stream.index
    rows = min(form.sample_rows, max(form.least_sample_rows, index.rows // 10))
    if not _has_images(form):
        return rows
    stored = sum(file.size for file in stream.files.listing)
    pixels = math.prod(spec.data.image_size or [PRETRAINED_SIDE if spec.base_model() else DEFAULT_SIDE] * 2)
    row_bytes = 2 * stored // index.rows + 3 * pixels  # as it was read, unpacked, and decoded
    return min(rows, max(LEAST_IMAGES, max(LEAST_IMAGE_BYTES, image_sample_bytes(stored)) // row_bytes))


def with_samples(spec: JobSpec, context: DataContext, training: Streamed | None = None) -> DataContext:
    """A streamed validation or test set is scored on its sample. One of images is as large as that of `training`."""
    locations = dict(context.locations)
    for role in ("validation", "test"):
        if (location := locations.get(role)) and location.ranged:
            stream = Stream(location, format_of(location, spec), 0, context.alive)
            if training and _has_images(stream.form):
                stream.sample_rows = training.sample_rows
            locations[role], rows = stream.sample(share=1)
            if len(rows) < stream.index.rows:
                context.event(f"data.{role} is scored on a sample of {len(rows):,} of its {stream.index.rows:,} rows.")
    return replace(context, locations=locations)


class Sampled:
    """A streamed training set. In `context`, its sample stands for it."""

    def __init__(self, spec: JobSpec, context: DataContext, data: Description) -> None:
        location, split, began = context.locations["train"], spec.data.split, data.streamed
        seed = spec.seed if not split or split.seed is None else split.seed
        form = patiently(lambda: format_of(location, spec), context.alive)
        self.stream = stream = Stream(location, form, seed, context.alive, began.lanes if began else None)
        stream.sample_rows = began.sample_rows if began else _sample_rows(spec, stream)
        sample, self._rows = stream.sample()
        if not began and spec.trainer.reads == "rows" and not form.shards and sample.form() == "table":
            while stream.lanes < stream.most_lanes and is_clustered(
                spec, sample, stream.index.locate(self._rows)[0], context
            ):
                stream.widen(WIDER)
                sample, self._rows = stream.sample()
            if len(self._rows) < stream.index.rows and has_rare_class(spec, sample, context):
                stream.sample_rows *= LARGER
                sample, self._rows = stream.sample()
        index = stream.index
        data.streamed = Streamed(lanes=stream.lanes, sample_rows=stream.sample_rows, sample=sample.cache.name)
        context.event(
            f"Streaming {index.rows:,} rows in {len(index):,} blocks, shuffled {stream.windows.lanes:,} blocks at a "
            f"time. What is fitted or held out comes from a sample of {len(self._rows):,} rows."
        )
        self.context = replace(context, locations={**context.locations, "train": sample})

    def left_out(self, training: NumpyArray) -> NumpyArray:
        """The dataset's rows that are in the sample, and not among its `training` rows."""
        return np.delete(self._rows, training)

    def source(self, decoding: Decoding, sample: Source, training: NumpyArray) -> StreamSource:
        """`sample` gives the sample's `training` rows."""
        blocks, left_out = (
            self.stream.decoded(decoding.decode, decoding.key, decoding.processes),
            self.left_out(training),
        )
        return StreamSource(
            self.stream, blocks, sample, left_out, self.context.alive, decoding.encoders, decoding.collate
        )


class StreamedRows:
    def __init__(self, spec: JobSpec, sampled: Sampled, rows: SampleRows, data: Description) -> None:
        self._sampled, self._rows, self.source = sampled, rows, rows.source
        self.training = range(sampled.stream.index.rows - len(sampled.left_out(rows.training)))
        if not sampled.context.resumed:
            if (target := data.target) and spec.trainer.labels != "partial":
                target.counts = [round(each * len(self.training) / len(rows.training)) for each in target.counts]
            rows.fit_to_stream(spec, sampled.stream)

    def training_sources(self, spec: JobSpec) -> dict[str, Source]:
        sources, decoding = self._rows.training_sources(spec), self._rows.decoding(spec, self._sampled.stream)
        return sources | {"train": self._sampled.source(decoding, sources["train"], self._rows.training)}
