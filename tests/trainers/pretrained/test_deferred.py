"""A model whose weights are read only when they are needed is the model that `from_pretrained` gives."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from paceline.formats.checkpoint import CheckpointError
from paceline_cli.commands.model import export as export_command
from paceline_trainers import export, load
from paceline_trainers.engine import tensor_files
from paceline_trainers.engine.deferred import Deferred, deferring, materialize, read_rows
from paceline_trainers.families.family import family_of
from paceline_trainers.pretrained import saving
from tests.trainers.pretrained.test_architectures import job, saved
from tests.trainers.pretrained.tiny import chats, lines, pictures, sentences, spec_of, texts, tune


@pytest.fixture
def reads():
    """The bytes of each tensor, or part of one, that is read from a file or written to one."""
    with mock.patch.object(tensor_files, "_bytes_of", wraps=tensor_files._bytes_of) as spy:
        yield lambda: [call.args[0].nbytes for call in spy.call_args_list]


def built_twice(spec, folder):
    """As the job built it, and then with deferred weights and the same seed."""
    found, real = [], family_of

    def spying(job):
        def build(options, data):
            seed = torch.get_rng_state()
            found.append(real(job).build(options, data).parts["model"].module)
            torch.set_rng_state(seed)
            with deferring():
                found.append(real(job).build(options, data).parts["model"].module)
            raise StopIteration

        return mock.Mock(wraps=real(job), build=build)

    with mock.patch("paceline_trainers.jobs.family_of", spying), pytest.raises((StopIteration, RuntimeError)):
        tune(spec, folder)
    return found


@pytest.mark.parametrize(
    ("kind", "lora", "precision"),
    [
        ("llama", None, "fp32"),
        ("llama", True, "bf16"),
        ("gpt2", {"modules": ["lm_head", "c_attn"]}, "fp32"),
        ("mixtral", True, "fp32"),
        ("mamba", None, "fp32"),
        ("bert", True, "bf16"),
        ("resnet", None, "fp32"),
    ],
)
def test_ties_buffers_heads_and_adapters_are_as_without(kind, lora, precision, tiny, tmp_path, reads):
    model = saved(kind, tmp_path / kind) if kind in ("mixtral", "mamba") else tiny(kind)
    if kind in ("bert", "resnet"):
        rows = texts(tmp_path / "rows.csv", 20) if kind == "bert" else pictures(tmp_path / "rows", 12)
        spec = spec_of("supervised", model, rows, {"lora": lora}, precision=precision)
    else:
        rows = lines(tmp_path / "rows.jsonl", ({"text": text} for text, _ in sentences(8)))
        spec = job(model, tmp_path, lora, rows, precision=precision)
    plain, deferred = built_twice(spec, tmp_path)
    assert sum(reads()) < sum(each.nbytes for each in plain.parameters()) / 10
    materialize(deferred.parameters())
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):  # tied ones come once
        torch.testing.assert_close(dict(tensors(deferred)), dict(tensors(plain)), rtol=0, atol=0)
    assert [each.requires_grad for each in deferred.parameters()] == [each.requires_grad for each in plain.parameters()]
    given = torch.rand(2, 3, 16, 16) if kind == "resnet" else torch.arange(5, 17)[None]
    with torch.autocast("cpu", enabled=precision == "bf16"):
        assert torch.equal(*(each.eval()(given).logits for each in (plain, deferred)))


def test_only_the_rows_that_are_asked_for_are_read(tmp_path, reads):
    whole = torch.randn(11, 3).bfloat16()
    safetensors.torch.save_file({"before": torch.ones(5), "weight": whole}, tmp_path / "file")
    cast = tensor_files.read_tensors(tmp_path / "file")["weight"].float()

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.slices(13).map(lambda each: slice(each.start, each.stop)))
    def check(rows):
        assert torch.equal(read_rows(cast[rows]), whole[rows].float())
        assert reads()[-1] == whole[rows].nbytes

    check()


def test_a_change_that_could_be_lost_is_refused():
    weight = Deferred.of(torch.ones(4, 2))
    with pytest.raises(NotImplementedError):
        weight[1:].zero_()
    with pytest.raises(NotImplementedError):
        weight.normal_()
    weight.data += torch.ones(2)
    weight.data = weight.data * 3
    assert read_rows(weight).unique().tolist() == [6]


def types_in(folder):
    return {each.dtype for path in folder.glob("*.safetensors") for each in safetensors.torch.load_file(path).values()}


@pytest.mark.parametrize("lora", [None, True])
def test_an_export_is_in_shards_of_the_bases_type_and_is_read_tensor_by_tensor(lora, tiny, tmp_path, reads):
    spec = spec_of("language_model", tiny("llama"), chats(tmp_path / "rows.jsonl", 20), {"lora": lora})
    checkpoint = tune(spec, tmp_path).latest
    trained, before = load(checkpoint).trainer.model, len(reads())
    written, write = [], saving.write_tensors

    def writing(path, tensors):
        written.append(sum(reads()[before:]))
        write(path, tensors)

    with mock.patch.multiple(saving, MAX_FILE_BYTES=20_000, write_tensors=writing):
        export_command(checkpoint, tmp_path / "out", "huggingface")
    assert (written[0], len(written) > 2) == (0, True)
    assert types_in(tmp_path / "out") == {torch.bfloat16}
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    for key, each in theirs.state_dict().items():
        assert torch.equal(each, trained.get_submodule(key.removesuffix(".weight")).weight.bfloat16())

    export(load(checkpoint), tmp_path / "out", "huggingface", dtype="float32")
    assert [each.name for each in (tmp_path / "out").glob("model*")] == ["model.safetensors"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float32
    if lora:
        for name, dtype in ((None, torch.float32), ("BF16", torch.bfloat16)):
            export_command(checkpoint, tmp_path / "adapter", "peft", name)
            assert types_in(tmp_path / "adapter") == {dtype}


def test_an_export_has_the_files_that_transformers_would_write(tmp_path):
    model = load(tune(job(saved("mixtral", tmp_path / "base"), tmp_path, None), tmp_path).latest)
    export(model, ours := tmp_path / "ours", "huggingface", dtype="fp16")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    plain.load_state_dict(model.trainer.model.state_dict())
    plain.half().save_pretrained(theirs := tmp_path / "theirs")
    torch.testing.assert_close(*(safetensors.torch.load_file(each / "model.safetensors") for each in (ours, theirs)))
    assert json.loads((ours / "config.json").read_text()) == json.loads((theirs / "config.json").read_text())
    assert transformers.GenerationConfig.from_pretrained(ours).do_sample is False

    model.trainer.model.lm_head.weight.data[0, 0] = 1e6
    for form, dtype, fault in (
        ("huggingface", "fp16", "too large for fp16"),
        ("huggingface", "int4", 'no dtype "int4"'),
        ("onnx", "bf16", "always in fp32"),
    ):
        with pytest.raises(CheckpointError, match=fault):
            export(model, tmp_path / "refused", form, dtype=dtype)
    assert not list((tmp_path / "refused").glob("model*"))


def test_the_library_and_we_read_each_others_files(tmp_path):
    shapes, types = ([], [0, 3], [5], [2, 3]), ("bool", "uint8", "uint16", "int64", "bfloat16", "float64", "complex64")
    tensors = {f"{name}{each}": (torch.rand(each) * 9).to(getattr(torch, name)) for name in types for each in shapes}
    safetensors.torch.save_file(tensors, tmp_path / "theirs")
    tensor_files.write_tensors(tmp_path / "ours", tensor_files.read_tensors(tmp_path / "theirs"))
    found = safetensors.torch.load_file(tmp_path / "ours")
    described = [
        {key: (each.dtype, each.shape, each.tolist()) for key, each in one.items()} for one in (found, tensors)
    ]
    assert described[0] == described[1]
