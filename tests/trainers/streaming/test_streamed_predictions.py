import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from paceline.formats.files.local import local_files
from paceline.formats.files.ranged import PlainFiles
from paceline.formats.files.streams import DataError
from paceline.spec import SpecError, parse_job
from paceline.spec.workload import SourceJob
from paceline_trainers import load
from paceline_trainers.data.cache import Location
from paceline_trainers.data.inference import Fetched
from paceline_trainers.engine import Group
from paceline_trainers.inference import pieces
from tests.trainers.jobs import train, train_on, written
from tests.trainers.pretrained.conftest import tiny  # noqa: F401
from tests.trainers.pretrained.tiny import sentences, spec_of, tune
from tests.trainers.ranks import first_rank
from tests.trainers.streaming.shards import SMALL, columns, sharded
from tests.trainers.streaming.test_streamed_images import LAYOUTS, SPEC, small_blocks


def predicted(group, checkpoint, path, folder, keep=(), stream=True, start=0, new_tokens=None):
    """As a prediction job writes it, with a file for each round, and the most pieces that were on the disk."""
    files, folder, group = local_files([Path(path)]), Path(folder), group or Group()
    ranged = PlainFiles(files, folder / "blocks") if stream else None
    dataset = Fetched(Location("rows", folder / "cache", {} if stream else files, ranged=ranged), lambda: None)
    parts, most = [], 0
    with (
        mock.patch.object(pieces, "STORED_BYTES", 1),
        load(checkpoint).batch_prediction(dataset, keep, group, new_tokens) as prediction,
    ):
        while start < prediction.rows:
            outputs, _ = prediction.outputs(start, [False])
            start, most = start + len(outputs), max(most, len(list(folder.glob("blocks/pieces/*"))))
            if group.rank == 0:
                prediction.write(part := folder / "part.parquet", outputs)
                parts.append(parquet.read_table(part))
    return parts and pa.concat_tables(parts), most


def assert_streams_alike(checkpoint, path, folder, keep=(), **options):
    (whole, _), (found, most) = (
        predicted(None, checkpoint, path, tempfile.mkdtemp(dir=folder), keep, stream, **options)
        for stream in (False, True)
    )
    assert found.equals(whole)
    assert 1 <= most <= 3
    return found


@pytest.fixture(scope="module")
def of_tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return train(None, SMALL | {"data": {"train": sharded(folder, columns(200), 1)}}, folder).latest


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_a_streamed_table_has_the_predictions_and_the_kept_columns_of_a_whole_one(form, of_tables, tmp_path):
    table = columns(430) | {"id": np.arange(430), "code": [*map(str, range(429)), "007"]}
    path = sharded(tmp_path, table, 7, form)
    found = assert_streams_alike(of_tables, path, tmp_path, ["id", "CODE", "b"])
    assert found["id"].to_pylist() == list(range(430))
    assert [str(found[name].type) for name in ("id", "code", "b")] == ["int64", "string", "double"]


def test_more_ranks_and_a_later_start_give_the_same_rows(of_tables, tmp_path):
    arguments = of_tables, sharded(tmp_path, columns(430), 3)
    whole, _ = predicted(None, *arguments, tempfile.mkdtemp(dir=tmp_path), ["a"], stream=False)
    assert first_rank(2, predicted, *arguments, tmp_path, ["a"], forked=True)[0].equals(whole)
    assert predicted(None, *arguments, tempfile.mkdtemp(dir=tmp_path), ["a"], start=200)[0].equals(whole[200:])


def test_empty_lines_are_no_rows_and_rows_with_gaps_are(of_tables, tmp_path):
    rows = [json.dumps({"a": row, "b": 1} if row < 49 else {} if row < 110 else {"b": 0}) for row in range(170)]
    files = {"1.jsonl": "\n\n".join(rows[:60]) + "\n\n", "2.jsonl": "", "3.jsonl": " \r\n" + "\r\n".join(rows[60:])}
    streamed = predicted(None, of_tables, written(files, tmp_path), tmp_path)[0]
    whole = predicted(None, of_tables, written({"a.jsonl": "\n".join(rows)}, tmp_path), tmp_path, stream=False)[0]
    assert (len(streamed), streamed.equals(whole)) == (170, True)


def test_a_bad_cell_is_named_by_its_file_and_row(of_tables, tmp_path):
    files = {f"{at}.jsonl": '{"a": 1, "b": 1}\n' * 70 + '{"a": 1, "b": [\n' * at for at in (0, 1)}
    with pytest.raises(DataError, match=r"1.jsonl, line 71: it is not valid JSON"):
        predicted(None, of_tables, written(files, tmp_path), tmp_path)


@pytest.mark.parametrize(("layout", "keep"), [("tars", ["cls"]), ("parquet", ["label"]), ("metadata", [])])
def test_streamed_images_have_the_predictions_and_the_names_of_whole_ones(layout, keep, tmp_path):
    checkpoint = train_on(LAYOUTS["folder"], tmp_path, SPEC | {"chunk_size": 12}).latest
    with small_blocks(layout):
        assert len(assert_streams_alike(checkpoint, written(LAYOUTS[layout], tmp_path), tmp_path, keep)) == 120


@pytest.mark.parametrize(("kind", "model"), [("supervised", "bert"), ("language_model", "llama")])
def test_streamed_texts_have_the_predictions_of_whole_ones(kind, model, tiny, tmp_path):  # noqa: F811
    texts, colours = zip(*sentences(70), strict=True)
    path = sharded(tmp_path, {"text": texts, "label": colours, "id": [f"{row:03}" for row in range(70)]}, 5, "jsonl")
    checkpoint = tune(spec_of(kind, tiny(model), path, data={"text": "text"}, chunk_size=2), tmp_path).latest
    assert (
        len(assert_streams_alike(checkpoint, path, tmp_path, ["id"], new_tokens=3 * (model == "llama") or None)) == 70
    )


def test_a_model_with_its_own_dataset_never_streams():
    trained = parse_job({"trainer": {"kind": "supervised"}, "data": {"dataset": "mine:Rows"}, "code": "mine"})
    source, wanted = SourceJob(spec=trained, is_own=True, packages=[]), {"job": "job-1", "data": "rows"}
    assert parse_job({"predict": wanted}).given_source(source).predict.stream is False
    with pytest.raises(SpecError, match=r"predict\.stream: cannot be true"):
        parse_job({"predict": wanted | {"stream": True}}).given_source(source)
