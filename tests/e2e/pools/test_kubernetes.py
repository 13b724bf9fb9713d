"""Pools against a real kube-apiserver, with the manifests of deploy/kubernetes. A stand-in runs the pods."""

import base64
import json
import secrets
import signal
import subprocess
from copy import deepcopy

import pytest
import yaml

from paceline.errors import PacelineError
from paceline_cli.pools.kubernetes import KubernetesBackend
from tests.e2e.specs import TOTAL, WINE, digits
from tests.harness.compose import ROOT
from tests.harness.kubernetes import IMAGE, Kubelet, Kubernetes
from tests.harness.pools import TOKEN, recipe
from tests.harness.processes import Process, clean_environment, free_port, until
from tests.harness.results import succeed
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, http_client

pytestmark = pytest.mark.slow

POD = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "main", "image": IMAGE}]}}


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def namespace(kubernetes):
    name = f"test-{secrets.token_hex(3)}"
    kubernetes.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    return name


def apply(kubernetes, name):
    documents = yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())
    return {each["kind"]: kubernetes.create(each) for each in documents}


def add_secret(kubernetes, namespace, name, **values):
    metadata = {"name": name, "namespace": namespace}
    kubernetes.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values})


def container_of(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container


def pod_file(folder, pod=POD, **container):
    pod = deepcopy(pod)
    pod["spec"]["containers"][0] |= container
    (path := folder / "pod.yaml").write_text(yaml.safe_dump(pod))
    return path


def names(pods):
    return [each["metadata"]["name"] for each in pods]


@pytest.mark.thorough
def test_the_shipped_pool_makes_pods_finds_them_after_a_restart_and_deletes_them(kubernetes, pools, tmp_path):
    client, made, namespace = pools.client, apply(kubernetes, "pool.yaml"), "paceline-workers"
    add_secret(kubernetes, namespace, "worker-token", token=pools.token)
    (tmp_path / "pod.yaml").write_text(made["ConfigMap"]["data"]["pod.yaml"])
    command, variables = kubernetes.container(namespace, container_of(made["Deployment"]))
    command = [word.replace("/etc/paceline", str(tmp_path)) for word in command]
    command += ["--name", pools.name, "--accelerator=cpu", "--idle-seconds=3", "--poll-seconds=0.5"]
    account = made["Deployment"]["spec"]["template"]["spec"]["serviceAccountName"]
    variables |= {"PACELINE_URL": client.url, "KUBECONFIG": kubernetes.kubeconfig(namespace, account)}

    with Kubelet(kubernetes, namespace, tmp_path, PYTHONPATH=HOOKS) as kubelet:
        kubelet.full = True
        pool = pools.run(command, **variables)
        script = Script(tmp_path, action="hold", at=33)
        job_id = pools.submit(digits(name=script.name))
        pools.await_reason(job_id, "Insufficient nvidia.com/gpu")
        (pod,) = kubernetes.pods(namespace)
        spec = pod["spec"]
        assert pools.token not in json.dumps(pod)
        assert (spec["restartPolicy"], spec["terminationGracePeriodSeconds"]) == ("Never", 130)
        (mount,), (volume,) = spec["containers"][0]["volumeMounts"], spec["volumes"]
        assert (mount["mountPath"], volume["emptyDir"]) == ("/dev/shm", {"medium": "Memory"})

        pool.stop(signal.SIGKILL)
        kubelet.full = False
        pools.run(command, **variables)
        script.await_hold(120)
        assert names(kubernetes.pods(namespace)) == names([pod]) == [each["pilot"] for each in pools.workers()]

        kubernetes.call("DELETE", f"/api/v1/namespaces/{namespace}/pods/{pod['metadata']['name']}")  # as a drain does
        assert succeed(client, job_id)["attempt"] == 2
        assert script.steps() == list(range(TOTAL))
        until(lambda: not kubernetes.pods(namespace) and not pools.workers(), pause=0.3)
        assert len(kubelet.processes) == 2

    (rule,) = made["Role"]["rules"]
    for verb in rule["verbs"]:
        fewer = rule | {"verbs": [each for each in rule["verbs"] if each != verb]}
        role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles/pool"
        kubernetes.call("PATCH", role, {"rules": [fewer]})
        refusal = pools.refusal("kubernetes", "--pod", tmp_path / "pod.yaml", **variables)
        assert f'cannot {verb} resource "pods"' in refusal


def test_the_shipped_api_migrates_starts_and_passes_its_probe(kubernetes, compose, tmp_path):
    made = apply(kubernetes, "api.yaml")
    compose.server("redis")
    settings = compose.settings("api") | {"PACELINE_DATABASE_URL": compose.new_database()} | compose.new_storage()
    add_secret(kubernetes, "paceline", "paceline", **settings)
    command, variables = kubernetes.container("paceline", container_of(made["Job"]))
    subprocess.run(command, env=clean_environment(**variables), check=True, capture_output=True)

    command, variables = kubernetes.container("paceline", container := container_of(made["Deployment"]))
    ((port,), (exposed,)), local = (container["ports"], made["Service"]["spec"]["ports"]), str(free_port())
    assert exposed["targetPort"] == port["name"] == container["readinessProbe"]["httpGet"]["port"]
    assert made["Service"]["spec"]["selector"] == made["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert f"http://api.paceline.svc:{exposed['port']}" in (ROOT / "deploy/kubernetes/pool.yaml").read_text()
    command = [{str(port["containerPort"]): local, "0.0.0.0": "127.0.0.1"}.get(word, word) for word in command]
    api = Process(command, clean_environment(**variables), tmp_path / "api.log").start()
    try:
        api.await_(lambda: "The API and the dashboard are at" in api.log.read_text())
        probe = container["readinessProbe"]["httpGet"]["path"]
        api.await_(lambda: http_client(f"http://127.0.0.1:{local}", "none").get(probe).is_success)
    finally:
        api.kill()


def test_users_text_stays_text_and_the_token_is_in_a_secret_and_a_bad_image_is_the_jobs_reason(
    kubernetes, namespace, pools, tmp_path
):
    pools.name, label = "Größe/H100 (new)", "note=$(PACELINE_WORKER_TOKEN) $$"
    pod = pod_file(tmp_path, image="registry.example.com/typo")
    pools.start("kubernetes", "--pod", pod, "--label", label, KUBECONFIG=kubernetes.kubeconfig(namespace))
    job_id = pools.submit(WINE)
    (made,) = until(lambda: kubernetes.pods(namespace), pause=0.3)
    command, variables = kubernetes.container(namespace, made["spec"]["containers"][0])
    assert {f"--label={label}", f"--pool={pools.name}"} < set(command)
    assert variables == {"PACELINE_URL": pools.client.url, "PACELINE_WORKER_TOKEN": pools.token}
    assert not any(each in json.dumps(made) for each in (pools.token, base64.b64encode(pools.token.encode()).decode()))

    with Kubelet(kubernetes, namespace, tmp_path):
        pools.await_reason(job_id, 'Back-off pulling image "registry.example.com/typo"')
        until(lambda: names([made])[0] not in names(kubernetes.pods(namespace)), pause=0.3)


def test_a_pod_that_dies_at_its_start_has_its_last_lines_in_the_jobs_reason(kubernetes, namespace, pools, tmp_path):
    pod = pod_file(tmp_path, env=[{"name": "PACELINE_URL", "value": "http://127.0.0.1:1"}])
    with Kubelet(kubernetes, namespace, tmp_path):
        pools.start("kubernetes", "--pod", pod, KUBECONFIG=kubernetes.kubeconfig(namespace))
        assert "status 1" in pools.await_reason(pools.submit(WINE), "http://127.0.0.1:1")


def test_while_the_api_is_down_pods_are_unknown_and_then_a_pending_one_goes_with_its_job(
    kubernetes, namespace, pools, tmp_path
):
    pools.start("kubernetes", "--pod", pod_file(tmp_path), KUBECONFIG=kubernetes.kubeconfig(namespace))
    job_id = pools.submit(WINE)
    pods = until(lambda: kubernetes.pods(namespace), pause=0.3)

    def fault():
        return next(each["fault"] for each in pools.client.pools() if each["name"] == pools.name)

    kubernetes.server.kill()
    try:
        assert f"no answer from Kubernetes at {kubernetes.url}" in until(fault, pause=0.3)
    finally:
        kubernetes.start()
    until(lambda: not fault(), 150, pause=0.3)
    assert names(kubernetes.pods(namespace)) == names(pods)

    pools.client.cancel(job_id)
    until(lambda: not kubernetes.pods(namespace), pause=0.3)


def test_a_wrong_pod_file_or_cluster_is_named_at_the_start(kubernetes, namespace, tmp_path, monkeypatch):
    gpus = {"limits": {"nvidia.com/gpu": 8}}
    wrong = {
        'unknown field "spec.containers[0].resource"': {"resource": gpus},
        "spec.containers[0].image: Required value": {"image": ""},
        "limit of nvidia.com/gpu is 8, but --devices is 1": {"resources": gpus},
        "leave out the worker's command": {"command": ["sleep", "infinity"]},
        "take the token out": {"env": [{"name": "PACELINE_WORKER_TOKEN", "value": TOKEN}]},
    }
    files = {words: pod_file(tmp_path, **change).read_text() for words, change in wrong.items()}
    files["this is a Deployment of apps/v1"] = "apiVersion: apps/v1\nkind: Deployment"
    files["is not a manifest of one Pod"] = ""
    files["line 1, column 7"] = "spec: [1"
    files['namespaces "absent" not found'] = yaml.safe_dump(POD | {"metadata": {"namespace": "absent"}})

    def refusal(text):
        (file := tmp_path / "pod.yaml").write_text(text)
        with pytest.raises(PacelineError) as caught:
            KubernetesBackend(recipe(tmp_path), file, None, 1).check()
        return str(caught.value)

    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig(namespace)))
    for words, text in files.items():
        assert words in (message := refusal(text))
        assert "pod.yaml" in message
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    assert "check KUBECONFIG" in refusal(yaml.safe_dump(POD))
