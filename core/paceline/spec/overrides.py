"""Changes to single fields of a spec's document, each named by its dotted path."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, BeforeValidator

from paceline.spec.families.kind import KindSpec
from paceline.spec.fields import is_auto, tagged
from paceline.spec.problems import SpecError
from paceline.spec.text import MAX_DEPTH, parse_value
from paceline.spec.trainers import kinds
from paceline.spec.workloads import workloads


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """The value of each `PATH=VALUE`, in the order in which they apply."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        path, equals, text = (part.strip() for part in assignment.partition("="))
        if not (path and equals):
            raise SpecError({"": f'--set takes PATH=VALUE, such as optimizer.lr=1e-4, and not "{assignment}"'})
        overrides.pop(path, None)
        try:
            overrides[path] = parse_value(text, path)
        except SpecError as error:
            raise SpecError({f"--set {path}": str(error).replace("the spec", "the value")}) from None
    return overrides


def overridden(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each value in its place. The sections on its path are created, or expanded from their shorthand."""
    changed = dict(document)
    for path, value in overrides.items():
        keys = path.split(".")
        if not all(keys) or len(keys) > MAX_DEPTH:
            raise SpecError({path: "is not a path of keys with one dot between them, such as optimizer.lr"})
        changed = _with_value(changed, list(workloads().values()), keys, 0, value)
    return changed


def _with_value(node: Any, types: list[Any], keys: list[str], depth: int, value: Any) -> Any:
    """`node` is what the document has at `keys[:depth]`, and `types` are what the schema allows there."""
    if depth == len(keys):
        return value
    # `false` turns a section off, and setting one of its fields turns it on. `auto` is no section yet.
    key, section = keys[depth], {} if node is None or node is False or is_auto(node) else _expanded(node, types)
    if isinstance(section, Mapping):
        return {**section, key: _with_value(section.get(key), _types_at(key, types), keys, depth + 1, value)}
    problem = f"is {node!r}, which has no fields"
    if isinstance(section, list | tuple):
        if key in map(str, range(len(section))):
            items = list(section)
            items[int(key)] = _with_value(items[int(key)], _types_at(key, types), keys, depth + 1, value)
            return items
        problem = f"is a list of {len(section)}, numbered from 0; name an item, or give the whole list"
    raise SpecError({".".join(keys): f"cannot be set, as {'.'.join(keys[:depth])} {problem}"})


def _expanded(node: Any, types: list[Any]) -> Any:
    """The section that a bare value stands for, as the schema's own validators write it out."""
    node = str(node.expanduser().absolute()) if isinstance(node, Path) else node
    for part in _parts(types):
        if isinstance(node, Mapping | list | tuple):
            break
        if isinstance(part, BeforeValidator):
            node = _converted(part.func, node)
        elif isinstance(part, type) and issubclass(part, BaseModel):
            for validator in reversed(part.__pydantic_decorators__.model_validators.values()):
                node = _converted(validator.func, node) if validator.info.mode == "before" else node
    return node


def _converted(validator: Any, node: Any) -> Any:
    try:
        return validator(node)
    except ValueError:  # validation will report it
        return node


def _types_at(key: str, types: list[Any]) -> list[Any]:
    found = []
    for part in _parts(types):
        if get_origin(part) in (dict, list):
            found.append(get_args(part)[-1])
        elif isinstance(part, type) and issubclass(part, BaseModel) and key in part.model_fields:
            found += [part.model_fields[key].annotation, *part.model_fields[key].metadata]
    return found


def _parts(types: Iterable[Any]) -> Iterator[Any]:
    """The members of unions, and the metadata of annotated types, in the order in which pydantic applies them."""
    for each in reversed(list(types)):
        if each is KindSpec:
            yield from (tagged("kind"), *kinds().values())
        else:
            yield from [each] if get_origin(each) in (None, dict, list) else _parts(get_args(each))
