"""The short cut for Parquet's own types gives what the reader of tables gives, to the last bit."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_trainers.data.cache import Location
from paceline_trainers.data.streaming.typed_columns import typed_columns
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.table import read_table

TIMES = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))
FLOATS = {width: st.floats(allow_infinity=False, width=width) for width in (32, 64)}
COLUMNS = {
    "small": (pa.int8(), st.integers(-128, 127)),
    "large": (pa.uint64(), st.integers(0, 2**64 - 1)),
    "single": (pa.float32(), FLOATS[32]),
    "double": (pa.float64(), FLOATS[64]),
    "on": (pa.date32(), TIMES.map(datetime.datetime.date)),
    "at": (pa.timestamp("ns"), TIMES),
    "zoned": (pa.timestamp("us", "UTC"), TIMES),
    "singles": (pa.list_(pa.float32()), st.lists(st.none() | FLOATS[32], min_size=1, max_size=3)),
    "pair": (pa.list_(pa.int64(), 2), st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=2)),
}


def read(rows, folder, **options):
    pq.write_table(rows, folder / "rows.parquet")
    return read_table(Location("rows", folder, {"rows.parquet": folder / "rows.parquet"}), TableOptions(**options))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.fixed_dictionaries({name: each for name, (_, each) in COLUMNS.items()}), min_size=6, max_size=20))
def test_numbers_dates_and_lists_are_those_of_the_reader(tmp_path_factory, rows):
    rows = pa.Table.from_pylist([*rows, {}], pa.schema({name: kind for name, (kind, _) in COLUMNS.items()}))
    table = read(rows, tmp_path_factory.mktemp("typed"))
    typed = typed_columns(rows, table, table.options)
    assert set(typed) == set(table.columns)
    for name, values in typed.items():
        np.testing.assert_array_equal(values, table.values[:, table.positions[name]], name)


def test_what_a_type_does_not_settle_is_left_to_the_reader(tmp_path):
    plain = {
        "amount": [1.0, -999.0],
        "code": [1, 2],
        "date": [20240101, 20240102],
        "label": [1.1, 2.0],
        "far": [1.0, 2],
    }
    table = read(pa.table(plain), tmp_path, missing=["-999"], categories=["code"], verbatim=["label"])
    typed = typed_columns(pa.table(plain | {"far": [1, np.inf]}), table, table.options)
    np.testing.assert_equal(typed, {"amount": np.array([1, np.nan])})
