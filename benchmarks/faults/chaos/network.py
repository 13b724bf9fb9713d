"""A private network: the servers on a bridge, and each worker and the APIs' balancer at the end of a cable."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment, is_alive, until

SERVERS = "10.77.0.1"
_INSIDE = "PACELINE_CHAOS_INSIDE"
_BALANCER = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
  access_log off; client_max_body_size 0;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path body; uwsgi_temp_path body; scgi_temp_path body;
  upstream apis {{ {servers} }}
  server {{ listen {address}:80; location / {{ proxy_pass http://apis; }} }}
}}
"""


def run(*words):
    subprocess.run([*map(str, words)], check=True)


def enter_private_network():
    """Start this program again in a new network namespace, so that nothing here touches the machine's own."""
    if not os.environ.get(_INSIDE):
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "bridge0", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{SERVERS}/24", "dev", "bridge0")
    run("ip", "link", "set", "bridge0", "up")


def _namespace_of(pid):
    try:
        return Path(f"/proc/{pid}/ns/net").readlink()
    except OSError:
        return None


class Host:
    """A machine's namespace. It lasts while its keeper's input is open, and so no longer than this program."""

    def __init__(self, number):
        self.address = f"10.77.0.{number + 10}"
        self.cable = f"cable{number}"
        self.keeper = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        until(lambda: _namespace_of(self.keeper.pid) != _namespace_of(os.getpid()))
        self.enter = ["nsenter", f"--net=/proc/{self.keeper.pid}/ns/net"]
        run("ip", "link", "add", self.cable, "type", "veth", "peer", "name", "eth0", "netns", self.keeper.pid)
        run("ip", "link", "set", self.cable, "master", "bridge0", "up")
        run(*self.enter, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            run(*self.enter, "ip", "link", "set", interface, "up")

    def plug(self, connected):
        run("ip", "link", "set", self.cable, "up" if connected else "down")

    def isolate(self, isolated):
        """Isolated hosts reach the servers, but not each other."""
        run("bridge", "link", "set", "dev", self.cable, "isolated", "on" if isolated else "off")

    def block(self, port):
        run(*self.enter, "ip", "rule", "add", "ipproto", "tcp", "dport", port, "prohibit")

    def processes(self):
        """All that lives in this namespace, whoever its parent is by now."""
        here = _namespace_of(self.keeper.pid)
        found = [each for each in psutil.process_iter() if _namespace_of(each.pid) == here]
        return [each for each in found if each.pid != self.keeper.pid and is_alive(each)]


@contextmanager
def balancer(host, apis, folder):
    """nginx on `host`, in front of the APIs. Gives its URL."""
    servers = " ".join(f"server {urlsplit(api.url).netloc} fail_timeout=1s;" for api in apis)
    (folder / "nginx.conf").write_text(_BALANCER.format(servers=servers, address=host.address))
    command = [*host.enter, program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    nginx = Process(command, clean_environment(), folder / "nginx.log").start()
    try:
        nginx.await_((folder / "nginx.pid").exists)
        yield f"http://{host.address}"
    finally:
        nginx.kill()
