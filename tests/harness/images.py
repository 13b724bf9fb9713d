"""Container images made from this machine's programs, and Debian's docker-registry on loopback to serve them."""

import base64
import gzip
import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.harness.compose import ROOT, program
from tests.harness.processes import Process, free_port

PATH = f"{os.environ['PATH']}:{ROOT / '.tools' / 'bin'}"
"""For a worker that is to run images."""
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
USER, PASSWORD, _BCRYPT = "ada", "open sesame", "$2b$04$6JcfX0YnMZW30jZxAsbL7ukkokg478hZ138kDewWKN9JPwI2tlCsO"
TOOLS = ("cat", "env", "ln", "ls", "mkdir", "rm", "sleep", "touch", "tee")
_TYPE = "application/vnd.oci.image"
_FOR_TORCH = (
    *("torch", "torchgen", "functorch", "filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy"),
    "typing_extensions.py",
)
_UNUSED = re.compile(r"/(tests?|site-packages|idlelib|ensurepip|config-3[^/]*|torch/(include|bin))$|\.opt-\d\.pyc$")


def require_tools():
    for name in ("apptainer", "skopeo", "bwrap", "docker-registry"):
        program(name)


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def entry(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    for field, value in {"size": len(content), "mode": 0o755, **fields}.items():
        setattr(info, field, value)
    return info, io.BytesIO(content)


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, type=kind, linkname=str(target))


def tar(*entries, files={}, keep=None):  # noqa: B006
    """`files` has this machine's files and folders, by their names in it."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", dereference=True, format=tarfile.GNU_FORMAT) as made:
        for name, path in files.items():
            made.add(path, name.lstrip("/"), filter=keep)
        for each in entries:
            made.addfile(*each)
    return buffer.getvalue()


def libraries_of(*programs):
    found = subprocess.run(["ldd", *programs], capture_output=True, text=True, env={"PATH": PATH}).stdout
    return {path: path for path in re.findall(r"(/\S+) \(0x", found) if "site-packages" not in path}


def system(*shells):
    """A layer with a few of coreutils, and no Python."""
    files = {f"bin/{name}": program("dash" if name == "sh" else name) for name in (*TOOLS, *shells)}
    return tar(entry("etc/passwd"), entry("etc/group"), files=files | libraries_of(*files.values()))


def python_with_torch():
    """A layer with this machine's Python and torch in /opt/python, and no Paceline."""
    standard, site = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    inside, python = f"opt/python/lib/{standard.name}", Path(sys.executable).resolve()
    files = {"opt/python/bin/python": python, inside: standard}
    files |= {f"opt/packages/{name}": site / name for name in _FOR_TORCH}
    files |= {"opt/packages/torch/bin/torch_shm_manager": site / "torch/bin/torch_shm_manager"}
    files |= libraries_of(python, *standard.glob("lib-dynload/*.so"), *site.glob("torch/lib/*.so"))
    torchrun = entry(
        "opt/python/bin/torchrun", b"#!/opt/python/bin/python\nimport torch.distributed.run as r\nr.main()"
    )
    return tar(torchrun, files=files, keep=lambda info: None if _UNUSED.search(info.name) else info)


TORCH_VARIABLES = {"PATH": "/opt/python/bin:/bin", "PYTHONPATH": "/opt/packages", "PYTHONWARNINGS": "ignore"}


class MadeImage:
    def __init__(self, *layers, variables={}, architecture=ARCHITECTURE, compress=True):  # noqa: B006
        pairs = [f"{name}={value}" for name, value in ({"PATH": "/bin"} | variables).items()]
        settings = {"Env": pairs, "Entrypoint": ["/bin/cat", "/no-such-file"], "WorkingDir": "/bin"}
        self.layers, ids = layers, list(map(digest_of, layers))
        about = {"architecture": architecture, "os": "linux", "config": settings}
        self.config = json.dumps(about | {"rootfs": {"type": "layers", "diff_ids": ids}}).encode()
        packed = [gzip.compress(each, 1, mtime=0) for each in layers] if compress else layers
        self.blobs = dict(zip(map(digest_of, packed) if compress else ids, packed, strict=True))
        kind = f"{_TYPE}.layer.v1.tar{'+gzip' * compress}"
        listed = [{"mediaType": kind, "digest": digest, "size": len(blob)} for digest, blob in self.blobs.items()]
        self.blobs[digest_of(self.config)] = self.config
        self.manifest = _document("manifest", config=_described("config", self.config), layers=listed)
        self.digest, self.architecture = digest_of(self.manifest), architecture

    def as_docker_save(self):
        names = [f"{number}.tar" for number in range(len(self.layers))]
        listing = json.dumps([{"Config": "config.json", "RepoTags": ["made:1"], "Layers": names}]).encode()
        return tar(*map(entry, ["manifest.json", "config.json", *names], [listing, self.config, *self.layers]))

    def as_oci_archive(self):
        files = {
            f"blobs/{key.replace(':', '/')}": each for key, each in (self.blobs | {self.digest: self.manifest}).items()
        }
        files["index.json"] = _document("index", manifests=[_described("manifest", self.manifest)])
        return tar(*map(entry, files, files.values()), entry("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'))


def _described(kind, content):
    return {"mediaType": f"{_TYPE}.{kind}.v1+json", "digest": digest_of(content), "size": len(content)}


def _document(kind, **fields):
    return json.dumps({"schemaVersion": 2, "mediaType": f"{_TYPE}.{kind}.v1+json", **fields}).encode()


class DockerRegistry:
    def __init__(self, folder, private=False):
        folder.mkdir()
        self.address = f"127.0.0.1:{free_port()}"
        storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
        settings = {"version": "0.1", "storage": storage, "http": {"addr": self.address}}
        if private:
            (folder / "users").write_text(f"{USER}:{_BCRYPT}\n")
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "users")}}
        (folder / "settings.yml").write_text(json.dumps(settings))
        self.process = Process([program("docker-registry"), "serve", folder / "settings.yml"], {}, folder / "log")
        self.http = httpx.Client(base_url=f"http://{self.address}", auth=(USER, PASSWORD), trust_env=False, timeout=120)

    def __enter__(self):
        def answers():
            with suppress(httpx.TransportError):
                return self.http.get("/v2/").is_success

        self.process.start().await_(answers)
        return self

    def __exit__(self, *_):
        self.process.kill()

    def logged_in(self, home):
        """A home folder, as after `docker login`."""
        (home / ".docker").mkdir(parents=True)
        login = {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
        (home / ".docker/config.json").write_text(json.dumps({"auths": {self.address: login}}))
        return home

    def push(self, name, *images):
        """Returns the reference and the digest. Several images become one, for several architectures."""
        repository, _, tag = name.partition(":")
        for image in images:
            for digest, blob in image.blobs.items():
                place = httpx.URL(self.http.post(f"/v2/{repository}/blobs/uploads/").headers["Location"])
                self.http.put(place.copy_add_param("digest", digest), content=io.BytesIO(blob)).raise_for_status()
            self._put(repository, image.digest, image.manifest)
        each = [
            _described("manifest", i.manifest) | {"platform": {"os": "linux", "architecture": i.architecture}}
            for i in images
        ]
        self._put(repository, tag, top := _document("index", manifests=each) if images[1:] else images[0].manifest)
        return f"{self.address}/{name}", digest_of(top)

    def _put(self, repository, name, document):
        kind = {"Content-Type": json.loads(document)["mediaType"]}
        self.http.put(f"/v2/{repository}/manifests/{name}", content=document, headers=kind).raise_for_status()


class Gate(ThreadingHTTPServer):
    """Stands before a registry, and sends only half of each layer until it is opened."""

    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), _Passage)
        self.registry, self.address = registry, f"127.0.0.1:{self.server_port}"
        self.opened, self.layers_asked = threading.Event(), 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.opened.set()
        self.shutdown()
        self.server_close()


class _Passage(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = self.server.registry.http.get(
            self.path, headers={"Accept": ", ".join(self.headers.get_all("Accept", []))}
        )
        content, is_layer = answer.content, answer.content.startswith(b"\x1f\x8b")
        self.server.layers_asked += is_layer
        with suppress(ConnectionError):
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2])
            if is_layer:
                self.server.opened.wait()
            self.wfile.write(content[len(content) // 2 :])

    def log_message(self, *_):
        pass
