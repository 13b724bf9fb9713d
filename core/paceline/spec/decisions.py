"""What is decided for a job where its spec says `auto`, or nothing. Each value keeps its reason."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, JsonValue

from paceline.spec.fields import Section

Spec = TypeVar("Spec", bound=Section)


class Decision(BaseModel):
    value: JsonValue
    reason: str

    def __str__(self) -> str:
        text = json.dumps(self.value, ensure_ascii=False).replace('"', "")
        return f"{text if len(text) < 200 else text[:197] + '...'} ({self.reason})"


Decisions = dict[str, Decision]
"""By the dotted paths of their fields."""


class Deciding(Generic[Spec]):
    """Takes a spec through the steps that decide its values, and notes what each step decides."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.decided: Decisions = {}

    def take(self, spec: Spec, reason: str) -> None:
        """Go on with `spec`. All that differs in it is decided for this reason."""
        self.spec, self.decided = spec, joined(self.decided, decided_between(self.spec, spec, reason))

    def fill(self, reason: str, **values: object) -> None:
        """Decide those of these fields that are `auto`."""
        if chosen := {name: value for name, value in values.items() if getattr(self.spec, name) == "auto"}:
            self.take(self.spec.replace(**chosen), reason)


def decided_between(before: Section, after: Section, reason: str) -> Decisions:
    differences = _differences(before.model_dump(mode="json"), after.model_dump(mode="json"))
    return {path: Decision(value=value, reason=reason) for path, value in differences}


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in after.items():
        if (old := before.get(key)) == value:
            continue
        are_alike = isinstance(old, dict) and isinstance(value, dict) and old.get("name") == value.get("name")
        if are_alike and all(each and "." not in each for each in value):
            yield from ((f"{key}.{path}", each) for path, each in _differences(old or {}, value))
        else:
            yield key, value


def without(decided: Mapping[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """The decisions that still hold when these fields get other values."""
    changed = tuple(f"{path}." for path in paths)
    return {path: decision for path, decision in decided.items() if not f"{path}.".startswith(changed)}


def joined(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    return without(earlier, later) | dict(later)


def laid_over(document: Mapping[str, Any], decided: Mapping[str, Decision]) -> dict[str, Any]:
    """A copy of a spec's document, with the decided values in their places."""
    laid = dict(document)
    for path, decision in decided.items():
        laid = _with(laid, path.split("."), decision.value)
    if "optimizer.lr" in decided and isinstance(laid["optimizer"], dict):  # `survey` only said how it would be
        laid = _with(laid, ["optimizer"], {key: each for key, each in laid["optimizer"].items() if key != "survey"})
    return laid


def _with(node: Any, keys: list[str], value: Any) -> Any:
    section = node if isinstance(node, dict) else {}
    return section | {keys[0]: _with(section.get(keys[0]), keys[1:], value)} if keys else value
