"""The batch, the length and the rate that suit fine-tuning a model of a given size on so many rows."""

import math

from paceline.spec import JobSpec, TrainingSpec
from paceline.spec.families.sized import SizedSpec
from paceline.spec.training.optimizers import OPTIMIZERS, GroupSpec, OptimizerSpec
from paceline_trainers.data.description import Description

MANY_ROWS = 2000
HEAD_BOOST = 10.0
"""A new head begins at random, and so learns at a multiple of the rate of the pretrained weights."""
FEWEST_TOKENS = 128
"""On a CPU, a smaller chunk spends more on reading the weights than it saves on padding."""
MOST_TOKENS = {"cpu": 2048, "cuda": 8192}
MOST_IMAGES = {"cpu": 16, "cuda": 64}


def resolve(spec: JobSpec, options: SizedSpec, data: Description) -> JobSpec:
    """A field that no longer has the general default was changed after the spec was stored, and stays."""
    general, left_open = TrainingSpec(resources=spec.resources), options.left_open or []
    sized = spec
    if "batch_size" in left_open and spec.batch_size == general.batch_size:
        usual = 8 if spec.kind == "language_model" else 16
        sized = sized.replace(batch_size=usual if data.train_rows < MANY_ROWS else 2 * usual)
    if "chunk_size" in left_open and spec.chunk_size == math.ceil(spec.batch_size / spec.resources.devices):
        sized = sized.replace(chunk_size=_chunk_size(sized, data))
    if "epochs" in left_open and spec.epochs == general.epochs:
        steps, fewest, most = _length(spec, data)
        epochs = round(steps / math.ceil(data.train_rows / sized.batch_size))
        sized = sized.replace(epochs=float(min(most, max(fewest, epochs))))
    is_adam = OPTIMIZERS[spec.optimizer.name].default_lr == general.optimizer.lr
    if "lr" in left_open and is_adam and spec.optimizer.lr == general.optimizer.lr:
        sized = sized.replace(optimizer=_optimizer(spec, data))
    task = {"task": data.target.task} if data.target else {}
    return sized.replace(trainer=options.replace(left_open=None, **task))


def keeps_features(spec: JobSpec, data: Description) -> bool:
    """Whether the base sees each image only once, as what it makes of an image never changes."""
    network = spec.base_model()
    assert data.base
    assert network
    return network.frozen and data.has_images and not spec.data.augment and len(data.base.head) == 1


def _chunk_size(spec: JobSpec, data: Description) -> int:
    assert data.base
    share, device = math.ceil(spec.batch_size / spec.resources.devices), spec.resources.accelerator
    if data.has_images:
        return share if keeps_features(spec, data) else min(share, MOST_IMAGES[device])
    if device == "cpu":  # a GPU does padding in parallel, and prefers one large chunk
        share = min(share, max(math.ceil(spec.batch_size / 4), math.ceil(FEWEST_TOKENS / data.base.mean_tokens)))
    chunks = math.ceil(spec.batch_size / max(1, min(share, MOST_TOKENS[device] // data.base.most_tokens)))
    chunks = math.ceil(chunks / spec.resources.devices) * spec.resources.devices
    return math.ceil(spec.batch_size / chunks)


def _length(spec: JobSpec, data: Description) -> tuple[int, int, int]:
    """The steps that are enough, and the fewest and the most epochs."""
    network = spec.base_model()
    assert network
    if spec.kind == "language_model":
        return 120, 3, 10
    if keeps_features(spec, data):
        return 500, 10, 50
    return 300, 5 if network.frozen else 3, 10 if data.has_images else 20


def _optimizer(spec: JobSpec, data: Description) -> OptimizerSpec:
    network = spec.base_model()
    assert data.base
    assert network
    if network.frozen:
        return spec.optimizer
    # Through the rates that are usual for BERT's sizes: 5e-5 for its base model, and 2e-5 for its large one.
    rate = min(1e-3, max(1e-5, 5e-5 * (85e6 / max(data.base.parameters, 1)) ** (2 / 3)))
    if network.lora:
        return spec.optimizer.replace(lr=_rounded(min(1e-3, 20 * rate)))
    rate = _rounded(rate / 3 if data.has_images else rate)
    groups = [GroupSpec(match=name, lr_scale=HEAD_BOOST) for name in data.base.head]
    return spec.optimizer.replace(lr=rate, groups=spec.optimizer.groups or groups)


def _rounded(rate: float) -> float:
    return float(f"{rate:.1g}")
