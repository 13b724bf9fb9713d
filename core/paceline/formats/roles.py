"""Decides from names and shapes alone which of a dataset's arrays or columns are the inputs and the target."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from paceline.errors import unknown
from paceline.formats.inspection import Inspection
from paceline.formats.shards import CLASS, ShardLayout
from paceline.formats.tables.columns import column_finder
from paceline.formats.transitions import choose_transitions
from paceline.spec import DataSpec, JobSpec, SpecError
from paceline.spec.families.kind import Labels

Shapes = Mapping[str, Sequence[int]]

BUILTIN_PREFIX = "builtin:"
BUILTINS: dict[str, Shapes] = {
    "builtin:breast_cancer": {"x": (569, 30), "y": (569,)},
    "builtin:diabetes": {"x": (442, 10), "y": (442,)},
    "builtin:digits": {"x": (1797, 8, 8), "y": (1797,)},
    "builtin:wine": {"x": (178, 13), "y": (178,)},
}

_ONLY_FOR = {
    "views": ("arrays", "table"),
    "features": ("arrays", "table"),
    "ignore": ("table",),
    "categories": ("table", "images"),
    "label_separator": ("table", "images"),
    **dict.fromkeys(("text", "missing", "columns", "sheet", "max_tokens"), ("table",)),
    "image_size": ("images",),
    "augment": ("arrays", "images"),
}
_INPUT_WORDS = {"x", "input", "inputs", "image", "images", "features", "data"}
_TARGET_WORDS = {"y", "label", "labels", "target", "targets"}
TARGET_NAMES = {*_TARGET_WORDS, "class"}
"""Of the column that is the target, if the spec names none."""
THE_REST = "*"
"""In `data.features`, it stands for the columns that are used by default."""
_NEEDS_A_TARGET = "Rows can be scored only with their target. For rows without one, use `paceline predict`"


def check_dataset(spec: JobSpec, role: str, found: Inspection) -> None:
    """Refuse a dataset that cannot serve the job as `role`, as far as its headers tell."""
    if spec.trainer.reads == "transitions":
        if found.form and not found.problem:
            choose_transitions({name: array.shape for name, array in (found.arrays or {}).items()})
    elif spec.trainer.reads == "instances":
        if found.form not in (None, "vrplib", "table"):  # under another name, any text is taken for a table
            raise SpecError({f"data.{role}": f"holds {found.form}, and routing reads VRPLIB files, named *.vrp"})
    elif spec.trainer.reads == "rows":
        check_names(spec.data, role, found, spec.trainer.labels)


def check_names(data: DataSpec, role: str, found: Inspection, labels: Labels) -> None:
    """Refuse a spec that names what the dataset lacks, or that leaves open what must be named."""
    if found.form == "code":
        raise SpecError({f"data.{role}": "holds Python files, and no data; code is named by `code`"})
    if found.form == "model":
        raise SpecError({f"data.{role}": "holds a model, and no data; a model is named by trainer.network.pretrained"})
    if found.form == "vrplib":
        raise SpecError({f"data.{role}": "holds VRPLIB instances, which only a routing trainer reads"})
    if found.shards and is_table_after_all(found.shards, data):
        found = Inspection(form="table", columns=[*found.shards.columns, *found.shards.images])
    elif found.shards and found.shards.images:
        choose_image(found.shards, data)
        choose_fields(found.shards, data := data.replace(features=None), role, labels)
    elif (table := found.image_table) and role == "train" and labels == "needed":
        is_left_open = len(table.columns) > 1 and not (table.has_folders or data.split)
        if data.targets or is_left_open:
            choose_columns(table.columns, DataSpec(train="images", target=data.target), role, labels)
    for view in data.by_view():
        if found.arrays:
            choose_arrays({name: array.shape for name, array in found.arrays.items()}, view, role, labels)
        if found.columns and not (data.columns or data.sheet):  # with which the worker finds other names
            choose_columns(found.columns, view, role, labels)
    given = [field for field in _ONLY_FOR if getattr(data, field) and found.form not in (None, *_ONLY_FOR[field])]
    if given and role == "train":
        raise SpecError({f"data.{field}": f"does not apply to a dataset of {found.form}" for field in given})


@dataclass(frozen=True)
class Columns:
    """What a spec says about a table, in the table's own spelling."""

    targets: list[str]
    features: list[str]
    ignore: list[str]
    categories: list[str]
    text: list[str]
    split: str | None
    """The column of the groups or of the time that the split goes by."""
    with_the_rest: bool
    """Whether the columns that are used by default are used beside `features`."""


def choose_columns(columns: Sequence[str], data: DataSpec, role: str = "train", labels: Labels = "needed") -> Columns:
    find, split = column_finder(columns), data.split and data.split.column
    features = [name for name in data.features or [] if name != THE_REST or data.views or find(name)]
    named = {"target": data.targets, "features": features, "text": data.text or []}
    if role == "train":
        named |= {"ignore": data.ignore, "categories": data.categories, "split": [split] if split else []}
    found: dict[str, list[str]] = defaultdict(list)
    for field, names in named.items():
        for name in names:
            matches = [column] if (column := find(name)) else []
            if field == "features" and data.views and not matches:
                matches = [each for each in columns if fnmatchcase(each.casefold(), name.casefold())]
            if not matches and not (field == "target" and labels == "partial" and role != "train"):
                advice = f". {_NEEDS_A_TARGET}" if field == "target" and role != "train" else ""
                raise SpecError({_path(field, data, role): unknown("column", name, columns) + advice})
            found[field] += matches
    usual = _only([name for name in columns if name.lower() in TARGET_NAMES])
    targets = [] if labels == "unused" else list(dict.fromkeys(found["target"] or filter(None, [usual])))
    if labels == "needed" and not targets:
        choices = ", ".join(columns[:50])
        if role != "train":
            raise SpecError({f"data.{role}": f"has no target among its columns {choices}. {_NEEDS_A_TARGET}"})
        raise SpecError({"data.target": f"name the column that holds the target. Choose from: {choices}"})
    for field in ("features", "text"):
        for target in set(targets).intersection(found[field]):
            raise SpecError({_path(field, data, "train"): f'"{target}" is also the target'})
    with_the_rest = len(features) < len(data.features or [THE_REST])
    lists = {field: list(dict.fromkeys(found[field])) for field in ("features", "ignore", "categories", "text")}
    return Columns(targets, split=_only(found["split"]), with_the_rest=with_the_rest, **lists)


def is_table_after_all(layout: ShardLayout, data: DataSpec) -> bool:
    """Whether the spec predicts from other columns of a Parquet file than its images."""
    features = [name for name in data.features or [] if not column_finder(layout.images)(name)]
    ignored = set(map(column_finder(layout.images), data.ignore)) >= set(layout.images)
    return layout.is_parquet and bool(features or ignored or data.text or data.views)


def choose_image(layout: ShardLayout, data: DataSpec) -> str | None:
    """The column of the images, or their ending. None leaves it to each of a tar's samples."""
    name, *others = data.features or [""]
    if others or (name and not column_finder(layout.images)(name)):
        raise SpecError({"data.features": f"name one of the images {', '.join(layout.images)}"})
    if name or not layout.is_parquet:
        return column_finder(layout.images)(name)
    if not (only := _only(layout.images) or _only([each for each in layout.images if each.lower() in _INPUT_WORDS])):
        raise SpecError({"data.features": f"name the column of the images. Choose from: {', '.join(layout.images)}"})
    return only


def choose_fields(layout: ShardLayout, data: DataSpec, role: str, labels: Labels) -> Columns:
    """Of the fields beside images in shards. A tar may have its classes as folders, so none is needed there."""
    names = layout.columns
    is_usual = role != "train" and str(data.target).lower() in (CLASS, *TARGET_NAMES)
    is_named = data.targets and (not is_usual or column_finder(names)(data.targets[0]))
    if not is_named and labels != "unused":  # a validation set may be in the other format, with its name for classes
        usual = [name for name in names if name == CLASS] or [name for name in names if name.lower() in TARGET_NAMES]
        data = data.replace(target=_only(usual) or _only(list(layout.labels)) or data.target)
    wanted: Labels = "optional" if labels == "needed" and not layout.is_parquet else labels
    if wanted == "needed" and not names:
        raise SpecError({f"data.{role}": "has only images, and no column that could be the target"})
    return choose_columns(names, data.replace(features=None), role, wanted)


def choose_arrays(
    shapes: Shapes, data: DataSpec, role: str = "train", labels: Labels = "needed"
) -> tuple[str, str | None]:
    """The names of the inputs and of the target, in the dataset that `data` names as `role`."""
    if data.views:
        _check_views(shapes, data, role)
        other_view = {name for (name,) in data.views} - set(data.features or [])
        shapes = {name: shape for name, shape in shapes.items() if name not in other_view}
    if data.split and (by := data.split.column):
        if by not in shapes and role == "train":
            raise SpecError({_path("split", data, role): unknown("array", by, shapes)})
        shapes = {name: shape for name, shape in shapes.items() if name != by}
    if len(data.targets) > 1:
        raise SpecError({"data.target": f"name one of the arrays {', '.join(shapes)}; it may have several columns"})
    if len(data.features or []) > 1:
        raise SpecError({"data.features": f"name one of the arrays {', '.join(shapes)}"})
    named = {"features": data.features[0] if data.features else None, "target": _only(data.targets)}
    if role == "train":
        wrong = {field: name for field, name in named.items() if name and name not in shapes}
        if wrong:
            raise SpecError({f"data.{field}": unknown("array", name, shapes) for field, name in wrong.items()})
    # A validation set may have names of its own: x_test beside x_train.
    inputs, target = (name if name in shapes else None for name in named.values())
    if inputs and inputs == target:
        raise SpecError({"data.features": f'"{target}" is also the target'})
    others = {name: shape for name, shape in shapes.items() if name != inputs}
    flat = [name for name, shape in others.items() if len(shape) == 1]
    if len(shapes) > 1:
        target = target or _by_name(others, _TARGET_WORDS) or _only(list(others)) or _only(flat)
    inputs = inputs or find_inputs({name: shape for name, shape in shapes.items() if name != target})
    if (unlabelled := labels == "needed" and not target) or not inputs:
        missing = "target" if unlabelled else "features"
        arrays = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        advice = f"name it in data.{missing}" if len(shapes) > 1 else "it needs both inputs and a target"
        field = f"data.{missing if role == 'train' else role}"
        raise SpecError({field: f"cannot tell the {missing} among the arrays {arrays}; {advice}"})
    return inputs, None if labels == "unused" else target


def _check_views(shapes: Shapes, data: DataSpec, role: str) -> None:
    path, views = _path("features", data, role), data.views or []
    for name, *more in views:
        if more:
            raise SpecError({path: f"each view is one of the arrays {', '.join(shapes)}"})
        if name not in shapes:
            raise SpecError({path: unknown("array", name, shapes)})
        if name == data.target:
            raise SpecError({path: f'"{name}" is also the target'})
    if len({tuple(shapes[name][:1]) for (name,) in views}) > 1:
        found = " and ".join(f'"{name}" has the shape {tuple(shapes[name])}' for (name,) in views)
        raise SpecError({path: f"the views need the same number of rows, but {found}"})


def _path(field: str, data: DataSpec, role: str) -> str:
    if field == "split":
        return f"data.split.{'group' if data.split and data.split.group else 'time'}"
    return f"data.{role if role != 'train' else 'views' if field == 'features' and data.views else field}"


def find_inputs(shapes: Shapes) -> str | None:
    """The array that is plainly the inputs, if there is one."""
    wide = [name for name, shape in shapes.items() if len(shape) > 1]
    return _by_name(shapes, _INPUT_WORDS) or _only(list(shapes)) or _only(wide)


def find_target(shapes: Shapes, trained_on: Sequence[str]) -> str | None:
    """The array that is plainly the target, where there need not be one."""
    named = _only([name for name in trained_on if name in shapes])
    return named or _by_name(shapes, _TARGET_WORDS) if len(shapes) > 1 else None


def _by_name(shapes: Shapes, words: set[str]) -> str | None:
    exact = [name for name in shapes if name.lower() in words]
    partial = [name for name in shapes if words & set(re.split(r"[\W_]+", name.lower()))]
    return _only(exact) or _only(partial)


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None
