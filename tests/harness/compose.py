"""Runs the services of docker-compose.yml as plain processes, with that file's own commands and settings.

Only what a container would supply is changed: host names, ports and folders.
"""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg
import yaml
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.harness.processes import Process, clean_environment, free_port

ROOT = Path(__file__).parents[2]
COMPOSE_FILE = ROOT / "docker-compose.yml"
SERVICES = yaml.safe_load(COMPOSE_FILE.read_text())["services"]
SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "S3_SECRET", "PACELINE_TOKEN", "PACELINE_SECRET_KEY")

_FROM_CONDA = "micromamba create -p .tools -c conda-forge -f .ci/programs.txt"
_INSTALL = {
    "postgres": "apt-get install postgresql",
    "initdb": "apt-get install postgresql",
    "pg_isready": "apt-get install postgresql",
    "pg_dump": "apt-get install postgresql",
    "psql": "apt-get install postgresql",
    "redis-server": "apt-get install redis-server",
    "redis-cli": "apt-get install redis-server",
    "bwrap": "apt-get install bubblewrap",
    "ip": "apt-get install iproute2",
    "pasta": "apt-get install passt",
    **dict.fromkeys(("sbatch", "scancel", "scontrol", "sinfo", "squeue"), "apt-get install slurm-client"),
    "munged": "apt-get install munge",
    "apptainer": _FROM_CONDA,
    "etcd": _FROM_CONDA,
    "kube-apiserver": _FROM_CONDA,
    "weed": _FROM_CONDA,
    "docker-compose": _FROM_CONDA,
}


class NotInstalledError(Exception):
    pass


def program(name):
    if name == "python":
        return sys.executable
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [Path(sys.executable).parent, *debian, os.environ["PATH"], "/usr/sbin", ROOT / ".tools" / "bin"]
    if not (path := shutil.which(name, path=os.pathsep.join(map(str, folders)))):
        raise NotInstalledError(f"{name} is not installed: {_INSTALL.get(name, f'apt-get install {name}')}")
    return path


def s3_store(settings):
    return S3Store.from_url(
        settings["PACELINE_STORAGE_URL"],
        endpoint=settings["AWS_ENDPOINT_URL"],
        access_key_id=settings["AWS_ACCESS_KEY_ID"],
        secret_access_key=settings["AWS_SECRET_ACCESS_KEY"],
        region=settings["AWS_REGION"],
        client_options={"allow_http": True},
    )


class Compose:
    """The file's servers, each started when it is first asked for. They listen on `host` alone."""

    def __init__(self, host="127.0.0.1"):
        self.host = host
        self.secrets = {name: secrets.token_hex(12) for name in SECRETS}
        self.ports = {port: str(free_port()) for port in ("5432", "6379", "8333", "9333", "8080", "8888")}
        self.ports["19333"] = str(int(self.ports["9333"]) + 10_000)
        self.folder = Path(tempfile.mkdtemp(prefix="paceline-"))
        self.folder.chmod(0o755)
        self._servers = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name, server in self._servers.items():
            if name == "postgres" and server.running:
                server.stop(signal.SIGQUIT)  # lets it give its shared memory back
            server.kill()
        shutil.rmtree(self.folder)

    def translate(self, text, **ports):
        ports = self.ports | ports
        text = re.sub(r"\b\d{4,5}\b", lambda match: ports.get(match[0], match[0]), str(text))
        text = re.sub(r"(?<=[@/])(postgres|redis|seaweedfs)(?=:)|0\.0\.0\.0", self.host, text)
        text = text.replace("=/data", f"={self.folder}/seaweedfs")
        text = re.sub(r"\$\{\w+:-([^}]*)}", r"\1", text)
        return re.sub(r"\$\{(\w+):\?[^}]*}", lambda match: self.secrets[match[1]], text)

    def settings(self, service):
        return {name: self.translate(value) for name, value in SERVICES[service]["environment"].items()}

    def command(self, service, **ports):
        first, *rest = SERVICES[service].get("entrypoint", []) + SERVICES[service]["command"]
        return [program(first), *(self.translate(word, **ports) for word in rest)]

    def healthy(self, service, **ports):
        _, first, *rest = SERVICES[service]["healthcheck"]["test"]
        check = [program(first), *(self.translate(word, **ports).replace("127.0.0.1", self.host) for word in rest)]
        environment = clean_environment(**self.settings(service))
        return subprocess.run(check, env=environment, capture_output=True, timeout=30).returncode == 0

    def server(self, service):
        """The process of postgres, redis or seaweedfs, running and healthy."""
        if service not in self._servers:
            self._servers[service] = self._create(service)
        server = self._servers[service]
        if not server.running:
            server.start().await_(lambda: self.healthy(service))
            if service == "seaweedfs":
                server.await_(self._takes_a_write)
        return server

    def _takes_a_write(self):
        """SeaweedFS is healthy before it has made the volumes that a first write needs."""
        store = s3_store(self.settings("api"))
        with suppress(BaseError):
            store.put("first-write", bytes(100_000))
            store.delete("first-write")
            return True
        return False

    def _create(self, service):
        command, settings = self.command(service), self.settings(service)
        folder = self.folder / service
        folder.mkdir(exist_ok=True)
        options = {"cwd": folder}
        if service == "postgres":
            # What the image's entry point does. PostgreSQL refuses to run as root.
            if os.getuid() == 0:
                options |= {"user": "nobody"}
                shutil.chown(folder, "nobody")
            (folder / "password").write_text(settings["POSTGRES_PASSWORD"])
            settings["PGDATA"] = folder / "data"
            initdb = [program("initdb"), "--no-sync", "--encoding=UTF8", "--locale=C", "--auth=scram-sha-256"]
            initdb += [f"--username={settings['POSTGRES_USER']}", "--pwfile=password"]
            subprocess.run(initdb, env=clean_environment(**settings), check=True, capture_output=True, **options)
            with (folder / "data" / "pg_hba.conf").open("a") as rules:
                rules.write("host all all all scram-sha-256\n")
            command += ["-c", f"unix_socket_directories={folder}"]
        return Process(command, clean_environment(**settings), self.folder / f"{service}.log", **options)

    def new_database(self, template="template1"):
        """The URL of an empty database, or of a copy of the one named `template`."""
        self.server("postgres")
        server_url = self.settings("api")["PACELINE_DATABASE_URL"].rpartition("/")[0]
        name = f"paceline_{secrets.token_hex(4)}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return f"{server_url}/{name}"

    def new_storage(self):
        """The settings of an empty prefix in the bucket."""
        self.server("seaweedfs")
        settings = self.settings("api")
        keys = {name: value for name, value in settings.items() if name.startswith("AWS_")}
        return keys | {"PACELINE_STORAGE_URL": f"{settings['PACELINE_STORAGE_URL']}/{secrets.token_hex(4)}"}
