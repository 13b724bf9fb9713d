"""Whatever a trained row holds reaches the model, or the job is refused. What is expected is written out as text."""

import functools
import itertools
import json
import re
import shutil

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from paceline.formats.files.local import LocalSpec
from paceline.formats.files.streams import DataError
from paceline.formats.rules import RULES
from paceline.spec import DataSpec, SpecError, parse_job
from paceline_trainers import export, load, pretrained_files
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.text.conversations import Conversation, conversations
from paceline_trainers.engine import TrainingError
from paceline_trainers.pretrained.templates import Template
from tests.harness.results import largest_difference
from tests.trainers.pretrained.chat_templates import (
    DEEPSEEK,
    FAMILIES,
    GEMMA_3,
    LLAMA_3,
    MISTRAL,
    PHI,
    QWEN_2_5,
    QWEN_3_5,
)
from tests.trainers.pretrained.test_rows import read, saved
from tests.trainers.pretrained.tiny import build, byte_tokenizer, chat, lines, spec_of, tune

SCHEMA = {"name": "stock", "description": "Counts.", "parameters": {"properties": {"item": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
LISTED = f"<|system|>tools={json.dumps(TOOLS)}<|end|>"
ASKED = {"role": "user", "content": "Q"}


def said(content, role="assistant", **more):
    return {"role": role, "content": content, **more}


def calling(arguments, content=None, name="stock"):
    return said(
        content, tool_calls=[{"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}]
    )


USING_A_TOOL = [ASKED, calling({"item": "rope"}), said("7", "tool", tool_call_id="c1"), said("A"), *chat("Q2", "A2")]


@functools.cache
def template_of(source):
    tokenizer = byte_tokenizer(adds_start=False)
    tokenizer.chat_template = source
    return Template(PretrainedBase(name="tiny", files={}, needed=False, chats=True, rules=RULES), tokenizer, [])


def row_of(record, to_train=True, **section):
    record = {"messages": record} if isinstance(record, list) else record
    return next(conversations([("line 1", record)], DataSpec(**section), to_train))


def seen(source, record, max_tokens=10_000, **section):
    """Each of the row's sequences as text, with the trained tokens between ⟦ and ⟧."""
    template, shown = template_of(source), []
    for ids, marks in template.sequences(row_of(record, **section), max_tokens):
        groups = itertools.groupby(zip(ids, marks, strict=True), key=lambda pair: pair[1])
        stretches = ((mark, template.tokenizer.decode([each for each, _ in pairs])) for mark, pairs in groups)
        shown.append("".join(f"⟦{text}⟧" if mark else text for mark, text in stretches))
    return shown


def prompted(source, record):
    return template_of(source).tokenizer.decode(template_of(source).prompt(row_of(record, to_train=False)))


WORDS = st.lists(
    st.text(st.sampled_from('red 09\n"é<>'), min_size=1, max_size=6).filter(str.strip), min_size=7, max_size=7
)


@pytest.mark.parametrize("source", FAMILIES.values(), ids=FAMILIES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(WORDS, st.sampled_from([None, "system", "developer"]), st.integers(1, 3))
def test_each_answer_of_an_ordinary_chat_is_trained_once_with_all_that_came_before_it(source, words, role, count):
    texts = [f"{at}{word}." for at, word in enumerate(words)]
    messages = [*([said(texts[-1], role)] if role else []), *chat(*texts[: 2 * count])]
    found = [
        (each[: answer.start()], answer[1])
        for each in seen(source, messages)
        for answer in re.finditer("⟦([^⟧]*)⟧", each)
    ]
    assert len(found) == count
    for turn, (before, answer) in enumerate(found):
        assert re.sub(r"^</think>|(<\|end\|>|</s>)$", "", answer) == texts[2 * turn + 1]
        assert answer.endswith(("<|end|>", "</s>"))
        assert all(each in before for each in [*texts[: 2 * turn + 1], *texts[-1:] * bool(role)])


CALL = '<call>stock{"item": "rope"}</call><|end|>'
RENDERED = {
    "tools, a call and its result": (
        QWEN_2_5,
        {"messages": USING_A_TOOL[:4], "tools": TOOLS},
        [f"{LISTED}<|user|>Q<|end|><|assistant|>⟦{CALL}⟧<|user|><result>7</result><|end|><|assistant|>⟦A<|end|>⟧"],
    ),
    "a call that a later turn follows": (
        QWEN_3_5,
        USING_A_TOOL,
        [
            "<|user|>Q<|end|><|assistant|>⟦<tool stock item=rope><|end|>⟧<|user|>7<|end|><|assistant|>⟦A<|end|>⟧"
            "<|user|>Q2<|end|><|assistant|><think>⟦</think>A2<|end|>⟧"
        ],
    ),
    "arguments in a string": (
        QWEN_2_5,
        [ASKED, calling('{"item":"rope"}')],
        [f"<|user|>Q<|end|><|assistant|>⟦{CALL}⟧"],
    ),
    "a template that needs the string": (
        DEEPSEEK,
        [ASKED, calling('{"item":"rope"}'), said("7", "tool"), calling({"item": "é"})],
        [
            '<|user|>Q<|assistant|>⟦function stock{"item":"rope"}</s>⟧'
            '<|tool|>7<|assistant|>⟦function stock{"item": "é"}</s>⟧'
        ],
    ),
    "reasoning in a field of its own": (
        QWEN_3_5,
        [ASKED, said("A", thinking="R")],
        ["<|user|>Q<|end|><|assistant|><think>⟦R</think>A<|end|>⟧"],
    ),
    "reasoning, and a question that has no answer": (
        QWEN_3_5,
        chat("Q", "<think>R</think>A", "Q2"),
        ["<|user|>Q<|end|><|assistant|><think>⟦R</think>A<|end|>⟧"],
    ),
    "a turn with no weight, which may lose its reasoning": (
        QWEN_3_5,
        [ASKED, said("<think>R</think>no", weight=0), ASKED, said("A", weight=1)],
        ["<|user|>Q<|end|><|assistant|>no<|end|><|user|>Q<|end|><|assistant|><think>⟦</think>A<|end|>⟧"],
    ),
    "a developer, where there is only a system": (
        PHI,
        [said("S", "developer"), *chat("Q", "A")],
        ["<|system|>S<|end|><|user|>Q<|end|><|assistant|>⟦A<|end|>⟧"],
    ),
    "a developer, where there is one": (
        LLAMA_3,
        [said("S", "developer"), *chat("Q", "A")],
        ["<|developer|>S<|end|><|user|>Q<|end|><|assistant|>⟦A<|end|>⟧"],
    ),
    "a system prompt that only prompts have": (
        MISTRAL,
        [said("S", "system"), *chat("Q", "A", "Q2", "A2")],
        ["[Q]S / Q[/Q]⟦A</s>⟧", "[Q]Q[/Q]A</s>[Q]S / Q2[/Q]⟦A2</s>⟧"],
    ),
    "ids of nine characters": (
        MISTRAL,
        USING_A_TOOL[:4],
        [
            '[Q]Q[/Q]⟦[CALL call00001]{"name": "stock", "arguments": {"item": "rope"}}</s>⟧'
            "[RESULT call00001]7[/RESULT]⟦A</s>⟧"
        ],
    ),
    "a template that acts on the system prompt": (
        PHI.replace("m.content", "m.content.replace('/brief', '').rstrip()"),
        [said("S /brief", "system"), *chat("Q", "A")],
        ["<|system|>S<|end|><|user|>Q<|end|><|assistant|>⟦A<|end|>⟧"],
    ),
    "another token that closes earlier answers": (
        PHI.replace("<|end|>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}"),
        chat("Q", "A", "Q2", "A2"),
        ["<|user|>Q<|end|><|assistant|>⟦A<|end|>⟧<|user|>Q2<|end|><|assistant|>⟦A2</s>⟧"],
    ),
    "documents and variables": (
        "{{ mood }}{% for each in documents or [] %}{{ each.text }}{% endfor %}" + PHI,
        {"messages": chat("Q", "A"), "documents": [{"text": "D"}], "chat_template_kwargs": {"mood": "M"}},
        ["MD<|user|>Q<|end|><|assistant|>⟦A<|end|>⟧"],
    ),
}


@pytest.mark.parametrize(("source", "record", "expected"), RENDERED.values(), ids=RENDERED)
def test_what_a_template_can_write_is_trained(source, record, expected):
    assert seen(source, record) == expected


DROPPED = {
    "the tool call in message 2": (PHI, USING_A_TOOL),
    "the text of message 3, whose role is tool": (PHI, [*chat("Q", "A"), said("7", "tool"), said("A2")]),
    'the row\'s "tools"': (GEMMA_3, {"messages": chat("Q", "A"), "tools": TOOLS}),
    'the row\'s "documents"': (PHI, {"messages": chat("Q", "A"), "documents": [{"text": "D"}]}),
    "the parameters of the tool stock": (
        "{% for each in tools %}{{ each.function.name }}{{ each.function.description }}{% endfor %}" + PHI,
        {"messages": chat("Q", "A"), "tools": TOOLS},
    ),
    "the arguments of the tool call": (QWEN_2_5.replace("c.function.arguments", "0"), [ASKED, calling({"count": 3})]),
    "the text of message 2, whose role is assistant": (LLAMA_3, [ASKED, calling({}, "Let me look.")]),
    "the text of message 1, whose role is user": (PHI.replace("m.content", "m.content[:40]"), chat("Q" * 50, "A")),
    "the text of message 3, whose role is system": (MISTRAL, [*chat("Q", "A"), said("S", "system"), *chat("Q", "A")]),
    "the reasoning of message 2, so": (DEEPSEEK, chat("Q", "<think>R</think>A")),
    "the reasoning of message 2,": (QWEN_2_5, [ASKED, said("A", reasoning_content="R")]),
    "the reasoning of message 2.*`weight: 0`": (QWEN_3_5, chat("Q", "<think>R</think>A", "Q2", "A2")),
    'the "name" of message 1': (PHI, [said("Q", "user", name="Ada"), said("A")]),
}


@pytest.mark.parametrize(("what", "case"), DROPPED.items(), ids=DROPPED)
def test_what_a_template_drops_is_refused(what, case):
    with pytest.raises(DataError, match=f"^line 1: the model's chat template leaves out {what}") as caught:
        seen(*case)
    assert "trainer.network.chat_template" in str(caught.value)


def test_a_tools_result_is_not_trained_as_part_of_the_answer_that_called_it():
    source = (
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>{% for c in m.tool_calls or [] %}"
        "{{ c.function | tojson }}{{ messages[2].content if messages[2:] }}{% endfor %}{{ m.content }}<|end|>"
        "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    with pytest.raises(DataError, match="does not show where message 2 is"):
        seen(source, [ASKED, calling({"item": "rope"}, "Let me look."), said("7", "tool"), said("A")])


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SYSTEM_CHAT = [said("S", "system"), *chat("Q", "A")]
FORMS = {
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "A"}, chat("Q\nI", "A")),
    "Alpaca with no input, a system prompt and a history": (
        {"instruction": "Q2", "input": "", "output": 42, "system": "S", "history": [["Q", "A"]]},
        [*SYSTEM_CHAT, *chat("Q2", "42")],
    ),
    "Dolly": ({"instruction": "Q", "context": "I", "response": "A", "category": "x"}, chat("Q\nI", "A")),
    "an input and an output": ({"input": "Q", "output": "A"}, chat("Q", "A")),
    "ShareGPT": ({"conversations": shared(("system", "S"), ("human", "Q"), ("gpt", "A"))}, SYSTEM_CHAT),
    "ShareGPT with tools": (
        {
            "conversations": shared(
                ("human", "Q"),
                ("function_call", '{"name": "stock", "arguments": {"item": "rope"}}'),
                ("observation", "7"),
                ("gpt", "A"),
            ),
            "tools": json.dumps([SCHEMA]),
        },
        {"messages": USING_A_TOOL[:4], "tools": TOOLS},
    ),
    "OpenAI's functions": (
        {
            "messages": [
                ASKED,
                {"role": "assistant", "function_call": {"name": "stock", "arguments": '{"item": "rope"}'}},
                said(7, "function", name="stock"),
                said("A"),
            ],
            "functions": [SCHEMA],
        },
        {"messages": USING_A_TOOL[:4], "tools": TOOLS},
    ),
    "arguments that were encoded twice": ([ASKED, calling(json.dumps('{"item": "rope"}'))], USING_A_TOOL[:2]),
    "JSON that was once Parquet": (
        {"messages": [ASKED, calling({"item": "rope", "order": None})], "tools": TOOLS},
        {"messages": USING_A_TOOL[:2], "tools": TOOLS},
    ),
    "parts": (
        [said([{"type": "text", "value": "Q"}], "user"), said([{"type": "text", "content": "A"}, {"text": "B"}])],
        chat("Q", "AB"),
    ),
    "a column for the system prompt": ({"system": "S", "messages": chat("Q", "A")}, SYSTEM_CHAT),
    "that column beside a prompt": ({"system": "S", "prompt": "Q", "completion": "A"}, SYSTEM_CHAT),
    "columns that repeat the chat": (
        {"system": "S", "prompt": "Q", "messages": SYSTEM_CHAT, "label": True},
        SYSTEM_CHAT,
    ),
    "a masked turn, and one with no answer": (
        [ASKED, said("no", masked=True), ASKED, said(None), ASKED, said("A")],
        {"prompt": chat("Q", "no", "Q", "", "Q"), "completion": [said("A")]},
    ),
}


@pytest.mark.parametrize(("record", "same"), FORMS.values(), ids=FORMS)
def test_other_forms_give_the_tokens_of_the_same_chat_in_training_and_in_predict(record, same):
    assert seen(QWEN_2_5, record) == seen(QWEN_2_5, same)
    last_prompt = seen(QWEN_2_5, same)[0].rpartition("⟦")[0]
    assert prompted(QWEN_2_5, record) == re.sub("[⟦⟧]", "", last_prompt)


def test_predict_refuses_a_prompt_that_the_template_would_drop_some_of():
    with pytest.raises(DataError, match='leaves out the row\'s "tools"'):
        prompted(PHI, {"messages": [ASKED], "tools": TOOLS})


PAIR = {"prompt": "Q", "completion": "A"}
REFUSED = [
    (PAIR | {"label": False}, 'its "label" is false, so this is preference data.*"Preference data" in docs/pretrained'),
    ({"messages": chat("Q", "A"), "kto_tag": "False"}, "preference data"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference data"),
    (
        {"conversations": shared(("human", "Q")), "chosen": {"value": "A"}, "rejected": {"value": "B"}},
        "preference data",
    ),
    ({"messages": chat("<image>Q", "A"), "images": ["a.png"]}, 'it has "images", and a language model reads only text'),
    ([said([{"type": "image_url", "image_url": {"url": "a"}}], "user"), said("A")], 'a part of the type "image_url"'),
    (PAIR | {"context": "C"}, 'its "context" would never reach the model.*data.ignore'),
    ({"text": "A", "system": "S"}, 'its "system" would never reach the model'),
    ([ASKED, said("A", weight=0.5)], 'the "weight" of message 2 must be 0 or 1'),
    ([ASKED, calling("{item")], "message 2: the arguments of its call of stock are not valid JSON"),
    ({"messages": chat("Q", "A"), "chat_template_kwargs": {"tokenize": True}}, "not for tokenize"),
]


@pytest.mark.parametrize(("record", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_row_that_cannot_be_trained_as_it_is_meant_is_refused(record, message):
    with pytest.raises(DataError, match=f"^line 1.*{message}"):
        seen(QWEN_2_5, record)


def test_naming_two_of_alpacas_columns_does_not_drop_the_third_unless_the_spec_says_so():
    record, names = {"instruction": "Q", "input": "A", "output": "A"}, {"text": "instruction", "target": "output"}
    with pytest.raises(DataError, match=r'its "input" would never reach the model\. Leave out data\.text'):
        seen(None, record, **names)
    assert seen(None, record, ignore="input", **names) == ["Q⟦A</s>⟧"]
    assert seen(None, {"text": "QA", "label": 0}) == ["Q⟦A</s>⟧"]


def test_the_nulls_with_which_parquet_pads_are_removed_and_those_of_json_stay():
    rows = [[ASKED, calling({"item": "rope"})], [ASKED, calling({"order": 7}, name="track")]]
    frame = pl.read_json(json.dumps([{"messages": each} for each in rows]).encode())
    assert frame["messages"][0][1]["tool_calls"][0]["function"]["arguments"] == {"item": "rope", "order": None}
    padded = read({"a.parquet": saved(frame.write_parquet)})
    assert [row.messages[1]["tool_calls"] for row in padded] == [each[1]["tool_calls"] for each in rows]
    assert '{"item": null}' in seen(QWEN_2_5, {"messages": [ASKED, calling({"item": None})], "tools": TOOLS})[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('One, "two.\r\nThree; four\r\n\r\n', ['One, "two.', "Three; four"]),
        ("\ufeffOne\n  two\n\n \nThree", ["One\n  two", "Three"]),
        ("text\nOne\n", ["One"]),
    ],
    ids=["lines", "paragraphs", "a table"],
)
def test_a_txt_file_is_text(text, expected):
    assert [row.completion for row in read({"a.txt": text.encode()})] == expected


@pytest.mark.parametrize("adds_start", [False, True])
def test_long_text_goes_on_in_further_sequences_which_train_each_token_once(adds_start):
    tokenizer, text = byte_tokenizer(adds_start), "the old door was painted red again today. " * 3
    template = Template(PretrainedBase(name="tiny", files={}, needed=False, rules=RULES), tokenizer, [])
    found = template.sequences(Conversation("", completion=text), 8)
    trained = [each for ids, marks in found for each, mark in zip(ids, marks, strict=True) if mark]
    assert trained == tokenizer(text + "</s>").input_ids[1:]
    assert max(len(ids) for ids, _ in found) == 8
    assert all((ids[0] == tokenizer.bos_token_id) == adds_start for ids, _ in found)


def job(model, rows, network=None, data=None, **more):
    return spec_of("language_model", model, rows, network, {"validation_fraction": 0} | (data or {}), **more)


def example(found):
    return next(each for each in found.events if each.startswith("This is how")).partition(":\n")[2]


def test_rows_with_no_answer_are_left_out_and_counted(tiny, tmp_path):
    rows = [PAIR, PAIR | {"completion": None}, {"prompt": "Q"}, {"messages": [ASKED]}, {"instruction": "Q", "id": 7}]
    story = "\n".join(tune(job(tiny("llama"), lines(tmp_path / "rows.jsonl", rows)), tmp_path).events)
    assert "Left out 4 of the 5 rows of data.train, as their answer is empty or missing" in story
    assert "does not see these columns of data.train: id." in story
    with pytest.raises(TrainingError, match=r"no row with an answer.*also have reply.*data\.target"):
        tune(job(tiny("llama"), lines(tmp_path / "rows.jsonl", [{"prompt": "Q", "reply": "A"}])), tmp_path)


def test_long_rows_train_whole_if_the_model_takes_them_and_losing_over_a_tenth_is_refused(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2200}))

    def run(*lengths, **data):
        rows = lines(tmp_path / "rows.jsonl", ({"prompt": " red" * each, "completion": " is"} for each in lengths))
        return "\n".join(tune(job(model, rows, data=data), tmp_path).events)

    assert re.search(r"Read 2 training.* 2,103 at most", run(2100, 5))
    assert "Left out 1 of the 10 rows" in run(2300, *[5] * 9)
    with pytest.raises(TrainingError, match=r"1 of the 9 rows of data\.train have more than 2,200.*data\.max_tokens"):
        run(2300, *[5] * 8)
    assert "Left out 1 of the 2 rows" in run(2300, 5, max_tokens=100)


def test_equal_rows_and_the_sequences_of_one_row_stay_on_one_side(tiny, tmp_path):
    rows = [{"system": "S", "messages": chat(f"Q{at}", "A", "Q", "A")} for at in range(12) for _ in range(3)]
    spec = job(
        tiny("llama"), lines(tmp_path / "rows.jsonl", rows), {"chat_template": MISTRAL}, {"validation_fraction": 0.3}
    )
    found = tune(spec | {"batch_size": 100}, tmp_path)
    data = load(found.latest).data
    assert (data.train_rows + data.validation_rows, data.validation_rows % 6) == (72, 0)
    assert data.validation_rows
    assert example(found).count("And as a further sequence") == 1


def test_a_template_in_a_file_travels_with_the_checkpoint_and_the_export(tiny, tmp_path):
    (file := tmp_path / "mine.jinja").write_text(source := f" >{QWEN_2_5}")
    rows = lines(tmp_path / "rows.jsonl", [{"messages": USING_A_TOOL[:2]}])
    found = tune(job(tiny("llama"), rows, {"chat_template": str(file), "lora": True}), tmp_path)
    file.unlink()
    assert example(found) == f" ><|user|>Q<|end|><|assistant|>⟦{CALL}⟧"
    export(model := load(found.latest), tmp_path / "out", "huggingface")
    assert model.trainer.tokenizer.decode(model.trainer.template.prompt(row_of([ASKED], False))).startswith(
        " ><|user|>Q"
    )
    for folder in (found.latest / "tokenizer", tmp_path / "out"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == source


def test_only_the_client_reads_a_templates_file(tmp_path):
    (file := tmp_path / "mine.jinja").write_text(PHI)
    spec = {"trainer": {"kind": "language_model", "network": {"pretrained": "a/b"}}, "data": "d"}
    spec["trainer"]["network"]["chat_template"] = str(file)
    with pytest.raises(SpecError, match="chat_template: must be a Jinja template"):
        parse_job(spec)
    spec["trainer"]["network"]["chat_template"] = "mine.jinja"
    (tmp_path / "job.json").write_text(json.dumps(spec))
    assert LocalSpec(tmp_path / "job.json").validated().trainer.network.chat_template == PHI


@pytest.fixture(scope="module")
def with_named_templates(tmp_path_factory):
    folder = build("llama", tmp_path_factory.mktemp("named") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": PHI, "tool_use": "{{ tools[0].function | tojson }}" + PHI}
    tokenizer.save_pretrained(folder)
    return folder


BRIEF_TOOL = {"name": "f", "description": "d"}


def test_a_row_with_tools_gets_the_template_named_tool_use(with_named_templates, tmp_path):
    rows = lines(tmp_path / "rows.jsonl", [{"messages": chat("Q", "A"), "tools": [BRIEF_TOOL]}])
    found = tune(job(with_named_templates, rows), tmp_path)
    assert example(found) == f"{json.dumps(BRIEF_TOOL)}<|user|>Q<|end|><|assistant|>⟦A<|end|>⟧"
    export(load(found.latest), tmp_path / "out", "huggingface")
    assert set(AutoTokenizer.from_pretrained(tmp_path / "out").chat_template) == {"default", "tool_use"}


def test_a_job_that_began_under_older_rules_goes_on_with_the_tokens_that_it_had(tiny, tmp_path, monkeypatch):
    """It read neither `system` nor `weight` nor `label`, and so trained as this plain chat does."""
    plain = [{"messages": chat("Q", "no", f"Q{at}", "A")} for at in range(4)]
    rich = [
        {"system": "S", "label": False, "messages": [ASKED, said("no", weight=0), *each["messages"][2:]]}
        for each in plain
    ]
    spec = job(tiny("llama"), lines(tmp_path / "rich.jsonl", rich), batch_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(pretrained_files, "RULES", 2)
        paused = tune(spec, tmp_path, stop_at=1)
    manifest = json.loads((file := paused.latest / "manifest.json").read_text())
    del manifest["data"]["base"]["rules"]
    file.write_text(json.dumps(manifest))
    expected = tune(job(tiny("llama"), lines(tmp_path / "plain.jsonl", plain), batch_size=2), tmp_path)
    assert largest_difference(tune(spec, tmp_path, resume=paused.latest).weights, expected.weights) == 0
