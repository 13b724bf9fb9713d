"""Pilots as bare pods. Paceline replaces one that ends, so no controller must."""

import hashlib
import json
import os
from copy import deepcopy
from http import HTTPStatus
from pathlib import Path
from typing import Any

import yaml
from kubernetes import client, config
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import DynamicApiError
from urllib3.exceptions import HTTPError

from paceline.errors import OutageError, PacelineError
from paceline_cli.pools.backend import TOKEN_VARIABLE, Recipe, Sighting

Json = dict[str, Any]

POOL_LABEL = "paceline/pool"
GPUS = "nvidia.com/gpu"
REQUEST_SECONDS = 20
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_POD_DEFAULTS = {
    "terminationGracePeriodSeconds": 130,  # a worker takes up to 120 s to store its checkpoints
    "automountServiceAccountToken": False,
    "enableServiceLinks": False,  # a Service's variables could pass for settings
    "shareProcessNamespace": True,  # so that the worker is not process 1, which would have to reap orphans
}
# A pod that waits for one of these holds its GPUs and does nothing.
_NEVER_STARTS = {"CreateContainerConfigError", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName"}


class KubernetesBackend:
    def __init__(self, recipe: Recipe, file: Path, namespace: str | None, devices: int) -> None:
        self._recipe, self._file = recipe, file
        self._secret = f"{recipe.key}-{hashlib.sha256(recipe.token.encode()).hexdigest()[:8]}"
        try:
            (self._template,) = filter(None, yaml.safe_load_all(file.read_bytes()))
            self._complete(self._template, devices)
        except (yaml.YAMLError, PacelineError) as error:
            raise PacelineError(f"{file}: {error}") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise PacelineError(f"{file} is not a manifest of one Pod, with a list in spec.containers") from None
        connection, usual = _connect()
        # Not the typed client, which would drop a misspelt field before the API could name it. It needs no discovery.
        self._api = DynamicClient(connection, discoverer=lambda *_: None)
        named = self._template["metadata"].pop("namespace", None)
        self._namespace = namespace or named or usual
        self._outputs: dict[str, str] = {}

    def _complete(self, pod: Json, devices: int) -> None:
        if (pod["apiVersion"], pod["kind"]) != ("v1", "Pod"):
            raise PacelineError(f"this is a {pod['kind']} of {pod['apiVersion']}, and the pool needs a Pod of v1")
        if self._recipe.token in json.dumps(pod, default=str):
            raise PacelineError("take the token out, as many can read a pod; the pool keeps it in a Secret")
        metadata = pod["metadata"] = pod.get("metadata") or {}
        metadata["labels"] = (metadata.get("labels") or {}) | {POOL_LABEL: self._recipe.key}
        spec = pod["spec"] = _POD_DEFAULTS | pod["spec"] | {"restartPolicy": "Never"}
        worker = _worker_of(spec["containers"])
        if worker.get("command") or worker.get("args"):
            raise PacelineError("leave out the worker's command and args, as the pool sets them")
        limits = (worker.get("resources") or {}).get("limits") or {}
        if (gpus := str(limits.get(GPUS))).isdigit() and int(gpus) != devices:
            raise PacelineError(f"its limit of {GPUS} is {gpus}, but --devices is {devices}")
        worker["terminationMessagePolicy"] = "FallbackToLogsOnError"  # so that we need no right to read logs
        variables: dict[str, Json] = {
            "PACELINE_URL": {"value": _literal(self._recipe.url)},
            TOKEN_VARIABLE: {"valueFrom": {"secretKeyRef": {"name": self._secret, "key": "token"}}},
        }
        if spec.get("hostNetwork"):  # otherwise the pod's name resolves to its address
            variables["PACELINE_ADVERTISE"] = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        for owner, field in [(worker, "env"), (worker, "volumeMounts"), (spec, "volumes")]:
            owner[field] = owner.get(field) or []
        given = {each["name"] for each in worker["env"]}
        worker["env"] += [{"name": name, **source} for name, source in variables.items() if name not in given]
        self._needs_secret = TOKEN_VARIABLE not in given
        # NCCL and DataLoader use it, and a container's own has 64 MB.
        if not any(each["mountPath"].rstrip("/") == "/dev/shm" for each in worker["volumeMounts"]):
            worker["volumeMounts"].append({"name": "paceline-shm", "mountPath": "/dev/shm"})
            spec["volumes"].append({"name": "paceline-shm", "emptyDir": {"medium": "Memory"}})

    def check(self) -> None:
        pilot = self._recipe.new_pilot()
        try:
            self._call("post", "pods", self._pod(pilot), dryRun="All", fieldValidation="Strict")
        except PacelineError as error:
            if "exceeded quota" not in str(error):
                raise PacelineError(f"cannot make a pod of {self._file}: {error}") from None
        self.pilots()
        self._call("delete", f"pods/{pilot}", allow=HTTPStatus.NOT_FOUND, dryRun="All")
        if self._needs_secret:
            metadata = {"name": self._secret, "labels": {POOL_LABEL: self._recipe.key}}
            secret = {"metadata": metadata, "immutable": True, "stringData": {"token": self._recipe.token}}
            try:
                self._call("post", "secrets", secret, allow=HTTPStatus.CONFLICT)
            except PacelineError as error:
                remedy = f"allow that, or give the worker in {self._file} a {TOKEN_VARIABLE} from a Secret of yours"
                raise PacelineError(f"cannot make a Secret for the token: {error}; {remedy}") from None

    def start(self, pilot: str) -> None:
        self._call("post", "pods", self._pod(pilot))

    def pilots(self) -> dict[str, Sighting]:
        found = self._call("get", "pods", labelSelector=f"{POOL_LABEL}={self._recipe.key}")["items"]
        pods = {pod["metadata"]["name"]: pod for pod in found}
        self._outputs = {name: _state_of(pod).get("terminated", {}).get("message", "") for name, pod in pods.items()}
        return {name: _sighting(pod) for name, pod in pods.items()}

    def stop(self, pilot: str) -> None:
        self._call("delete", f"pods/{pilot}", allow=HTTPStatus.NOT_FOUND)

    def output(self, pilot: str) -> str:
        return self._outputs.get(pilot, "")

    def _pod(self, pilot: str) -> Json:
        pod: Json = deepcopy(self._template)
        pod["metadata"]["name"] = pilot
        _worker_of(pod["spec"]["containers"])["command"] = [_literal(word) for word in self._recipe.command(pilot)]
        return pod

    def _call(self, method: str, path: str, body: Json | None = None, allow: int | None = None, **query: str) -> Any:
        path = f"/api/v1/namespaces/{self._namespace}/{path}"
        options = {"query_params": [*query.items()], "serialize": False, "_request_timeout": REQUEST_SECONDS}
        try:
            return json.loads(self._api.request(method, path, body, **options).data)
        except DynamicApiError as error:
            if error.status != allow:
                raise PacelineError(f"Kubernetes answered {error.status}: {error.summary()}") from None
        except HTTPError as error:
            raise OutageError(f"no answer from Kubernetes at {self._api.configuration.host}: {error}") from None


def _connect() -> tuple[client.ApiClient, str]:
    """As kubectl does: with a kubeconfig if there is one, and else as this pod. Also gives the usual namespace."""
    settings = client.Configuration()
    settings.retries = False
    file = os.environ.get("KUBECONFIG") or str(Path("~/.kube/config").expanduser())
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ and not Path(file).exists():
            config.load_incluster_config(settings)
            namespace = _OWN_NAMESPACE.read_text()
        else:
            config.load_kube_config(file, client_configuration=settings)
            namespace = config.list_kube_config_contexts(file)[1]["context"].get("namespace", "default")
    except (config.ConfigException, yaml.YAMLError) as error:
        raise PacelineError(f"cannot tell which cluster to use; check KUBECONFIG: {error}") from None
    return client.ApiClient(settings), namespace


def _literal(word: str) -> str:
    """Kubernetes would replace $(NAME) with that variable."""
    return word.replace("$", "$$")


def _worker_of(containers: list[Json]) -> Json:
    return next((each for each in containers if each.get("name") == "worker"), containers[0])


def _state_of(pod: Json) -> Json:
    name = _worker_of(pod["spec"]["containers"])["name"]
    return next((each["state"] for each in pod["status"].get("containerStatuses", []) if each["name"] == name), {})


def _sighting(pod: Json) -> Sighting:
    status, state = pod["status"], _state_of(pod)
    if "deletionTimestamp" in pod["metadata"]:
        return Sighting("stopping")
    # The container is asked first, as a sidecar keeps the pod running.
    if ending := state.get("terminated"):
        return Sighting("ended", _words(status) or f"{ending.get('reason', 'ended')} with status {ending['exitCode']}")
    if status["phase"] in ("Succeeded", "Failed"):
        return Sighting("ended", _words(status))
    if "running" in state:
        return Sighting("running")
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    causes = [each["state"].get("waiting", {}) for each in containers]
    if fatal := next((each for each in causes if each.get("reason") in _NEVER_STARTS), None):
        return Sighting("ended", _words(fatal))
    causes += [each for each in status.get("conditions", []) if each["status"] == "False"]
    return Sighting("pending", next(filter(None, map(_words, causes)), ""))


def _words(cause: Json) -> str:
    return ": ".join(cause[key] for key in ("reason", "message") if cause.get(key))
