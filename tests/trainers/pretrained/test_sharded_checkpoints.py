"""With `shard_weights`, each rank reads and writes only its own rows, and any reader opens what they wrote."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch

from paceline.formats.checkpoint import CheckpointError, read_manifest
from paceline_trainers import export, load
from paceline_trainers.engine import TrainingError, tensor_files
from tests.trainers.pretrained.tiny import chats, pictures, spec_of, tune
from tests.trainers.ranks import assert_same_training, on_ranks

RANKS = 3


def counting(group, runs, folder):
    """Each run's recorder, with the bytes of safetensors that this rank has read for it."""
    found = []
    for spec, options in runs:
        with mock.patch.object(tensor_files, "_bytes_of", wraps=tensor_files._bytes_of) as spy:
            found.append(tune(spec, folder, group, **options))
        found[-1].read = sum(call.args[0].nbytes for call in spy.call_args_list)
    return found


def without(folder, pattern, copy):
    return shutil.copytree(folder, copy, symlinks=True, ignore=shutil.ignore_patterns(pattern))


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    sizes = {"batch_size": 5, "chunk_size": 1}  # so that the ranks write unequal numbers of sample completions
    spec = spec_of("language_model", tiny("llama"), chats(folder / "rows.jsonl", 19), ema_decay=0.9, **sizes)
    sharded = spec | {"shard_weights": True}
    whole, paused = tune(spec, folder), tune(spec, folder, stop_at=1)
    each = [(sharded, {"stop_at": 1}), (sharded, {"resume": paused.latest})]
    ranks = on_ranks(RANKS, counting, each, folder, forked=True)
    assert not any(isinstance(each, dict) for each in ranks), ranks
    started, resumed = zip(*ranks, strict=True)
    return SimpleNamespace(**locals())


def test_a_rank_reads_and_writes_only_its_rows(runs, tiny):
    base = safetensors.torch.load_file(tiny("llama") / "model.safetensors")
    assert len(base["model.embed_tokens.weight"]) % RANKS
    for rank, recorder in enumerate(runs.started):
        assert recorder.read == sum(each.chunk(RANKS)[rank].nbytes for each in base.values())
        shard = safetensors.torch.load_file(recorder.latest / f"shards/model-0000{rank}-of-00003.safetensors")
        expected = {key: each.chunk(RANKS)[rank] for key, each in runs.paused.weights.items()}
        torch.testing.assert_close(shard, expected, rtol=0, atol=0)
        assert runs.resumed[rank].read == recorder.read + sum(each.nbytes for each in expected.values())
    assert (runs.started[0].latest / "state.pt").stat().st_size < sum(each.nbytes for each in base.values())


def resuming(group, spec, checkpoint, folder):
    """From a copy with only the shards that a worker of this rank alone would fetch."""
    sharding = read_manifest(checkpoint).sharding
    others = sharding.files_beside(sharding.read_by([group.rank], group.size))
    assert len(others) == 2
    own = shutil.copytree(checkpoint, folder / f"rank-{group.rank}", symlinks=True)
    for name in others:
        (own / name).unlink()
    return tune(spec, folder, group, resume=own)


def test_it_resumes_with_the_same_bits_on_other_ranks_sharded_or_not(runs, tmp_path):
    checkpoint = runs.started[0].latest
    on_two, _ = on_ranks(2, resuming, runs.sharded, checkpoint, tmp_path, forked=True)
    for each in (runs.resumed[0], on_two, tune(runs.spec, tmp_path, resume=checkpoint)):
        assert_same_training(runs.whole, each)


def test_load_export_and_a_warm_start_open_it_without_its_state(runs, tmp_path):
    checkpoints = [runs.whole.latest, without(runs.resumed[0].latest, "state*", tmp_path / "weights")]
    assert [json.loads((each / "manifest.json").read_text())["format_version"] for each in checkpoints] == [1, 2]
    for number, each in enumerate(checkpoints):
        export(load(each), tmp_path / str(number), "huggingface", dtype="fp32")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "01"}) == 1
    plain, sharded = (runs.spec | {"warm_start": str(each)} for each in checkpoints)
    (on_two,), _ = on_ranks(2, counting, [(sharded | {"shard_weights": True}, {})], tmp_path, forked=True)
    assert_same_training(tune(plain, tmp_path), on_two)
    assert on_two.read < 0.51 * sum(each.nbytes for each in runs.whole.weights.values())  # and none of the base


def test_a_shard_that_is_missing_or_is_another_checkpoints_is_named(runs, tmp_path):
    name = "shards/model-00001-of-00003.safetensors"
    copy = without(runs.resumed[0].latest, "model-00001*", tmp_path / "copy")
    with pytest.raises(CheckpointError, match=f"it has no {name}"):
        load(copy)
    shutil.copy(runs.started[0].latest / name, copy / name)
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        load(copy)


def test_a_linear_probe_of_images_is_refused_as_it_would_load_the_whole_model(tiny, tmp_path):
    spec = spec_of("supervised", tiny("dinov2"), pictures(tmp_path / "rows", 12), {"frozen": True}, shard_weights=True)
    with pytest.raises(TrainingError, match="shard_weights: a frozen model sees each image only once"):
        tune(spec, tmp_path)
