"""Rules about the source as a whole."""

import ast
import graphlib
import tomllib
from collections import defaultdict
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[2]
BUILD = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
PACKAGES = [ROOT / each for each in BUILD["targets"]["wheel"]["packages"]]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph(*(each.name for each in PACKAGES), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(ROOT)))
    assert len(places.pop("PacelineCallback")) == 2  # a script imports the one for its own library
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
