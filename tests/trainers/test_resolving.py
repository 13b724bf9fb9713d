"""Resolving a spec is pure, for every family."""

import pytest
import torch

from paceline.spec import JobSpec, validate
from paceline.spec.decisions import Deciding
from paceline_trainers import jobs
from paceline_trainers.resolving import resolve
from tests.trainers.jobs import train, train_quickly, written
from tests.trainers.test_conformance import CASES, spec_of

TABLE = "a,b,label\n" + "".join(f"{row % 7},{row % 5 / 2},{'xy'[row % 2]}\n" for row in range(40))


class Resolved(Exception):
    pass


def arguments_of_resolve(spec, folder, monkeypatch):
    def stop(job, data, _):
        raise Resolved(job.spec, data)

    monkeypatch.setattr(jobs, "resolve", stop)
    with pytest.raises(Resolved) as caught:
        train(None, spec, folder)
    return caught.value.args


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_resolving_touches_no_argument_and_a_second_time_changes_nothing(case, tmp_path, monkeypatch):
    spec = spec_of(case, trainer={name: value for name, value in case.trainer.items() if name != "network"})
    given, data = arguments_of_resolve(spec, tmp_path, monkeypatch)
    described, cpu = data.model_copy(deep=True), torch.device("cpu")
    resolve(job := Deciding(given), data, cpu)
    resolved = job.spec
    assert given == validate(JobSpec, spec) != resolved
    assert data == described
    assert '"auto"' not in resolved.model_dump_json(exclude={"compile"})  # which needs the networks
    assert given.given_decisions(job.decided) == resolved
    resolve(again := Deciding(resolved), data, cpu)
    assert not again.decided


def test_a_job_with_a_warm_start_and_a_survey_leaves_the_given_spec_as_it_was(tmp_path, monkeypatch):
    spec = {"trainer": "multiview", "data": written({"rows.csv": TABLE}, tmp_path), "epochs": 1}
    spec |= {"warm_start": str(train_quickly(None, spec, tmp_path).latest), "survey": {"steps": 20}, "skip_norm": 1e6}
    spec |= {"optimizer": {"lr": "auto"}, "parts": {"critic": {"optimizer": {"lr": "auto"}, "skip_norm": 1e6}}}
    given = validate(JobSpec, spec)
    monkeypatch.setattr("tests.trainers.jobs.validate", lambda *_: given)
    reported = train(None, spec, tmp_path).spec
    assert given == validate(JobSpec, spec)
    assert (reported["data"]["features"], reported["data"]["target"]) == (["a", "b"], "label")
    assert "auto" not in (reported["optimizer"]["lr"], reported["parts"]["critic"]["optimizer"]["lr"])
