"""A spec's file as the client sees it, whether it has one job or a chain of them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paceline.errors import unknown
from paceline.formats.files.local import LocalSpec, read_spec
from paceline.spec import SpecError, WorkloadSpec, chain
from paceline.spec.overrides import overridden


class LocalChain:
    def __init__(self, document: Mapping[str, Any], overrides: Mapping[str, Any], folder: Path) -> None:
        """An override of one job's field begins with `jobs.NAME.`"""
        whole = {
            path: value for path, value in overrides.items() if not path.startswith("jobs.") or path.count(".") < 2
        }
        specs = chain.members(overridden(document, whole))
        own: dict[str, dict[str, Any]] = {name: {} for name in specs}
        for path in (each for each in overrides if each not in whole):
            _, name, field = path.split(".", 2)
            if name not in specs:
                raise SpecError({path: f"the file has {unknown('job', name, specs)}"})
            own[name][field] = overrides[path]
        # With ids that stand in for them, names are not taken for local files or for a hub's models.
        self._ids = {name: f"job-{number:012x}" for number, name in enumerate(specs)}
        linked = chain.linked({name: overridden(spec, own[name]) for name, spec in specs.items()}, self._ids)
        self.members: dict[str, LocalSpec] = {}
        for name in specs:
            with chain.blaming(name, self._ids):
                self.members[name] = LocalSpec(linked[name], beside=folder, typed=own[name])

    def check(self) -> list[WorkloadSpec]:
        checked = []
        for name, member in self.members.items():
            with chain.blaming(name, self._ids):
                checked.append(member.check())
        return checked

    def document(self, send: Callable[[LocalSpec], dict[str, Any]]) -> dict[str, Any]:
        """`send` uploads one spec's files, and returns its document."""
        return {"jobs": {name: chain.with_names(send(each), self._ids) for name, each in self.members.items()}}


def local_spec(spec: Mapping[str, Any] | Path, overrides: Mapping[str, Any] | None) -> LocalSpec | LocalChain:
    document, folder = (read_spec(spec), spec.parent) if isinstance(spec, Path) else (spec, Path())
    if chain.is_chain(document):
        return LocalChain(document, overrides or {}, folder)
    return LocalSpec(document, overrides, beside=folder)
