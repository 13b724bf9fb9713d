"""For each row, 64 bits that depend on what it holds, and not on its place, the other rows or the machine."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from paceline_trainers.data.cache import Alive, Location, NumpyArray, rows_in_block
from paceline_trainers.data.tables.categories import BOOLEANS, code
from paceline_trainers.data.tables.cells import spelling
from paceline_trainers.data.tables.table import Table


def mixed(numbers: NumpyArray) -> NumpyArray:
    """SplitMix64's output function, in which each bit depends on all the others."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31))


def of_bytes(contents: Iterable[bytes]) -> NumpyArray:
    return np.fromiter((int.from_bytes(hashlib.blake2b(each, digest_size=8).digest()) for each in contents), np.uint64)


def of_words(words: Iterable[str]) -> NumpyArray:
    return of_bytes(word.encode(errors="surrogatepass") for word in words)


def of_array(values: NumpyArray, location: Location, alive: Alive) -> NumpyArray:
    """`values` are mapped from the cache, where the result is kept too, as they may be far larger than memory."""

    def write(folder: Path) -> None:
        found = np.empty(len(values), np.uint64)
        for start in range(0, len(values), step := rows_in_block(values)):
            block = values[start : start + step]
            found[start : start + step] = _joined(_bits(block.reshape(len(block), -1)))
            alive()
        np.save(folder / "rows.npy", found)

    assert isinstance(values, np.memmap)
    return np.asarray(
        np.load(location.decoded(["fingerprints", Path(values.filename or "").parts[-2:]], write) / "rows.npy")
    )


def of_table(table: Table, names: Iterable[str], alive: Alive) -> NumpyArray:
    """Over these columns, in whatever order the file has them."""
    places = sorted((each for name in names for each in table.columns[name].members or [name]), key=str.casefold)
    return of_places(table, places, alive)


def of_places(table: Table, places: list[str], alive: Alive) -> NumpyArray:
    """Over these columns of the matrix, in this order."""
    worded = {at: known for at, name in enumerate(places) if (known := _of_distinct(table, name)) is not None}
    positions, found = [table.positions[name] for name in places], np.empty(len(table.values), np.uint64)
    for start in range(0, len(found), step := rows_in_block(table.values)):
        bits = _bits(block := table.values[start : start + step][:, positions])
        for at, known in worded.items():
            bits[:, at] = known[np.nan_to_num(block[:, at], nan=-1).astype(int)]
        found[start : start + step] = _joined(bits)
        alive()
    return found


def _of_distinct(table: Table, name: str) -> NumpyArray | None:
    """If the matrix holds positions among a column's distinct cells: the fingerprints of those, and last a gap's."""
    column = table.columns[name]
    if column.kind == "category":
        labels = (BOOLEANS.get(label.lower()) or spelling(code(label)) for label in column.labels)
        return of_words([*labels, ""])
    if column.kind != "ngrams":
        return None
    if table.options.whole_text:
        return of_words([*(" ".join(text.casefold().split()) for text in table.words(name)[1]), ""])
    ngrams = table.ngrams(name)
    texts = zip(ngrams.starts[:-1].tolist(), ngrams.starts[1:].tolist(), strict=True)
    hashes = np.asarray(ngrams.hashes)
    return np.append(of_bytes(hashes[start:end].tobytes() for start, end in texts), np.uint64(0))


def _bits(values: NumpyArray) -> NumpyArray:
    numbers = np.add(values, 0.0, dtype=np.float64, order="C")  # which makes -0 into 0
    numbers[np.isnan(numbers)] = np.inf  # as NaN has many forms
    bits = numbers.view(np.uint64)
    return np.asarray(bits ^ (bits >> 32))  # a short number has only high bits, which a product would lose


def _joined(bits: NumpyArray) -> NumpyArray:
    return mixed(bits @ (mixed(np.arange(bits.shape[1])) | np.uint64(1)))
