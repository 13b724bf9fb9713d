"""Files that are read where they lie: their listing, their versions, and ranges of a zip's members."""

import io
import os
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import ChangedObjectError
from paceline.formats.files.archives import is_junk
from paceline.formats.files.folders import read_version, walk
from paceline.formats.files.ranged import FileListing, ListedFile, PlainFiles
from paceline.formats.files.streams import DataError
from paceline.formats.files.zipped import ZipRanges, list_members
from paceline.formats.limits import Limits


@given(st.dictionaries(st.text(), st.tuples(st.integers(0, 2**62), st.text())), st.text())
def test_a_listing_gives_back_any_names_in_their_order(files, other):
    expected = sorted(ListedFile(name, *rest) for name, rest in files.items())
    listing = FileListing(FileListing.of(reversed(expected)).lines)
    assert list(listing) == [listing[index] for index in range(len(listing))] == expected
    assert [listing.find(name) for name in sorted(files)] == expected
    assert bool(listing.find(other)) == (other in files)


def test_a_listing_of_several_pages_loses_no_file():
    files = [ListedFile(f"{number:060}", number, "v") for number in range(40_000)]
    assert list(FileListing.of(files)) == files


def test_a_file_that_changes_or_vanishes_is_named(tmp_path):
    paths = {name: tmp_path / name for name in ("longer", "rewritten", "removed", "piped", "same")}
    for path in paths.values():
        path.write_bytes(b"0123456789")
        os.utime(path, (1, 1))
    files = PlainFiles(paths, tmp_path)
    paths["longer"].write_bytes(b"0123456789!")
    os.utime(paths["longer"], (1, 1))
    paths["rewritten"].write_bytes(b"9876543210")
    for name in ("removed", "piped"):
        paths[name].unlink()
    os.mkfifo(paths["piped"])

    assert files.read(files.listing.find("same"), 7, 99) == b"789"
    for name, fault in {"longer": "has changed", "rewritten": "has changed", "removed": "is gone"}.items():
        with pytest.raises(DataError, match=f"{name} {fault}"):
            files.read(files.listing.find(name), 0, 1)
    with pytest.raises(DataError, match="piped has changed"):
        files.read(files.listing.find("piped"), 0, 1)


def test_a_link_that_is_redirected_is_a_change_even_to_a_file_of_the_same_size_and_time(tmp_path):
    for name in ("data/plain", "data/sub/inner", "shared/linked", "private/linked", "private/inner"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name[:4])
        os.utime(tmp_path / name, (1, 1))
    (data := tmp_path / "data").joinpath("linked").symlink_to("../shared/linked")
    versions = {name: version for name, _, version in walk(data, is_junk)}
    assert {name: read_version(f"{data}/{name}", each, 0, 9) for name, each in versions.items()} == {
        "plain": b"data",
        "sub/inner": b"data",
        "linked": b"shar",
    }

    for name, target in {"plain": "linked", "linked": "linked", "sub": "."}.items():
        (data / name).rename(tmp_path / f"was-{name}")
        (data / name).symlink_to(tmp_path / "private" / target)
    for name, version in versions.items():
        with pytest.raises(ChangedObjectError):
            read_version(f"{data}/{name}", version, 0, 9)


def zipped(contents, method):
    with zipfile.ZipFile(whole := io.BytesIO(), "w", method) as archive:
        for number, content in enumerate(contents):
            with archive.open(f"größe/{number}", "w", force_zip64=number % 2) as file:
                file.write(content)
    return whole


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.binary(max_size=20), st.sampled_from([1, 100, 120_000])), min_size=1, max_size=4),
    st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    st.data(),
)
def test_any_range_of_a_zips_member_is_that_of_the_file_that_was_packed(patterns, method, data):
    whole = zipped(contents := [pattern * times for pattern, times in patterns], method)
    ranges = ZipRanges(lambda start, stop: whole.getvalue()[start:stop])
    for file, content in zip(list_members("a.zip", whole, Limits()), contents, strict=True):
        start, stop = sorted(data.draw(st.integers(0, len(content))) for _ in range(2))
        assert (file.size, ranges.read(file, start, stop)) == (len(content), content[start:stop])


def test_a_zip_that_is_damaged_or_cannot_be_read_by_range_is_refused():
    (file,) = list_members("a.zip", whole := zipped([b"intact"], zipfile.ZIP_STORED), Limits())
    with pytest.raises(DataError, match="größe/0 cannot be read: it fails its CRC"):
        ZipRanges(lambda start, stop: whole.getvalue().replace(b"intact", b"broken")[start:stop]).read(file, 0, 6)
    with pytest.raises(DataError, match="upload the folder, and not a zip"):
        list_members("a.zip", zipped([b"x"], zipfile.ZIP_BZIP2), Limits())
