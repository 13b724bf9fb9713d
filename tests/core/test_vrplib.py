"""VRPLIB files as people save them, and CVRPLIB's way of counting a cost."""

import gzip
import io

import pytest

from paceline.formats.files.streams import DataError
from paceline.formats.instances import InfeasibleError, Solution
from paceline.formats.vrplib import read_instance

CLEAN = """NAME : four
TYPE : CVRP
DIMENSION : 4
EDGE_WEIGHT_TYPE : EUC_2D
CAPACITY : 10
NODE_COORD_SECTION
1 0 0
2 30 40
3 30 42.5
4 -10 10
DEMAND_SECTION
1 0
2 4
3 6
4 7
DEPOT_SECTION
1
-1
EOF
"""
ROUTES = [[1, 2], [3]]
"""Their edges are 50, 2.5 and 52.02 long, and twice 14.14."""


def read(content):
    return read_instance("four.vrp", io.BytesIO(content.encode() if isinstance(content, str) else content))


def with_weights(layout, numbers):
    explicit = CLEAN.replace("EUC_2D", f"EXPLICIT\nEDGE_WEIGHT_FORMAT : {layout}")
    return explicit.replace("DEMAND_SECTION", f"EDGE_WEIGHT_SECTION\n{numbers}\nDEMAND_SECTION")


@pytest.mark.parametrize(
    ("edges", "cost"),
    [
        ("EUC_2D", 50 + 3 + 52 + 28),
        ("CEIL_2D", 50 + 3 + 53 + 30),
        ("FLOOR_2D", 50 + 2 + 52 + 28),
        ("EXACT_2D", 132.806),
    ],
)
def test_each_edge_is_rounded_by_itself_and_a_half_goes_up(edges, cost):
    assert Solution(read(CLEAN.replace("EUC_2D", edges)), ROUTES).cost == pytest.approx(cost, abs=1e-3)


@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("LOWER_ROW", "1\n20 300\n4000 50000 600000"),
        ("UPPER_ROW", "1 20 4000 300\n50000 600000"),
        ("LOWER_DIAG_ROW", "0 1 0 20 300 0 4000 50000 600000 0"),
        ("FULL_MATRIX", "0 1 7 4000\n7 0 300 7\n20 7 0 7\n4000 7 7 0"),
    ],
)
def test_explicit_weights_count_in_place_of_distances(layout, numbers):
    assert Solution(read(with_weights(layout, numbers)), ROUTES).cost == 1 + 300 + 20 + 2 * 4000


def test_a_solution_is_written_as_cvrplib_writes_it():
    assert Solution(read(CLEAN), ROUTES).text() == "Route #1: 1 2\nRoute #2: 3\nCost 133\n"


def test_the_depot_may_be_any_node():
    instance = read(CLEAN.replace("SECTION\n1\n-1", "SECTION\n2\n-1"))
    assert Solution(instance, [[0, 3], [2]]).cost == 50 + 14 + 50 + 2 * 3


@pytest.mark.parametrize(
    ("routes", "fault"),
    [
        ([[1, 2]], "node 3 is served 0 times"),
        ([[1, 2], [3], [1]], "node 1 is served 2 times"),
        ([[1], [2, 3]], "route 2 carries 13, over 10"),
    ],
)
def test_routes_that_are_not_feasible_make_no_solution(routes, fault):
    with pytest.raises(InfeasibleError, match=fault):
        Solution(read(CLEAN), routes)


SAVED = {
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.replace("four", "Bäckerei Müller").encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(" ", "\t").replace("\n", "\t\n"),
    "lower case": CLEAN.lower(),
    "tight colons": CLEAN.replace(" : ", ":").replace("SECTION", "SECTION:"),
    "commas": CLEAN.replace(" : ", ":").replace(" ", ","),
    "semicolons and decimal commas": CLEAN.replace(" : ", ";").replace(" ", ";").replace(".", ","),
    "a title and empty rows": "Our Monday round\n\n" + CLEAN.replace("\n", "\n\n"),
    "no end and no depot": CLEAN.partition("DEPOT_SECTION")[0],
    "another order": CLEAN.replace("2 4\n3 6\n", "3 6\n2 4\n"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_it_was_saved_is_the_same_instance(content):
    instance = read(content)
    assert instance.places.tolist() == [[0, 0], [30, 40], [30, 42.5], [-10, 10]]
    assert (instance.demands.tolist(), instance.capacity, instance.depot) == ([0, 4, 6, 7], 10, 0)
    assert Solution(instance, ROUTES).cost == 133


REFUSED = {
    "node 4 has the demand 11, over the capacity of 10": CLEAN.replace("4 7", "4 11"),
    "no coordinates": with_weights("LOWER_ROW", "1 2 3 4 5 6").replace("1 0 0\n2 30 40\n3 30 42.5\n4 -10 10\n", ""),
    r"time windows \(TIME_WINDOW": CLEAN.replace("EOF", "TIME_WINDOW_SECTION\n1 0 100"),
    r"time windows \(TYPE": CLEAN.replace("CVRP", "VRPTW"),
    "a limit on route length": CLEAN.replace("CAPACITY", "DISTANCE : 200.0\nCAPACITY"),
    "TYPE TSP": CLEAN.replace("CVRP", "TSP"),
    "EDGE_WEIGHT_TYPE GEO": CLEAN.replace("EUC_2D", "GEO"),
    "one depot": CLEAN.replace("1\n-1", "1\n2\n-1"),
    "DIMENSION is 5, but it has 4": CLEAN.replace("DIMENSION : 4", "DIMENSION : 5"),
    "node 4 has no demand": CLEAN.partition("4 7")[0],
    "line 9 gives node 2 a second time": CLEAN.replace("3 30", "2 30"),
    "line 8 must hold a node and two coordinates": CLEAN.replace("2 30 40", "2 30"),
    "line 8 has a number that is not finite": CLEAN.replace("2 30 40", "2 nan 40"),
    "1,250 may mark decimals or thousands": CLEAN.replace("2 30 40", "2 1,250 40"),
    "demands are whole numbers": CLEAN.replace("2 4\n", "2 4.5\n"),
    "no CAPACITY": CLEAN.replace("CAPACITY : 10\n", ""),
    "has 5 numbers, and a LOWER_ROW needs 6": with_weights("LOWER_ROW", "1 2 3 4 5"),
    "a file holds one instance": CLEAN * 2,
    "not in VRPLIB's format": "x,y,demand\n1,2,3\n",
}


@pytest.mark.parametrize(("cause", "content"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_names_the_file_and_the_cause(cause, content):
    with pytest.raises(DataError, match=f"four.vrp.*{cause}"):
        read(content)
