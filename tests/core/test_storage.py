import io

import httpx
import pytest

from paceline.storage import MissingObjectError, Storage


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return Storage((tmp_path / "a folder").as_uri())
    for name, value in (settings := request.getfixturevalue("compose").new_storage()).items():
        monkeypatch.setenv(name, value)
    return Storage(settings["PACELINE_STORAGE_URL"])


def test_an_object_of_several_blocks_comes_back_whole_and_by_range(storage):
    content = bytes(range(251)) * 40_000
    storage.check()
    storage.put("a/b", io.BytesIO(content))
    assert storage.size("a/b") == len(content)
    assert b"".join(storage.read("a/b", 0, len(content))) == content
    assert b"".join(storage.read("a/b", 1000, 9_000_000)) == content[1000:9_000_000]


def test_deleting_a_prefix_spares_one_that_merely_begins_like_it(storage):
    for key in ("job/step-1/x", "job/step-10/x"):
        storage.put(key, io.BytesIO(b"x"))
    for _ in range(2):
        storage.delete("job/step-1")
    assert storage.size("job/step-10/x") == 1
    assert "job/step-10" in storage.folders("job")
    with pytest.raises(MissingObjectError):
        storage.size("job/step-1/x")


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_composes_object_store_serves_nothing_without_a_key(storage, compose):
    storage.put("private", io.BytesIO(b"x"))
    assert httpx.get(f"http://127.0.0.1:{compose.ports['8333']}/paceline", trust_env=False).status_code == 403
    assert httpx.get(f"http://127.0.0.1:{compose.ports['8888']}/buckets/", trust_env=False).status_code == 404
