"""What a spec leaves to be decided, and what a decision may change."""

import pytest

from paceline.spec import SpecError, parse_job
from paceline.spec.decisions import Decision
from paceline.spec.overrides import overridden

TABLE = {"trainer": "supervised", "data": "ds-0123456789ab"}
FOLLOW_THE_DATA = ("epochs", "batch_size", "chunk_size", "early_stopping", "ema_decay", "best")


def shown(document):
    return parse_job(document).model_dump(mode="json")


def decided(values):
    return {path: Decision(value=value, reason="for a test") for path, value in values.items()}


def test_what_the_data_will_decide_shows_as_auto_and_that_spec_can_be_submitted_again():
    spec = shown(TABLE)
    assert {spec[name] for name in FOLLOW_THE_DATA} == {spec["optimizer"]["lr"]} == {"auto"}
    assert shown(spec) == spec
    assert parse_job(spec).auto_rates() == []
    assert parse_job(TABLE | {"optimizer": {"lr": "auto"}}).auto_rates() == ["optimizer"]


def test_a_value_that_is_given_is_the_only_one_that_changes():
    assert shown(TABLE | {"epochs": 10}) == shown(TABLE) | {"epochs": 10}


@pytest.mark.parametrize("trainer", [{"kind": "supervised", "network": "mlp"}, "gan"])
def test_where_the_data_has_no_say_auto_is_the_default_at_once(trainer):
    autos = dict.fromkeys(FOLLOW_THE_DATA, "Auto") | {"optimizer": {"lr": "auto", "survey": False}}
    assert shown(TABLE | {"trainer": trainer} | autos) == shown(TABLE | {"trainer": trainer})


def test_a_field_of_an_auto_section_can_be_set():
    assert parse_job(overridden(shown(TABLE), {"early_stopping.min_delta": 0.1})).early_stopping.min_delta == 0.1


@pytest.mark.parametrize(
    ("more", "path"),
    [
        ({"epochs": "many"}, "epochs"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"early_stopping": {"patiense": 3}}, "early_stopping.patiense"),
        ({"parts": {"model": {"optimizer": {"lr": "auto", "survey": False}}}}, "parts.model.optimizer.survey"),
    ],
)
def test_a_wrong_value_is_one_problem_at_its_field(more, path):
    with pytest.raises(SpecError) as caught:
        parse_job(TABLE | more)
    assert list(caught.value.problems) == [path]


def test_decisions_are_laid_over_the_spec():
    spec = parse_job(TABLE).given_decisions(decided({"epochs": 67, "resources.accelerator": "cpu"}))
    assert (spec.epochs, spec.resources.accelerator, spec.batch_size) == (67, "cpu", "auto")


@pytest.mark.parametrize(
    "values",
    [
        {"data.train": "ds-ffffffffffff"},
        {"data.test": "ds-ffffffffffff"},
        {"code": "ds-ffffffffffff"},
        {"warm_start": "job-ffffffffffff"},
        {"trainer.network": {"pretrained": "some/model"}},
        {"secrets": ["KEY"]},
        {"packages": ["left-pad"]},
        {"resources.devices": 2},
        {"resources.accelerator": "cuda"},
        {"priority": 5},
        {"time_limit_seconds": 1e9},
        {"project": "theirs"},
        {"epochs": -1},
        {"trainer." * 2000: 1},
    ],
    ids=lambda values: next(iter(values))[:30],
)
def test_no_decision_changes_what_was_checked_at_submit(values):
    own = {"trainer": {"kind": "supervised", "network": "own:Net"}, "code": "ds-000000000000"}
    spec = parse_job(TABLE | own | {"resources": {"accelerator": "cpu"}})
    with pytest.raises(SpecError):
        spec.given_decisions(decided(values))


def test_a_script_decides_nothing():
    with pytest.raises(SpecError):
        parse_job({"command": "true"}).given_decisions(decided({"command": "false"}))
