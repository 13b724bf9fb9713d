"""A real kube-apiserver and etcd on loopback, with RBAC, and a stand-in for the scheduler and the kubelet."""

import base64
import json
import re
import secrets
import signal
import ssl
import subprocess
from contextlib import suppress

import httpx

from paceline.periodic import Periodic
from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment, free_port

IMAGE = "registry.example.com/paceline:latest"
"""The only image that the stand-in can pull. It stands for this checkout."""


class Kubernetes:
    def __init__(self, folder):
        self.folder = folder
        port, client, peer = free_port(), *(f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.url = f"https://127.0.0.1:{port}"
        self.token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        key = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key.pem", "-out", "cert.pem"]
        key += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([program("openssl"), *key], cwd=folder, check=True, capture_output=True)
        etcd = [f"--listen-client-urls={client}", f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}"]
        self.etcd = Process([program("etcd"), *etcd], clean_environment(), folder / "etcd.log")
        options = {
            "etcd-servers": client,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # which refuses loopback
            "secure-port": port,
            "tls-cert-file": "cert.pem",
            "tls-private-key-file": "key.pem",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": "key.pem",
            "service-account-signing-key-file": "key.pem",
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        command = [program("kube-apiserver"), *(f"--{name}={value}" for name, value in options.items())]
        self.server = Process(command, clean_environment(), folder / "apiserver.log")
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=ssl.create_default_context(cafile=folder / "cert.pem"),
            trust_env=False,
            timeout=60,
        )

    def __enter__(self):
        try:
            self.etcd.start()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.server.kill()
        self.etcd.kill()

    def start(self):
        self.server.start().await_(self._ready)

    def _ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def call(self, method, path, body=None, **parameters):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self.http.request(method, path, json=body, params=parameters, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def create(self, document, **parameters):
        """As `kubectl create` does, which refuses a field that it does not know."""
        group = f"/apis/{document['apiVersion']}" if "/" in document["apiVersion"] else "/api/v1"
        place = f"/namespaces/{name}" if (name := document["metadata"].get("namespace")) else ""
        path = f"{group}{place}/{document['kind'].lower()}s"
        made = self.call("POST", path, document, fieldValidation="Strict", **parameters)
        if document["kind"] == "Namespace":  # the controller manager's job
            account = {"name": "default", "namespace": document["metadata"]["name"]}
            self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})
        return made

    def kubeconfig(self, namespace, account=None):
        """The file with which a client is that service account, or else the administrator."""
        token = self.token
        if account:
            path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
            token = self.call("POST", path, {"spec": {}})["status"]["token"]
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "cert.pem")}
        settings = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        (path := self.folder / f"{namespace}-{account}.kubeconfig").write_text(json.dumps(settings))
        return path

    def pods(self, namespace):
        return self.call("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]

    def container(self, namespace, container):
        """The command and the variables that a kubelet would give it."""

        def data(kind, name):
            found = self.call("GET", f"/api/v1/namespaces/{namespace}/{kind}/{name}")["data"]
            return {key: base64.b64decode(each).decode() if kind == "secrets" else each for key, each in found.items()}

        def expand(text):
            return re.sub(r"\$\$|\$\((\w+)\)", lambda at: variables.get(at[1], at[0]) if at[1] else "$", text)

        variables = {}
        for source in container.get("envFrom", []):
            ((kind, reference),) = source.items()
            variables |= data({"secretRef": "secrets", "configMapRef": "configmaps"}[kind], reference["name"])
        for each in container.get("env", []):
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            value = data("secrets", secret["name"])[secret["key"]] if secret else expand(each.get("value", ""))
            variables[each["name"]] = value
        first, *rest = map(expand, container.get("command", []) + container.get("args", []))
        return [program(first), *rest], variables


class Kubelet:
    """Runs each pod's command as a process, and reports on it as a kubelet does. Volumes and limits have no effect."""

    def __init__(self, cluster, namespace, folder, **settings):
        self.cluster, self.namespace, self.folder, self.settings = cluster, namespace, folder, settings
        self.full = False
        """Whether new pods stay unschedulable."""
        self.processes = {}
        self._told = set()
        self._timer = Periodic("kubelet", self._round, 0.3)

    def __enter__(self):
        self._timer.__enter__()
        return self

    def __exit__(self, *_):
        self._timer.__exit__()
        for process in self.processes.values():
            process.kill()

    def _round(self):
        for pod in self.cluster.pods(self.namespace):
            name = pod["metadata"]["name"]
            path = f"/api/v1/namespaces/{self.namespace}/pods/{name}"
            process = self.processes.get(name)
            if "deletionTimestamp" not in pod["metadata"]:
                self.cluster.call("PATCH", f"{path}/status", {"status": self._run(pod, path)})
            elif not (process and process.running):
                self.cluster.call("DELETE", path, gracePeriodSeconds=0)
            elif name not in self._told:
                self._told.add(name)
                process.popen.send_signal(signal.SIGTERM)

    def _run(self, pod, path):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        if "nodeName" not in pod["spec"]:
            if self.full:
                why = {"reason": "Unschedulable", "message": "0/1 nodes are available: 1 Insufficient nvidia.com/gpu."}
                return {"conditions": [{"type": "PodScheduled", "status": "False", **why}]}
            self.cluster.call("POST", f"{path}/binding", {"metadata": {"name": name}, "target": {"name": "node"}})
        if container["image"] == IMAGE and name not in self.processes:
            command, variables = self.cluster.container(self.namespace, container)
            environment = clean_environment(PACELINE_HOME=self.folder / name, **self.settings | variables)
            self.processes[name] = Process(command, environment, self.folder / f"{name}.log").start()
        if not (process := self.processes.get(name)):
            why = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{container["image"]}"'}
            phase, state = "Pending", {"waiting": why}
        elif process.running:
            phase, state = "Running", {"running": {}}
        else:
            status = process.popen.returncode
            phase, state = "Failed" if status else "Succeeded", {"terminated": {"exitCode": status}}
            if status and container["terminationMessagePolicy"] == "FallbackToLogsOnError":
                state["terminated"]["message"] = process.log.read_text()[-2048:]
        return {"phase": phase, "containerStatuses": [{"name": container["name"], "state": state}]}
