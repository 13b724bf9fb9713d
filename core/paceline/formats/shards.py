"""Images that lie in shards, each with its fields: WebDataset's tars, and Parquet in Hugging Face's layout."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel

from paceline.formats.files.archives import in_order, is_tar, refuse_several_splits, tar_entries
from paceline.formats.files.streams import DataError, Opener, gunzipped, naming, peek
from paceline.formats.limits import Limits

if TYPE_CHECKING:
    import pyarrow as pa

METADATA = ("metadata.csv", "metadata.tsv", "metadata.parquet")
"""The names of the table that gives images their targets."""
FILE_NAME = "file_name"
"""Its column that names each image."""
CLASS = "cls"
"""WebDataset's name for the number of a sample's class."""
FIRST_MEMBERS = 64
"""So many of the first tar's files show its layout."""
MAX_MEMBER_BYTES = 1 << 28
REMEDY = "Mend that sample, or remove it"

_IMAGE = re.compile(r"(?i)\.(avif|bmp|gif|heic|jfif|jp2|jpe?g|p[bgp]m|png|tga|tiff?|webp)$")
_FIELD = re.compile(r"(?i)\.(cls|txt|json)$")
_TAR = re.compile(r"(?i)\.(tar|tgz|tar\.(gz|bz2|xz))$")
_PARQUET = re.compile(r"(?i)\.(parquet|pq|parq)$")
_KEY = re.compile(r"((?:.*/)?[^./]*)\.?(.*)", re.DOTALL)


def is_image(name: str) -> bool:
    return bool(_IMAGE.search(name))


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA


class ShardLayout(BaseModel):
    """What the start of the first shard shows."""

    is_parquet: bool = False
    images: list[str] = []
    """The columns that hold images, or the endings of a sample's images. A plain tar of image files has none."""
    columns: list[str] = []
    """The other fields."""
    labels: dict[str, list[str]] = {}
    """For each column of Hugging Face's type ClassLabel, the names that its numbers stand for."""


@dataclass
class Sample:
    name: str
    """How the user would find it."""
    image: bytes
    fields: dict[str, Any]
    path: str = ""
    """Its name within a tar or a folder, which may tell its class."""


def shard_files(names: Collection[str]) -> list[str]:
    """The tars, or else the Parquet files, in order; none if image files outnumber them."""
    tars = list(filter(is_tar_name, names))
    files = tars or [name for name in filter(_PARQUET.search, names) if not is_metadata(name)]
    return in_order(files) if len(files) > sum(map(is_image, names)) else []


def is_tar_name(name: str) -> bool:
    return bool(_TAR.search(name))


def compressed_tar(name: str) -> str:
    """Why it cannot be streamed."""
    return f"{name} is compressed, and so cannot be read by range; unpack each shard to a .tar, as `gunzip` does"


def layout_of(names: Collection[str], open_file: Opener, limits: Limits) -> ShardLayout | None:
    """None unless the files are shards of images. One tar of plain image files is not, as it stands for a folder."""
    files = shard_files(names)
    for name in files:
        with naming(name), open_file(name) as file:
            if peek(file).startswith(b"PAR1"):
                layout = _parquet_layout(file)
            elif is_tar(stream := gunzipped(file)):
                layout = _tar_layout(name, stream, limits)
            elif is_tar_name(name) and not stream.read(1024).strip(b"\0"):
                continue
            else:
                return None
        if not layout or not (layout.images or len(files) > 1):
            return None
        refuse_several_splits(files, "set of images")
        return layout
    return None


def _parquet_layout(file: IO[bytes]) -> ShardLayout | None:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        schema = parquet.read_schema(file)
    except (pa.ArrowException, OSError):  # the reader of tables says what is wrong with it
        return None
    described: dict[str, Any] = {}
    with suppress(ValueError, LookupError, TypeError):
        described = dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    layout = ShardLayout(is_parquet=True)
    for column in schema:
        feature = each if isinstance(each := described.get(column.name), dict) else {}
        if pa.types.is_struct(column.type) and {each.name for each in column.type} == {"bytes", "path"}:
            layout.images += [column.name] * (feature.get("_type", "Image") == "Image")  # sound is stored alike
        else:
            layout.columns.append(column.name)
            inner = each if isinstance(each := feature.get("feature"), dict) else feature
            if inner.get("_type") == "ClassLabel" and isinstance(names := inner.get("names"), list):
                counts = Counter(names := list(map(str, names)))
                layout.labels[column.name] = [
                    f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names)
                ]
    return layout if layout.images else None


class _Member(NamedTuple):
    name: str
    key: str
    ending: str
    """WebDataset cuts a file's name at its first dot."""
    offset: int
    content: bytes


def _members(stream: IO[bytes], limits: Limits, reads_images: bool) -> Iterator[_Member]:
    if not peek(stream):  # a writer may leave an empty shard
        return
    for name, entry, _ in tar_entries(stream, limits):
        content = b""
        if _FIELD.search(name) or (reads_images and is_image(name)):
            if entry.size > MAX_MEMBER_BYTES:
                raise ValueError(f"{name} has {entry.size:,} bytes, and a sample's file may have {MAX_MEMBER_BYTES:,}")
            stream.seek(entry.offset_data)
            if len(content := stream.read(entry.size)) < entry.size:
                raise ValueError(f"it is cut short, within {name}; copy it again")
        key, ending = _KEY.fullmatch(name).groups()  # type: ignore[union-attr]
        yield _Member(name, key, ending.lower(), entry.offset, content)


def _fields(file: str, members: Iterable[_Member]) -> dict[str, Any]:
    """Each text under its file's ending, and the keys of each JSON object."""
    fields: dict[str, Any] = {}
    for member in members:
        if _FIELD.search(member.name):
            try:
                text = member.content.decode(json.detect_encoding(member.content), "replace").strip()
                value = json.loads(text) if member.ending.endswith("json") else text
            except (ValueError, RecursionError) as error:
                raise DataError(f"{file}: {member.name} is not valid JSON ({error}). {REMEDY}") from None
            fields |= value if isinstance(value, dict) else {member.ending: value}
    return fields


def _tar_layout(file: str, stream: IO[bytes], limits: Limits) -> ShardLayout | None:
    """It is a WebDataset if it has classes as that format writes them, or if each of its first images has fields."""
    members = list(itertools.islice(_members(stream, limits, reads_images=False), FIRST_MEMBERS))
    if not (images := [each for each in members if is_image(each.name)]):
        return None
    described = {each.key for each in members if _FIELD.search(each.name)}
    whole = images[:-1] or images  # the last one's fields may come later
    if not (any(each.ending == CLASS for each in members) or all(each.key in described for each in whole)):
        return ShardLayout()
    keys = {each.key for each in images}
    columns = _fields(file, (each for each in members if each.key in keys or each.ending == CLASS))
    return ShardLayout(images=list({each.ending: None for each in images}), columns=list(columns))


class TarSamples:
    """The samples of a tar, or of a run of whole samples from one.

    Attributes:
        others: The files that belong to no sample.
        offset: Where the sample that was given last begins.
    """

    def __init__(self, file: str, layout: ShardLayout, image: str | None, limits: Limits) -> None:
        """`image` is the ending of the image to take, where a sample has several."""
        self._file, self._is_keyed, self._image, self._limits = file, bool(layout.images), image, limits
        self.others: list[str] = []
        self.offset = 0

    def read(self, stream: IO[bytes], reads_images: bool = True) -> Iterator[Sample]:
        file, keys, strays = self._file, set[str](), list[_Member]()
        with naming(file):
            found = _members(stream, self._limits, reads_images)
            for key, group in itertools.groupby(found, attrgetter("key" if self._is_keyed else "name")):
                members = list(group)
                if images := [each for each in members if is_image(each.name)]:
                    image = images[0] if len(images) == 1 and not self._image else self._choose(key, images)
                    keys.add(key)
                    self.offset = members[0].offset
                    yield Sample(f"{file}: {image.name}", image.content, _fields(file, members), image.name)
                else:
                    self.others += [f"{file}: {each.name}" for each in members]
                    strays += [each._replace(content=b"") for each in members if _FIELD.search(each.name)]
        for stray in strays if self._is_keyed else ():
            if stray.key in keys or stray.ending == CLASS:
                raise DataError(
                    f"{file}: {stray.name} has no image beside it. Remove it; or, if the image lies elsewhere, "
                    "pack each sample's files one after another, as `tar --sort=name` does"
                )

    def _choose(self, key: str, images: list[_Member]) -> _Member:
        wanted = [each for each in images if (each.ending == self._image if self._image else "." not in each.ending)]
        if len(wanted) != 1:
            endings = ", ".join(each.ending for each in images[:9])
            advice = f'and not one "{self._image}"' if self._image else "so name the one to use in data.features"
            raise DataError(f'{self._file}: the sample "{key}" has the images {endings}, {advice}')
        return wanted[0]


def parquet_samples(
    batches: Iterable["pa.RecordBatch"], layout: ShardLayout, image: str, place: Callable[[int], str]
) -> Iterator[Sample]:
    """`batches` have the column `image`, and those of the fields that are wanted. Classes get their names."""
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        name, picture = place(number), row.pop(image, None)
        if not isinstance(content := picture.get("bytes") if isinstance(picture, dict) else None, bytes):
            remedy = "Remove the row; or, if it has only a path, save the dataset with its images embedded"
            raise DataError(f'{name} has no image in "{image}". {remedy}')
        for column in layout.labels.keys() & row.keys():
            row[column] = class_name(name, column, row[column], layout.labels[column])
        yield Sample(name, content, row)


def class_name(place: str, column: str, number: Any, names: list[str]) -> Any:
    if isinstance(number, list):
        return [class_name(place, column, each, names) for each in number]
    if number is None or number == -1:  # as in a test set whose labels are withheld
        return None
    if not (isinstance(number, int) and 0 <= number < len(names)):
        known = f"the dataset names the classes 0 to {len(names) - 1}"
        raise DataError(f'{place} has the class {number!r} in "{column}", and {known}. Correct it, or remove the row')
    return names[number]
