"""A download replaces only what an earlier one wrote."""

import hashlib
import io
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.client import WouldReplaceError
from paceline.client.checkpoints import receive
from paceline.formats.files import replacing
from paceline.formats.files.replacing import staged, writing
from tests.e2e.commands import folder_of


def listing(files):
    return {name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()}


def download(files, folder, **options):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    receive({"id": "c", "files": listing(files)}, iter([archive.getvalue()]), folder, **options)


def contents(folder):
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


FILES = st.dictionaries(st.sampled_from(["a", "b", "c/d"]), st.sampled_from([b"1", b"2", b"3"]), min_size=1)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["edit", "download", "force"]), FILES), max_size=6))
def test_no_run_of_downloads_loses_a_users_edit_or_is_refused_without_one(tmp_path_factory, steps):
    folder, expected, ours = tmp_path_factory.mktemp("out"), {}, {}
    for action, files in steps:
        if action == "edit":
            for name, data in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(data)
        elif action == "download" and any(expected.get(n) not in (None, files[n], ours.get(n)) for n in files):
            with pytest.raises(WouldReplaceError, match="--force"):
                download(files, folder)
            files = {}
        else:
            download(files, folder, force=action == "force")
            ours |= files
        expected |= files
        assert contents(folder) == expected


def test_a_checkpoint_that_was_downloaded_elsewhere_is_known_by_its_manifest(tmp_path):
    old = {"model.safetensors": b"old", "tokenizer/vocab.txt": b"old"}
    manifest = {"spec": {}, "epoch": 1, "step": 1, "metrics": {}, "data": {}, "versions": {}, "files": listing(old)}
    folder = folder_of(old | {"manifest.json": json.dumps(manifest)}, tmp_path)
    download(new := dict.fromkeys([*old, "manifest.json"], b"new"), folder)
    assert contents(folder) == new


def test_a_staged_folder_arrives_whole_or_not_at_all(tmp_path):
    def export(*outdated):
        with staged(tmp_path, False, outdated) as draft:
            (draft / "new").write_text("new")

    (tmp_path / "old").write_text("mine")
    with pytest.raises(WouldReplaceError):
        export(tmp_path / "old")
    assert contents(tmp_path) == {"old": b"mine"}
    with writing(tmp_path / "old", force=True):
        (tmp_path / "old").write_text("Paceline's")
    export(tmp_path / "old")
    assert contents(tmp_path) == {"new": b"new"}


def test_a_machine_with_no_home_still_downloads_and_still_refuses(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "file/home"))
    download({"a": b"1"}, tmp_path / "out")
    with pytest.raises(WouldReplaceError):
        download({"a": b"2"}, tmp_path / "out")


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_its_owner_reads_the_record_of_what_was_written(is_shared, tmp_path, monkeypatch):
    (home := tmp_path / "old-home").mkdir()
    (home / ("notes.txt" if is_shared else "written.db")).touch()
    home.chmod(0o755)
    monkeypatch.setenv("PACELINE_HOME", str(home))
    replacing.remember({tmp_path / "model": "a hash"})
    modes = [path.stat().st_mode & 0o777 for path in (home, home / "written.db")]
    assert modes == [0o755 if is_shared else 0o700, 0o600]
