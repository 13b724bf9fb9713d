"""The cost of compiling a spec's `metrics` is bounded."""

import re

import pytest

from paceline.spec import SpecError, parse_job


@pytest.mark.parametrize("wide", [r"[\0-\uffff]", "[ -\uffff]", r"[a-\N{REPLACEMENT CHARACTER}]", r"[\0-\U0000ffff]"])
def test_expressions_that_are_slow_to_compile_are_refused_before_any_is_compiled(wide, monkeypatch):
    compiled, compile_one = [], re.compile
    monkeypatch.setattr(re, "compile", lambda text, *flags: compiled.append(text) or compile_one(text, *flags))
    metrics = {f"m{number}": f"(?i)({number})" + wide * 30 for number in range(10)}
    with pytest.raises(SpecError, match="slow to compile"):
        parse_job({"command": "true", "metrics": metrics})
    assert not set(compiled) & set(metrics.values())


def test_fifty_usual_expressions_and_a_few_for_chinese_are_taken():
    metrics = {f"m{number}": rf"[a-zA-Z_-]+{number}: ([-+]?[0-9.]+(?:e-?[0-9]+)?)" for number in range(45)}
    metrics |= {f"损失{number}": r"[\u4e00-\u9fff]+ (\S+)" for number in range(5)}
    assert parse_job({"command": "true", "metrics": metrics}).metrics == metrics
