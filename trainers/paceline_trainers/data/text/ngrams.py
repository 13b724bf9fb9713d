"""Free text as hashed n-grams. A hash needs no vocabulary, so any program can make the same numbers from a text."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from zlib import crc32

import numpy as np

from paceline_trainers.data.cache import Alive, NumpyArray

HASHES = 1 << 16
"""Each n-gram is a number below this."""
MAX_NGRAMS = 1024
"""Of one cell."""

_WORD = re.compile(r"\w+|[^\w\s]")


def _hash(ngram: str) -> int:
    return crc32(ngram.encode()) % HASHES


@lru_cache(1 << 16)
def _pieces(word: str) -> list[int]:
    """They tie a word to its other forms and spellings, and stand in for words where a script has no spaces."""
    marked, size = f"<{word}>", 4 if word.isascii() else 2 if max(word) >= "\u2e80" else 3
    return [_hash(f"#{marked[at : at + size]}") for at in range(min(len(marked) - size + 1, MAX_NGRAMS))]


def hashed_ngrams(text: str) -> list[int]:
    """The distinct hashes of a text's words, of its pairs of words, and of the runs of letters within its words."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())[: 4 * MAX_NGRAMS]
    ngrams = chain(map(_hash, chain(words, map(" ".join, pairwise(words)))), *map(_pieces, words))
    return list(dict.fromkeys(ngrams))[:MAX_NGRAMS]


def write_ngrams(texts: Iterable[str], stem: Path, alive: Alive) -> None:
    counts = [0]
    with stem.with_suffix(".hashes").open("wb") as file:
        for number, text in enumerate(texts):
            counts.append(file.write(np.array(hashed_ngrams(text), np.int32).tobytes()) // 4)
            if number % 1000 == 0:
                alive()
        file.write(bytes(4))  # so that the file is never empty, and a look past the last text has somewhere to land
    np.save(stem.with_suffix(".starts.npy"), np.cumsum(counts))


@dataclass(frozen=True)
class Ngrams:
    """Those of each distinct text of a column, one text's after another's."""

    hashes: NumpyArray
    starts: NumpyArray  # (texts + 1,)

    @classmethod
    def load(cls, stem: Path) -> "Ngrams":
        return cls(np.memmap(stem.with_suffix(".hashes"), np.int32, "c"), np.load(stem.with_suffix(".starts.npy")))
