"""Pretrained models on streamed texts, chats and images."""

import json
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import transformers

from paceline_trainers.data.streaming import image_formats
from paceline_trainers.data.text.packing import Documents
from paceline_trainers.engine import TrainingError
from paceline_trainers.engine.run import Run
from tests.trainers.pretrained.conftest import tiny  # noqa: F401
from tests.trainers.pretrained.tiny import chat, pictures, sentences, spec_of, tune
from tests.trainers.ranks import assert_same_training, first_rank
from tests.trainers.streaming.shards import narrow, sharded

TEXTS, COLOURS = zip(*sentences(60), strict=True)
STREAM = {"stream": True}


def tune_narrowly(group, spec, folder, **options):
    with narrow(lanes=3), mock.patch.dict(vars(image_formats.FOLDER), lanes=3, block_bytes=100_000):
        return tune(spec, folder, group, **options)


def trained_chunks(spec, folder):
    chunks, update = [], Run.update

    def noting(run, objective, rows):
        chunks.append(rows.chunk(0, rows.rows))
        return update(run, objective, rows)

    with mock.patch.object(Run, "update", noting):
        tune_narrowly(None, spec, folder)
    return chunks


def sequences(chunks):
    rows = (zip(each.input_ids, each.marks, each.attention_mask.sum(1), strict=True) for each in chunks)
    return Counter((tuple(ids[:end].tolist()), tuple(marks[:end].tolist())) for row in rows for ids, marks, end in row)


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_a_language_model_streams_the_sequences_that_it_has_in_memory(form, tiny, tmp_path):  # noqa: F811
    """Long texts give several sequences, and an empty answer gives none."""
    chats = [chat(text, colour * (row != 7)) if row % 2 else None for row, (text, colour) in enumerate(sentences(60))]
    texts = [None if row % 2 else " ".join(TEXTS[: 1 + row % 20]) for row in range(60)]
    path = sharded(tmp_path, {"messages": chats, "text": texts}, 9, form)
    data = {"max_tokens": 48, "validation_fraction": 0}
    in_memory, streamed = (
        sequences(trained_chunks(spec_of("language_model", tiny("llama"), path, data=data | each), tmp_path))
        for each in ({}, STREAM)
    )
    assert streamed == in_memory
    assert streamed.total() > 80


def test_a_classifier_streams_each_text_with_its_tokens_and_its_class(tiny, tmp_path):  # noqa: F811
    path = sharded(tmp_path, {"text": TEXTS, "label": COLOURS}, 9, "jsonl")
    data = STREAM | {"validation_fraction": 0}
    chunks = trained_chunks(spec_of("supervised", tiny("bert"), path, data=data), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("bert"))
    texts = [text for each in chunks for text in tokenizer.batch_decode(each.input_ids, skip_special_tokens=True)]
    classes = [sorted(set(COLOURS))[number] for each in chunks for number in each.targets]
    assert sorted(zip(texts, classes, strict=True)) == sorted(zip(TEXTS, COLOURS, strict=True))


def test_no_copy_of_a_held_out_text_is_trained_on(tiny, tmp_path):  # noqa: F811
    distinct = list(dict.fromkeys(TEXTS))[:25]
    spec = spec_of("language_model", tiny("llama"), sharded(tmp_path, {"text": distinct * 8}, 9), data=STREAM)
    batches = map(Documents.of, trained_chunks(spec, tmp_path))
    counts = Counter(tuple(ids.tolist()) for each in batches for ids in each.input_ids.split(each.lengths))
    assert set(counts.values()) == {8}
    assert 20 <= len(counts) < 25


def case(kind, tiny, folder):  # noqa: F811
    chats = {"messages": [chat(*each) for each in sentences(60)]}
    if kind == "images":
        return spec_of("supervised", tiny("dinov2"), pictures(folder / "pictures", 45), data=STREAM)
    if kind == "texts":
        return spec_of("supervised", tiny("bert"), sharded(folder, {"text": TEXTS, "label": COLOURS}, 9), data=STREAM)
    return spec_of("language_model", tiny("llama"), sharded(folder, chats, 9, "jsonl"), {"lora": {"rank": 2}}, STREAM)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["chats", "texts", "images"])
def test_pretrained_models_have_the_same_bits_on_any_ranks_and_after_a_resume(kind, tiny, tmp_path):  # noqa: F811
    spec = case(kind, tiny, tmp_path) | {"chunk_size": 3, "resources": {"max_threads": 1}}
    one, stopped = tune_narrowly(None, spec, tmp_path), tune_narrowly(None, spec, tmp_path, stop_at=3)
    assert_same_training(one, tune_narrowly(None, spec, tmp_path, resume=stopped.latest))
    for ranks in (2, 3):
        assert_same_training(one, first_rank(ranks, tune_narrowly, spec, tmp_path, forked=True))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "part-8.jsonl, line 3: it is not valid JSON"),
        (json.dumps({"messages": [{"role": "cook", "content": "a"}]}), "line 3 of part-8.jsonl: .*cook"),
    ],
)
def test_a_corrupt_chat_fails_the_job_with_its_file_and_line(line, message, tiny, tmp_path):  # noqa: F811
    spec = case("chats", tiny, tmp_path)
    rows = (file := Path(spec["data"]["train"], "part-8.jsonl")).read_text().splitlines()
    file.write_text("\n".join([*rows[:2], line, *rows[2:]]))
    with pytest.raises(TrainingError, match=message) as caught:
        tune_narrowly(None, spec, tmp_path)
    assert caught.value.kind == "data"
