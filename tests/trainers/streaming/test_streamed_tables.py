"""Tables that are streamed from Parquet and JSON Lines. Windows are narrowed, so that small tables have many."""

import datetime
import gzip
import json
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import paceline_trainers
from paceline.locks import locked
from paceline.spec import JobSpec, SpecError, validate
from paceline_trainers.data.streaming.block_cache import BlockCache
from paceline_trainers.engine import TensorSource, TrainingError
from paceline_trainers.stored import StoredModel
from tests.trainers.jobs import train, written
from tests.trainers.ranks import Recorder, assert_same_training, first_rank
from tests.trainers.streaming.shards import (
    SMALL,
    Counted,
    bytes_read,
    columns,
    narrow,
    sharded,
    size_of,
    streamed,
    trained_rows,
)

ALL = {"validation_fraction": 0}


@pytest.fixture(autouse=True)
def _narrow():
    with narrow():
        yield


@pytest.fixture
def validation():
    """The tensors of the rows that were scored, before they were scaled."""
    seen, fetch = [], TensorSource.fetch_compact

    def noting(source, indices):
        seen.append(batch := fetch(source, indices))
        return batch

    with mock.patch.object(TensorSource, "fetch_compact", noting):
        yield lambda: np.unique(torch.cat([each.inputs for each in seen])[:, 0].long())


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_each_epoch_has_every_row_once_in_an_order_of_its_own_and_none_that_is_held_out(tmp_path, form, validation):
    recorder = streamed(sharded(tmp_path, columns(1200), 12, form), tmp_path, {"epochs": 2})
    first, second = np.split(np.array(trained_rows(recorder)), 2)
    assert len(validation()) == 40  # a tenth of the one window that is the sample
    assert sorted(first) == sorted(second) == sorted(set(range(1200)) - set(validation()))
    assert set(first[:300] // 100) != set(second[:300] // 100)
    assert all(0.2 < each.targets.float().mean() < 0.8 for each in recorder.batches)


def test_the_bits_are_the_same_on_any_ranks_after_any_stop_and_with_any_cache(tmp_path):
    path = sharded(tmp_path, columns(800), 8)
    spec = {"epochs": 3, "chunk_size": 10}
    whole = streamed(path, tmp_path, spec)
    steps = whole.epochs[0]["step"]

    def attempt(ranks, cache_bytes, **options):
        (folder := tmp_path / f"worker-{cache_bytes}").mkdir()
        ranged = partial(Counted, cache_bytes=cache_bytes)
        return first_rank(ranks, partial(_on_rank, ranged=ranged, **options), path, folder, spec, forked=True)

    # Within a window, at the very end of an epoch, and in a later epoch.
    attempts = [attempt(2, 0, stop_at=5)]
    attempts.append(attempt(3, size_of(path) // 10, stop_at=steps - 5, resume=attempts[-1].latest))
    attempts.append(attempt(1, 20_000, stop_at=steps + 3, resume=attempts[-1].latest))
    attempts.append(last := attempt(2, 10**9, resume=attempts[-1].latest))
    assert [each.saved[-1].step for each in attempts] == [5, steps, 2 * steps + 3, 3 * steps]
    last.epochs = [epoch for each in attempts for epoch in each.epochs]
    assert_same_training(whole, last)


def _on_rank(group, path, folder, spec, **options):
    return streamed(path, folder, spec, group, **options)


def test_with_a_cache_of_three_windows_a_workers_ranks_read_the_data_about_once_an_epoch(tmp_path):
    noise = np.random.default_rng(0).normal(size=(4, 40_000))
    path = sharded(tmp_path, columns(40_000) | {f"x{at}": each for at, each in enumerate(noise)}, 40)
    limit, put = 3 * 4 * 58_000, BlockCache.put  # a row has six features, a target and a bit

    def checking(cache, *entry):
        put(cache, *entry)
        with locked(tmp_path / "cache" / "blocks" / "locks" / "room"):  # or the other rank evicts meanwhile
            assert size_of(tmp_path / "cache" / "blocks" / "blocks") <= limit

    spec, ranged = {"batch_size": 1000, "chunk_size": 500}, partial(Counted, cache_bytes=limit)
    with mock.patch.object(BlockCache, "put", checking):
        first_rank(2, partial(_on_rank, ranged=ranged), path, tmp_path, spec, forked=True)
    assert size_of(path) < bytes_read(tmp_path) <= 1.2 * size_of(path)


def test_the_first_step_reads_a_small_part_of_the_data(tmp_path):
    path = sharded(tmp_path, columns(200_000), 100)
    streamed(path, tmp_path, {"batch_size": 10}, ranged=Counted, stop_at=1)
    assert bytes_read(tmp_path) < 0.2 * size_of(path)


@pytest.mark.parametrize(
    ("form", "answers", "data"),
    [
        ("parquet", ["007", "7.5"], {"categories": "label"}),
        ("jsonl", ["no", "yes"], {}),
        ("parquet", [0.25, 7.5], {}),
    ],
)
def test_cells_mean_what_they_mean_in_memory(tmp_path, form, answers, data):
    rows, start = np.arange(240), datetime.date(2024, 1, 1)
    table = columns(240) | {
        " city ": [["Oslo", "oslo ", "Rome", None][row % 4] if row < 210 else None for row in rows],
        "price": [f"${row * 7 % 90 + 1},{row:03}.50" for row in rows],
        "day": [(start + datetime.timedelta(int(row * 53 % 300))).strftime("%d/%m/%Y") for row in rows],
        "sizes": [[row / 7] * (1 + (row < 100)) for row in rows],
        "review": [f"it was {row % 7} times as good as number {row} of the others" for row in rows],
        "label": [None if 60 <= row < 90 else answers[row % 2] for row in rows],
    }
    path, data = sharded(tmp_path, table, 8, form), ALL | data | {"text": "review"}
    spec, kept = {"trainer": {"kind": "supervised"}}, {}
    with mock.patch.object(TensorSource, "to", lambda source, _: kept.setdefault("source", source)):
        in_memory = train(None, SMALL | spec | {"data": {"train": path, **data}}, tmp_path)
    with narrow(lanes=8):
        recorder = streamed(path, tmp_path, spec, data=data)
    described = [StoredModel(each.latest, needed=()).data for each in (in_memory, recorder)]
    assert described[0].inputs.features == described[1].inputs.features
    assert described[0].target == described[1].target
    expected = kept["source"].fetch(torch.arange(210))
    inputs, targets = (torch.cat([each[name] for each in recorder.batches]) for name in ("inputs", "targets"))
    order = inputs[:, 0].argsort()
    assert torch.equal(described[1].inputs.encoder()(inputs[order]), expected.inputs)
    assert torch.equal(targets[order], expected.targets)


def test_a_block_in_which_no_row_has_a_label_is_trained_on_with_several_labels_a_row(tmp_path):
    labels = [["x;y", "y", ""][row % 3] if row >= 100 else "" for row in range(800)]
    recorder = streamed(
        sharded(tmp_path, columns(800) | {"label": labels}, 8), tmp_path, data=ALL | {"label_separator": ";"}
    )
    targets = torch.cat([each.targets for each in recorder.batches])[np.argsort(trained_rows(recorder))]
    assert targets.tolist() == [["x" in each, "y" in each] for each in labels]


def test_two_views_stay_with_their_row(tmp_path):
    spec, path = {"trainer": {"kind": "multiview"}}, sharded(tmp_path, columns(800) | {"c": -np.arange(800) - 0.5}, 8)
    batches = streamed(path, tmp_path, spec, data={"views": [["a", "b"], ["c"]]}).batches
    assert batches
    assert all(torch.equal(each.inputs[:, 0], -each.second[:, 0]) for each in batches)


def test_one_huge_row_group_empty_files_and_folders_that_are_columns_give_every_row_once(tmp_path):
    table, path = pa.table(columns(600)), tmp_path / "data"
    for name, rows, group in [("y=1/a", table[:500], 1000), ("y=1/b", table[:0], 1), ("y=2/c", table[500:], 30)]:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, path / f"{name}.parquet", row_group_size=group)
    (path / "y=2" / "d.parquet").touch()
    (path / "_SUCCESS").touch()
    with narrow(lanes=3, sample_rows=200, block_bytes=500):
        recorder = streamed(str(path), tmp_path, data=ALL | {"target": "label"})
    inputs = torch.cat([each.inputs for each in recorder.batches])
    assert sorted(inputs[:, [0, 2]].tolist()) == [[row + 0.5, 1 + (row >= 500)] for row in range(600)]


def test_json_lines_as_people_save_them_give_every_row_once(tmp_path):
    rows = [json.dumps({"a": row + 0.5, "label": row % 2} | ({"rare": row} if row < 50 else {})) for row in range(300)]
    files = {
        "0.jsonl": "\ufeff\n" + "\r\n".join(rows[:100]) + "\r\n\r\n",
        "1.jsonl": "{}\n" + "\n\n".join(rows[100:200]),
        "2.jsonl": "\n",
        "3.jsonl": gzip.compress("\n".join(rows[200:]).encode()),
    }
    with narrow(lanes=64, block_bytes=1000):
        assert sorted(trained_rows(streamed(written(files, tmp_path), tmp_path, data=ALL))) == list(range(300))


@pytest.mark.parametrize("split", [{"group": "Patient_ID"}, {"group": "patient_id", "folds": 4, "fold": 1}, None])
def test_no_row_of_a_held_out_group_is_trained_on(tmp_path, validation, split):
    groups = np.random.default_rng(0).integers(200, size=1200)
    path = sharded(tmp_path, columns(1200) | {"patient_id": [f"p{each}" for each in groups]}, 12)
    rows = trained_rows(streamed(path, tmp_path, data={"split": split}))
    assert sorted(rows) == np.flatnonzero(~np.isin(groups, groups[validation()])).tolist()
    assert len(rows) + len(validation()) < 1200


def test_no_copy_of_a_held_out_row_is_trained_on(tmp_path, validation):
    origins = np.random.default_rng(0).permutation(1200) % 400
    path = sharded(tmp_path, {name: each[origins] for name, each in columns(400).items()}, 12)
    rows = trained_rows(streamed(path, tmp_path))
    assert sorted(rows) == sorted(origins[~np.isin(origins, validation())])


@pytest.mark.parametrize("data", [{"split": {"time": "when"}, "ignore": "when"}, {}])
def test_no_row_that_is_as_late_as_a_held_out_one_is_trained_on(tmp_path, validation, data):
    when = np.datetime64("2024-01-01") + np.arange(1200) // 2
    path = sharded(tmp_path, columns(1200) | {"label": np.arange(1200) % 2, "when": when}, 12)
    rows = trained_rows(streamed(path, tmp_path, {"seed": 1}, data=data))
    assert 900 <= validation().min() < 1100
    assert sorted(rows) == list(range(validation().min()))


def test_windows_widen_until_sorted_classes_are_in_each(tmp_path):
    recorder = streamed(sharded(tmp_path, columns(2400, classes=6), 24), tmp_path, {"batch_size": 100})
    assert StoredModel(recorder.latest, needed=()).data.streamed.lanes == 12
    assert all(len(each.targets.unique()) == 6 for each in recorder.batches[:-2])


def test_a_rare_class_gets_a_larger_sample_and_a_resume_keeps_it(tmp_path):
    path = sharded(tmp_path, columns(4000) | {"label": np.arange(4000) % 50 // 49}, 8)
    with narrow(sample_rows=200):
        stopped = streamed(path, tmp_path, stop_at=3)
        resumed = streamed(path, tmp_path, resume=stopped.latest)
    assert StoredModel(resumed.latest, needed=()).data.validation_rows == 200
    assert len(set(trained_rows(stopped) + trained_rows(resumed))) == 3800


def unsampled(tmp_path, rows=1200, files=12):
    """A row that is in none of the sample's blocks."""
    first = streamed(sharded(tmp_path, columns(rows), files), tmp_path, data=ALL, stop_at=2)
    return min(set(range(files)) - {row * files // rows for row in trained_rows(first)}) * rows // files + 7


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_a_class_that_the_sample_lacks_is_still_a_class(tmp_path, form):
    table = columns(1200) | {"label": ["cat", "dog"] * 600}
    table["label"][row := unsampled(tmp_path)] = "cow"
    table["__index_level_0__"] = np.arange(1200)  # as pandas writes it
    recorder = streamed(sharded(tmp_path, table, 12, form), tmp_path, data=ALL)
    target = StoredModel(recorder.latest, needed=()).data.target
    assert (target.classes, target.counts[1]) == (["cat", "cow", "dog"], 1)
    assert [int(a) for each in recorder.batches for a in each.inputs[each.targets == 1, 0]] == [row]


@pytest.mark.parametrize(("form", "unit"), [("parquet", "row"), ("jsonl", "line")])
def test_a_bad_cell_is_named_by_its_file_and_row_with_the_remedy(tmp_path, form, unit):
    table = columns(1200)
    table["b"] = [f"{each:.3f}" for each in table["b"]]
    table["b"][row := unsampled(tmp_path)] = "oops"
    with pytest.raises(
        TrainingError, match=rf'"oops" in {unit} 8 of part-{row // 100}.{form} .* data\.missing'
    ) as error:
        streamed(sharded(tmp_path, table, 12, form), tmp_path)
    assert error.value.kind == "data"


@pytest.mark.parametrize("number", range(3))  # of which one is in the sample
def test_a_corrupt_line_is_named(tmp_path, number):
    file = Path(sharded(tmp_path, columns(1200), 12, "jsonl"), f"part-{number}.jsonl")
    rows = file.read_text().split("\n")
    file.write_text("\n".join([*rows[:70], rows[70][:9], *rows[71:]]))
    with narrow(lanes=12, block_bytes=3000), pytest.raises(TrainingError, match=f"part-{number}.jsonl, line 71: it is"):
        streamed(str(file.parent), tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "part-1.parquet does not end as a Parquet file does"),
        (lambda data: data[:4] + bytes(60) + data[64:], "rows 1 to 100 of part-1.parquet cannot be read: .* again"),
    ],
)
def test_a_corrupt_parquet_file_is_named(tmp_path, damage, message):
    file = Path(sharded(tmp_path, columns(800), 8), "part-1.parquet")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(TrainingError, match=f"(?s){message}"):
        streamed(str(file.parent), tmp_path)


def test_a_rank_that_waits_for_bytes_says_that_it_is_alive(tmp_path):
    beats, waits = threading.Semaphore(0), []

    class Slow(Counted):
        """Some reads, of footers, of the sample and of later blocks, end only after two more signs of life."""

        def read(self, file, start, stop):
            if file.name in ("part-0.parquet", "part-1.parquet") and start <= 4:
                while beats.acquire(blocking=False):
                    pass
                waits.append(beats.acquire(timeout=60) and beats.acquire(timeout=60))
            return super().read(file, start, stop)

    with mock.patch.object(Recorder, "alive", side_effect=beats.release, create=True):
        streamed(sharded(tmp_path, columns(800), 8), tmp_path, ranged=Slow)
    assert len(waits) >= 2
    assert all(waits)


def test_training_with_no_service_streams_and_its_model_predicts(tmp_path):
    path = sharded(tmp_path, columns(800), 8)
    spec = SMALL | {"data": {"train": path, "stream": True}, "epochs": 10, "optimizer": {"lr": 0.01}}
    model = paceline_trainers.load(best := paceline_trainers.train(spec, tmp_path / "out"))
    assert StoredModel(best, needed=()).data.streamed
    assert (np.asarray(model.predict(path)) == columns(800)["label"]).mean() > 0.98


@pytest.mark.thorough
def test_with_no_service_auto_streams_a_large_table_and_a_resume_keeps_its_way(tmp_path):
    spec = SMALL | {"data": sharded(tmp_path, columns(800), 8)}

    def streams(out, **more):
        paceline_trainers.train(spec | more, tmp_path / out, resume=True)
        return bool(StoredModel(tmp_path / out / "latest", needed=()).data.streamed)

    assert not streams("small")
    with mock.patch("paceline_trainers.local.AUTO_STREAM_BYTES", 1000):
        assert streams("large")
        assert not streams("small", epochs=2)
    assert streams("large", epochs=2)


def test_a_trainer_that_cannot_stream_is_refused_with_the_reason():
    with pytest.raises(SpecError, match=r"data\.stream: cannot be true, as routing draws from all its instances"):
        validate(JobSpec, {"trainer": {"kind": "routing"}, "data": {"stream": True}})
