"""nginx in front of an API, as a team would set it up."""

import socket
import subprocess

from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment, free_port

_SETTINGS = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log access.log;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path body; uwsgi_temp_path body; scgi_temp_path body;
  upstream apis {{ {servers} }}
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate proxy.pem; ssl_certificate_key proxy.key;
    location /paceline/ {{ proxy_pass http://apis/; proxy_read_timeout {idle}s; }}
    location / {{ return 200 "Welcome"; }}
  }}
}}
"""


def certify(folder, name, *options):
    command = [program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


class Nginx:
    """With TLS from a private authority, a path before the API's, and its own default limit of 1 MiB on a body."""

    def __init__(self, folder, *apis, idle_seconds=60):
        """Several APIs take requests in turn."""
        (folder := folder / "nginx").mkdir()
        certify(folder, "ca", "-addext", "keyUsage=keyCertSign")
        leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        certify(folder, "proxy", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
        self._port = free_port()
        self.url = f"https://127.0.0.1:{self._port}/paceline"
        self.authority, self.requests = folder / "ca.pem", folder / "access.log"
        servers = " ".join(f"server {each.removeprefix('http://')};" for each in apis)
        (folder / "nginx.conf").write_text(_SETTINGS.format(port=self._port, servers=servers, idle=idle_seconds))
        command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        self.process = Process(command, clean_environment(), folder / "nginx.log")

    def _listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self._port))

    def __enter__(self):
        self.process.start().await_(self._listens)
        return self

    def __exit__(self, *_):
        self.process.kill()
