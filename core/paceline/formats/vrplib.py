"""Reads VRPLIB files, and refuses those that ask for more than a capacity."""

import io
import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import IO, Any

import charset_normalizer
import numpy as np

from paceline.formats.files.streams import ENCODINGS, DataError, gunzipped, naming
from paceline.formats.instances import ROUNDINGS, Floats, Instance

MAX_BYTES = 64 << 20
MAX_NODES = 100_000
MAX_NUMBER = 1e12

Line = tuple[int, str]

_UNSOLVED = {
    "time windows": r"TIME_WINDOW|RELEASE_TIME|READY_TIME|(TYPE:|^)C?VRPTW",
    "a limit on route length": r"^(MAX_|ROUTE_)?DISTANCE|MAX_(ROUTE_)?(DISTANCE|DURATION|LENGTH)|TYPE:DCVRP",
}
_SECTIONS = ("NODE_COORD", "DISPLAY_DATA", "DEMAND", "DEPOT", "EDGE_WEIGHT", "SERVICE_TIME")
_TRIANGLES: Mapping[str, Callable[[int], Any]] = {
    "LOWER_ROW": lambda nodes: np.tril_indices(nodes, -1),
    "UPPER_ROW": lambda nodes: np.triu_indices(nodes, 1),
    "LOWER_DIAG_ROW": np.tril_indices,
    "UPPER_DIAG_ROW": np.triu_indices,
}
_HEADING = re.compile(r"(?i)([a-z][a-z_ ]*?)[_ ]SECTION\W*$|([a-z_]+)[\s:=;,]*(.*?)[\s;,]*$")


def read_instance(file: str, stream: IO[bytes]) -> Instance:
    with naming(file):
        if len(content := gunzipped(stream).read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"a VRPLIB file may have up to {MAX_BYTES >> 20} MiB")
        text = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=1.0).best()
        fields, sections = _divide(str(text or ""))
        _check_solvable(file, fields, sections)
        return _instance(file, fields, sections)


def _divide(text: str) -> tuple[dict[str, Line], dict[str, list[Line]]]:
    fields: dict[str, Line] = {}
    sections: dict[str, list[Line]] = {}
    lines: list[Line] | None = None
    for number, raw in enumerate(io.StringIO(text, newline=None), start=1):
        if not (line := raw.strip().strip('\ufeff\x1a;,"').strip()) or line.startswith("#"):
            continue
        if not (line[0].isalpha() and (heading := _HEADING.match(" ".join(line[:500].split())))):
            if lines is not None:
                lines.append((number, line))
        elif heading[1]:
            if (name := heading[1].upper().replace(" ", "_")) in sections:
                raise ValueError(f"line {number} begins a second {name}_SECTION; a file holds one instance")
            lines = sections[name] = []
        elif re.search(r"(?i)ready time\s+due", line):  # the table of Solomon's format
            sections["TIME_WINDOW"] = []
        else:
            fields[heading[2].upper()], lines = (number, heading[3].strip('" ')), None
    return fields, sections


def _check_solvable(file: str, fields: Mapping[str, Line], sections: Mapping[str, list[Line]]) -> None:
    kind = re.sub(r"\s.*", "", fields["TYPE"][1].upper()) if "TYPE" in fields else "CVRP"
    numeric = [name for name, (_, value) in fields.items() if value[:1].isdigit()]
    for what, pattern in _UNSOLVED.items():
        for name in (*sections, *numeric, f"TYPE:{kind}"):
            if re.search(pattern, name):
                raise DataError(f"{file} has {what} ({name}); the routing trainer keeps only to a capacity")
    if not sections:
        raise ValueError("it is not in VRPLIB's format, which has a NODE_COORD_SECTION and a DEMAND_SECTION")
    if kind not in ("CVRP", "VRP", "ACVRP"):
        raise DataError(f"{file} has the TYPE {kind[:50]}; the routing trainer solves only CVRP")
    for name in sections.keys() - _SECTIONS:
        raise DataError(f"{file} has a {name}_SECTION; the routing trainer keeps only to a capacity")
    if not (sections.get("NODE_COORD") or sections.get("DISPLAY_DATA")):
        raise DataError(f"{file} has no coordinates (NODE_COORD_SECTION), which are what the policy reads")
    if "CAPACITY" not in fields or "DEMAND" not in sections:
        raise ValueError(f"it has no {'DEMAND_SECTION' if 'CAPACITY' in fields else 'CAPACITY'}")


def _instance(file: str, fields: Mapping[str, Line], sections: Mapping[str, list[Line]]) -> Instance:
    places = _by_node(sections.get("NODE_COORD") or sections["DISPLAY_DATA"], "a node and two coordinates", 3)
    demands = _by_node(sections["DEMAND"], "a node and its demand", 2)
    nodes = sorted(places)
    for node in sorted(places.keys() ^ demands.keys()):
        raise ValueError(f"node {node} has no {'demand' if node in places else 'coordinates'}")
    if "DIMENSION" in fields and (dimension := _whole(fields["DIMENSION"], "DIMENSION")) != len(nodes):
        raise ValueError(f"its DIMENSION is {dimension:,}, but it has {len(nodes):,} nodes, with the depot")
    if not 2 <= len(nodes) <= MAX_NODES:
        raise ValueError(f"it needs a depot and a customer, and may have {MAX_NODES:,} nodes; it has {len(nodes):,}")
    depots = [each for line in sections.get("DEPOT", []) for each in _numbers(line) if each != -1] or nodes[:1]
    if len(depots) > 1 or depots[0] not in places:
        listed = ", ".join(f"{each:g}" for each in depots[:5])
        raise DataError(f"{file} must have one of its nodes as the one depot, but its DEPOT_SECTION has {listed}")
    capacity = _whole(fields["CAPACITY"], "CAPACITY")
    demands[int(depots[0])] = [0.0]
    for node, (demand,) in demands.items():
        if demand > capacity:
            raise DataError(f"{file}: node {node} has the demand {demand:.15g}, over the capacity of {capacity}")
        if demand < 0 or demand % 1:
            raise DataError(f"{file}: node {node} has the demand {demand:g}; demands are whole numbers, from 0")
    default = "EXPLICIT" if "EDGE_WEIGHT" in sections else "EUC_2D"
    edges = fields.get("EDGE_WEIGHT_TYPE", (0, default))[1].upper()
    if edges not in (known := [*ROUNDINGS, "EXPLICIT"]):
        raise DataError(f"{file} has the EDGE_WEIGHT_TYPE {edges[:50]}; it must be one of {', '.join(known)}")
    return Instance(
        name=PurePosixPath(file.removesuffix(".gz")).stem,
        places=np.array([places[node] for node in nodes]),
        demands=np.array([demands[node][0] for node in nodes], np.int64),
        capacity=capacity,
        depot=nodes.index(int(depots[0])),
        rounding="EXACT_2D" if edges == "EXPLICIT" else edges,
        weights=_weights(fields, sections.get("EDGE_WEIGHT", []), len(nodes)) if edges == "EXPLICIT" else None,
        vehicles=_whole(fields["VEHICLES"], "VEHICLES") if fields.get("VEHICLES", (0, ""))[1].isdigit() else None,
    )


def _numbers(line: Line, wanted: int | None = None) -> list[float]:
    """Blanks or semicolons separate them and a comma is a decimal mark, unless only commas can separate them."""
    number, text = line
    words = re.split(r"[\s;]+", text.replace('"', ""))
    if (len(words) == 1 and (wanted != 1)) or any(word.endswith(",") for word in words):
        words = re.split(r"[\s,]+", text.replace('"', ""))
    for word in words:
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", word):
            raise ValueError(
                f"in line {number}, the comma of {word} may mark decimals or thousands; use a point, or none"
            )
    try:
        values = [float(word.replace(",", ".")) for word in words]
    except ValueError:
        raise ValueError(f'line {number} must hold numbers, and has "{text[:80]}"') from None
    if not all(abs(value) <= MAX_NUMBER for value in values):
        raise ValueError(f"line {number} has a number that is not finite, or is over {MAX_NUMBER:g}")
    return values


def _whole(line: Line, name: str) -> int:
    value, *more = _numbers(line, 1)
    if more or value < 1 or value % 1:
        raise ValueError(f'its {name} must be a whole number above 0, and is "{line[1][:80]}"')
    return int(value)


def _by_node(lines: list[Line], what: str, width: int) -> dict[int, list[float]]:
    rows: dict[int, list[float]] = {}
    for line in lines[: MAX_NODES + 1]:
        node, *values = _numbers(line)
        if len(values) != width - 1 or node % 1:
            raise ValueError(f'line {line[0]} must hold {what}, and has "{line[1][:80]}"')
        if rows.setdefault(int(node), values) is not values:
            raise ValueError(f"line {line[0]} gives node {node:g} a second time")
    if len(lines) > MAX_NODES:
        raise ValueError(f"it has {len(lines):,} nodes, and may have {MAX_NODES:,}")
    return rows


def _weights(fields: Mapping[str, Line], lines: list[Line], nodes: int) -> Floats:
    layout = fields.get("EDGE_WEIGHT_FORMAT", (0, "FULL_MATRIX"))[1].upper()
    if layout not in (known := ["FULL_MATRIX", *_TRIANGLES]):
        raise ValueError(f"its EDGE_WEIGHT_FORMAT is {layout[:50]}, and must be one of {', '.join(known)}")
    values = np.concatenate([[], *(np.array(_numbers(line)) for line in lines)])
    needed = nodes**2 if layout == "FULL_MATRIX" else nodes * (nodes + (1 if "DIAG" in layout else -1)) // 2
    if len(values) != needed:
        raise ValueError(f"its EDGE_WEIGHT_SECTION has {len(values):,} numbers, and a {layout} needs {needed:,}")
    if layout == "FULL_MATRIX":
        return values.reshape(nodes, nodes)
    weights, (rows, columns) = np.zeros((nodes, nodes)), _TRIANGLES[layout](nodes)
    weights[rows, columns] = weights[columns, rows] = values
    return weights
