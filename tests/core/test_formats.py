import csv
import io
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.formats.arrays import open_arrays
from paceline.formats.files.archives import members, write_zip
from paceline.formats.files.streams import DataError
from paceline.formats.limits import Limits
from paceline.formats.tables.spreadsheet import write_csv


def test_text_that_a_spreadsheet_would_run_is_quoted_and_numbers_are_left_alone():
    file = io.StringIO()
    write_csv(file, [["=1+1", "@a", " +cmd", "-2", -2.5, "a,b", None]])
    assert next(csv.reader(io.StringIO(file.getvalue()))) == ["'=1+1", "'@a", "' +cmd", "-2", "-2.5", "a,b", ""]


def saved(save):
    file = io.BytesIO()
    save(file, np.arange(40.0).reshape(10, 4))
    return file.getvalue()


@given(st.sampled_from([saved(np.save), saved(np.savez), saved(np.savez_compressed)]), st.data())
def test_any_damage_to_a_file_gives_arrays_or_an_error_that_names_it(content, data):
    position = data.draw(st.integers(0, len(content) - 1))
    damaged = content[:position] + data.draw(st.binary(max_size=3)) + content[position + 1 :]
    try:
        with open_arrays({"the-file": io.BytesIO(damaged)}) as arrays:
            for array in arrays.values():
                assert sum(map(len, array.blocks())) == np.prod(array.shape)
    except DataError as error:
        assert "the-file" in str(error)  # noqa: PT017


def test_a_latin_1_name_is_read_from_a_zip_and_named_when_a_folder_is_packed(tmp_path):
    (tmp_path / "x").write_bytes(b"x")
    write_zip({"caf?.png": tmp_path / "x"}, file := io.BytesIO())
    with zipfile.ZipFile(io.BytesIO(file.getvalue().replace(b"caf?", b"caf\xe9"))) as archive:
        assert [archive.read(entry) for entry in members(archive, Limits()).values()] == [b"x"]
    with pytest.raises(DataError, match=r'"caf\\xe9.png" is not UTF-8'):
        write_zip({os.fsdecode(b"caf\xe9.png"): tmp_path / "x"}, io.BytesIO())
