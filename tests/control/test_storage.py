import hashlib
import hmac
import io
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import httpx
import pytest

from paceline.errors import MissingObjectError
from paceline.settings import Settings
from paceline.spec import SpecError
from paceline_control.services import Services
from paceline_control.storage import Storage, StorageError, UnreachableObjectError
from paceline_migrations import upgrade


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


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_the_first_check_makes_composes_bucket(storage):
    with pytest.raises(StorageError):
        (new := Storage("s3://not-yet-made/objects")).folders("job")
    new.check()
    assert not new.folders("job")


def test_any_relative_path_names_an_object(storage):
    storage.check()
    names = ["a#1", "deep/er/a b%20?*[é]~", ".hidden"]
    for name in names:
        storage.put(f"job/{name}", io.BytesIO(name.encode()))
    assert [storage.open(f"job/{name}").read().decode() for name in names] == names
    assert {file.name for file in storage.files(skip=lambda key: key == "ready")} == {f"job/{name}" for name in names}
    with pytest.raises(UnreachableObjectError, match=r"\.\./outside"):
        storage.put("../outside", io.BytesIO())


def put_raw(settings, key, content=b""):
    """obstore will not write such keys, so this signs the request itself."""
    now = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
    url = httpx.URL(f"{settings['AWS_ENDPOINT_URL']}/{settings['PACELINE_STORAGE_URL'][5:]}/{quote(key)}")
    headers = {"host": url.netloc.decode(), "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
    scope, signed = f"{now[:8]}/{settings['AWS_REGION']}/s3/aws4_request", ";".join(headers)
    lines = ["PUT", url.raw_path.decode(), "", *map(":".join, headers.items()), "", signed, "UNSIGNED-PAYLOAD"]
    request = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    digest = f"AWS4{settings['AWS_SECRET_ACCESS_KEY']}".encode()
    for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request}"):
        digest = hmac.digest(digest, text.encode(), "sha256")
    credential = f"Credential={settings['AWS_ACCESS_KEY_ID']}/{scope}"
    headers["authorization"] = f"AWS4-HMAC-SHA256 {credential}, SignedHeaders={signed}, Signature={digest.hex()}"
    httpx.put(url, content=content, headers=headers, trust_env=False).raise_for_status()


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Registers a prefix of the bucket that `settings` describes."""

    def call(settings, prefix):
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        root = settings["PACELINE_STORAGE_URL"]
        cluster = Services(Settings(home=tmp_path, storage_url=tmp_path.as_uri(), data_roots=[root]), timers=False)
        upgrade(cluster.database)
        return cluster.datasets.register("admin", "lake", f"{root}/{prefix}")

    return call


def test_registering_passes_over_folder_markers_and_keeps_empty_files(compose, register):
    settings = compose.new_storage()
    for key in ("photos/", "photos/cat/", "photos/nothing/", "photos/empty.txt"):
        put_raw(settings, key)
    for key in ("photos/cat/1.png", "photos/dog//2.png", "odd/a\tb.png"):
        put_raw(settings, key, b"x")
    found = {file["name"]: file["size"] for file in register(settings, "photos").files}
    assert found == {"cat/1.png": 1, "dog/2.png": 1, "empty.txt": 0}  # SeaweedFS makes one slash of two
    with pytest.raises(SpecError, match=r'source: the key ".*odd/a\tb.png" has .* a control character; rename'):
        register(settings, "odd")


def test_a_key_with_two_slashes_is_named_by_a_store_that_keeps_them_as_amazons_does(register):
    class FileListing(BaseHTTPRequestHandler):
        def do_GET(self):
            entry = "<Key>lake/photos/dog//2.png</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>".encode())

    with HTTPServer(("127.0.0.1", 0), FileListing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"], "test")
        settings |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "PACELINE_STORAGE_URL": "s3://b/lake",
        }
        with pytest.raises(SpecError, match=r'source: the key "lake/photos/dog//2\.png" has "//"'):
            register(settings, "photos")
        server.shutdown()
