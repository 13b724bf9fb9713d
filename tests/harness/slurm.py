"""A real Slurm of two nodes on loopback, with its own key, configuration and ports. It runs as any user."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment, free_port, until

USER = pwd.getpwuid(os.getuid()).pw_name
NODES = ("n1", "n2")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=INFINITE
PartitionName=short Nodes=n1,n2 DefaultTime=1 MaxTime=30
PartitionName=closed Nodes=n1,n2 State=DOWN Hidden=YES
"""


class Slurm:
    def __init__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        folder.chmod(0o755)  # munge insists
        self.settings = {"SLURM_CONF": folder / "slurm.conf"}
        known = {"host": socket.gethostname().partition(".")[0], "user": USER, "folder": folder}
        self.settings["SLURM_CONF"].write_text(CONFIGURATION.format(ports=[free_port() for _ in range(3)], **known))
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.munge = self._daemon("munge", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        self.controller = self._daemon("controller", "slurmctld", "-D")
        self.nodes = {name: self._daemon(name, "slurmd", "-D", "-N", name) for name in NODES}

    def _daemon(self, name, executable, *arguments):
        (folder := self.folder / name).mkdir()
        return Process([program(executable), *arguments], clean_environment(**self.settings), folder / "log")

    def __enter__(self):
        try:
            self.munge.start().await_((self.folder / "munge.pid").exists)
            self.controller.start()
            self.await_nodes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in NODES:
            self.kill_node(name)
        self.controller.kill()
        self.munge.kill()
        shutil.rmtree(self.folder)

    def run(self, executable, *arguments, check=True):
        command = [program(executable), *map(str, arguments)]
        done = subprocess.run(command, env=clean_environment(**self.settings), capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def await_nodes(self):
        """Start the nodes that do not run, and wait until all are idle."""
        for node in self.nodes.values():
            if not node.running:
                node.start()
        idle = ["sinfo", "--noheader", "--Node", "--partition=main", "--format=%t"]
        self.controller.await_(lambda: self.run(*idle, check=False).split() == ["idle"] * len(NODES))

    def jobs(self, states="PENDING,RUNNING,COMPLETING"):
        fields = {"id": "%i", "name": "%j", "state": "%T", "node": "%N"}
        lines = self.run("squeue", "--all", "--noheader", f"--states={states}", "-o", "|".join(fields.values()))
        return [dict(zip(fields, line.split("|"), strict=True)) for line in lines.splitlines()]

    def clear(self):
        self.run("scancel", "--user", USER)
        for name, node in self.nodes.items():
            if not node.running:  # Slurm would wait for its jobs for minutes
                self.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=killed")
        self.run("scontrol", "update", f"NodeName={','.join(NODES)}", "State=UNDRAIN", check=False)
        until(lambda: not self.jobs(), pause=0.2)
        self.await_nodes()

    def processes(self, node):
        """Those of the node's jobs. A `slurmstepd` leaves the daemon that started it, but stays in its folder."""
        steps = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(self.folder / node)]
        found = []
        for step in steps:
            with suppress(psutil.NoSuchProcess):
                found += [step, *step.children(recursive=True)] if step.name() == "slurmstepd" else []
        return found

    def kill_node(self, node):
        """As a power cut would: Slurm goes on listing the node's jobs as running."""
        self.nodes[node].kill()
        for process in self.processes(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
