"""A spec's author decides what it costs to parse, so none is parsed while other writers wait."""

import ast
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
from pydantic import BaseModel

import paceline_control
from paceline.errors import ConflictError
from paceline.spec import JobChanges, SpecError, WorkloadSpec, parse_job
from paceline.spec.labels import LabelChanges
from paceline.spec.sweep import SweepSpec
from paceline.states import Outcome
from paceline_control.store.database import Database
from tests.api.acting import Running, on_sqlite
from tests.control.scheduler.test_fairness import submit, team  # noqa: F401
from tests.control.test_restores import add_dataset
from tests.control.test_sweeps import Bench, sweep_of


@pytest.fixture
def parsed(monkeypatch):
    """For each spec that is parsed, whether a write transaction was open."""
    write, validate, writing, found = Database.write, BaseModel.model_validate.__func__, [], []

    @contextmanager
    def watched_write(database, *bulk):
        with write(database, *bulk) as session:
            writing.append(session)
            try:
                yield session
            finally:
                writing.pop()

    def watched_validate(model, *arguments, **options):
        if issubclass(model, WorkloadSpec | SweepSpec):
            found.append(bool(writing))
        return validate(model, *arguments, **options)

    monkeypatch.setattr(Database, "write", watched_write)
    monkeypatch.setattr(BaseModel, "model_validate", classmethod(watched_validate))
    return found


@on_sqlite
def test_no_spec_is_parsed_in_the_transaction_of_a_submit_a_resume_a_label_or_a_deletion(team, parsed):  # noqa: F811
    table = add_dataset(team, "ada").id
    base = add_dataset(team, "ada", {"config.json": b"{}", "model.safetensors": b"{}"}).id
    first = submit(team, "ada", data={"train": table})
    (attempt := Running(team)).checkpoint()
    attempt.claim.end(Outcome.FINISHED)
    team.jobs.resume(first, JobChanges(epochs=20, devices=2, min_devices=1))
    team.jobs.relabel(first, "ada", LabelChanges(name="renamed"))
    submit(team, "ada", warm_start=first)
    team.jobs.submit("ada", parse_job({"predict": {"job": first, "data": table}}))
    tuned = submit(team, "ada", trainer={"kind": "supervised", "network": {"pretrained": base}}, data={"train": table})
    team.jobs.cancel(tuned)
    with pytest.raises(SpecError):
        team.jobs.resume(tuned, JobChanges(min_devices=5))
    assert set(parsed) == {False}
    parsed.clear()
    with pytest.raises(ConflictError):
        team.datasets.delete("ada", table)
    team.datasets.delete("ada", base)
    assert not parsed, "a deletion reads only the rows of inputs"


def test_no_spec_is_parsed_in_a_transaction_of_a_sweep(tmp_path, parsed):
    bench = Bench(f"sqlite:///{tmp_path}/paceline.db", tmp_path)
    sweep = bench.cluster.sweeps.submit("admin", sweep_of(trials=3, search="random", halving=True) | {"epochs": 2})
    for _ in range(100):
        bench.turn()
        if bench.cluster.sweeps.get(sweep.id).state == "succeeded":
            break
    assert (bench.cluster.sweeps.get(sweep.id).state, len(parsed) > 3, any(parsed)) == ("succeeded", True, False)


def called_in(node):
    calls = [ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)]
    return {"parse_job" if call.endswith("Spec.model_validate") else call.rpartition(".")[2] for call in calls}


def may_be_writing(node):
    """A block under `write()`, or a function that is handed a session."""
    if isinstance(node, ast.With):
        return any("write" in called_in(each) for each in node.items)
    return isinstance(node, ast.FunctionDef) and bool(re.search(r"session: Session|self\._?session", ast.unparse(node)))


def test_no_code_that_may_run_in_a_write_transaction_parses_a_spec_but_through_prepared():
    control = Path(paceline_control.__file__).parent
    paths = [path for folder in ("store", "sweeps", "scheduler") for path in (control / folder).rglob("*.py")]
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    parsers = {"parse_job", "parse_sweep", "resumed"}
    parsers |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef) and called_in(node) & parsers}
    scopes = [(f"{name}:{node.lineno}", called_in(node)) for name, node in nodes if may_be_writing(node)]
    assert any("prepared" in calls for _, calls in scopes)
    assert {place: calls & parsers for place, calls in scopes if calls & parsers} == {}
