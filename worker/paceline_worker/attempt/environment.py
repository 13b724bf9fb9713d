"""Decides what an attempt's own code runs in: its Python, its variables, and the files and GPUs that it sees."""

import os
import sys
from pathlib import Path

from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.runtime.image import Image
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.runtime.view import TMPDIR, Exposure
from paceline_worker.workload import LocalDataset, UserEnvironment

DOWNLOADS = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}
"""The variables that say where libraries keep what they download, each with its folder in the user's cache."""


class EnvironmentBuilder:
    def __init__(self, scope: AttemptScope) -> None:
        self._context, self._assignment, self._spec = scope.context, scope.assignment, scope.spec
        self._owner_key, self._held, self._scratch = scope.owner_key, scope.held, scope.scratch

    def build(
        self,
        secrets: dict[str, str],
        datasets: dict[str, LocalDataset],
        packages: Path | None,
        kernels: Path | None,
        image: Image | None,
    ) -> UserEnvironment:
        context, passed = self._context, self._context.server.passed
        commands = [packages / "bin", packages / "worker-bin"] if packages else []
        path = os.pathsep.join(map(str, [*commands, Path(sys.executable).parent, passed.get("PATH", os.defpath)]))
        on_gpus = self._assignment.devices if context.info.accelerator == "cuda" else []
        gpus = list(dict.fromkeys(map(context.health.gpu, on_gpus)))
        variables = passed | {"PATH": path, "CUDA_VISIBLE_DEVICES": visible_devices(gpus, passed)}
        nodes, neighbours = self._assignment.nodes, self._assignment.neighbours
        runtime = context.policy.runtime(nodes, neighbours) if self._spec.factories() else Runtime()
        if runtime.network:  # it has none of the host's interfaces
            variables = {name: value for name, value in variables.items() if not name.endswith("_SOCKET_IFNAME")}
        if runtime.sandbox:
            variables |= {"CUDA_VISIBLE_DEVICES": visible_devices(range(len(gpus)), {})}  # only their files are there
        if image:
            runtime = context.tools.fit(runtime).model_copy(update={"image": image})
            variables = image.inherited(variables, has_gpus=bool(gpus))
        if runtime.is_confined:
            for name in ("home", "tmpdir"):
                (self._scratch / name).mkdir()
            variables |= {"HOME": str(self._scratch / "home"), "TMPDIR": str(TMPDIR)}
            downloads = self._held.enter_context(context.disk.cached(f"downloads-{self._owner_key}"))
            variables |= {name: str(downloads / each) for name, each in DOWNLOADS.items() if not self._is_shared(name)}
            runtime.view = self._view(datasets, kernels, gpus)
            runtime = runtime.showing(filter(None, [packages]), [downloads])
        python = str(packages / "bin" / "python") if packages else sys.executable
        return UserEnvironment(python=python, variables=variables | self._spec.env, secrets=secrets, runtime=runtime)

    def _is_shared(self, variable: str) -> bool:
        """Whether the operator has pointed all jobs to one cache, and shows it to them."""
        folder = self._context.server.passed.get(variable)
        return bool(folder and any(map(Path(folder).is_relative_to, self._context.settings.sandbox_paths)))

    def _view(self, datasets: dict[str, LocalDataset], kernels: Path | None, gpus: list[int]) -> Exposure:
        """A folder that is a mount of its own cannot be swapped for a link."""
        scratch, is_script = self._scratch, self._spec.unpacks_uploads
        caches = {each.cache for each in datasets.values()} | ({kernels} if kernels else set())
        own = {scratch / "work", scratch / "home"} if is_script else {scratch, scratch / "checkpoints", *caches}
        shown = [each for role, each in datasets.items() if not is_script or role != "code"]
        return Exposure(
            readable={path for each in shown for path in each.mounts},
            writable={*own, scratch / "tmpdir"},
            moved={TMPDIR: scratch / "tmpdir"},
            hidden={path for each in datasets.values() for path in each.hidden},
            gpus=[self._context.server.hardware().uuids[index] for index in gpus],
        )


def visible_devices(indices: range | list[int], environment: dict[str, str]) -> str:
    """CUDA_VISIBLE_DEVICES for some of the GPUs that a process with `environment` sees."""
    ours = environment.get("CUDA_VISIBLE_DEVICES")
    return ",".join(ours.split(",")[index].strip() if ours else str(index) for index in indices)
