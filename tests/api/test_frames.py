"""pandas and Polars frames as datasets. Polars reads back what the server stored, as DuckDB wrote some of it."""

import json
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from paceline import Client
from paceline.errors import PacelineError
from tests.api.acting import on_sqlite

pytestmark = on_sqlite

NOON = datetime(2024, 7, 1, 12, 30, 15, 250)
COLUMNS = {
    "count": (pl.Int64, [2**60 + 1, None, -3]),
    "price": (pl.Float64, [0.1 + 0.2, None, 1e-300]),
    "sold": (pl.Boolean, [True, None, False]),
    'it\'s, a "note"': (pl.String, ["Zürich\n007", None, ""]),
    "day": (pl.Date, [date(1969, 12, 31), None, date(2024, 2, 29)]),
    "time": (pl.Datetime("us"), [NOON, None, NOON]),
    "instant": (pl.Datetime("us", "UTC"), [NOON.replace(tzinfo=UTC), None, NOON.replace(tzinfo=UTC)]),
}


@pytest.fixture
def client(http):
    with Client(str(http.base_url), "the-token") as connected:
        yield connected


@pytest.fixture
def arrived(client, tmp_path):
    def upload(frame):
        dataset = client.upload(frame)
        (path,) = (tmp_path / "objects").glob(f"datasets/{dataset['id']}/*")
        assert (dataset["form"], dataset["problem"]) == ("table", None)
        return pl.read_parquet(path), json.loads(pl.read_parquet_metadata(path)["paceline.categories"])

    return upload


def test_a_pandas_frame_arrives_with_its_values_types_gaps_dates_and_categories(arrived):
    frame = pd.DataFrame({name: pd.Series(values, dtype=object) for name, (_, values) in COLUMNS.items()})
    frame = frame.astype({"count": "Int64", "price": float, "sold": "boolean", "time": "datetime64[us]"})
    frame["instant"] = pd.to_datetime(frame["instant"]).dt.tz_convert("Asia/Tokyo")
    frame["town"] = ["Oslo", None, "Bern"]
    frame["zone's"] = pd.Categorical([10, None, 2])
    frame["band"] = pd.cut([1, np.nan, 7], [0, 5, 10])
    frame["wait"] = pd.to_timedelta([1.5, None, 60], "s")
    frame["month"] = pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M")
    frame["rare"] = pd.arrays.SparseArray([0, 1, 0])
    before = frame.copy()

    table, categories = arrived(frame)
    assert {name: (table[name].dtype, table[name].to_list()) for name in COLUMNS} == COLUMNS
    assert table.drop(COLUMNS).to_dict(as_series=False) == {
        "town": ["Oslo", None, "Bern"],
        "zone's": ["10", None, "2"],
        "band": ["(0, 5]", None, "(5, 10]"],
        "wait": [1.5, None, 60.0],
        "month": [datetime(2024, 1, 1), None, datetime(2024, 3, 1)],
        "rare": [0, 1, 0],
    }
    assert categories == ["zone's", "band"]
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("lazy", [False, True])
def test_so_does_a_polars_frame(arrived, lazy):
    frame = pl.DataFrame([pl.Series(name, values, dtype) for name, (dtype, values) in COLUMNS.items()]).with_columns(
        zone=pl.Series(["10", None, "2"], dtype=pl.Categorical), wait=pl.Series([timedelta(seconds=1.5), None, None])
    )
    table, categories = arrived(frame.lazy() if lazy else frame)
    assert {name: (table[name].dtype, table[name].to_list()) for name in COLUMNS} == COLUMNS
    assert table.drop(COLUMNS).rows() == [("10", 1.5), (None, None), ("2", None)]
    assert categories == ["zone"]


def test_one_word_late_in_a_column_of_numbers_is_not_lost(arrived):
    table, _ = arrived(pd.DataFrame({"size": [*range(5001), "large", *range(5000)]}))
    assert table["size"][5000:5003].to_list() == ["5000", "large", "0"]


SALES = pd.DataFrame({"shop": ["b", "a", "b"], "sum": [1, 2, 3]})


@pytest.mark.parametrize(
    ("frame", "columns"),
    [
        (SALES.iloc[[2, 0, 0]], {"shop": ["b", "b", "b"], "sum": [3, 1, 1]}),
        (SALES.set_index("shop"), SALES.to_dict("list")),
        (SALES.set_index("shop", drop=False), SALES.to_dict("list")),
        (SALES.set_index("shop", append=True), SALES.to_dict("list")),
        (pd.DataFrame([[1, 2]], pd.to_datetime([NOON])), {"index": [NOON], "0": [1], "1": [2]}),
        (SALES.groupby("shop").agg(["min", "max"]), {"shop": ["a", "b"], "sum_min": [2, 1], "sum_max": [2, 3]}),
    ],
)
def test_an_index_becomes_columns_unless_it_only_numbers_the_rows(arrived, frame, columns):
    assert arrived(frame)[0].to_dict(as_series=False) == columns


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame(), "no columns"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), 'two columns of the frame are called "a"'),
        (pl.DataFrame({"a": [1], "A": [2]}), 'two columns of the frame are called "a"'),
        (pd.DataFrame({"z": [1j]}), 'the column "z" holds complex numbers'),
        (pl.DataFrame({"o": [object()]}), 'the column "o" holds Python objects'),
    ],
)
def test_a_frame_that_cannot_be_a_table_is_refused_with_the_cause(client, frame, message):
    with pytest.raises(PacelineError, match=message):
        client.upload(frame)


def test_frames_in_a_spec_are_uploaded_once_and_different_ones_get_different_names(client):
    other = pl.DataFrame({"shop": ["a"], "sum": [4]})
    spec = {"trainer": "supervised", "data": SALES}
    first = client.submit(spec, overrides={"data.target": "sum", "data.test": other})["spec"]["data"]
    again = client.dry_run(spec | {"data": {"train": SALES.copy(), "target": "sum"}})["data"]

    datasets = client.datasets()
    assert {each["id"] for each in datasets} == {first["train"], first["test"]}
    assert again["train"] == first["train"]
    assert len({each["name"] for each in datasets}) == 2
    assert client.upload(SALES, "sales")["name"] == "sales"
