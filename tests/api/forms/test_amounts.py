"""An amount is read whole or refused, wherever it is typed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.settings import Settings
from paceline.spec import JobChanges, SpecError, validate
from paceline_api.forms import UserLimits

UNITS = {"MB": 10**6, "gb": 10**9, "G": 10**9, "GiB": 2**30, "Gi": 2**30, "TB": 10**12}
READERS = [(UserLimits, "stored_bytes"), (JobChanges, "memory")]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(4, 40_000), st.sampled_from(["", " ", "\N{NO-BREAK SPACE}"]), st.sampled_from(list(UNITS)))
def test_a_size_is_its_number_times_its_unit(quarters, space, unit):
    for model, field in READERS:
        assert getattr(validate(model, {field: f" {quarters / 4}{space}{unit} "}), field) == quarters * UNITS[unit] // 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((text, "no comma") for text in ("1,000 GB", "2,5GB", "2000000,5")),
        *(
            (text, "with its unit")
            for text in ("1 000 GB", "2GB 500MB", "1.000.000 kB", "5 GB!", "-5GB", "5 gigs", "GB")
        ),
        *((text, "with its unit") for text in ("9" * 400 + "GB", "", True, -1)),
    ],
    ids=lambda each: str(each)[:15],
)
def test_a_size_that_would_be_read_in_part_is_refused(text, words, monkeypatch):
    for model, field in READERS:
        with pytest.raises(SpecError, match=f"{field}: .*{words}"):
            validate(model, {field: text})
    for name in ("PACELINE_MAX_EXPANDED_BYTES", "PACELINE_CACHE_BYTES") if text != "" else ():
        monkeypatch.setenv(name, str(text))
        with pytest.raises(PacelineError, match=f"{name}: must .*{words}"):
            Settings.load()


def test_a_limit_that_is_typed_needs_its_unit_and_a_count_has_no_separator():
    for given_as, size in ((50, 50), ("50 B", 50), ("0", 0), ("1234567", 1234567)):
        assert validate(UserLimits, {"stored_bytes": given_as}).stored_bytes == size
    with pytest.raises(SpecError) as refusal:
        validate(UserLimits, {"stored_bytes": "50", "devices": "two", "queued_jobs": "1.000", "priority": "1,000"})
    assert refusal.value.problems == {
        "stored_bytes": "needs its unit, as in 50 GB",
        "devices": "must be a whole number",
        "queued_jobs": "must be a whole number, written with no point",
        "priority": "must be a whole number, written with no commas",
    }
