"""Jobs, datasets and checkpoints, from Python. Everything comes back as the API's own JSON."""

import importlib
import itertools
import os
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from paceline.client.administration import Administration
from paceline.client.checkpoints import receive
from paceline.client.frames import DataFrame, write_frame
from paceline.client.inside import Inside
from paceline.client.metering import ByteCount, OnProgress
from paceline.client.models import Models
from paceline.client.predictions import PredictedRows
from paceline.client.teams import Teams
from paceline.client.transport import ApiError, Json, Transport, UnreachableError, json_body, route
from paceline.client.uploads import code_of, dataset_of, packed, upload
from paceline.errors import PacelineError
from paceline.formats.checkpoint import read_manifest
from paceline.formats.files.code_folder import git_state, loose_code
from paceline.formats.files.local import LocalSpec, local_files, named_paths
from paceline.formats.files.local_chain import LocalChain, local_spec
from paceline.formats.lineage import LINEAGE, Lineage
from paceline.formats.pretrained import CONFIG, BaseFiles, link
from paceline.formats.tables.frames import is_frame
from paceline.home import Home
from paceline.names import is_dataset_id, is_model_reference, is_sweep_id
from paceline.settings import Settings
from paceline.spec.training.pretrained import BASE
from paceline.states import AT_REST

PathLike = str | os.PathLike[str]
Spec = Mapping[str, Any] | PathLike

POLL_SECONDS = 30.0
DOWNLOAD_TRIES = 5


def _job(job_id: str, *rest: str) -> str:
    return route("sweeps" if is_sweep_id(job_id) else "jobs", job_id, *rest)


class Client(Administration, Inside, Models, Teams, PredictedRows):
    """A connection to the service. A refusal raises `ApiError`, and no answer raises `UnreachableError`."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        patience: float = 120.0,
        progress: OnProgress | None = None,
    ) -> None:
        """By default, PACELINE_URL and PACELINE_TOKEN; without those, the service that runs in PACELINE_HOME.

        Once the service has answered, reads and submits wait up to `patience` seconds for it to come back.
        `progress` is called with a description, the bytes done and their total, as uploads and downloads go on.
        """
        settings = Settings.load()
        home = Home(settings.home)
        local = home.service_url()
        if not (url := url or settings.url or local):
            raise UnreachableError(f"no service is running in {home.path}; run `paceline up`, or set PACELINE_URL")
        token = token or (settings.token.get_secret_value() if settings.token else None)
        if not token and url.rstrip("/") == local:  # the home's token goes to no other address
            token = home.token()
        self._api = Transport(url, token and token.strip(), patience)
        self._progress = progress
        self.url = self._api.url
        """The service's address."""

    def close(self) -> None:
        """Close the connections. Leaving a `with` block does this too."""
        self._api.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def me(self) -> Json:
        """The user whose token this is, with its limits and what it uses."""
        return dict(self._api.get("/me"))

    def upload(
        self, files: PathLike | Iterable[PathLike] | DataFrame, name: str | None = None, *, project: str | None = None
    ) -> Json:
        """Make one dataset of files, folders or patterns, or of a pandas or Polars frame.

        Without `name`, it is named after the files, or `frame-` and a hash. A frame's index becomes columns, unless it
        holds only unnamed row numbers.
        """
        with tempfile.TemporaryDirectory() as scratch:
            given: Any = write_frame(files, Path(scratch)) if is_frame(files) else files
            paths = [Path(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
            with packed(paths, self._progress) as found:
                return upload(self._api, found, name, project, self._progress)

    def upload_code(self, folder: PathLike, *, project: str | None = None) -> Json:
        """Make a dataset of a script's code folder, for a spec's `code`. Only the files that are new are sent."""
        if not (dataset := code_of(self._api, Path(folder), project, self._progress)):
            raise PacelineError(f"{folder} has no files, or all of them are ignored")
        return dataset

    def register(self, source: str, name: str, *, project: str | None = None) -> Json:
        """Make a dataset of a folder on the servers, or of an s3:// prefix, with no copy. It may end in a pattern."""
        body = json_body({"name": name, "source": source} | ({"project": project} if project else {}))
        return dict(self._api.call("POST", "/datasets/register", timeout=None, **body))

    def datasets(self, name: str | None = None, *, project: str | None = None) -> list[Json]:
        """Datasets, newest first; with `name`, only its versions."""
        return list(self._api.items("/datasets", name=name, project=project))

    def change_dataset(self, dataset_id: str, *, project: str | None) -> Json:
        """Put a dataset into a project, or with None make it private."""
        return dict(self._api.call("PATCH", route("datasets", dataset_id), **json_body({"project": project})))

    def delete_dataset(self, dataset_id: str) -> None:
        """Remove a dataset. The service refuses while a job that has not ended, or a named model, needs it."""
        self._api.call("DELETE", route("datasets", dataset_id))

    def set_secret(self, name: str, value: str) -> Json:
        """Store a secret, which those of your jobs get that name it in `secrets`."""
        return dict(self._api.call("PUT", route("secrets", name), **json_body({"value": value})))

    def secrets(self) -> list[Json]:
        """The names of your secrets. No call returns a value."""
        return list(self._api.items("/secrets"))

    def delete_secret(self, name: str) -> None:
        """Remove a secret."""
        self._api.call("DELETE", route("secrets", name))

    def submit(
        self, spec: Spec, *, idempotency_key: str | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Json:
        """Queue a job or a sweep, from a spec or its file. Its paths and frames are uploaded, unless they have been.

        `overrides` changes fields by their dotted paths, as `--set` does: `{"optimizer.lr": 1e-4}`.
        A file of several `jobs` gives `{id, jobs}`: the last one's id, and each of them by its name.
        """
        return self._post_spec(spec, overrides, idempotency_key or str(uuid.uuid4()))

    def dry_run(self, spec: Spec, *, overrides: Mapping[str, Any] | None = None) -> Json:
        """The spec as it would be stored. No job is made, but local data is uploaded, to be checked against."""
        return dict(self.check(spec, overrides=overrides)["spec"])

    def check(self, spec: Spec, *, overrides: Mapping[str, Any] | None = None) -> Json:
        """As `dry_run`, but `{spec, warnings, memory}`: why the job would be refused, wait or fail, and if it fits."""
        return self._post_spec(spec, overrides, "", path="/specs/check")

    def _post_spec(self, spec: Spec, overrides: Mapping[str, Any] | None, key: str, path: str = "") -> Json:
        with tempfile.TemporaryDirectory() as scratch:
            given = _frames_as_files(spec, Path(scratch)) if isinstance(spec, Mapping) else Path(spec)
            local = local_spec(given, _frames_as_files(overrides, Path(scratch)))
            if isinstance(local, LocalChain) or local.paths:
                local.check()  # a wrong spec is refused before its data is sent
            if isinstance(local, LocalChain):
                document, path = local.document(self._sent), path or "/chains"
            else:
                document, path = self._sent(local), path or ("/sweeps" if local.is_sweep else "/jobs")
        options = json_body(document, {"Idempotency-Key": key})
        return dict(self._api.retry(partial(self._api.call, "POST", path, **options)))

    def _sent(self, local: LocalSpec) -> Json:
        names, origin = self._send_files(local.paths, local.is_script, local.project)
        return local.document(names) | origin

    def _send_files(
        self, paths: dict[str, list[Path]], is_script: bool, project: str | None
    ) -> tuple[dict[str, str | None], Json]:
        """The dataset for each role, and the `git` field for a script's code folder."""
        folder = paths["code"][0] if is_script and len(paths.get("code", ())) == 1 else None
        others = {role: each for role, each in paths.items() if role != "code" or not (folder and folder.is_dir())}
        names: dict[str, str | None] = {}
        for role, each in others.items():
            name, find = each[0].parent.name if role == BASE else None, loose_code if role == "code" else local_files
            names[role] = dataset_of(self._api, each, project, self._progress, name, find)
        if not folder or "code" in names:
            return names, {}
        code = code_of(
            self._api, folder, project, self._progress, left_out=[path for each in others.values() for path in each]
        )
        return names | {"code": code["id"] if code else None}, {"git": git_state(folder)}

    def jobs(
        self,
        *,
        state: str | None = None,
        kind: str | None = None,
        name: str | None = None,
        owner: str | None = None,
        limit: int | None = None,
        sweep: str | None = None,
        project: str | None = None,
        tag: str | list[str] | None = None,
        search: str | None = None,
    ) -> list[Json]:
        """Jobs, newest first. With several tags, those that have them all. `search` is part of a name or an id."""
        filters = {"state": state, "kind": kind, "name": name, "owner": owner, "sweep": sweep, "project": project}
        listed = self._api.items("/jobs", **filters, tag=tag, search=search, limit=limit and min(limit, 1000))
        return list(itertools.islice(listed, limit))

    def sweeps(
        self,
        *,
        state: str | None = None,
        owner: str | None = None,
        project: str | None = None,
        tag: str | list[str] | None = None,
        search: str | None = None,
    ) -> list[Json]:
        """Sweeps, newest first, without their trials. The filters are as for `jobs`."""
        return list(self._api.items("/sweeps", state=state, owner=owner, project=project, tag=tag, search=search))

    def sweep(self, sweep_id: str) -> Json:
        """The sweep with its `trials`. `wait`, `pause`, `resume`, `cancel`, `delete` and `download` take its id too."""
        return dict(self._api.get(route("sweeps", sweep_id)))

    def trials(self, sweep_id: str, library: Literal["pandas", "polars"] = "pandas") -> Any:
        """A sweep's trials as a frame, with a column for each parameter."""
        rows = [
            {key: trial[key] for key in ("number", "state", "value", "spread")}
            | trial["parameters"]
            | {"jobs": trial["jobs"], "error": trial["error"] and trial["error"]["message"]}
            for trial in self.sweep(sweep_id)["trials"]
        ]
        options = {"strict": False, "infer_schema_length": None} if library == "polars" else {}
        return importlib.import_module(library).DataFrame(rows, **options)

    def analysis(self, sweep_id: str) -> Json:
        """A sweep's `importances`, by parameter, and the `curves` of its metric, by job."""
        return dict(self._api.get(route("sweeps", sweep_id, "analysis")))

    def job(self, job_id: str) -> Json:
        """The job as it stands: its `state`, `progress`, last `metrics`, `best_metrics` and any `error`."""
        return dict(self._api.get(_job(job_id)))

    def given_spec(self, job_id: str) -> Json:
        """The spec of a job or a sweep as its author gave it, with ids for its datasets. Submit it to clone the job.

        For `model:NAME@ALIAS` it also has what its names meant: a base's commit, a digest, the packages' versions.
        """
        if is_model_reference(job_id):
            return dict(self._version_named(job_id)["spec"])
        return dict(self.job(job_id)["spec"] if is_sweep_id(job_id) else self._api.get(_job(job_id, "spec"))["given"])

    def lineage(self, job_id: str) -> Json:
        """The `parents` that made a job or `model:NAME@ALIAS`, and the `children` and `models` made from it."""
        found, checkpoint = self._checkpoint_named(job_id, "best")
        return dict(
            self._api.get(_job(found, "lineage"), checkpoint=checkpoint if is_model_reference(job_id) else None)
        )

    def change(self, job_id: str, **changes: str | list[str] | None) -> Json:
        """Change the `name`, `tags` or `project` of a job or a sweep. `project=None` makes it private."""
        return dict(self._api.call("PATCH", _job(job_id), **json_body(changes)))

    def wait(self, job_id: str, timeout: float | None = None) -> Json:
        """The job, once it has ended or paused, or as it stands after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            job = dict(self._api.get(_job(job_id), wait=max(0.0, min(POLL_SECONDS, deadline - time.monotonic()))))
            if job["state"] in AT_REST or time.monotonic() >= deadline:
                return job

    def stream(self, job_id: str, *types: str) -> Iterator[tuple[str, Json]]:
        """Each event's name and data, from the job's start to `end`: state, progress, metrics, event and log."""
        return self._api.events(_job(job_id, "stream"), **({"types": ",".join(types)} if types else {}))

    def cancel(self, job_id: str) -> Json:
        """Ask for a job to end; its checkpoints stay. Use `wait` to see it stopped."""
        return dict(self._api.call("POST", _job(job_id, "cancel")))

    def pause(self, job_id: str) -> Json:
        """Ask for a job to save a checkpoint and free its devices. Use `wait` to see it paused."""
        return dict(self._api.call("POST", _job(job_id, "pause")))

    def resume(
        self,
        job_id: str,
        *,
        devices: int | None = None,
        epochs: float | None = None,
        chunk_size: int | None = None,
        time_limit_seconds: float | None = None,
        code: PathLike | None = None,
        min_devices: int | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
        processes: int | None = None,
    ) -> Json:
        """Queue a paused or ended job again, from its latest checkpoint. `epochs` and the time limit are totals.

        `code` is mended code, as a path or a dataset. `memory` and `disk` are sizes, such as "64GB".
        """
        resources = {"min_devices": min_devices, "memory": memory, "disk": disk, "processes": processes}
        changes: Json = {
            "devices": devices,
            "epochs": epochs,
            "chunk_size": chunk_size,
            "time_limit_seconds": time_limit_seconds,
        } | {name: value for name, value in resources.items() if value is not None}
        if is_sweep_id(job_id) and (code or any(changes.values())):
            raise PacelineError("a sweep is resumed as it is; to change its spec, submit it again")
        if code:
            given = code if isinstance(code, str) else Path(code)
            paths = {"code": found} if (found := named_paths(given, lambda _: Path(), bare_folders=True)) else {}
            spec = self.job(job_id)["spec"]
            names, origin = self._send_files(paths, "command" in spec, spec.get("project"))
            changes |= {"code": str(code)} | names | origin
        return dict(self._api.call("POST", _job(job_id, "resume"), **json_body(changes)))

    def delete(self, job_id: str) -> None:
        """Remove an ended job, with its metrics, logs and checkpoints."""
        self._api.call("DELETE", _job(job_id))

    def metrics(self, job_id: str, after_epoch: int = 0) -> list[Json]:
        """The job's metrics by step, after that epoch of a trainer's or from that step of a script's."""
        return list(self._api.items(_job(job_id, "metrics"), cursor=after_epoch))

    def steps(self, job_id: str) -> list[Json]:
        """Loss, rate and gradient norm by step. In a long job, each point is the mean of several steps."""
        return list(self._api.items(_job(job_id, "steps")))

    def system(self, job_id: str, after: int = 0) -> list[Json]:
        """What the job has used of each worker's cores, memory, disk and GPUs: the points past that `number`."""
        return list(self._api.items(_job(job_id, "system"), cursor=after))

    def worker_system(self, worker: str, after: int = 0) -> list[Json]:
        """The same for a worker, by its name or its id, with all of its jobs."""
        return list(self._api.items(route("workers", worker, "system"), cursor=after))

    def artifacts(self, job_id: str) -> list[Json]:
        """The plots and data files that the job has made so far. `artifact` fetches one."""
        return list(self._api.items(_job(job_id, "artifacts")))

    def artifact(self, job_id: str, name: str) -> bytes:
        """The bytes of one of `artifacts`, such as `curves.png`."""

        def fetch() -> bytes:
            with self._api.open("GET", _job(job_id, "artifacts", name)) as response:
                return response.read()

        return self._api.retry(fetch)

    def events(self, job_id: str, after: int = 0) -> list[Json]:
        """Events whose `number` is above `after`."""
        return list(self._api.items(_job(job_id, "events"), cursor=after))

    def logs(self, job_id: str, after: int = 0) -> list[Json]:
        """Lines whose `number` is above `after`."""
        return list(self._api.items(_job(job_id, "logs"), cursor=after))

    def attempts(self, job_id: str) -> list[Json]:
        """Each time that the job was placed: on which workers, over which steps, and with what `outcome`."""
        return list(self._api.items(_job(job_id, "attempts")))

    def checkpoints(self, job_id: str) -> list[Json]:
        """The checkpoints that are kept, in the order of their steps, with each file's size and SHA-256."""
        return list(self._api.items(_job(job_id, "checkpoints")))

    def workers(self, *, include_lost: bool = False) -> list[Json]:
        """The connected workers, with their free devices, their `faulty_devices` and the jobs that you may see."""
        return list(self._api.items("/workers", include="lost" if include_lost else None))

    def download(
        self, job_id: str, folder: PathLike, checkpoint: str = "best", *, base: bool = True, force: bool = False
    ) -> Json:
        """Put a checkpoint's files in `folder`, once each has matched its SHA-256. Returns the checkpoint.

        It also takes a sweep's id, `model:NAME@ALIAS`, and the id of a dataset or a code folder.
        If it lacks the frozen weights of a pretrained model, `download_base` follows, unless `base` is False.
        Without `force`, it replaces only files that Paceline wrote and that are unchanged, or else writes nothing.
        """
        if is_dataset_id(job_id):
            return self._download_dataset(job_id, Path(folder), force)
        job_id, checkpoint = self._checkpoint_named(job_id, checkpoint)
        for tries_left in reversed(range(DOWNLOAD_TRIES)):
            found = dict(self._api.get(_job(job_id, "checkpoints", checkpoint)))
            is_of_script = found.get("lineage") and self.job(job_id)["kind"] == "script"
            added = {LINEAGE: Lineage(**found["lineage"]).as_file()} if is_of_script else {}
            # By its id, as `best` and `latest` move; and in one request, for which the service keeps all its files.
            with closing(self._api.blocks(_job(job_id, "checkpoints", found["id"], "archive"))) as archive:
                try:
                    count = ByteCount(self._progress, "Downloading the checkpoint", found["size"])
                    receive(found, count.blocks(archive), Path(folder), force, added=added)
                    break
                except ApiError as error:
                    if error.status != 404 or not tries_left:  # with 404, a running job has replaced it meanwhile
                        raise
        if (
            base
            and any(name.endswith(f"/{CONFIG}") for name in found["files"])
            and "trainer" in self.job(job_id)["spec"]
        ):
            self.download_base(job_id, folder)
        return found

    def _checkpoint_named(self, reference: str, checkpoint: str) -> tuple[str, str]:
        """The job that a sweep or a named model stands for, and which of its checkpoints."""
        if is_model_reference(reference):
            if checkpoint != "best":
                raise PacelineError(f"{reference} is one checkpoint, so no other can be chosen")
            return (version := self._version_named(reference))["job"], version["checkpoint"]
        if not (job_id := self.sweep(reference)["best_job"] if is_sweep_id(reference) else reference):
            raise PacelineError(f"no trial of {reference} has a value yet")
        return job_id, checkpoint

    def _download_dataset(self, dataset_id: str, folder: Path, force: bool) -> Json:
        dataset = dict(self._api.get(route("datasets", dataset_id)))
        files = {each["name"]: each for each in self._api.items(route("datasets", dataset["id"], "files"))}
        count = ByteCount(self._progress, f"Downloading {dataset['name']}", dataset["size"])
        with closing(self._api.blocks(route("datasets", dataset["id"], "archive"))) as archive:
            receive(dataset | {"files": files}, count.blocks(archive), folder, force, is_result=False)
        return dataset

    def download_base(self, job_id: str, checkpoint: PathLike) -> Path | None:
        """Get the base model that a downloaded checkpoint needs, unless this machine has it, and return its folder.

        It is kept once, in PACELINE_HOME, and the checkpoint's folder gets a link to it.
        """
        if not (base := BaseFiles.of(read_manifest(Path(checkpoint), needed=()))) or not base.needed:
            return None
        if not base.find():
            base.home.create()
            with closing(self._api.blocks(_job(job_id, "base"))) as archive:
                count = ByteCount(
                    self._progress, f"Downloading {base.name}", sum(each.size for each in base.stored.values())
                )
                files = {name: each.model_dump() for name, each in base.stored.items()}
                receive({"id": base.name, "files": files}, count.blocks(archive), base.shelf, force=True)
        link(Path(checkpoint), base.shelf)
        return base.shelf


def _frames_as_files(value: Any, folder: Path) -> Any:
    if isinstance(value, Mapping):
        return {key: _frames_as_files(each, folder) for key, each in value.items()}
    return write_frame(value, folder) if is_frame(value) else value
