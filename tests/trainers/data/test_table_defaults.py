"""By default, a column is read as its writer meant it and as training read it, or the job is refused."""

import gzip
import json
import random
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.formats.files.streams import DataError
from paceline.formats.inspection import inspect_files
from paceline.formats.limits import Limits
from paceline_trainers import UnknownValuesWarning, load
from paceline_trainers.data.tables.table import TableOptions, read_table
from paceline_trainers.engine import TrainingError
from tests.harness.results import largest_difference
from tests.trainers.data.test_table_cases import ROWS, SMALL, book, column, lines, location_of, parquet, seconds
from tests.trainers.data.test_tables import decoded
from tests.trainers.jobs import train, train_on, written, zipped


def trained(content, folder, spec=SMALL, **data):
    return load(train_on({"t": content}, folder, spec, **data).latest)


def inputs(model, content, folder):
    return model.inputs(written({"new": content}, folder)).tolist()


def labelled(labels):
    return lines(enumerate(labels), "a,label").replace("a,", "day,", 1)


def test_na_among_classes_is_refused_and_each_remedy_works(tmp_path):
    content = labelled(["EU", "NA", "APAC"] * 8)
    with pytest.raises(TrainingError, match=r'"NA" in 8 rows, from row 2 .*data.categories.*data.missing'):
        trained(content, tmp_path)
    assert trained(content, tmp_path, categories="label").classes == ["APAC", "EU", "NA"]
    assert trained(content, tmp_path, missing="NA").classes == ["APAC", "EU"]


@pytest.mark.parametrize("labels", [["1.5", "NA", "2.5"], ["up", "", "down"], ["up", "NaN", "down"]])
def test_what_can_only_be_a_gap_in_the_target_is_left_out(labels, tmp_path):
    assert decoded(labelled(labels * 8), tmp_path).target("label", partial=False).rows.size == 16


@pytest.mark.parametrize(
    ("labels", "data", "classes"),
    [
        (["Polish"] * 12 + ["polish"] * 9 + ["POLISH", "polish."], {}, ["Polish", "polish"]),
        (["Yes", "yes", "No", "no"] * 6, {}, ["No", "Yes"]),
        (["CAT;dog", "cat", "Dog", "dog"] + ["CAT", "cat;dog"] * 9, {"label_separator": ";"}, ["CAT", "cat", "dog"]),
    ],
)
def test_classes_that_differ_in_case_stay_apart_if_each_is_common(labels, data, classes, tmp_path):
    recorder = train_on({"t": labelled(labels)}, tmp_path, SMALL, **data)
    assert load(recorder.latest).classes == classes
    assert not any('"polish" as' in event for event in recorder.events)


@pytest.mark.parametrize(("name", "task"), [("class", "classification"), ("SicCode", "classification"), ("cost", None)])
def test_whole_numbers_are_classes_if_their_name_says_so(name, task, tmp_path):
    content = lines([(row / 7, 100 + 10 * (row % 25)) for row in range(100)], f"a,{name}")
    assert trained(content, tmp_path, target=name).data.target.task == (task or "regression")


MIXED = {
    "currencies": [f"{'$¥'[n % 2]}{n + 1}" for n in range(30)],
    "one other currency": [*(f"{n + 1} €" for n in range(30)), "5 £"],
    "thousands of two currencies": [*(f"${n}k" for n in range(1, 20)), "€3k"],
    "per cent and bare": [f"{n + 1}{'%' * (n % 2)}" for n in range(30)],
    "a code and a sign": [*(f"EUR {n + 1}" for n in range(30)), "$5"],
    "codes and signs": [f"{['EUR ', '$'][n % 2]}{n + 1}" for n in range(30)],
    "weights": [f"{n + 1} {['g', 'kg'][n % 2]}" for n in range(30)],
    "weights that repeat": [f"{n + 1} {['g', 'kg'][n % 2]}" for n in range(60)] * 3,
}


@pytest.mark.parametrize("cells", MIXED.values(), ids=MIXED)
def test_a_column_in_several_units_is_refused_unless_it_is_ignored(cells, tmp_path):
    content = lines([(cell, row / 3, row % 2) for row, cell in enumerate(cells)], "amount,a,label")
    with pytest.raises(TrainingError, match=r'"amount" is in more than one unit, as .* row \d+ and .*data.ignore'):
        trained(content, tmp_path)
    assert trained(content, tmp_path, ignore="amount").data.inputs.columns == ["a"]


@pytest.mark.parametrize("cells", [["64 GB", "1 TB"] * 15, [f"{n} {chr(97 + n % 26)}by Road" for n in range(30)]])
def test_a_few_sizes_or_many_streets_are_no_units(cells, tmp_path):
    assert decoded(column(cells), tmp_path).columns["x"].problem is None


def test_a_lone_euro_sign_in_utf_8_is_a_euro_sign(tmp_path):
    content = "d,y\n" + "".join(f"${n}k,1\n" for n in range(1, 20)) + "€3k,2\n"
    assert decoded(content, tmp_path, categories=["d"]).columns["d"].labels[-1] == "€3k"


def test_a_sign_must_be_the_one_that_training_had(tmp_path):
    content = lines([(f"{n}%", f"${n}", n * 3, f"£{n}.5") for n in range(24)], "rate,price,count,target")
    model, row = trained(content, tmp_path), {"rate": "5%", "price": "$300", "count": 2}
    assert model.inputs([row, row | {"price": 300}]).tolist() == [pytest.approx([0.05, 300, 2])] * 2
    assert model.inputs(row | {"rate": 0})[0, 0] == 0
    for change, message in (
        ({"rate": 5}, '"rate" holds plain numbers; in training, numbers in %'),
        ({"price": "¥300"}, r'"price" holds numbers in ¥; in training, numbers in \$'),
        ({"count": "2%"}, '"count" holds numbers in %; in training, plain numbers'),
    ):
        with pytest.raises(DataError, match=message):
            model.predict(row | change)
    with pytest.raises(TrainingError, match='"target" holds numbers in €; in training, numbers in £'):
        trained(content, tmp_path, test=written({"test.csv": content.replace("£", "€")}, tmp_path))


def tickets(count, seed):
    chance, filler = random.Random(seed), ["my", "please", "account", "today", "team", "help", "about", "now"]
    for row in range(count):
        words = [*chance.choices(filler, k=7), ["invoice", "password"][row % 2]]
        yield " ".join(chance.sample(words, 8)), chance.randrange(3), ["billing", "login"][row % 2]


def test_prose_is_read_as_text_and_is_refused_by_a_network_that_cannot(tmp_path):
    content, spec = lines(tickets(200, 0), "message,priority,label"), SMALL | {"epochs": 15, "batch_size": 16}
    found, asked = (train_on({"t": content}, tmp_path, spec, **data) for data in ({}, {"text": "message"}))
    assert largest_difference(found.weights, asked.weights) == 0
    messages, priorities, labels = zip(*tickets(40, 1), strict=True)
    assert (load(found.latest).predict({"message": messages, "priority": priorities}) == labels).mean() > 0.9
    with pytest.raises(TrainingError, match=r'"message" holds prose.*data.ignore'):
        trained(content, tmp_path, {"trainer": {"kind": "supervised", "network": "mlp"}})


@pytest.mark.parametrize(("name", "columns"), [("job title", ["job title", "a"]), ("person", ["a"])])
def test_short_text_is_read_if_its_name_says_that_it_is_prose(name, columns, tmp_path):
    content = lines([(f"word {n}", n / 3, n % 2) for n in range(24)], f"{name},a,label")
    assert trained(content, tmp_path).data.inputs.columns == columns


@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("born", range(1940, 2005)),
        ("DOB", range(1925, 1945)),
        ("x", range(1950, 1999)),
        ("due", range(2015, 2056)),
        ("x", [1969, 2020]),
    ],
)
def test_years_of_two_digits_get_the_century_that_fits_their_column(name, years, tmp_path):
    table = decoded(column([f"20/06/{year % 100:02}" for year in years], name), tmp_path)
    assert table.values[:, 0].tolist() == [seconds(year, 6, 20) for year in years]


def test_years_of_two_digits_that_fill_a_century_are_refused(tmp_path):
    with pytest.raises(DataError, match="Write the years with four digits"):
        decoded(column([f"20/06/{year:02}" for year in range(100)]), tmp_path).usable("x")


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d/%m/%Y"])
def test_a_later_date_has_the_century_and_the_order_that_training_had(form, tmp_path):
    model = trained(column([date(year, 6, 20).strftime(form) for year in range(1940, 2005)], "born"), tmp_path)
    for cell, year in (("01/02/35", 1935), ("01/02/50", 1950), ("01/02/1950", 1950), ("01/02/24", 2024)):
        assert inputs(model, f"born\n{cell}\n", tmp_path) == [[seconds(year, 2, 1)]]


DAYS = [date(2024, 1, 1) + timedelta(days) for days in range(24)]
SERIALS = [(day - date(1899, 12, 30)).days for day in DAYS]
TIMES = [seconds(day.year, day.month, day.day) for day in DAYS]


@pytest.mark.parametrize(
    ("name", "numbers", "values"),
    [
        ("date", SERIALS, TIMES),
        ("OrderDate", [each + 0.25 for each in SERIALS], [each + 6 * 3600 for each in TIMES]),
        ("timestamp", TIMES, TIMES),
        ("created_at", [each * 1000 for each in TIMES], TIMES),
        ("sales_to_date", SERIALS, None),
        ("salary", SERIALS, None),
        ("date", range(1, 25), None),
    ],
)
def test_numbers_are_dates_if_their_name_and_their_size_say_so(name, numbers, values, tmp_path):
    for content in (column(numbers, name), parquet(**{name: numbers})):
        table = decoded(content, tmp_path)
        assert table.columns[name].kind == ("date" if values else "number")
        assert table.values[:, 0].tolist() == (values or list(numbers))


def test_serial_dates_give_the_model_of_the_same_dates_in_writing(tmp_path):
    serial, iso = (train_on({"t": column(each, "date")}, tmp_path, SMALL) for each in (SERIALS, DAYS))
    assert largest_difference(serial.weights, iso.weights) == 0
    for model in (load(serial.latest), load(iso.latest)):
        assert model.inputs({"date": [45292]}) == model.inputs({"date": ["2024-01-01"]}) == seconds(2024, 1, 1)


def test_predict_counts_even_one_unknown_value_and_names_each(tmp_path):
    model = trained(column(["Oslo", "Rome", "Lima"] * 8, "city"), tmp_path)
    with pytest.warns(UnknownValuesWarning, match='in 3 of 103 rows, the column "city" .*: "Bern", "Lima, Peru"'):
        model.predict({"city": ["Lima, Peru", "Bern", "Bern", *["Lima"] * 100]})


def test_a_later_number_has_the_decimal_mark_that_its_column_had_in_training(tmp_path):
    content = lines([(f"{n},5", f"{n}.25", f"{n},5 kg", n % 2) for n in range(24)], "comma;point;load;label", ";")
    model, header = trained(content, tmp_path), ["comma", "point", "load"]
    for new, expected in (
        ('comma,point,load\n"1,000","1,000","1,000 kg"\n', [1, 1000, 1]),
        ("comma\tpoint\tload\n1,000\t2.5\t1\n", [1, 2.5, 1]),
        (parquet(comma=["1,000"], point=[1.125], load=[1.125]), [1, 1.125, 1.125]),
        # These show by themselves that they have decimal points.
        ("comma\tpoint\tload\n1.5\t2\t1,000\n", [1.5, 2, 1000]),
        ("comma,point,load\n1.125,2,3\n", [1.125, 2, 3]),
        (book(Data=[header, [1.125, 2, 3]]), [1.125, 2, 3]),
        ('{"comma": 1.125, "point": 2, "load": "3,000"}', [1.125, 2, 3]),
    ):
        assert inputs(model, new, tmp_path) == [expected]
    assert model.inputs(dict(zip(header, [1.125, 1.125, "1,000"], strict=True))).tolist() == [[1.125, 1.125, 1]]
    alone = trained(lines([(f"{n},5", n % 2) for n in range(24)], "a;label", ";"), tmp_path)
    assert inputs(alone, "a\n1,000\n", tmp_path) == [[1]]


def texts_in(content, folder):
    codes, words = decoded(content, folder, text=["text"], whole_text=True).words("text")
    return [words[code] for code in codes]


STRAY = ["fine", '"good is what they say', "so so", "bad", 'a screen of 12"', "fine too"]


@pytest.mark.parametrize("texts", [STRAY, ['"Jaws" is good', "fine", 'he said "no"'], ["fine", '"never closed', "a"]])
def test_quotes_are_text_in_a_file_with_tabs_that_quotes_nothing(texts, tmp_path):
    assert texts_in(lines([(text, 1) for text in texts], "text\tlabel", "\t"), tmp_path) == texts


def test_stray_quotes_that_would_join_the_rows_of_a_csv_file_are_refused(tmp_path):
    with pytest.raises(DataError, match="line 3 has a quote that is not closed"):
        decoded(lines([(text, 1) for text in STRAY], "text,label"), tmp_path)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.text('ab",\n', max_size=8).map("a{}b".format), min_size=1, max_size=5), st.booleans())
def test_text_that_is_quoted_as_it_should_be_stays_whole(tmp_path_factory, texts, as_json):
    quoted = lines([('"' + text.replace('"', '""') + '"', 1) for text in texts], "text\tlabel", "\t")
    content = "\n".join(json.dumps({"text": text, "label": 1}) for text in texts) if as_json else quoted
    assert texts_in(content, tmp_path_factory.mktemp("quoted")) == texts


RECORDS = [dict(zip(("a", "b", "label"), row, strict=True)) for row in ROWS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
JSONS = {
    "lines": {"t.jsonl": JSON_LINES},
    "an array": {"t.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig")},
    "gzipped, with CRLF": {"t": gzip.compress(JSON_LINES.replace("\n", "\r\n").encode())},
    "in a zip": {"t.zip": zipped({"t.jsonl": JSON_LINES, "info.json": "{}"})},
    "in parts": {"1.jsonl": json.dumps(RECORDS[:9]), "2.jsonl": json.dumps(RECORDS[9:])},
}


@pytest.mark.parametrize("files", JSONS.values(), ids=JSONS)
def test_json_is_the_same_table_as_csv_also_to_the_api(files, tmp_path):
    location = location_of(files, tmp_path)
    assert read_table(location, TableOptions()).values.tolist() == decoded(lines(ROWS), tmp_path).values.tolist()
    found = inspect_files(location.files, location.open, Limits())
    assert (found.form, found.columns, found.problem) == ("table", ["a", "b", "label"], None)


def test_json_lines_train_and_are_predicted_for_with_gaps_where_they_lack_a_key(tmp_path):
    ours, theirs = (train_on({"t": content}, tmp_path, SMALL) for content in (JSON_LINES, lines(ROWS)))
    assert largest_difference(ours.weights, theirs.weights) == 0
    rows = inputs(load(ours.latest), '{"b": 2}\n{"b": null}\n{"id": {"n": 1}, "b": 3, "a": 0.5}\n', tmp_path)
    np.testing.assert_array_equal(rows, [[np.nan, 2], [np.nan, np.nan], [0.5, 3]])


@pytest.mark.parametrize(("row", "message"), [("[1]", "must be an object"), ('{"a": ', "not valid JSON")])
def test_a_bad_row_of_json_is_named_by_its_line(row, message, tmp_path):
    with pytest.raises(DataError, match=f"line 25: .*{message}"):
        decoded(JSON_LINES + row, tmp_path)


def test_a_job_that_began_under_the_earlier_rules_keeps_them_beside_a_newer_job(tmp_path, monkeypatch):
    rows = [
        (
            f"{'$¥'[n % 2]}{n + 5}",
            f"20/06/{50 + n}",
            45292 + n,
            f"this is remark {n}",
            ["NA", "big", "BIG", "low"][n % 4],
        )
        for n in range(24)
    ]
    spec = SMALL | {"epochs": 2, "batch_size": 8}
    spec["data"] = written({"t": lines(rows, "price,born,date,remark,label")}, tmp_path)
    with pytest.raises(TrainingError, match="may be a class"):
        train(None, spec, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("paceline_trainers.data.loading.RULES", 2)
        whole, before = train(None, spec, tmp_path), train(None, spec, tmp_path, stop_at=2)
    after = train(None, before.spec, tmp_path, before.latest)
    assert largest_difference(after.weights, whole.weights) == 0
    assert (model := load(after.latest)).classes == ["big", "low"]
    assert model.inputs({"price": "€3", "born": "20/06/50", "date": 45292}).tolist() == [
        [3, seconds(2050, 6, 20), 45292]
    ]
