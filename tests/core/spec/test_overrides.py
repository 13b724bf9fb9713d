"""`--set PATH=VALUE`."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.formats.files.local import LocalSpec
from paceline.spec import SpecError
from paceline.spec.overrides import overridden, parse_overrides


def changed(document, *assignments):
    return overridden(document, parse_overrides(assignments))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("010", 10),
        ("true", True),
        ("", None),
        ("no", "no"),
        ("'3'", "3"),
        ("[64, 1e1]", [64, 10.0]),
        ("{name: sgd, lr: 1e-1}", {"name": "sgd", "lr": 0.1}),
        ("*.csv", "*.csv"),
        ("run #2: lr=3", "run #2: lr=3"),
    ],
)
def test_a_value_is_read_as_yaml_but_plain_text_stays_whole(text, value):
    (parsed,) = parse_overrides([f"field={text}"]).values()
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("field", "short", "assignment", "long"),
    [
        ("data", "x.csv", "data.target=y", {"train": "x.csv", "target": "y"}),
        ("data", Path("/x.csv"), "data.target=y", {"train": "/x.csv", "target": "y"}),
        ("data", {"dataset": "m:Rows"}, "data.dataset.args.n=2", {"dataset": {"factory": "m:Rows", "args": {"n": 2}}}),
        ("optimizer", "sgd", "optimizer.lr=0.1", {"name": "sgd", "lr": 0.1}),
        ("optimizer", None, "optimizer.args.momentum=0.9", {"args": {"momentum": 0.9}}),
        ("optimizer", {"groups": ["a"]}, "optimizer.groups.0.lr=1", {"groups": [{"match": "a", "lr": 1}]}),
        ("schedule", "step", "schedule.factor=0.5", {"kind": "step", "factor": 0.5}),
        ("trainer", "custom", "trainer.factory=m:f", {"kind": "custom", "factory": "m:f"}),
        ("best", "val/auc", "best.mode=max", {"metric": "val/auc", "mode": "max"}),
        ("warm_start", "job-1", "warm_start.checkpoint=latest", {"job": "job-1", "checkpoint": "latest"}),
        ("early_stopping", 3, "early_stopping.min_delta=1", {"patience": 3, "min_delta": 1}),
        ("early_stopping", True, "early_stopping.patience=2", {"patience": 2}),
        ("early_stopping", False, "early_stopping.patience=2", {"patience": 2}),
        (
            "parts",
            {"a": {"optimizer": "sgd"}},
            "parts.a.optimizer.lr=1",
            {"a": {"optimizer": {"name": "sgd", "lr": 1}}},
        ),
    ],
)
def test_a_shorthand_is_expanded_and_the_callers_document_is_left_alone(field, short, assignment, long):
    document = {field: copy.deepcopy(short)}
    assert changed(document, assignment) == {field: long}
    assert document == {field: short}


@pytest.mark.parametrize(
    ("kind", "field", "short", "long"),
    [
        ("supervised", "network", "mlp", {"name": "mlp"}),
        ("supervised", "network", "m:f", {"name": "custom", "factory": "m:f"}),
        ("vae", "encoder", "m:f", {"factory": "m:f"}),
    ],
)
def test_so_is_the_shorthand_for_a_trainers_network(kind, field, short, long):
    document = changed({"trainer": {"kind": kind, field: short}}, f"trainer.{field}.x=1")
    assert document["trainer"][field] == long | {"x": 1}


def test_assignments_apply_in_order_and_a_section_is_replaced_whole():
    assert changed({}, "a.b=1", "a={c: 2, b: 0}", "a.b=3") == {"a": {"c": 2, "b": 3}}
    assert changed({"a": {"b": 1}}, "a={c: 2}") == {"a": {"c": 2}}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epochs", '--set takes PATH=VALUE, such as optimizer.lr=1e-4, and not "epochs"'),
        ("=3", "--set takes PATH=VALUE"),
        ("optimizer..lr=1", "optimizer..lr: is not a path"),
        ("a." * 5000 + "a=1", "is not a path"),
        ("epochs.max=1", "epochs.max: cannot be set, as epochs is 3, which has no fields"),
        ("data.ignore.1=b", "data.ignore is a list of 1, numbered from 0"),
        ("data.ignore=[a", "--set data.ignore: the value is not valid YAML"),
        ("name=\udc80", "--set name: holds a character that is not text"),
        ("epoch=2", 'epoch: unknown key; did you mean "epochs"?'),
    ],
    ids=range(9),
)
def test_a_wrong_assignment_is_named(assignment, message):
    document = {"trainer": "supervised", "epochs": 3, "data": {"train": "rows", "ignore": ["a"]}}
    with pytest.raises(SpecError) as refusal:
        LocalSpec(document, parse_overrides([assignment])).check()
    assert message in str(refusal.value)


KEYS = ["trainer", "kind", "network", "data", "train", "optimizer", "groups", "0", "lr", "parts", "schedule", "epochs"]


@given(st.lists(st.tuples(st.lists(st.sampled_from(KEYS), min_size=1, max_size=4), st.text("a1[]{}:, '", max_size=6))))
def test_any_assignments_put_the_last_value_in_its_place_or_are_refused_with_a_message(assignments):
    try:
        overrides = parse_overrides(f"{'.'.join(keys)}={text}" for keys, text in assignments)
        node = overridden({"trainer": "supervised", "optimizer": {"groups": ["a"]}}, overrides)
    except SpecError:
        return
    for path, value in list(overrides.items())[-1:]:
        for key in path.split("."):
            node = node[int(key) if isinstance(node, list) else key]
        assert node == value


def test_a_path_from_the_command_line_is_relative_to_the_working_folder_and_the_files_own_to_it(tmp_path, monkeypatch):
    (specs := tmp_path / "specs").mkdir()
    for name in ("a.csv", "b.csv", "net.py"):
        (tmp_path / name).touch()
        (specs / name).touch()
    (spec := specs / "job.json").write_text(json.dumps({"data": {"train": ["a.csv", "a.csv"], "test": "a.csv"}}))
    monkeypatch.chdir(tmp_path)

    paths = LocalSpec(spec, parse_overrides(["data.train.1=b.csv", "data.validation=./b.csv", "code=net.py"])).paths
    assert paths == {
        "train": [specs / "a.csv", Path("b.csv")],
        "validation": [Path("b.csv")],
        "test": [specs / "a.csv"],
        "code": [Path("net.py")],
    }
    assert LocalSpec(spec, {"data": "a.csv"}).paths == {"train": [Path("a.csv")]}
    spec.write_text('{"data": "a.csv"}')
    assert LocalSpec(spec, {"data.target": "y"}).paths == {"train": [specs / "a.csv"]}
