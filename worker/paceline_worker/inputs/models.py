"""Gets another job's model: as a folder for a script's `from_pretrained`, or as the files of a trainer's base.

An input has that job's checkpoint. If the checkpoint holds only what was trained, the input `FIELD.base` has the model
that it began from, which may be a checkpoint again.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from paceline.errors import MissingObjectError
from paceline.formats.files.digests import dataset_sha256
from paceline.formats.files.streams import DataError
from paceline.formats.pretrained import LINK, PretrainedError, is_checkpoint, saved_model, sources_of
from paceline.plane.interface import Json, ListedInput
from paceline.states import Outcome
from paceline_worker.attempt.fetching import SAME_STORAGE
from paceline_worker.attempt.monitor import TICK_SECONDS
from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.inputs.gathering import Inputs
from paceline_worker.inputs.remote import RemoteDataset
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.status import EndedEarlyError
from paceline_worker.workload import LocalDataset

Stack = dict[str, ListedInput]
"""By their fields, an input and those below it."""


class ModelStocker:
    def __init__(self, scope: AttemptScope, inputs: Inputs) -> None:
        self._context, self._ticket, self._assignment = scope.context, scope.ticket, scope.assignment
        self._outbox, self._check, self._held = scope.outbox, scope.check, scope.held
        self._inputs, self._enclosure = inputs, scope.enclosure

    def base(self, field: str) -> LocalDataset:
        """With the files of `sources_of`. A rank exports a checkpoint itself, as it has loaded the libraries anyway."""
        stack = self._stack(field)
        with _blaming(field):
            sources = _sources(stack)
            files, stores = self._fetch(stack, sources, self._held)
        cache = self._inputs.decoding_cache(_key(stack[field], sources))
        return LocalDataset(name=stack[field].name, cache=cache, files=files, mounts=stores)

    def folder(self, field: str) -> LocalDataset:
        stack = self._stack(field)
        listed = stack[field]
        with _blaming(field):
            is_exported = is_checkpoint(listed.files)
            files = _sources(stack) if is_exported else saved_model(listed.name, listed.files)

            def fill(folder: Path) -> None:
                if is_exported:
                    with ExitStack() as held:
                        return self._export(field, listed.name, self._fetch(stack, files, held)[0], folder)
                self._inputs.await_room({field: sum(file["size"] for file in files.values())})
                for name in files:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._remote(field, listed, files).copy({name: folder / name for name in files})

            folder = self._held.enter_context(self._context.disk.unaltered(f"{_key(listed, files)}-files", fill))
        return LocalDataset(name=listed.name, cache=folder, folder=folder, mounts=[folder])

    def _stack(self, field: str) -> Stack:
        stack: Stack = {}
        while not stack or field in self._assignment.inputs:
            if not (listed := self._inputs.fetcher.listing(field)):
                fault = f"its model, or the base of that, is no longer shared with {self._assignment.owner}"
                raise EndedEarlyError(Outcome.FAILED, f"{next(iter(stack), field)}: {fault}", "data")
            stack[field], field = listed, f"{field}.{LINK}"
        return stack

    def _fetch(self, stack: Stack, sources: Json, held: ExitStack) -> tuple[dict[str, Path], list[Path]]:
        """Each input's files lie where `Inputs` keeps them, so that a base which is there is not fetched again."""
        stores = {
            field: held.enter_context(self._context.disk.cached(f"{each.sha256}-{len(each.files)}"))
            for field, each in stack.items()
        }
        paths = {name: stores[file["field"]] / file["sha256"] for name, file in sources.items()}
        missing = sum(file["size"] for name, file in sources.items() if not paths[name].exists())
        export = max(sum(each["size"] for each in _of(field, sources).values()) for field in stack)
        self._inputs.await_room({next(iter(stack)): missing + export * is_checkpoint(sources)})
        for field, listed in stack.items():
            self._remote(field, listed, _of(field, sources)).copy(paths)
        return paths, list(stores.values())

    def _remote(self, field: str, listed: ListedInput, files: Json) -> RemoteDataset:
        narrowed = replace(listed, files=files)
        return RemoteDataset(self._context.plane, self._ticket, field, narrowed, self._outbox, self._check)

    def _export(self, field: str, name: str, sources: dict[str, Path], folder: Path) -> None:
        self._outbox.event("input", f"Exporting the model of {name} for {field}, as this worker does not have it yet.")
        words = [sys.executable, "-P", "-m", "paceline_trainers.inference.handover", str(folder)]
        variables = self._context.server.environment | {"OMP_NUM_THREADS": str(self._assignment.threads)}
        runtime = self._enclosure.around(Runtime(), self._enclosure.scratch)
        with (
            (self._enclosure.scratch / "export.log").open("w+", errors="replace") as log,
            runtime.spawn(words, variables, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0) as process,
        ):
            assert process.stdin  # it ends once this is closed, so also with a worker that is killed
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(sources, default=str).encode() + b"\n")
            while process.returncode is None:
                self._check()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(TICK_SECONDS)
            log.seek(0)
            said = log.read().strip().rpartition("\n")[2][-1000:] or f"status {process.returncode}"
        if process.returncode == os.EX_DATAERR:
            raise PretrainedError(f"{name} cannot be exported: {said}")
        if process.returncode:
            raise EndedEarlyError(Outcome.LOST, f"{field}: the export of {name} failed: {said}")


def _sources(stack: Stack) -> Json:
    """Each file also says which input has it."""
    layers = [{name: file | {"field": field} for name, file in each.files.items()} for field, each in stack.items()]
    return sources_of(next(iter(stack.values())).name, layers)


def _of(field: str, sources: Json) -> Json:
    return {name: file for name, file in sources.items() if file["field"] == field}


def _key(listed: ListedInput, files: Json) -> str:
    return f"{listed.sha256}-model-{dataset_sha256({name: file['sha256'] for name, file in files.items()})}"


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except MissingObjectError as error:
        raise EndedEarlyError(Outcome.LOST, f"{error}; {SAME_STORAGE}") from None
    except (PretrainedError, DataError) as error:
        raise EndedEarlyError(Outcome.FAILED, f"{field}: {error}", "data") from None
