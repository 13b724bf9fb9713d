"""A table's target: one column, several, a column of lists, or a column with several labels in a cell."""

from collections import Counter

import numpy as np

from paceline.formats.files.streams import DataError
from paceline_trainers.data.cache import Decoded, NumpyArray
from paceline_trainers.data.tables.categories import classes_by_case, code
from paceline_trainers.data.tables.cells import TEXT_GAPS, spelling
from paceline_trainers.data.tables.table import Table

_TRUTHS = dict.fromkeys(("true", "yes", "y", "t", "1"), 1.0) | dict.fromkeys(("false", "no", "n", "f", "0"), 0.0)


class NoTargetError(DataError):
    """No row has a target, which in one block of a streamed table is no fault."""


def read_target(
    table: Table, names: list[str], separator: str | None, partial: bool, most: int, numbers: bool = False
) -> Decoded:
    """Unless it is `partial`, the rows that lack any of it are left out. `most` is the limit on labels."""
    if separator:
        target = _several_labels(table, names[0], separator, most)
    elif len(columns := [each for name in names for each in table.columns[name].members or [name]]) > 1:
        values = np.column_stack([_number_or_truth(table, name) for name in columns])
        origin = table.origin(names[0]) if len(names) == 1 else f"{table.file} (columns {', '.join(names[:5])})"
        target = Decoded(values, origin, names=columns, place=table.place)
        target = target if partial else target.only(~np.isnan(values).any(1))
    else:
        target = table.target(names[0], partial, numbers)
    if not len(target.values):
        raise NoTargetError(f"{target.origin} is the target, and no row has one")
    return target


def _number_or_truth(table: Table, name: str) -> NumpyArray:
    position, column = table.usable(name)
    values = np.array(table.values[:, position])
    if column.kind in ("number", "empty"):
        return values
    truths = [_TRUTHS.get(code(label).lower()) for label in column.labels]
    if column.kind != "category" or None in truths:
        held = f'"{column.labels[truths.index(None)][:80]}"' if column.labels else "neither numbers nor yes and no"
        raise DataError(
            f"{table.origin(name)} holds {held}. Each of several targets must hold numbers, or yes and no; "
            "train a job of its own for a column of classes"
        )
    return np.asarray(np.array([*truths, np.nan])[np.nan_to_num(values, nan=-1).astype(int)])


def _several_labels(table: Table, name: str, separator: str, most: int) -> Decoded:
    """An empty cell is a row that has none of the labels. A cell may also be a list, as in ["a", "b"]."""
    codes, words = table.words(name)
    literal = name in table.options.literal
    cells, counts = [_labels_in(word, separator, literal) for word in words], Counter[str]()
    for cell, rows in zip(cells, np.bincount(codes).tolist(), strict=True):
        counts.update(dict.fromkeys(cell, rows))
    apart = classes_by_case(counts) if table.options.strict else set()
    numbers: dict[tuple[str, bool], int] = {}
    labels: list[str] = []
    places = []
    for at, cell in enumerate(cells):
        for label in cell:
            key = code(label) if literal or label in apart else spelling(code(label))
            places.append((at, number := numbers.setdefault((key, label in apart), len(labels))))
            labels += [label] * (number == len(labels))
        if len(labels) > most:
            advice = f"check data.label_separator, which is {separator!r}"
            raise DataError(
                f"{table.origin(name)} has more labels than PACELINE_MAX_CATEGORIES, which is {most:,}; {advice}"
            )
    if not labels:
        raise NoTargetError(f"{table.origin(name)} is the target, and no row has a label")
    hot = np.zeros((len(words), len(labels)), bool)
    hot[tuple(np.transpose(places))] = True
    order = sorted(range(len(labels)), key=lambda at: labels[at].casefold())
    return Decoded(hot[:, order][codes], table.origin(name), names=[labels[at] for at in order], place=table.place)


def _labels_in(word: str, separator: str, literal: bool) -> list[str]:
    is_list = word[:1] + word[-1:] in ("[]", "{}")
    pieces = word[1:-1].split(",") if is_list else word.split(separator)
    labels = (piece.strip().strip("'\"" * is_list) for piece in pieces)
    return [label for label in labels if label and (literal or len(pieces) > 1 or label.lower() not in TEXT_GAPS)]
