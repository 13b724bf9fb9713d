import os
import stat

import pytest

from tests.api.acting import TABLE
from tests.control.test_secret_key import embedded


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    return sorted(path.name for path in folder.iterdir() if path.stat().st_mode & 0o077)


def test_a_home_that_others_could_read_is_closed_with_what_it_held(tmp_path):
    (tmp_path / "home/objects").mkdir(parents=True)
    (tmp_path / "home/objects/earlier").write_text("data")
    embedded(tmp_path / "home").secrets.put("admin", "A", "a")
    assert (open_to_others(tmp_path), open_to_others(tmp_path / "home")) == ([], [])


def test_in_a_folder_that_is_shared_for_other_things_only_ours_are_closed(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "table.npz").write_bytes(TABLE)
    service = embedded(tmp_path)
    with (tmp_path / "table.npz").open("rb") as file:
        service.datasets.add("admin", "table", {"table.npz": file})
    assert (tmp_path / "paceline.db-wal").exists()
    assert (stat.S_IMODE(tmp_path.stat().st_mode), open_to_others(tmp_path)) == (0o755, ["table.npz"])
