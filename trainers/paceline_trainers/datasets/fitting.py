"""Chooses a dataset's inputs, and fits their scaling on the training rows."""

import numpy as np
from torch import Tensor, nn

from paceline.formats.streams import DataError
from paceline.spec import JobSpec
from paceline_trainers.datasets.cache import Decoded, NumpyArray
from paceline_trainers.datasets.description import some
from paceline_trainers.datasets.features import TableInputs, choose_features
from paceline_trainers.datasets.inputs import MAX_CHANNELS, ArrayInputs, are_greys, image_layout
from paceline_trainers.datasets.loading import DataContext
from paceline_trainers.datasets.reading import Fitted, Reading, table_options
from paceline_trainers.datasets.tables import Table


def fit_inputs(spec: JobSpec, reading: Reading, rows: NumpyArray, network: str | None, context: DataContext) -> Fitted:
    convolves = network in ("cnn", "resnet")
    need = f"the {network} network" if convolves else "data.augment" if spec.data.augment else None
    inputs, shape = reading.inputs, reading.inputs.values.shape[1:]
    if need and image_layout(shape) == "flat":
        origin = inputs.file if isinstance(inputs, Table) else inputs.origin
        raise DataError(f"{need} needs images, but {origin} has rows of shape {shape}{'; use mlp' * convolves}")
    if isinstance(inputs, Decoded):
        channels = min(shape[0], shape[2]) if len(shape) == 3 else 1
        pixels = inputs.values.dtype == np.uint8 or (spec.trainer.unsupervised and are_greys(inputs))
        images = bool(need) or (pixels and channels <= MAX_CHANNELS)
        return ArrayInputs.fit(reading.inputs_name, inputs, rows, images, context.alive)
    assert reading.columns
    names, left_out = choose_features(inputs, reading.columns)
    reading.contents["left_out"] = left_out
    if left_out:
        context.event(f"Left out: {some([f'{name} ({why})' for name, why in left_out.items()])}.")
    used = (inputs.columns[name] for name in filter(None, [*names, reading.columns.target]))
    if merged := [f'"{word}" as "{label}"' for column in used for word, label in column.respelled.items()]:
        context.event(f"Read {some(merged)}. To keep them apart, list the column in data.categories.")
    most = context.locations["train"].limits.max_categories
    fitted = TableInputs.fit(inputs, names, table_options(spec.data), rows, most, context.alive)
    position = {name: index for index, name in enumerate(inputs.columns)}
    fitted.target_position = sum(position[name] < position[reading.columns.target or name] for name in names)
    if reading.target and reading.target.values.dtype.kind == "U":
        fitted.options.categories.append(reading.target_name)
    return fitted


def keep_warm_scaling(fitted: Fitted, context: DataContext) -> Fitted:
    """A warm start's weights expect the earlier job's scaling, which is kept if the inputs are alike."""
    if not context.warm:
        return fitted
    earlier, before = context.warm.inputs, fitted
    if isinstance(fitted, ArrayInputs) and isinstance(earlier, ArrayInputs):
        same_units = fitted.layout == "flat" or fitted.dtype == earlier.dtype
        if same_units and fitted.network_shape == earlier.network_shape:
            fitted = fitted.model_copy(update={"mean": earlier.mean, "std": earlier.std})
    elif isinstance(fitted, TableInputs) and isinstance(earlier, TableInputs):
        ours, theirs = ({each.name: each.kind for each in inputs.features} for inputs in (fitted, earlier))
        if ours == theirs:
            fitted = fitted.model_copy(update={"features": earlier.features})
    differ = "differ from the earlier job's in their columns, shape or type, and so are scaled anew"
    kept = "are scaled, and any categories numbered, as in the earlier job"
    context.reporter.event("warm_start", f"The inputs {differ if fitted is before else kept}.")
    return fitted


def conform(fitted: Fitted, reading: Reading) -> tuple[Tensor, nn.Module]:
    """A reading's rows, and a module that puts a chunk of them into the form that the fitted encoder takes."""
    return fitted.conform(reading.inputs)  # type: ignore[arg-type]  # the reading has checked that the forms match
