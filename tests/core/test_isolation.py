"""Whatever a reader does with a user's file, the process that asked for it lives."""

import ctypes
import gzip
import io
import os
import resource
import time
from pathlib import Path

import duckdb
import pytest

from paceline.formats.files import isolation
from paceline.formats.files.isolation import Allowance, ReaderDiedError, isolated
from paceline.formats.files.streams import ExpansionError
from paceline.formats.inspection import inspect_files
from paceline.formats.limits import Limits
from tests.harness.bad_files import false_parquet, shared_string_workbook

CONTENT = bytes(range(256)) * 1000


def misbehave(names, open_file, how):
    match how:
        case "crash":
            ctypes.string_at(0)
        case "swell":
            bytearray(300 << 20)
        case "spin":
            while True:
                pass
        case "hang":
            time.sleep(600)
        case "raise":
            raise KeyError("\udc80")
    print("a library's chatter", flush=True)
    (file := open_file(names[0])).seek(100_000)
    return [list(file.read(3)), sorted(os.environ)]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    return lambda how, seconds=20: isolated(
        misbehave, ["the-file"], lambda _: io.BytesIO(CONTENT), Allowance(256 << 20, seconds, 0), how=how
    )


def test_a_reader_sees_its_files_and_no_credentials(run):
    read, environment = run("behave")
    assert bytes(read) == CONTENT[100_000:100_003]
    assert not [name for name in environment if name.startswith(("AWS_", "PACELINE_"))]


@pytest.mark.parametrize(("how", "seconds"), [("crash", 20), ("swell", 20), ("spin", 1), ("raise", 20)])
def test_a_reader_that_crashes_or_takes_too_much_gives_an_error_that_names_the_file(run, how, seconds):
    with pytest.raises(ReaderDiedError, match=r"^the-file cannot be read"):
        run(how, seconds)


def test_a_reader_that_hangs_is_killed(run, monkeypatch):
    monkeypatch.setattr(isolation, "WAITING_FACTOR", 0.05)
    with pytest.raises(ReaderDiedError):
        run("hang")


def inspected(content):
    return inspect_files(["t"], lambda _: io.BytesIO(content), Limits())


def test_a_workbook_may_repeat_its_strings_but_not_out_of_all_proportion():
    assert inspected(shared_string_workbook(2000, 2, length=1000)).columns == ["A", "B"]
    with pytest.raises(ExpansionError, match="t cannot be read: its cells repeat more than"):
        inspected(shared_string_workbook(1000, 10))


def test_a_bomb_that_the_check_does_not_see_meets_the_limit_on_memory():
    assert "more than 512 MiB" in inspected(shared_string_workbook(3000, 10, disguise="<!---->")).problem


def test_parquet_is_inspected_by_its_footer_and_nothing_is_unpacked(tmp_path):
    duckdb.execute(f"COPY (SELECT random() AS x, 1 AS y FROM range(100000)) TO '{tmp_path}/t' (FORMAT parquet)")
    packed, false = gzip.compress((tmp_path / "t").read_bytes(), 1), false_parquet(20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        found, refused = inspected(packed), inspected(false)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found.columns == ["x", "y"]
    assert "does not end as one" in refused.problem
