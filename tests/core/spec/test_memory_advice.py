"""The advice for a job that ran out of memory."""

import pytest

from paceline.spec import parse_job
from paceline.spec.training.memory import Footprint

GB = 10**9
NETWORK = {"trainer": {"kind": "supervised"}, "data": {"train": "builtin:digits"}, "batch_size": 64, "ema_decay": None}
SHARDED = {"shard_weights": True, "resources": {"devices": 4}}


def tuning(**network):
    trainer = {"kind": "language_model", "network": {"pretrained": "some/model", **network}}
    return {"trainer": trainer, "data": {"train": "ds-0123456789ab"}, "batch_size": 64, "chunk_size": 64}


@pytest.mark.parametrize(
    ("spec", "gigabytes", "first", "never"),
    [
        (NETWORK, (0.1, 0.1), "resume with a chunk_size below 64", "shard_optimizer"),
        (NETWORK | {"chunk_size": 1}, (0.1, 0.1), "chunk_size is 1 already", "below"),
        (NETWORK | {"resources": {"devices": 4}}, (20, 20), "with shard_weights, shard_optimizer or", "chunk_size"),
        (NETWORK | {"resources": {"devices": 4}, "optimizer": "RMSprop"}, (20, 20), "a smaller model", "shard"),
        (NETWORK | {"ema_decay": 0.99}, (20, 20), "several devices, no ema_decay or", "chunk_size"),
        (NETWORK | SHARDED, (20, 20), "submit it with more devices or", "shard"),
        (NETWORK | {"chunk_size": 4}, (10, 10), "chunk_size above 4, which holds fewer than its 4 copies", "below"),
        (tuning(), (28, 28), "112.0 GB of the 80.0 GB that it has, so submit it with shard_weights on", "chunk_size"),
        (tuning() | {"chunk_size": 16}, (6, 6), "submit it with gradient checkpointing", "resume"),
        (tuning(lora=8), (14, 0.1), "resume with a chunk_size below 64", "LoRA"),
        (tuning(lora=8), (70, 0.1), "70.0 GB of the 80.0 GB that it has, so use shard_weights", "chunk_size"),
        (tuning(), None, "submit it with gradient checkpointing", "resume"),
    ],
)
def test_it_begins_with_what_fills_the_memory_and_leaves_out_what_cannot_help(spec, gigabytes, first, never):
    """`gigabytes` are those of all the weights and of those that train, on a device that has 80."""
    footprint = [Footprint(*(int(each * GB) for each in gigabytes), 80 * GB)] if gigabytes else []
    advice = parse_job(spec).memory_advice(*footprint)
    assert first in advice
    assert never not in advice
