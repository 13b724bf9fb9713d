"""Chooses a dataset's inputs, and fits their scaling on the training rows."""

import numpy as np
from torch import Tensor, nn

from paceline.formats.files.streams import DataError
from paceline.spec import JobSpec
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import some
from paceline_trainers.data.inputs import MAX_CHANNELS, ArrayInputs, are_greys, image_layout
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.reading import Fitted, Reading
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.selection import choose_features, explain, in_words
from paceline_trainers.data.tables.table import Table
from paceline_trainers.data.tables.tabular import bins_for


def fit_inputs(spec: JobSpec, reading: Reading, rows: NumpyArray, network: str | None, context: DataContext) -> Fitted:
    convolves = network in ("cnn", "resnet")
    need = f"the {network} network" if convolves else "data.augment" if spec.data.augment else None
    inputs, shape = reading.inputs, reading.inputs.values.shape[1:]
    origin = inputs.file if isinstance(inputs, Table) else inputs.origin
    if need and image_layout(shape) == "flat":
        raise DataError(f"{need} needs images, but {origin} has rows of shape {shape}{'; use mlp' * convolves}")
    if network == "tabular" and (need or reading.images):
        raise DataError(f"the tabular network needs a table or an array, but {origin} holds images; use cnn")
    given = getattr(getattr(spec.trainer, "network", None), "bins", None)
    fitted: Fitted
    if isinstance(inputs, Table):
        fitted = _fit_table(spec, reading, inputs, rows, context)
        if network == "tabular" or (network == "auto" and spec.kind == "supervised"):
            fitted.fit_tabular(inputs, rows, given or bins_for(len(rows), len(fitted.features)), context.alive)
        elif spec.data.text and network != "pretrained":
            raise DataError(f"data.text needs the tabular network, and this job has {network}")
        elif network != "pretrained" and (prose := [each.name for each in fitted.features if each.kind == "text"]):
            advice = "Use that network, or list it in data.ignore or data.categories"
            raise DataError(f'{origin}: the column "{prose[0]}" holds prose, which only `tabular` reads. {advice}')
    else:
        channels = min(shape[0], shape[2]) if len(shape) == 3 else 1
        pixels = inputs.values.dtype == np.uint8 or (spec.trainer.unsupervised and are_greys(inputs))
        images = bool(need) or (pixels and channels <= MAX_CHANNELS and network != "tabular")
        fitted = ArrayInputs.fit(reading.inputs_name, inputs, rows, images, context.alive)
        fitted.rules, fitted.window = context.rules, reading.images.window if reading.images else None
        fitted.constant = np.flatnonzero(np.equal(fitted.low, fitted.high)).tolist() if fitted.layout == "flat" else []
        if network == "tabular":
            fitted.fit_tabular(inputs, rows, given or bins_for(len(rows), len(fitted.low)), context.alive)
    if fitted.tabular and not sum(fitted.tabular.widths):
        raise DataError(f"{origin} has nothing to predict from: no column differs between its training rows")
    return fitted


def _fit_table(spec: JobSpec, reading: Reading, table: Table, rows: NumpyArray, context: DataContext) -> TableInputs:
    assert reading.columns
    targets = reading.columns.targets
    names, left_out = choose_features(table, reading.columns, grouped=bool(spec.data.split and spec.data.split.group))
    reading.contents["left_out"] = {name: in_words(reason) for name, reason in left_out.items()}
    for message in explain(left_out):
        context.event(message)
    used = [table.columns[name] for name in [*names, *([] if spec.data.label_separator else targets)]]
    apart = {(name, word) for name in targets for word in table.kept_apart(name)}
    respelled = [(each.name, word, label) for each in used for word, label in each.respelled.items()]
    if merged := [f'"{word}" as "{label}"' for name, word, label in respelled if (name, word) not in apart]:
        context.event(f"Read {some(merged)}. To keep them apart, list the column in data.categories.")
    if prose := [name for name in names if table.columns[name].looks_like == "prose"]:
        context.event(
            f"Read as categories: {some(prose)} (it looks like prose). To use its words, list it in data.text."
        )
    texts = [name for name in names if table.columns[name].kind == "ngrams" and name not in reading.columns.text]
    if texts:
        context.event(f"Read as text: {some(texts)} (it looks like prose). To leave it out, list it in data.ignore.")
    fitted = TableInputs.fit(table, names, rows, context.locations["train"].limits.max_categories, context.alive)
    if constant := [each.name for each in fitted.features if each.constant and not each.flagged]:
        context.event(f"Without effect, as every training row has the same value: {some(constant)}.")
    first = min((table.positions[name] for name in targets), default=-1)
    fitted.target_position = sum(table.positions[each.within or each.name] < first for each in fitted.features)
    fitted.options.dispensable = targets
    if spec.data.label_separator or (reading.target and reading.target.values.dtype.kind == "U"):
        fitted.options.categories += targets
    return fitted


def keep_warm_scaling(fitted: Fitted, context: DataContext) -> Fitted:
    """A warm start's weights expect the earlier job's scaling, which is kept if the inputs are alike."""
    if not context.warm:
        return fitted
    earlier, before = context.warm.inputs, fitted
    if isinstance(fitted, ArrayInputs) and isinstance(earlier, ArrayInputs):
        same_units = fitted.layout == "flat" or fitted.dtype == earlier.dtype
        if fitted.tabular or earlier.tabular:
            alike = fitted.tabular and earlier.tabular and fitted.shape == earlier.shape
            if alike and set(earlier.constant) <= set(fitted.constant):
                fitted = fitted.model_copy(update={"tabular": earlier.tabular})
        elif same_units and fitted.network_shape == earlier.network_shape:
            constant = sorted(set(fitted.constant) & set(earlier.constant))
            fitted = fitted.model_copy(update={"mean": earlier.mean, "std": earlier.std, "constant": constant})
    elif isinstance(fitted, TableInputs) and isinstance(earlier, TableInputs):
        ours, theirs = ({each.name: each.kind for each in inputs.features} for inputs in (fitted, earlier))
        varying = {each.name for each in fitted.features if not each.constant}
        woken = any(each.constant and each.name in varying for each in earlier.features)
        if ours == theirs and bool(fitted.tabular) == bool(earlier.tabular) and not (woken and earlier.tabular):
            features = [
                each.model_copy(update={"constant": each.constant and each.name not in varying})
                for each in earlier.features
            ]
            fitted = fitted.model_copy(update={"features": features, "tabular": earlier.tabular})
    differ = "differ from the earlier job's in their columns, shape or type, and so are scaled anew"
    kept = "are scaled, and any categories numbered, as in the earlier job"
    context.reporter.event("warm_start", f"The inputs {differ if fitted is before else kept}.")
    return fitted


def conform(fitted: Fitted, reading: Reading) -> tuple[Tensor, nn.Module]:
    """A reading's rows, and a module that puts a chunk of them into the form that the fitted encoder takes."""
    return fitted.conform(reading.inputs)  # type: ignore[arg-type]  # the reading has checked that the forms match
