"""A program that was written against a release still finds every name that it may have used."""

import pytest

from tests.compatibility.names import broken, http_names, installed_names, object_names


def test_no_function_command_flag_or_setting_has_gone_or_needs_more(release):
    lost = broken((release / "names.txt").read_text().splitlines(), installed_names())
    assert not lost, "\n".join(lost)


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda job, timeout=5, poll=1: None, False),
        (lambda job=None, timeout=5: None, False),
        (lambda job: None, True),
        (lambda job, seconds=5: None, True),
        (lambda job, timeout=6: None, True),
        (lambda job, poll=1, timeout=5: None, True),
        (lambda job, *, timeout=5: None, True),
        (lambda job, timeout=5, *, poll: None, True),
    ],
)
def test_a_changed_signature_is_reported_only_if_it_could_break_a_call(changed, breaks):
    assert bool(broken(object_names("wait", lambda job, timeout=5: None), object_names("wait", changed))) == breaks


def route_that_takes(fields, required=(), named="Spec"):
    body = {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{named}"}}}}
    schemas = {named: {"type": "object", "properties": fields, "required": required}}
    document = {"paths": {"/jobs": {"post": {"requestBody": body, "responses": {}}}}}
    return http_names(document | {"components": {"schemas": schemas}})


MODE = {"mode": {"enum": ["min", "max"], "default": "min"}}


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        ((MODE, [], "Renamed"), False),
        ((MODE | {"tags": {"properties": {"key": {}}, "required": ["key"]}},), False),
        (({},), True),
        ((MODE, ["mode"]), True),
        ((MODE | {"tags": {}}, ["tags"]), True),
        (({"mode": {"enum": ["min"], "default": "min"}},), True),
        (({"mode": {"enum": ["min", "max"], "default": "max"}},), True),
    ],
)
def test_a_changed_body_is_reported_only_if_it_could_break_a_request(changed, breaks):
    assert bool(broken(route_that_takes(MODE), route_that_takes(*changed))) == breaks


def test_an_object_may_have_needs_where_it_is_new_beside_a_string():
    text, needy = {"type": "string"}, {"type": "object", "required": ["dataset"]}
    now = list(route_that_takes({"input": {"anyOf": [text, needy]}}))
    assert not broken(route_that_takes({"input": text}), now)
    assert broken(route_that_takes({"input": {"anyOf": [text, {"type": "object"}]}}), now)
