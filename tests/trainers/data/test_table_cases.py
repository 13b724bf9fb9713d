"""Tables and archives as they come: each is read as its user means it, or refused with the remedy."""

import bz2
import io
import json
import lzma
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.formats.files.local import local_files
from paceline.formats.files.streams import DataError
from paceline.formats.inspection import inspect_files
from paceline.formats.limits import Limits
from paceline_trainers import UnknownValuesWarning, load
from paceline_trainers.data.cache import Location
from paceline_trainers.data.tables import quantities
from paceline_trainers.data.tables.table import TableOptions, read_table
from paceline_trainers.engine import TrainingError
from tests.harness.results import largest_difference
from tests.trainers.data.test_tables import decoded
from tests.trainers.jobs import tarred, train, train_on, written, zipped

SMALL = {"trainer": {"kind": "supervised", "network": {"hidden": [8], "members": 2}}}
ROWS = [(round(np.sin(row), 2), row % 7, ["up", "down"][row % 2]) for row in range(24)]
VALUES = [[a, b, row % 2] for row, (a, b, _) in enumerate(ROWS)]


def lines(rows, header="a,b,label", sep=","):
    return "".join(f"{line}\n" for line in [*filter(None, [header]), *(sep.join(map(str, row)) for row in rows)])


def column(cells, name="x"):
    return lines([(f'"{cell}"', ["up", "down"][row % 2]) for row, cell in enumerate(cells)], f"{name},label")


def parquet(**columns):
    pl.DataFrame(columns).write_parquet(file := io.BytesIO())
    return file.getvalue()


def part(rows, order=("a", "b", "label")):
    columns = dict(zip(("a", "b", "label"), zip(*rows, strict=True), strict=True))
    return parquet(**{name: columns[name] for name in order})


def book(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        list(map(workbook.create_sheet(name).append, rows))
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def location_of(files, folder):
    path = Path(written(files, folder))
    return Location("the-table", path / ".cache", local_files([path]))


NAMES = {"columns": ["a", "b", "label"]}
TWO_SHEETS = book(Notes=[["column", "meaning"], ["a", "first"]], Data=[["a", "b", "label"], *ROWS])
PACKINGS = {
    "no header": ({"t": lines(ROWS, None)}, NAMES),
    "no header, and a BOM": ({"t": lines(ROWS, None).encode("utf-8-sig")}, NAMES),
    "no header, and separators at the end": ({"t": lines(ROWS, None).replace("\n", ",,\n")}, NAMES),
    "a header that the spec repeats": ({"t": lines(ROWS)}, NAMES),
    "spaces": ({"t": lines(ROWS, "a b label", " ")}, {}),
    "aligned columns": ({"t": "".join(f" {a:6} {b:4}  {label}\n" for a, b, label in ROWS)}, NAMES),
    "R's row names": ({"t": lines([(f'"{n}"', *row) for n, row in enumerate(ROWS, 1)], '"a" "b" "label"', " ")}, {}),
    "a sheet": ({"t.xlsx": TWO_SHEETS}, {"sheet": "data"}),
    "a zip": ({"t.zip": zipped({"set/t.csv": lines(ROWS), "set/README.txt": "Hello", "__MACOSX/._t.csv": "x"})}, {}),
    "a tar": ({"t.tar.xz": tarred({"./t.csv": lines(ROWS)}, "w:xz")}, {}),
    "bzip2": ({"t": bz2.compress(lines(ROWS).encode())}, {}),
    "xz": ({"t": lzma.compress(lines(ROWS).encode())}, {}),
    "CSV parts": ({"part-2.csv": lines(ROWS[:9]).rstrip(), "part-10.csv": lines(ROWS[9:])}, {}),
    "Parquet parts": (
        {"0.parquet": part(ROWS[:9]), "1.parquet": part(ROWS[9:], ("label", "b", "a")), "_SUCCESS": ""},
        {},
    ),
}


@pytest.mark.parametrize(("files", "options"), PACKINGS.values(), ids=PACKINGS)
def test_each_packing_gives_the_clean_files_values(files, options, tmp_path):
    table = read_table(location_of(files, tmp_path), TableOptions(**options))
    assert table.values[:, [table.positions[name] for name in ("a", "b", "label")]].tolist() == VALUES
    assert table.columns["label"].labels == ["up", "down"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_partitioned_table_gets_the_column_that_stands_in_its_folders(suffix, tmp_path):
    save = lines if suffix == "csv" else part
    location = location_of({f"year={2023 + n}/0.{suffix}": save(ROWS[12 * n :][:12]) for n in range(2)}, tmp_path)
    assert read_table(location, TableOptions()).values[:, 3].tolist() == [2023] * 12 + [2024] * 12
    assert inspect_files(location.files, location.open, Limits()).columns == ["a", "b", "label", "year"]


WORDS = [("red", "big", "yes"), ("blue", "big", "no"), ("red", "small", "no"), ("blue", "small", "yes")] * 3
REFUSALS = {
    "no header": ({"t": lines(ROWS, None)}, {}, "line 1 looks like data.*data.columns"),
    "no header, and only words": ({"t": lines(WORDS, None)}, {}, "line 1 looks like data.*data.columns"),
    "too few names": ({"t": lines(ROWS, None)}, {"columns": ["a", "label"]}, "3 cells, and data.columns stands for 2"),
    "two sheets": ({"t": TWO_SHEETS}, {}, '"Notes", "Data"; name one in data.sheet'),
    "another sheet": ({"t": TWO_SHEETS}, {"sheet": "Date"}, 'no sheet "Date"; did you mean "Data"'),
    "two splits": ({"t.zip": zipped({"train.csv": lines(ROWS), "test.csv": lines(ROWS)})}, {}, "make each a dataset"),
    "unlike parts": (
        {"1.csv": lines(ROWS), "2.csv": lines(ROWS, "a,c,label")},
        {},
        'only one of them has the column "b"',
    ),
    "a bad line in a part": ({"1.csv": lines(ROWS), "2.csv": lines([*ROWS[:2], [1]])}, {}, "line 4 of 2.csv has fewer"),
    "a tar that climbs": ({"t.tgz": tarred({"../t.csv": lines(ROWS)})}, {}, "leads outside"),
    "another unit": ({"t": column([*(f"{n} kg" for n in range(30)), "4 lb"])}, {}, 'in kg, but "4 lb" in row 31'),
    "nothing but names": ({"t": column(f"person {n}" for n in range(30))}, {}, "list it in data.text"),
    "classes among targets": ({"t": lines(ROWS)}, {"target": ["a", "label"]}, 'column "label"\\) holds "up"'),
}


@pytest.mark.parametrize(("files", "data", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_the_cause_and_the_remedy(files, data, message, tmp_path):
    with pytest.raises(TrainingError, match=message) as caught:
        train_on(files, tmp_path, **data)
    assert caught.value.kind == "data"


def test_a_test_set_is_blamed_for_its_own_faults(tmp_path):
    unlabelled, strange = lines([row[:2] for row in ROWS], "a,b"), lines([*ROWS[:3], (1, 1, "sideways")])
    with pytest.raises(TrainingError, match=r'^data.test: no column "label"'):
        train_on({"t": lines(ROWS)}, tmp_path, test=written({"test.csv": unlabelled}, tmp_path))
    with pytest.raises(TrainingError, match=r"^test.csv.*'sideways' in row 4,"):
        train_on({"t": lines(ROWS)}, tmp_path, test=written({"test.csv": strange}, tmp_path))


def seconds(year, month, day=1):
    return datetime(year, month, day, tzinfo=UTC).timestamp()


NOTATIONS = {
    "months": (["1995-01", "1995/12", "02/1996", "Mar 1996", "Apr-96"], [seconds(1995, 1), seconds(1995, 12)]),
    "quarters and weeks": (["2020-Q2", "2024-W02", "Q1 2021"], [seconds(2020, 4), seconds(2024, 1, 8)]),
    "times": (["14:05", "12:30 AM", "18.00.00", "7:05:30"], [50_700, 1800, 64_800, 25_530]),
    "durations": (["1 days 00:09:27", "26:00:00", "1h 30m", "PT45S"], [86_967, 93_600, 5400, 45]),
    "units": (["1,200.5 m2", "80m²", *(f"{n} M2" for n in range(20))], [1200.5, 80, 0, 1]),
    "a currency's code": ([f"EUR {n},50" for n in range(20)], [0.5, 1.5]),
}


@pytest.mark.parametrize(("cells", "values"), NOTATIONS.values(), ids=NOTATIONS)
def test_a_quantity_in_a_notation_is_read_as_a_number(cells, values, tmp_path):
    table = decoded(column(cells), tmp_path)
    assert table.usable("x")[1].kind in ("number", "date")
    assert table.values[: len(values), 0].tolist() == values


@pytest.mark.parametrize("cells", [["4G", "5G"], ["2018-19", "2010-11"], ["kind 1", "kind 2"], ["45:30", "1:02:03"]])
def test_what_only_looks_like_a_quantity_stays_a_category(cells, tmp_path):
    assert decoded(column(cells * 3), tmp_path).columns["x"].labels == cells


@settings(max_examples=200)
@given(st.timedeltas(pd.Timedelta(days=-999).to_pytimedelta(), pd.Timedelta(days=999).to_pytimedelta()), st.times())
def test_any_duration_or_time_is_read_as_python_and_pandas_write_it(span, time):
    for text in (str(span), str(pd.Timedelta(span))):
        assert quantities.duration(text) == pytest.approx(span.total_seconds(), abs=1e-6)
    assert quantities.clock(time.strftime("%I:%M:%S %p")) == time.hour * 3600 + time.minute * 60 + time.second


def test_a_list_of_numbers_is_a_column_for_each_place(tmp_path):
    lists = [[row % 2 / 2, 2.5, row / 4] for row in range(24)]
    recorder = train_on({"t": parquet(emb=lists, label=[row[2] for row in ROWS])}, tmp_path, SMALL)
    model = load(recorder.latest)
    assert recorder.spec["data"]["features"] == ["emb"]
    assert model.inputs({"emb": lists}).tolist() == model.inputs({"emb": list(np.array(lists))}).tolist() == lists
    for wrong, message in (([1, 2], "they were longer"), ([1, 2, 3, 4], "lists of 4 numbers")):
        with pytest.raises(DataError, match=message):
            model.predict({"emb": [wrong]})


def test_only_what_counts_or_names_the_rows_is_left_out_and_the_event_says_how_to_keep_it(tmp_path):
    rows = [(n + 1, n * 7 % 24, f"{n}.5", n % 4, f"person {n}", row[2]) for n, row in enumerate(ROWS)]
    files = {"t": lines(rows, "day,No.,NO,row,who,label")}
    recorder = train_on(files, tmp_path, SMALL)
    assert recorder.spec["data"]["features"] == ["day", "NO", "row"]
    assert [each for each in recorder.events if each.startswith("Left out")] == [
        'Left out: No. (an index). To use one, set data.features: ["*", "No."].',
        "Left out: who (an id or free text). To use one, list it in data.text or in data.categories.",
    ]
    assert train_on(files, tmp_path, SMALL, features=["*", "No."]).spec["data"]["features"] == [
        "day",
        "No.",
        "NO",
        "row",
    ]


@pytest.mark.parametrize(
    ("labels", "data", "classes"),
    [
        (["1.1", "1.10", "1.2"], {}, ["1.1", "1.10", "1.2"]),
        (["007", "7", "010"], {}, ["007", "010", "7"]),
        (["1", "1.0", "2"], {}, [1, 2]),
        (["NA", "EU", ""], {"categories": "label"}, ["EU", "NA"]),
        (["-9", "1", "2"], {"missing": -9}, [1, 2]),
    ],
)
def test_classes_come_back_as_they_were_written(labels, data, classes, tmp_path):
    content = lines([(a, b, labels[row % 3]) for row, (a, b, _) in enumerate(ROWS)])
    spec = {"trainer": SMALL["trainer"] | {"task": "classification"}}
    assert load(train_on({"t": content}, tmp_path, spec, **data).latest).classes == classes


def test_rows_without_a_target_are_counted_and_leave_no_trace(tmp_path):
    gappy = train_on({"t": lines([ROWS[0], (9e9, 9e9, ""), *ROWS[1:], (1, 1, "NA")])}, tmp_path, SMALL)
    clean = train_on({"t": lines(ROWS)}, tmp_path, SMALL)
    counted = 'Left out 2 of 26 rows, as they have no target in t (column "label"); the first is row 2.'
    assert counted in " ".join(gappy.events)
    assert gappy.epochs == clean.epochs


def test_a_count_that_became_classes_gets_a_warning_and_a_weight_finds_its_label_in_any_spelling(tmp_path):
    counts = train_on(
        {"t": lines([(n, n % 30) for n in range(0, 700, 7)], "a,visits")}, tmp_path, SMALL, target="visits"
    )
    assert any("looks like a quantity" in each and "trainer.task" in each for each in counts.events)
    truths, spec = (
        lines([(a, b, a > 0) for a, b, _ in ROWS]),
        {"trainer": SMALL["trainer"] | {"class_weights": {True: 3}}},
    )
    assert load(train_on({"t": truths}, tmp_path, spec).latest).trainer.task.weights.by_class.tolist() == [1, 3]


@pytest.mark.parametrize("network", ["mlp", "tabular"])
def test_a_column_that_never_varied_has_no_effect(network, tmp_path):
    content = lines([(a, "2025-03-01", 0, "same", 100 + a) for a, _, _ in ROWS], "a,exported,fee,kind,y")
    model = load(train_on({"t": content}, tmp_path, {"trainer": {"kind": "supervised", "network": network}}).latest)
    first, second = model.predict(
        {"a": [0, 0], "exported": ["2025-03-01", "2031-07-02"], "fee": [0, 500], "kind": ["same", "new"]}
    )
    assert first == pytest.approx(second, abs=1e-5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its training file shows a decimal comma, the day before the month, and codes as whole numbers."""
    rows = [
        (f"{n},5", f"{n + 1}/01/2024", 101 * (1 + n % 3), f"{n} kg", f"{n}:05", 20_240_000 * n, n % 2)
        for n in range(24)
    ]
    content = lines(rows, "amount;day;store;load;at;serial;label", ";")
    return load(train_on({"t": content}, tmp_path_factory.mktemp("model"), SMALL, categories="store").latest)


HEADER, ROW = "amount;day;store;load;at;serial", "1,234;02/03/2024;202.0;7 kg;00:01;20240102"
EXPECTED = [1.234, seconds(2024, 3, 2), 1, 7, 60, 20_240_102]


def test_one_row_is_read_as_the_training_file_was(model, tmp_path):
    assert model.inputs(written({"new": f"{HEADER}\n{ROW}"}, tmp_path)).tolist() == [EXPECTED]
    row = dict(zip(HEADER.split(";"), [1.234, datetime(2024, 3, 2), 202.0, 7, "12:01 am", 20_240_102], strict=True))
    assert model.inputs(row).tolist() == model.inputs([row]).tolist() == [EXPECTED]
    with pytest.raises(DataError, match='"load" holds numbers in lb; in training, numbers in kg'):
        model.predict(row | {"load": "7 lb"})
    with pytest.warns(UnknownValuesWarning, match='1 of 1 rows, the column "store" has an unknown value'):
        model.predict(row | {"store": 999})


def test_each_row_gets_a_prediction_and_keeps_its_cells_as_written(model, tmp_path):
    content = f"id;{HEADER}\n;;;;;;\n007;{ROW}\n\n;;;;;;\n=1;{ROW}\n;;;;;;\n"
    report = model.report(written({"new": content}, tmp_path), keep=["ID", "store"])
    assert list(report) == ["id", "store", "prediction", "probability_0", "probability_1"]
    assert (report["id"].tolist(), report["store"].tolist()) == (["", "007", "", "=1"], ["", "202.0", "", "202.0"])
    with pytest.raises(DataError, match='no column "ids"; did you mean "id"'):
        model.report(written({"new": content}, tmp_path), keep="ids")


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "Polars"])
def test_a_frame_gives_a_frame(model, library):
    columns = {"id": [7, 8]} | {
        name: [cell, None] for name, cell in zip(HEADER.split(";"), ROW.split(";"), strict=True)
    }
    frame = pd.DataFrame(columns, index=["p", "q"]) if library is pd else pl.DataFrame(columns)
    report, probabilities = model.report(frame, keep="id"), model.predict_proba(frame)
    assert isinstance(report, library.DataFrame)
    assert (list(report["id"]), list(getattr(report, "index", "pq"))) == ([7, 8], ["p", "q"])
    assert list(report["probability_1"]) == probabilities[:, 1].tolist()
    assert list(report["prediction"]) == probabilities.argmax(1).tolist() == model.predict(frame).tolist()


def test_a_model_of_a_file_with_no_header_takes_such_files_with_or_without_their_target(tmp_path):
    model = load(
        train_on(
            {"t": lines([(b, c, a) for a, b, c in ROWS], None)}, tmp_path, SMALL, columns="numbered", target="column 2"
        ).latest
    )
    for content in ("3,up,0.5\n", "3,0.5\n", "column 3,column 1\n0.5,3\n"):
        assert model.inputs(written({"new": content}, tmp_path)).tolist() == [[3, 0.5]]
    assert model.inputs(pd.DataFrame([[3, 0.5]])).tolist() == [[3, 0.5]]


def test_pandas_durations_in_parquet_are_those_of_its_csv(tmp_path):
    metadata = json.dumps({"columns": [{"field_name": "wait", "numpy_type": "timedelta64[us]"}]})
    rows = "SELECT range * 60000000 AS wait, range % 2 AS label FROM range(24)"
    duckdb.execute(f"COPY ({rows}) TO '{tmp_path}/t' (FORMAT parquet, KV_METADATA {{pandas: '{metadata}'}})")
    model = load(train_on({"t": (tmp_path / "t").read_bytes()}, tmp_path, SMALL).latest)
    assert model.inputs(tmp_path / "t")[9] == model.inputs(written({"new": "wait\n0 days 00:09:00\n"}, tmp_path)) == 540


def test_a_job_resumes_by_the_rules_that_it_began_with(tmp_path, monkeypatch):
    rows = [(a, f"{b}:00", ["1.1", "1.10", "1.2"][row % 3]) for row, (a, b, _) in enumerate(ROWS)]
    spec = {"trainer": {"kind": "supervised", "network": "mlp", "task": "classification"}, "epochs": 2, "batch_size": 8}
    spec["data"] = written({"t": lines(rows, "a,at,label")}, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("paceline_trainers.data.loading.RULES", 1)
        whole, before = train(None, spec, tmp_path), train(None, spec, tmp_path, stop_at=2)
    after = train(None, before.spec, tmp_path, before.latest)
    assert largest_difference(after.weights, whole.weights) == 0
    assert (load(after.latest).classes, load(after.latest).data.inputs.features[1].kind) == ([1.1, 1.2], "category")
