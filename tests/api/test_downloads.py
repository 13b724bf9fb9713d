"""The client's downloads, from a stand-in for the API that misbehaves as each test says."""

import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from paceline import Client
from paceline.client import UnreachableError, transport
from paceline.formats.checkpoint import CheckpointError

FILES = {"model/shard 1.bin": bytes(range(256)) * 999, "model/ü/" + "long" * 40: b"", "manifest.json": b"{}"}


def tar_of(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path.endswith("/best"):
            files = {name: {"sha256": hashlib.sha256(data).hexdigest()} for name, data in server.files.items()}
            checkpoint = {"id": server.ids.pop(0), "files": files, "size": sum(map(len, server.files.values()))}
            return self.answer(200, json.dumps(checkpoint).encode())
        if not self.path.endswith("/kept/archive"):
            return self.answer(404, b"")
        start = int(self.headers.get("Range", "0").strip("bytes=-")) if server.knows_ranges else 0
        server.starts.append(start)
        self.answer(206 if start else 200, (server.archive or tar_of(server.files))[start:], next(server.cuts, None))

    def answer(self, status, body, cut=None):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Downloads to tmp_path/out, and returns the offset from which each request for the archive was served."""
    monkeypatch.setattr(transport, "RETRY_SECONDS", 0)

    def run(files=FILES, ids=("kept",), cuts=(), knows_ranges=True, archive=None):
        with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
            vars(server).update(files=files, ids=list(ids), cuts=iter(cuts), knows_ranges=knows_ranges)
            server.archive, server.starts = archive, []
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                with Client(f"127.0.0.1:{server.server_port}", "token") as client:
                    client.download("job-1", tmp_path / "out")
            finally:
                server.shutdown()
        return server.starts

    return run


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_files_with_slashes_arrive_in_one_request_even_if_the_first_best_checkpoint_has_gone(download, tmp_path):
    assert download(ids=["dropped", "kept"]) == [0]
    assert files_in(tmp_path / "out") == FILES


@pytest.mark.parametrize(("knows_ranges", "starts"), [(True, [0, 700, 700, 100_700]), (False, [0, 0, 0, 0])])
def test_a_broken_download_goes_on_from_where_it_broke(download, tmp_path, knows_ranges, starts):
    assert download(cuts=[700, 0, 100_000], knows_ranges=knows_ranges) == starts
    assert files_in(tmp_path / "out") == FILES


def test_one_that_gains_nothing_is_given_up_and_leaves_nothing(download, tmp_path):
    with pytest.raises(UnreachableError, match="keeps breaking off after 700 bytes"):
        download(cuts=[700] + [0] * 20)
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("archive", [b"<html>", tar_of({"manifest.json": b"{}"}), tar_of(FILES)[:9000]], ids=range(3))
def test_an_archive_that_lacks_a_file_or_is_no_tar_leaves_nothing(download, tmp_path, archive):
    with pytest.raises(CheckpointError, match="arrived damaged"):
        download(archive=archive)
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{outside}/x", "link/x", "..", "folder", "file/x"])
def test_a_name_that_leads_outside_the_folder_or_onto_something_else_is_refused(download, tmp_path, name):
    (tmp_path / "out" / "folder").mkdir(parents=True)
    (tmp_path / "out" / "file").write_bytes(b"mine")
    (tmp_path / "outside").mkdir()
    (tmp_path / "out" / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(CheckpointError, match=r"outside|in the way"):
        download(files=FILES | {name.format(outside=tmp_path / "outside"): b"x"})
    assert files_in(tmp_path) == {"out/file": b"mine"}
