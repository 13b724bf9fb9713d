"""A table as people save it gives the clean file's model, or a message that names the cause."""

import csv
import gzip
import io
import random
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.formats.files.streams import DataError
from paceline.formats.limits import Limits
from paceline_trainers import load
from paceline_trainers.data.cache import Location
from paceline_trainers.data.tables.table import TableOptions, read_table
from paceline_trainers.engine import TrainingError
from tests.harness.bad_files import false_parquet, shared_string_workbook
from tests.harness.results import largest_difference
from tests.trainers.jobs import train, train_on, written

HEADER = ["size", "price", "town", "sold", "member", "label"]


def make_rows(count=60):
    chance = random.Random(0)
    for row in range(count):
        size = round(chance.uniform(-5, 5), 2)
        price = None if row % 17 == 3 else round(chance.uniform(500, 90_000), 2)
        town = chance.choice(["Zürich", "Besançon", "Oslo, east", 'The "Hill"'])
        sold = datetime(2024, 1, 1) + timedelta(days=chance.randrange(365))
        yield [size, price, town, sold, chance.random() < 0.5, "größer" if size > 0 else "kleiner"]


ROWS = list(make_rows())


def text(rows=ROWS, header=HEADER, sep=",", number=str, day="%Y-%m-%d", gap="", truth=("false", "true"), **options):
    def cell(value):
        if value is None or isinstance(value, bool):
            return gap if value is None else truth[value]
        return (
            number(value) if isinstance(value, float) else value.strftime(day) if isinstance(value, datetime) else value
        )

    file = io.StringIO()
    csv.writer(file, delimiter=sep, lineterminator="\n", **options).writerows(
        [header, *(map(cell, row) for row in rows)]
    )
    return file.getvalue()


def comma(value):
    return str(value).replace(".", ",")


def workbook(rows, corner=None, sheets=1):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for sheet in [book.active, *(book.create_sheet() for _ in range(sheets - 1))]:
        for row in rows:
            sheet.append(row)
    if corner:
        book.active[corner] = 1
    book.save(file)
    return file.getvalue()


def parquet():
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        database.execute("CREATE TABLE t(size DOUBLE, price DOUBLE, town TEXT, sold DATE, member BOOL, label TEXT)")
        database.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?)", ROWS)
        database.execute(f"COPY t TO '{folder}/t.parquet'")
        return Path(folder, "t.parquet").read_bytes()


def numbered(name, first=0):
    return text([[first + index, *row] for index, row in enumerate(ROWS)], [name, *HEADER])


CLEAN = text()
SAME = {
    "semicolons": text(sep=";"),
    "tabs": text(sep="\t"),
    "pipes": text(sep="|"),
    "decimal commas": text(sep=";", number=comma),
    "decimal commas in quotes": text(number=comma),
    "thousands": text(number="{:,.2f}".format),
    "German thousands": text(sep=";", number=lambda value: f"{value:,.2f}".translate(str.maketrans(".,", ",."))),
    "French thousands and euros": text(
        sep=";", number=lambda value: comma(f"{value:_.2f}").replace("_", "\u202f") + " €"
    ),
    "accounting": text(number=lambda value: f"${value:,.2f}" if value >= 0 else f"(${-value:,.2f})"),
    "per cent": text(number=lambda value: f"{value * 100:.0f}%"),
    "exponents": text(number="{:.8E}".format),
    "a true minus": text(number=lambda value: str(value).replace("-", "\u2212")),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "a BOM": CLEAN.encode("utf-8-sig"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": text(sep="\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 9),
    "no last line end": CLEAN.rstrip(),
    "gzipped": gzip.compress(CLEAN.encode()),
    "a title": f"Sales, by town\n\n{CLEAN}",
    "a padded title": f"Sales;;;;;\nExported;2026-01-05;;;;\n;;;;;\n{text(sep=';', number=comma)}",
    "Excel's hint": f"sep=;\n{text(sep=';')}",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n  \n", 5) + ",,,,,\n,,\n\n",
    "spaces": text(sep="\t").replace("\t", " \t "),
    "a space after each comma": text(sep="\x1f", quoting=csv.QUOTE_ALL).replace("\x1f", ", "),
    "a separator at each end": CLEAN.replace("\n", ",\n"),
    "capitals in the header": text(header=[name.upper() for name in HEADER]),
    "another order": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "pandas' index": numbered(""),
    "pandas' index, saved twice": numbered("Unnamed: 0"),
    "an id": numbered("CustomerID", first=5001),
    "a name for each row": text([[f"row-{index}", *row] for index, row in enumerate(ROWS)], ["name", *HEADER]),
    **{f"gaps as {gap}": text(gap=gap) for gap in ("NA", "?", "#N/A", "nan", "NULL", "-")},
    "a label in capitals": CLEAN.replace("kleiner", "KLEINER", 1),
    "a label with a full stop": CLEAN.replace("kleiner", "kleiner.", 1),
    "an accent as a character of its own": CLEAN.replace("ü", "u\u0308", 1).replace("ö", "o\u0308", 1),
    "Yes and No": text(truth=("No", "Yes")),
    **{
        f"dates as {day}": text(day=day)
        for day in ("%d/%m/%Y", "%-m/%-d/%y", "%d.%m.%Y", "%Y/%m/%d", "%Y%m%d", "%d-%b-%y", "%A, %B %-d, %Y")
    },
    "dates with times": text(day="%m/%d/%Y 12:00:00 AM"),
    "dates in a time zone": text(day="%Y-%m-%dT05:30:00+05:30"),
    "a workbook": workbook([HEADER, *ROWS]),
    "a workbook with a title and a margin": workbook([["Sales"], [], *([None, *row] for row in [HEADER, *ROWS])]),
    "Parquet": parquet(),
}


TINY = {"trainer": {"kind": "supervised", "network": {"hidden": [16], "members": 2}}}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    spec = {"epochs": 10, "batch_size": 16}
    return train_on({"t.csv": CLEAN}, tmp_path_factory.mktemp("clean"), spec)


@pytest.fixture(scope="module")
def clean_weights(tmp_path_factory):
    return train_on({"t.csv": CLEAN}, tmp_path_factory.mktemp("clean"), TINY).weights


def decoded(content, folder, **options):
    location = Location("t", Path(tempfile.mkdtemp(dir=folder)), {"t": Path(written({"t": content}, folder), "t")})
    return read_table(location, TableOptions(**options))


def test_the_clean_file_is_read_as_it_was_written(tmp_path):
    table = decoded(CLEAN, tmp_path)
    assert [column.kind for column in table.columns.values()] == ["number"] * 2 + ["category", "date"] + [
        "category"
    ] * 2
    expected = [[row[0], row[1] or np.nan, row[3].replace(tzinfo=UTC).timestamp()] for row in ROWS]
    np.testing.assert_array_equal(table.values[:, [0, 1, 3]], expected)
    assert table.target("town", partial=False).values.tolist() == [row[2] for row in ROWS]


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_each_way_of_saving_gives_the_clean_files_weights(content, clean_weights, tmp_path):
    recorder = train_on({"table": content}, tmp_path, TINY)
    assert largest_difference(recorder.weights, clean_weights) == 0
    assert recorder.epochs[0]["val/loss"] > 0


def with_cell(row, column, value, rows=ROWS):
    return text(
        [[value if (r, c) == (row, column) else cell for c, cell in enumerate(each)] for r, each in enumerate(rows)]
    )


def with_line(number, change):
    return "".join(
        change(line) if at == number else line for at, line in enumerate(f"Title\n{CLEAN}".splitlines(True), 1)
    )


BAD = {
    "a short row": (with_line(9, lambda line: line.rpartition(",")[0] + "\n"), "line 9 has fewer cells"),
    "a long row": (with_line(30, lambda line: "1," + line), "line 30 has more cells"),
    "an open quote": (CLEAN + '1,2,"Oslo,2024-01-01,true,kleiner\n', "line 62 has a quote"),
    "a word among numbers": (with_cell(7, 0, "tall"), '"size" holds numbers, but "tall" in row 8'),
    "a late word": (with_cell(900, 1, "12 kg", list(make_rows(1000))), '"12 kg" in row 901'),
    "infinity": (with_cell(7, 0, "inf"), '"inf" in row 8'),
    "a day that does not exist": (with_cell(2, 3, "2024-02-31"), '"sold" holds dates, but "2024-02-31" in row 3'),
    "no target in any row": (text([[*row[:5], "NA"] for row in ROWS]), r'"label"\) is the target, and no row has one'),
    "a second header": (CLEAN + CLEAN, '"size" in row 61'),
    "a total": (CLEAN + "1,2,Total,,,\n", "last row is a total"),
    "one class": (text([[*row[:5], "same"] for row in ROWS]), "only one class"),
    "no rows": (text([]), "a header, and no rows"),
    "empty": ("\n\n", "it is empty"),
    "no header": (CLEAN.partition("\n")[2], "line 1 looks like data"),
    "a name twice": (text(header=["a", "a", *HEADER[2:]]), 'two columns are called "a"'),
    "day or month": ("on,label\n01/02/2024,a\n03/04/2024,b\n", r'"01/02/2024" in row 1 .*data.date_order'),
    "thousands or thousandths": ('n,label\n"1,234",a\n"5,678",b\n', r'"1,234" in row 1 .*data.decimal'),
    "the same between semicolons": ("n;label\n1.234;a\n999;b\n", r'"1.234" in row 1 .*data.decimal'),
    "two sheets": (workbook([HEADER, *ROWS], sheets=2), "tables on the sheets"),
    "a cell in the far corner": (workbook([HEADER], corner="XFD1048576"), "spans more than"),
    "one long string in every cell": (shared_string_workbook(1000, 10), "its cells repeat more than"),
    "the same, disguised": (shared_string_workbook(3000, 10, disguise="<!---->"), "needed more than 5.. MiB"),
    "a gzip that only begins like Parquet": (false_parquet(20), "does not end as one"),
    "a cut Parquet file": (parquet()[:-20], "cannot be read"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_bad_table_names_the_file_and_the_place(content, message, tmp_path):
    with pytest.raises(TrainingError, match=f"^the-file.*{message}") as caught:
        train_on({"the-file": content}, tmp_path)
    assert caught.value.kind == "data"


@pytest.mark.parametrize("order", "<>")
def test_a_label_that_is_not_text_names_its_row(order, tmp_path):
    labels = np.array(["a", "b", "c\udc80", "a"], f"{order}U2")
    np.savez(file := io.BytesIO(), x=np.zeros((4, 2)), y=labels)
    with pytest.raises(TrainingError, match=r'array "y".* lone surrogate, in row 2') as caught:
        train_on({"t.npz": file.getvalue()}, tmp_path)
    assert caught.value.kind == "data"


def test_the_spec_settles_what_a_file_leaves_in_doubt(tmp_path):
    content = 'on,n\n01/02/2024,"1,234"\n'
    first, second = datetime(2024, 2, 1, tzinfo=UTC).timestamp(), datetime(2024, 1, 2, tzinfo=UTC).timestamp()
    assert decoded(content, tmp_path, date_order="dmy", decimal=",").values.tolist() == [[first, 1.234]]
    assert decoded(content, tmp_path, date_order="mdy", decimal=".").values.tolist() == [[second, 1234]]


def test_a_column_with_a_fault_can_be_ignored_or_read_as_categories(tmp_path):
    files = {"t.csv": with_cell(7, 0, "tall")}
    assert train_on(files, tmp_path, ignore="size").spec["data"]["features"] == HEADER[1:5]
    assert "category: size" in " ".join(train_on(files, tmp_path, features=["size"], categories=["size"]).events)


def test_spellings_of_one_label_are_merged_with_an_event_unless_the_spec_keeps_them_apart(tmp_path):
    files = {"t.csv": CLEAN.replace("kleiner", "Kleiner", 2)}
    assert 'Read "Kleiner" as "kleiner"' in " ".join(train_on(files, tmp_path).events)
    assert "into 3 classes" in " ".join(train_on(files, tmp_path, categories=["label"]).events)
    assert decoded("gene\nAa\nAA\naa\n", tmp_path).columns["gene"].labels == ["Aa", "AA", "aa"]


def test_events_say_what_was_read_and_what_was_left_out(tmp_path):
    left_out, summary, _ = train_on({"t.csv": numbered("id")}, tmp_path, validation_fraction=0).events
    assert left_out == 'Left out: id (an index). To use one, set data.features: ["*", "id"].'
    assert "number: size, price; category: town, member; date: sold" in summary
    assert f"größer ({sum(row[0] > 0 for row in ROWS)})" in summary


def test_scaling_and_categories_come_from_the_training_rows_alone(tmp_path):
    other = written({"v.csv": text([[1e6, 1.0, "Elsewhere", *row[3:]] for row in ROWS])}, tmp_path)
    size, price, town, *_ = load(train_on({"t.csv": CLEAN}, tmp_path, validation=other).latest).data.inputs.features
    assert (size.mean, size.std) == pytest.approx((np.mean(sizes := [row[0] for row in ROWS]), np.std(sizes)))
    assert price.mean == pytest.approx(np.mean([row[1] for row in ROWS if row[1]]))
    assert (size.flagged, price.flagged) == (False, True)
    assert town.categories == ["Besançon", "Oslo, east", 'The "Hill"', "Zürich"]


def test_predicting_matches_columns_by_name_and_needs_no_target(clean, tmp_path):
    model = load(clean.latest)

    def report(content):
        return model.report(written({"new.csv": content}, tmp_path))

    expected = report(CLEAN)
    assert (expected["prediction"] == [row[5] for row in ROWS]).mean() > 0.9
    np.testing.assert_allclose(expected["probability_größer"] + expected["probability_kleiner"], 1, atol=1e-6)
    shuffled = text([["x", *row[4::-1]] for row in ROWS[::-1]], ["extra", *map(str.title, HEADER[4::-1])], truth="01")
    np.testing.assert_allclose(report(shuffled)["probability_größer"][::-1], expected["probability_größer"], atol=1e-6)
    assert report(text([[4.0, None, "Nowhere", None, None]], HEADER[:5]))["prediction"].tolist() == ["größer"]
    assert model.predict(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))).tolist() == list(
        expected["prediction"]
    )
    with pytest.raises(DataError, match='has no column "price"; did you mean "prices"'):
        report(CLEAN.replace("price", "prices"))
    with pytest.raises(DataError, match='"size" holds text, such as "tall"'):
        report(with_cell(0, 0, "tall", ROWS[:1]))


@pytest.mark.parametrize(
    ("limit", "content"),
    [("max_columns", CLEAN), ("max_categories", CLEAN), ("max_expanded_bytes", gzip.compress(CLEAN.encode()))],
    ids=["columns", "categories", "expansion"],
)
def test_past_a_limit_the_refusal_names_the_setting(limit, content, tmp_path):
    with pytest.raises(TrainingError, match=f"PACELINE_{limit.upper()}"):
        train_on({"t": content}, tmp_path, limits=Limits(**{limit: 3}))


def test_a_second_job_on_the_same_table_decodes_nothing(tmp_path, monkeypatch):
    spec = {"data": {"train": written({"t.csv": CLEAN}, tmp_path)}, "epochs": 1}
    resolved = train(None, spec, tmp_path).spec
    monkeypatch.delattr(duckdb, "connect")
    assert train(None, resolved | {"seed": 1}, tmp_path).epochs


def test_class_weights_give_the_weighted_mean_of_the_rows_losses(tmp_path):
    data = written({"t.csv": CLEAN}, tmp_path)
    trainer = {"kind": "supervised", "network": "mlp", "balance_classes": True, "class_weights": {"kleiner": 3}}
    spec = {"trainer": trainer, "data": {"train": data, "validation": data}, "epochs": 1, "chunk_size": 7}
    recorder = train(None, spec | {"optimizer": {"name": "SGD", "lr": 1e-20}}, tmp_path)
    report, labels = load(recorder.latest).report(data), [row[5] for row in ROWS]
    losses = [-np.log(report[f"probability_{label}"][row]) for row, label in enumerate(labels)]
    weights = [(3 if label == "kleiner" else 1) / labels.count(label) for label in labels]
    for metric in ("train/loss", "val/loss"):
        assert recorder.epochs[0][metric] == pytest.approx(np.average(losses, weights=weights), rel=1e-5)


@settings(max_examples=25)
@given(
    st.lists(st.floats(-1e9, 1e9).map(lambda value: round(value, 2)), min_size=1, max_size=8),
    st.sampled_from([(",", ".,"), (";", ",."), ("\t", ", "), (";", ".'"), (",", ",.")]),
    st.booleans(),
)
def test_any_numbers_in_any_locale_are_read_exactly(tmp_path_factory, values, style, grouped):
    sep, marks = style

    def number(value):
        return format(value, ",.2f" if grouped else ".2f").translate(str.maketrans(".,", marks))

    content = text([[value, "x"] for value in values], ["n", "label"], sep, number)
    assert decoded(content, tmp_path_factory.mktemp("locale")).values[:, 0].tolist() == values
