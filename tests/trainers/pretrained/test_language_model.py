"""A language model's masks, losses and exports. What is expected comes from transformers alone, or from the text."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import peft
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.files.streams import DataError
from paceline.formats.rules import RULES
from paceline_trainers import export, load
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.text.conversations import Conversation
from paceline_trainers.engine import TrainingError
from paceline_trainers.pretrained.templates import Template
from tests.harness.results import largest_difference
from tests.trainers.pretrained.tiny import (
    COLOURS,
    TEMPLATE,
    byte_tokenizer,
    chat,
    chats,
    lines,
    sentences,
    spec_of,
    tune,
    tune_each,
)
from tests.trainers.ranks import first_rank

LORA = {"lora": {"rank": 4}}


def language_model(model, train, network=None, data=None, **more):
    return spec_of("language_model", model, train, network, data, **more)


def template_of(source, adds_start=True):
    tokenizer = byte_tokenizer(adds_start)
    tokenizer.chat_template = source
    return Template(PretrainedBase(name="tiny", files={}, needed=False, chats=bool(source), rules=RULES), tokenizer, [])


@pytest.fixture(scope="module")
def template():
    return template_of(TEMPLATE)


def marked(template, row):
    """The row as text, with each stretch of trained tokens in brackets."""
    ((ids, marks),) = template.sequences(row, 10_000)
    edges = [at for at in range(1, len(ids)) if marks[at] != marks[at - 1]]
    stretches = [template.tokenizer.decode(ids[a:b]) for a, b in zip([0, *edges], [*edges, None], strict=True)]
    return "".join(f"[{text}]" if at % 2 else text for at, text in enumerate(stretches))


@settings(max_examples=40)
@given(
    st.lists(st.text(st.sampled_from("red \né<|>"), min_size=1, max_size=8).filter(str.strip), min_size=1, max_size=3)
)
def test_exactly_the_answers_and_their_end_tokens_are_trained_though_each_is_also_in_its_question(template, answers):
    turns = [each for answer in answers for each in (f"{answer} or {answer}?", answer)]
    row = Conversation("", [{"role": "system", "content": answers[0]}, *chat(*turns)])
    expected = "\n".join(f"<|user|>\n{each} or {each}?<|end|>\n<|assistant|>\n[{each}<|end|>]" for each in answers)
    assert marked(template, row) == f"<s><|system|>\n{answers[0]}<|end|>\n{expected}"
    ((ids, marks),) = template.sequences(row, 10_000)
    asked = template.prompt(Conversation("", row.messages[:3]))
    assert (ids[: len(asked)], marks[len(asked) - 1 : len(asked) + 1]) == (asked, [0, 1])


TEMPLATES = {
    "no end token": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        "user: a\nassistant:[ <think>x</think>b]\nuser: c\nassistant:[ d</s>]",
    ),
    "the header counts the turns": (
        "{{ (messages | length + 1) // 2 }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }} </s>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}",
        "2<|user|>a </s><|assistant|>[<think>x</think>b </s>]<|user|>c </s><|assistant|>[d </s>]",
    ),
    "today's date": (
        '{{ strftime_now("%Y") }}' + TEMPLATE,
        "2025<s><|user|>\na<|end|>\n<|assistant|>\n[<think>x</think>b<|end|>]\n<|user|>\nc<|end|>\n<|assistant|>\n[d<|end|>]",
    ),
}


@pytest.mark.parametrize(("source", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_other_templates_are_masked_as_they_write(source, expected):
    assert marked(template_of(source), Conversation("", chat("a", "<think>x</think>b", "c", "d"))) == expected


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ raise_exception('no') }}"])
def test_a_template_runs_in_a_sandbox_and_its_refusal_names_the_row(source):
    with pytest.raises(DataError, match="line 7: the model's chat template refuses it"):
        template_of(source).sequences(Conversation("line 7", chat("a", "b")), 100)


def test_the_start_token_is_there_once_in_training_and_in_predict(template):
    plain = template_of(None)
    for prompt in ("the door", "<s>the door"):
        assert marked(plain, Conversation("", prompt=prompt, completion=" is red")) == "<s>the door[ is red</s>]"
        assert plain.tokenizer.decode(plain.prompt(Conversation("", prompt=prompt))) == "<s>the door"
    assert marked(plain, Conversation("", completion="the door</s>")) == "<s>[the door</s>]"
    for row in (Conversation("", chat("a", "b")), Conversation("", prompt="a")):
        assert template.tokenizer.decode(template.prompt(row)) == "<s><|user|>\na<|end|>\n<|assistant|>\n"


def test_a_prompt_that_ends_within_a_token_is_trained_with_the_tokens_that_predict_gives_it():
    plain, row = template_of(None), Conversation("", prompt="the door is ", completion="red")
    ((ids, marks),) = plain.sequences(row, 100)
    assert ids[: marks.index(1)] == plain.tokenizer(row.prompt).input_ids
    assert marked(plain, row) == "<s>the door is [red</s>]"


def plain_loss(model, tokenizer, path):
    """The mean over the answers' tokens and their <|end|>, a row at a time and with no padding."""
    total = count = 0
    for row in map(json.loads, path.read_text().splitlines()):
        asked = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["messages"][1]["content"] + "<|end|>", add_special_tokens=False).input_ids
        labels = torch.tensor([[-100] * len(asked) + answer])
        total = total + model(torch.tensor([asked + answer]), labels=labels).loss * len(answer)
        count += len(answer)
    return total / count


def test_the_gradient_and_the_validation_loss_are_those_of_a_plain_loop_at_any_chunk_size_and_on_two_ranks(
    tiny, tmp_path
):
    rows = chats(tmp_path / "rows.jsonl", 11)
    sgd = {"optimizer": {"name": "SGD", "lr": 0.1}, "schedule": "constant", "clip_norm": None, "batch_size": 11}
    specs = [
        language_model(tiny("llama"), rows, data={"validation": rows}, chunk_size=size, **sgd) for size in (11, 4, 1)
    ]
    model = AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    (before := plain_loss(model, tokenizer, rows)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    after, weights = plain_loss(model, tokenizer, rows).item(), {f"model.{k}": v for k, v in model.named_parameters()}

    for found in [*tune_each(None, specs, tmp_path), *first_rank(2, tune_each, specs, tmp_path, forked=True)]:
        (epoch,) = found.epochs
        assert (epoch["train/loss"], epoch["val/loss"]) == pytest.approx((before.item(), after), rel=1e-5)
        assert epoch["val/perplexity"] == pytest.approx(math.exp(after), rel=1e-4)
        assert largest_difference(found.weights, {key: each.detach() for key, each in weights.items()}) < 1e-5


def test_it_learns_to_stop_at_an_end_token_that_also_pads_and_transformers_alone_writes_the_same(tiny, tmp_path):
    answers = {colour: f" {colour}" * (1 + at) for at, colour in enumerate(COLOURS)}
    rows = lines(tmp_path / "rows.jsonl", ({"prompt": f"{c} is", "completion": answers[c]} for c in COLOURS * 10))
    found = tune(language_model(tiny("gpt2"), rows, epochs=15, optimizer={"lr": 0.01}), tmp_path)
    prompts = [f"{colour} is" for colour in COLOURS]
    assert load(found.latest).predict(prompts, max_new_tokens=20).tolist() == list(answers.values())
    assert load(found.latest).predict(prompts, max_new_tokens=1).tolist() == [f" {colour}" for colour in COLOURS]
    assert [(each.completion, each.stopped) for each in found.figures["completions-epoch-015"].items] == [
        (each.expected, True) for each in found.figures["completions"].items
    ]
    assert found.last_progress.tokens_per_second / found.last_progress.samples_per_second == pytest.approx(5, abs=0.3)

    export(load(found.latest), tmp_path / "out", "huggingface")
    tokenizer, model = (auto.from_pretrained(tmp_path / "out") for auto in (AutoTokenizer, AutoModelForCausalLM))
    assert tokenizer.pad_token == tokenizer.eos_token
    for prompt, answer in zip(prompts, answers.values(), strict=True):
        written = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)[0]
        assert tokenizer.decode(written) == f"{prompt}{answer}</s>"


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    rows = chats(folder / "rows.jsonl", 40)
    network = {"lora": {"rank": 16, "dropout": 0.1}}
    spec = language_model(tiny("llama"), rows, network, {"test": rows}, epochs=2, chunk_size=4, optimizer={"lr": 0.01})
    return spec, tune(spec, folder)


def test_lora_merged_or_as_an_adapter_gives_our_logits_and_our_greedy_text(adapted, tiny, tmp_path):
    ours, questions = load(adapted[1].latest), [chat(text) for text, _ in sentences(5, seed=1)]
    export(ours, tmp_path / "merged", "huggingface", dtype="fp32")
    export(ours, tmp_path / "adapter", "peft")
    base = AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32)
    tokenizer, merged = (auto.from_pretrained(tmp_path / "merged") for auto in (AutoTokenizer, AutoModelForCausalLM))
    asked = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_tensors="pt") for each in questions]
    logits, untuned = ours.trainer.model(**asked[0]).logits, base(**asked[0]).logits
    assert (logits - untuned).abs().max() > 0.1
    for theirs in (merged, peft.PeftModel.from_pretrained(base, tmp_path / "adapter")):
        assert (theirs(**asked[0]).logits - logits).abs().max() < 1e-4
    written = [merged.generate(**each, max_new_tokens=8)[0, each["input_ids"].shape[1] :] for each in asked]
    assert ours.predict(questions, max_new_tokens=8).tolist() == tokenizer.batch_decode(
        written, skip_special_tokens=True
    )
    frame = pl.DataFrame({"id": range(5), "messages": questions})
    for rows in (frame, pd.DataFrame({"id": range(5), "messages": [np.array(each) for each in questions]})):
        report = ours.report(rows, "id", max_new_tokens=8)
        assert (list(report["id"]), list(report["prediction"])) == (
            [*range(5)],
            list(ours.predict(questions, max_new_tokens=8)),
        )
    assert tokenizer.convert_ids_to_tokens(merged.generation_config.eos_token_id) == ["<|end|>", "</s>"]
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    for folder, form in (
        (adapted[1].latest, "huggingface"),
        (tiny("llama"), "huggingface"),
        (tmp_path / "merged", "peft"),
    ):
        with pytest.raises(CheckpointError, match="give a new folder"):
            export(ours, folder, form)


def test_a_lora_checkpoint_holds_only_the_adapter_even_with_a_test_set(adapted):
    _, found = adapted
    adapter = sum(each.nbytes for each in found.weights.values())
    assert all(".lora_" in key for key in found.weights)
    assert sum(each.stat().st_size for each in found.latest.iterdir() if each.is_file()) < 5 * adapter
    assert AutoTokenizer.from_pretrained(found.latest / "tokenizer").chat_template == TEMPLATE
    assert "test/perplexity" in found.epochs[-1]


def test_lora_resumes_with_the_same_bits_and_gradient_checkpointing_changes_none(adapted, tmp_path):
    spec, whole = adapted
    before = tune(spec, tmp_path, stop_at=3)
    frugal = spec | {
        "trainer": spec["trainer"] | {"network": spec["trainer"]["network"] | {"gradient_checkpointing": True}}
    }
    for after in (tune(spec, tmp_path, resume=before.latest), tune(frugal, tmp_path)):
        assert (largest_difference(after.weights, whole.weights), after.epochs) == (0, whole.epochs)
    assert not any(torch.equal(each, whole.weights[key]) for key, each in before.weights.items())


def test_an_event_shows_a_row_with_its_trained_tokens_marked(adapted):
    (event,) = (text for kind, text in zip(adapted[1].kinds, adapted[1].events, strict=False) if kind == "example")
    question, _ = next(sentences(1))
    assert event.startswith("This is how the model sees rows.jsonl, line 1. 2 of its")
    assert event.endswith(f"<s><|user|>\n{question}<|end|>\n<|assistant|>\n⟦red<|end|>⟧")


def test_a_checkpoint_is_refused_without_its_base_or_with_another(adapted, tiny, tmp_path):
    copy = shutil.copytree(adapted[1].latest, tmp_path / "copy", ignore=shutil.ignore_patterns("base"))
    with pytest.raises(CheckpointError, match=r"needs the weights of llama\. Run `paceline download`"):
        load(copy)
    with pytest.raises(CheckpointError, match="is not the file of llama that this checkpoint was trained on"):
        load(copy, base=tiny("gpt2"))
    tar = shutil.make_archive(tmp_path / "checkpoint", "tar", tmp_path, "copy")
    assert load(tar, base=tiny("llama")).predict(["red"], max_new_tokens=3) == load(adapted[1].latest).predict(
        ["red"], max_new_tokens=3
    )


def test_rows_that_lose_their_whole_answer_are_left_out_and_counted(tiny, tmp_path):
    def run(*lengths):
        rows = lines(
            tmp_path / "rows.jsonl", ({"prompt": "red" + " red" * (n - 1), "completion": " is red"} for n in lengths)
        )
        return tune(language_model(tiny("gpt2"), rows, LORA, {"max_tokens": 8, "validation_fraction": 0}), tmp_path)

    story = "\n".join(run(2, 8, 5, 6, 20).events)
    assert "Left out 2 of the 5 rows of data.train, as cutting at data.max_tokens, which is 8, removes all" in story
    assert "answer. The first is rows.jsonl, line 2.\nCut 1 of the 5 rows" in story
    assert "Read 3 training" in story
    with pytest.raises(TrainingError, match=r"data\.max_tokens, which is 8, removes the whole answer of all 2"):
        run(8, 9)


@pytest.mark.parametrize(
    ("model", "network", "data", "message"),
    [
        ("gpt2", {}, {}, "line 1 has messages, and gpt2 has no chat template. Choose an instruction-tuned model"),
        ("bert", {}, {}, "bert is a bert model, and not a causal language model"),
        ("llama", {"lora": {"modules": ["q_proj", "vproj"]}}, {}, 'no layer "vproj"; did you mean "v_proj"'),
        ("llama", {}, {"max_tokens": 129}, "data.max_tokens: is 129, and llama takes up to 128 tokens"),
    ],
)
def test_what_cannot_work_is_refused_with_its_remedy(model, network, data, message, tiny, tmp_path):
    with pytest.raises(TrainingError, match=message) as caught:
        tune(language_model(tiny(model), chats(tmp_path / "rows.jsonl", 3), network, data), tmp_path)
    assert caught.value.kind == "data"
