"""Two installs get the same packages."""

import re
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness.compose import ROOT, SERVICES

LINES = (ROOT / "constraints.txt").read_text().splitlines()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CHOSEN_BY_TORCH = {"cuda-bindings", "cuda-toolkit"}


def test_each_line_pins_one_public_version_and_names_no_place():
    assert [line for line in LINES if not re.fullmatch(r"[a-z0-9-]+==[\w.]+( ; [^/@]+)?", line)] == []


def test_every_direct_and_indirect_dependency_is_pinned_to_a_version_that_it_may_have():
    pins = [each for each in map(Requirement, LINES) if not each.marker or each.marker.evaluate()]
    versions = {each.name: next(iter(each.specifier)).version for each in pins}
    needed = list(map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]))
    seen = set()
    for requirement in needed:  # which grows
        name, extras = canonicalize_name(requirement.name), frozenset({"", *requirement.extras})
        if name not in CHOSEN_BY_TORCH:
            assert name in versions, f"{name} is not pinned: run `make pins`"
            assert requirement.specifier.contains(versions[name]), f"{requirement} rules out its pin: run `make pins`"
        if (name, extras) not in seen:
            seen.add((name, extras))
            for each in map(Requirement, metadata.requires(name) or []):
                if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
                    needed.append(each)
    assert "mpmath" in dict(seen)  # through torch and sympy


def test_the_programs_from_conda_are_pinned_and_the_object_store_is_that_of_the_compose_file():
    programs = dict(line.split("=") for line in (ROOT / ".ci/programs.txt").read_text().splitlines())
    assert SERVICES["seaweedfs"]["image"].endswith(f":{programs['seaweedfs']}")
