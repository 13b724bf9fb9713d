"""When two cells are the same category or class, and which spelling stands for it."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.tables.cells import spelling, tidied

BOOLEANS = {"true": "true", "yes": "true", "false": "false", "no": "false"}
_TRUTHS = BOOLEANS | {"1": "true", "0": "false"}
_WHOLE = re.compile(r"([-+]?\d+)[.,]0{1,2}|([-+]?\d+)\.0+")
_PADDED = re.compile(r"[-+]?0\d+")
_PADDED_FRACTION = re.compile(r"[-+]?(0\d+[.,]\d*|\d*[.,]\d+0)")
_LONG = re.compile(r"\d{16,}")
MAX_WRITTEN = 100_000
"""A column with more distinct numbers than this holds no classes."""
COMMON_ROWS, COMMON_SHARE = 3, 0.1
"""A spelling with so many rows, and with this share of the commonest spelling's, is no slip of the hand."""


def code(label: str) -> str:
    """202.0 is the code 202, as pandas writes it in a column that has a gap. 1.10 is not 1.1, and 007 is not 7."""
    return found[1] or found[2] if (found := _WHOLE.fullmatch(label)) else label


def is_padded(label: str) -> bool:
    return bool(_PADDED.fullmatch(code(label)))


def _unpadded(label: str) -> str:
    return re.sub(r"^\+?(-?)0*(?=\d+$)", r"\1", code(label))


def classes_by_case(counts: Mapping[str, int]) -> set[str]:
    """Of a target's labels with their rows, those that are classes of their own though only their case says so."""
    groups: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: -counts[label]):
        alike = groups.setdefault(spelling(label), [])
        common = not alike or counts[label] >= max(COMMON_ROWS, COMMON_SHARE * counts[alike[0]])
        if common and spelling(label) not in BOOLEANS and tidied(label) not in map(tidied, alike):
            alike.append(label)
    return {label for alike in groups.values() for label in alike[1:]}


def label_finder(known: Sequence[str]) -> Callable[[str], int | None]:
    """Gives a label's position among the known ones. An exact match beats another spelling."""
    exact, spelled = ({way(each): at for at, each in enumerate(known)} for way in (str, spelling))
    codes = {code(each): at for at, each in enumerate(known)}
    numbers: dict[str, int | None] = {}
    for at, number in enumerate(map(_unpadded, known)):  # a spreadsheet drops leading zeros
        numbers[number] = None if number in numbers else at
    truths = {_TRUTHS.get(code(each).lower(), ""): at for at, each in enumerate(known)}
    truths = truths if "" not in truths and len(truths) == len(known) else {}

    def find(label: str) -> int | None:
        if label in exact:
            return exact[label]
        ways = (spelled, spelling(label)), (codes, code(label)), (numbers, _unpadded(label))
        found = [each[key] for each, key in (*ways, (truths, _TRUTHS.get(code(label).lower(), ""))) if key in each]
        return found[0] if found else None

    return find


def as_written(values: NumpyArray, codes: NumpyArray, words: list[str], numeric: bool) -> NumpyArray | None:
    """A column of numbers as text labels, if the numbers alone would merge two of them or respell one. Else None."""
    if len(words) > MAX_WRITTEN:
        return None
    known = np.zeros(len(words), bool)
    known[codes] = ~np.isnan(values)
    labels = [code(word) if is_known else "" for word, is_known in zip(words, known, strict=True)]
    # A float64 would round the longest.
    respelled = (
        _PADDED.fullmatch(each) or _PADDED_FRACTION.fullmatch(each) or _LONG.fullmatch(each) for each in labels
    )
    if numeric and not any(respelled):
        return None
    commonest_last = np.argsort(np.bincount(codes), kind="stable")
    spelled = {labels[at]: words[at] for at in commonest_last if known[at]}
    return np.asarray(np.array([spelled.get(label, "") for label in labels])[codes])
