"""What an image adds to a job: to its first start, to a warm start, and to a training loop.

The loop is timed in turns under Paceline and under plain `apptainer exec --compat`, in the same unpacked image.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.setting import embedded, spread
from tests.e2e.commands import folder_of, log
from tests.harness import images
from tests.harness.images import DockerRegistry, MadeImage
from tests.harness.results import train

LOOP = """
import sys, time, torch
torch.set_num_threads(1)
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(784, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
rows, labels = torch.randn(128, 784), torch.randint(10, (128,))
for step in range(-50, steps := int(sys.argv[1])):
    began = time.perf_counter() if step <= 0 else began
    network.zero_grad()
    torch.nn.functional.cross_entropy(network(rows), labels).backward()
    for each in network.parameters():
        each.data -= 0.01 * each.grad
print(128 * steps / (time.perf_counter() - began))
"""


def start_seconds(client, spec):
    """From the submit until the command's first instruction."""
    began = time.time()
    job = train(client, spec | {"command": "echo $EPOCHREALTIME"}, 300)
    return float(log(client, job["id"])[-1]) - began


def plain_rate(service, code, words):
    (root,) = service.home.glob("cache/image-*/root")
    variables = [f"--env={name}={value}" for name, value in images.TORCH_VARIABLES.items()]
    folders = ["--no-mount=home", f"--bind={code}", f"--cwd={code}"]  # the image's libpython may lie in that home
    command = ["apptainer", "--silent", "exec", "--userns", "--compat", *variables, *folders]
    environment = {"PATH": images.PATH, "APPTAINER_CONFIGDIR": service.home.parent}
    return float(subprocess.check_output([*command, root, *words], env=environment))


def measure(registry, name, code, mode, arguments):
    settings = {"PACELINE_ALLOW_USER_CODE": mode, "PATH": images.PATH, "PACELINE_SANDBOX_OPEN": registry.address}
    with embedded("--devices", 1, "--accelerator", "cpu", **settings) as service:
        client, words = service.client, ["python", "loop.py", str(arguments.steps)]
        print(f"PACELINE_ALLOW_USER_CODE={mode}\n  first start: {start_seconds(client, {'image': name}):.1f} s")
        for label, spec in {"in the image": {"image": name}, "with no image": {}}.items():
            print(f"  warm start {label}, s: {spread([start_seconds(client, spec) for _ in range(arguments.starts)])}")
        ours, plain = [], []
        for _ in range(arguments.turns):
            ours.append(float(log(client, train(client, {"image": name, "code": code, "command": words})["id"])[-1]))
            plain.append(plain_rate(service, code, words))
        print(f"  rows/s as a job: {spread(ours, 0)}\n  rows/s under plain Apptainer: {spread(plain, 0)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"--starts": 10, "--turns": 4, "--steps": 1000}.items():
        parser.add_argument(option, type=int, default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, DockerRegistry(Path(folder, "registry")) as registry:
        layers = images.system("sh", "bash"), images.python_with_torch()
        name = registry.push("torch:1", MadeImage(*layers, variables=images.TORCH_VARIABLES, compress=False))[0]
        print(f"The image has {sum(map(len, layers)) / 1e6:.0f} MB, uncompressed.")
        for mode in ("true", "sandboxed"):
            measure(registry, name, folder_of({"loop.py": LOOP}, folder), mode, arguments)
