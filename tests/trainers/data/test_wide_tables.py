"""A table that is read in strips of columns gives what it would give whole."""

import csv
import io

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.formats.files.streams import DataError
from paceline_trainers.data.tables import column_strips
from tests.trainers.data.test_tables import BAD, SAME, decoded


def outcome(content, folder, strip_columns):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column_strips, "STRIP_COLUMNS", strip_columns)
        try:
            table = decoded(content, folder)
        except DataError as error:
            return str(error).removesuffix(", or is over 2 MB long")
    return table.columns, table.values.tobytes()


AWKWARD = ["decimal commas in quotes", "German thousands", "empty rows", "a space after each comma", "Parquet"]
CASES = {name: SAME[name] for name in [*AWKWARD, "a separator at each end"]}
CASES |= {name: BAD[name][0] for name in ("a short row", "a long row", "an open quote", "a total", "no rows")}


@pytest.mark.parametrize("content", CASES.values(), ids=CASES)
def test_strips_give_the_whole_tables_values_or_its_message(content, tmp_path):
    assert outcome(content, tmp_path, 3) == outcome(content, tmp_path, 100)


@settings(max_examples=25)
@given(st.lists(st.lists(st.text('x, "\n', max_size=5), min_size=4, max_size=4), max_size=3), st.booleans())
def test_any_quoted_text_is_cut_between_its_cells(tmp_path_factory, rows, quote_all):
    writer = csv.writer(file := io.StringIO(), quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([list("abcd"), *[list("wxyz")] * 5, *rows])
    content, folder = file.getvalue() + 'w,5" nail,y,z\n', tmp_path_factory.mktemp("strips")
    assert outcome(content, folder, 3) == outcome(content, folder, 100)


@pytest.mark.thorough
def test_a_table_of_as_many_columns_as_are_allowed_is_read(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 10_000)).round(3)
    np.savetxt(file := io.StringIO(), values, "%s", ",", header=",".join(f"f{n}" for n in range(10_000)), comments="")
    np.testing.assert_array_equal(decoded(file.getvalue(), tmp_path).values, values)


@pytest.mark.parametrize(("metadata", "kind"), [('["zip \\"code\\"", "gone"]', "category"), ("[not JSON", "number")])
def test_a_parquet_file_may_mark_its_own_categories(metadata, kind, tmp_path):
    options = f"FORMAT parquet, KV_METADATA {{'paceline.categories': '{metadata}'}}"
    duckdb.execute(f'''COPY (SELECT range AS "zip ""code""", 1 AS n FROM range(3)) TO '{tmp_path}/p' ({options})''')
    columns = decoded((tmp_path / "p").read_bytes(), tmp_path).columns
    assert [column.kind for column in columns.values()] == [kind, "number"]
