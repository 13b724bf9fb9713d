"""A language model's files as users save them, and the specs of pretrained models. None of this needs transformers."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.formats.files.local import LocalSpec, local_files
from paceline.formats.files.streams import DataError
from paceline.formats.prompts import known_columns
from paceline.spec import DataSpec, SpecError, parse_job
from paceline_trainers.data.cache import Location
from paceline_trainers.data.text.conversations import conversations
from paceline_trainers.data.text.records import read_records
from tests.trainers.jobs import written, zipped

PAIRS = [('Größe, "x";\n\n  y:', " 007 "), ("=1+1", "NA"), ("third", "line\n,\nend")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def read(files, **section):
    with tempfile.TemporaryDirectory() as folder:
        location, data = (
            Location("data", Path(folder), local_files([Path(written(files, folder))])),
            DataSpec(**section),
        )
        return list(conversations(read_records(location, data, known_columns(data)), data))


def table(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


FORMS = {
    "JSON Lines from Windows": {"a.jsonl": ("\ufeff" + LINES.replace("\n", "\r\n\r\n")).encode()},
    "UTF-16, under another name": {"a.txt": LINES.encode("utf-16")},
    "an array": {"a.json": json.dumps(ROWS, indent=2)},
    "gzip": {"a.jsonl.gz": gzip.compress(LINES.encode())},
    "parts in a zip": {
        "a.zip": zipped({f"d/{at}.jsonl": json.dumps(row) for at, row in enumerate(ROWS)} | {"d/README": ""})
    },
    "CSV": {"a.csv": table([("Prompt", "Completion"), *PAIRS, ("", "")], lineterminator="\n")},
    "semicolons, a title, cp1252": {
        "a.csv": table([["Export"], ("prompt", "completion"), *PAIRS], delimiter=";").encode("cp1252")
    },
    "Parquet": {"a.parquet": saved(pl.DataFrame(ROWS).write_parquet)},
}


@pytest.mark.parametrize("files", FORMS.values(), ids=FORMS)
def test_every_form_of_file_gives_the_text_as_it_was_written(files):
    assert [(row.prompt, row.completion) for row in read(files)] == PAIRS


@settings(max_examples=25)
@given(st.lists(st.text(st.sampled_from('ab ,;"\t\n{é'), max_size=12).map("x{}".format), min_size=1, max_size=5))
def test_any_text_survives_a_table_and_json(texts):
    for files in (
        {"a.csv": table([["text"], *zip(texts)])},
        {"a.json": json.dumps([{"text": each} for each in texts])},
    ):
        assert [row.completion for row in read(files)] == texts


def test_messages_come_from_a_cell_or_a_nested_column_and_other_names_from_the_spec():
    frame = pd.DataFrame({"messages": [json.dumps(CHAT)]})
    parts = [{"role": "User", "content": [{"type": "text", "text": "a"}], "name": None}, CHAT[1]]
    for files in (
        {"a.csv": frame.to_csv()},
        {"a.parquet": saved(pl.DataFrame({"messages": [CHAT]}).write_parquet)},
        {"a.jsonl": json.dumps({"messages": parts, "id": 1})},
        {"a.jsonl": json.dumps({"prompt": CHAT[:1], "completion": CHAT[1:]})},
    ):
        assert [(row.messages, row.answers) for row in read(files)] == [(CHAT, [1])]
    (row,) = read({"a.csv": "id,question,answer\n1,why,so\n"}, text="question", target="answer")
    assert (row.prompt, row.completion) == ("why", "so")


MALFORMED = {
    '{"prompt": "a", "completion": "b"': "it is not valid JSON",
    '{"completion": "a"}': 'it has a completion, and no "prompt"',
    '{"prompt": "a", "completion": 4}': "completion must be text, and is a number",
    '{"question": "a"}': "a row needs `messages`.*this one has question",
    '"a"': "a row must be an object",
    '{"text": "a"} {"text": "b"}': "something follows the row",
    '{"text": "\\ud800"}': "text is not valid Unicode",
    '{"messages": []}': "is an empty list",
    '{"messages": [{"who": "human", "says": "a"}]}': 'message 1 needs a "role" and a "content"; it has who, says',
    '{"messages": [{"role": "asistant", "content": "a"}]}': 'did you mean "assistant"',
    '{"text": ' + "[" * 100_000: "nested too deeply",
}


@pytest.mark.parametrize(("line", "message"), MALFORMED.items(), ids=range(len(MALFORMED)))
def test_a_malformed_row_is_named_by_its_line(line, message):
    with pytest.raises(DataError, match=f"^a.jsonl, line 5: .*{message}"):
        read({"a.jsonl": f"{LINES}\n{line}\n{LINES}"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": '[\n{"text": "a"},\n\n{"txt": "b"}]'}, r"a.json, line 4 \(row 2\): a row needs"),
        ({"a.jsonl": LINES.encode("cp1252")}, "line 1: prompt is not valid Unicode; save the file as UTF-8"),
        ({"a.csv": 'prompt,completion\n"a\nb",c\nd,e\nf,g\nh,i,j\n'}, "line 6: it has 3 cells, and the header has 2"),
        ({"a.csv": 'prompt,completion\na,b\nc,"d\ne,f\n'}, "line 3: .*is a quote left open"),
        ({"train.jsonl": LINES, "test.jsonl": LINES}, "are not parts of one table"),
    ],
)
def test_a_file_that_cannot_be_read_says_where(files, message):
    with pytest.raises(DataError, match=message):
        read(files)


def job(kind="supervised", data=None, **network):
    return {
        "trainer": {"kind": kind, "network": {"pretrained": "a/b"} | network},
        "data": {"train": "d"} | (data or {}),
    }


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (job(pretrained="https://example.com/a/b"), "pretrained: must be a model's id"),
        (job(pretrained="a/b@../../c"), "pretrained: must be a model's id"),
        (job(pretrained="/etc"), "pretrained: is a folder"),
        (job(lora={"r": 4}), 'lora.r: unknown key; did you mean "rank"'),
        (job(lora=True, frozen=True), "frozen: give this or lora"),
        (job("language_model", frozen=True), "frozen: a language model has no new head"),
        (job("language_model", {"augment": {"flip": True}}), "data.augment: does not apply"),
        (job(data={"text": ["a", "b", "c"]}), "one column of text, or a pair"),
        (job() | {"secrets": ["AWS_KEY"]}, "uses only HF_TOKEN"),
        (
            {"trainer": "supervised", "data": {"train": "d", "max_tokens": 9}},
            "max_tokens: needs trainer.network.pretrained",
        ),
    ],
)
def test_a_wrong_spec_is_refused_at_submit(spec, message):
    with pytest.raises(SpecError, match=message):
        parse_job(spec)


def test_it_needs_no_permission_for_code_and_says_what_to_try_when_memory_runs_out():
    spec = parse_job(job("language_model") | {"secrets": ["HF_TOKEN"], "batch_size": 8, "chunk_size": 8})
    assert spec.factories() == []
    assert all(word in spec.memory_advice() for word in ("chunk_size", "LoRA", "gradient checkpointing"))
    assert "LoRA" not in parse_job(job(lora=8) | {"batch_size": 8, "chunk_size": 8}).memory_advice()


def test_of_a_local_folder_only_weights_in_safetensors_and_settings_are_sent(tmp_path):
    unused = dict.fromkeys(["pytorch_model.bin", "modeling.py", "onnx/model.onnx", "optimizer.pt"], "")
    used = dict.fromkeys(["config.json", "model.safetensors", "tokenizer.json"], "")
    assert [each.name for each in LocalSpec(job(pretrained=written(used | unused, tmp_path))).paths["base"]] == list(
        used
    )
    with pytest.raises(SpecError, match=r"has only pickled weights \(optimizer.pt\)"):
        LocalSpec(job(pretrained=written({"config.json": ""} | unused, tmp_path)))
