"""Solves the user's instances with a routing checkpoint, and writes CVRPLIB's .sol files."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch

from paceline.errors import PacelineError, unknown
from paceline.formats.files.local import local_files
from paceline.formats.files.replacing import check_replaceable, writing
from paceline.formats.instances import InfeasibleError, Instance, Solution
from paceline.names import SearchKind
from paceline_trainers.data.cache import Location
from paceline_trainers.engine.randomness import derive_seed
from paceline_trainers.families.routing.instances import read_instances
from paceline_trainers.families.routing.networks import AttentionPolicy
from paceline_trainers.families.routing.solving import SECTOR_CUSTOMERS, Search, solve

DEFAULT_SAMPLES = 1280
MAX_SAMPLES = 1_000_000


class Solver:
    def __init__(self, policy: AttentionPolicy, search: SearchKind | None, samples: int | None, seed: int) -> None:
        search = search or ("symmetries" if samples is None else "sample")
        if search not in get_args(SearchKind):
            raise PacelineError(f"there is {unknown('search', search, get_args(SearchKind))}")
        if samples is not None and (search != "sample" or not 1 <= samples <= MAX_SAMPLES):
            raise PacelineError(f"samples may be from 1 to {MAX_SAMPLES:,}, and are only for the search `sample`")
        self._policy = policy
        self._search = Search(search, (samples or DEFAULT_SAMPLES) if search == "sample" else 0)
        self._seed = seed

    def solve(self, instance: Instance) -> Solution:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._seed, "solve"))
            return solve(self._policy, instance, self._search)

    def write(self, source: Path, out: Path, force: bool = False) -> Iterator[str]:
        """Into the file `out` if it ends in .sol, and else into that folder. Yields what there is to tell."""
        instances, one_file = instances_at(source), out.suffix.lower() == ".sol"
        if one_file and len(instances) > 1:
            raise PacelineError(f"{source} holds {len(instances):,} instances; give a folder as --out")
        if not one_file and (out.is_file() or (out.suffix and not out.is_dir())):
            raise PacelineError(f"routes go into a .sol file or a folder, and not into {out.name}")
        for name, count in Counter(each.name for each in instances).items():
            if count > 1:
                raise PacelineError(f"{source} holds {count} instances named {name}, which would share a .sol file")
        if not (force or one_file):
            check_replaceable(dict.fromkeys(out / f"{instance.name}.sol" for instance in instances))
        unsolved = []
        for instance in instances:
            try:
                solution = self.solve(instance)
            except InfeasibleError as error:
                unsolved.append(str(error))
                continue
            path = out if one_file else out / f"{instance.name}.sol"
            path.parent.mkdir(parents=True, exist_ok=True)
            with writing(path, force):
                path.write_text(solution.text())
            yield f"Wrote {len(solution.routes):,} feasible routes of cost {solution.cost:.15g} to {path}."
            yield from _caveats(solution)
        if unsolved:
            share = f"{len(unsolved):,} of {len(instances):,} instances"
            raise InfeasibleError("\n".join([f"no solution was written for {share}:", *unsolved[:20]]))


def instances_at(source: Path) -> list[Instance]:
    with tempfile.TemporaryDirectory() as cache:
        return read_instances(Location(str(source), Path(cache), local_files([source])))


def _caveats(solution: Solution) -> Iterator[str]:
    instance = solution.instance
    if instance.is_coarse:
        advice = "the routes were chosen by their true length"
        yield f"{instance.rounding} rounds each edge, which is coarse at this scale; {advice}, {solution.length:.6g}."
    if len(instance.customers) > SECTOR_CUSTOMERS:
        yield f"It was solved in sectors about the depot, of up to {SECTOR_CUSTOMERS} customers each."
