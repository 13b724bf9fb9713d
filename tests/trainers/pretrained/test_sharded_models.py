"""Pretrained models with `shard_weights`. With TEST_SHARDED set, every case runs, also on two, three and four ranks."""

import itertools
import os

import pytest

from tests.trainers.pretrained.tiny import chats, lines, pictures, sentences, spec_of, texts, tune
from tests.trainers.sharding import assert_all_same, sharded_runs

IN_FULL = bool(os.environ.get("TEST_SHARDED"))
CASES = [*itertools.product(["llama", "gpt2", "bert"], ["full", "lora"], ["fp32", "bf16"]), ("dinov2", "full", "fp32")]
SOME = [("llama", "full", "bf16"), ("llama", "lora", "bf16"), ("gpt2", "lora", "fp32"), ("bert", "full", "fp32")]
CASES = CASES if IN_FULL else SOME


def pairs(path, count):
    return lines(path, ({"prompt": text, "completion": f" {colour}"} for text, colour in sentences(count)))


def spec_for(kind, tuning, precision, model, rows):
    """An epoch has three steps, of five, five and one chunks."""
    network = {"gradient_checkpointing": precision == "bf16"}
    network |= {"lora": {"rank": 3, "dropout": 0.1}} if tuning == "lora" else {}
    family = "language_model" if kind in ("llama", "gpt2") else "supervised"
    more = {"precision": precision, "batch_size": 10, "chunk_size": 2, "clip_norm": 0.1, "optimizer": {"lr": 0.01}}
    return spec_of(family, model, rows[0], network, {"validation": rows[1]}, **more)


def how(group, spec, folder, resume, stop_at):
    return tune(spec, folder, group, resume, stop_at)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runs(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    makers = {"llama": (chats, ".jsonl"), "gpt2": (pairs, ".jsonl"), "bert": (texts, ".csv"), "dinov2": (pictures, "")}
    rows = {kind: [make(folder / f"{kind}{n}{end}", n) for n in (21, 3)] for kind, (make, end) in makers.items()}
    specs = {case: spec_for(*case, tiny(case[0]), rows[case[0]]) for case in CASES}
    if request.param == "cuda":
        return sharded_runs(how, specs, folder, sizes=(), moves=(2, 3), device="cuda")
    return sharded_runs(how, specs, folder, sizes=(2, 3, 4) if IN_FULL else (), forked=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_sharded_model_has_the_bits_and_the_completions_of_an_unsharded_one(runs, case):
    whole, sharded = runs[case]
    assert_all_same(whole, sharded)
    for run in sharded.values():
        assert run.figures == whole.figures
    if case[:2] == ("llama", "full"):
        vocabulary = len(whole.weights["model.model.embed_tokens.weight"])
        assert vocabulary % 3 or vocabulary % 4
