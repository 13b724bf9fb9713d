"""Reads a spec's JSON or YAML, refusing repeated keys and documents that nest or expand without bound."""

import json
import re
from typing import Any

import yaml

from paceline.spec.problems import SpecError

MAX_SPEC_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

_TOO_DEEP = f"the spec nests more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"the spec has more than {MAX_VALUES:,} values"

# YAML 1.2's numbers. PyYAML follows 1.1, in which 1e-4 is text and 010 is eight.
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?", re.IGNORECASE)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NOT_FINITE = (".inf", "+.inf", "-.inf", ".nan")
_VERBATIM = ("command", "env", "packages")
"""In these fields a number is text, so that `3.10` and `007` reach the script as they were typed."""
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


class _Pairs(list[tuple[Any, Any]]):
    """A JSON object, before its keys have been checked."""


def parse_json(text: bytes) -> Any:
    _check_size(text)
    try:
        tree = json.loads(text, object_pairs_hook=_Pairs)
    except RecursionError:
        raise SpecError({"": _TOO_DEEP}) from None
    except ValueError as error:
        raise SpecError({"": f"the spec is not valid JSON: {error}"}) from None
    return _Builder().build(tree, ())


def parse_yaml(text: bytes) -> Any:
    _check_size(text)
    try:
        depth = 0
        # The composer recurses in C, so the depth has to be known before it runs.
        for count, event in enumerate(yaml.parse(text, yaml.CSafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > 3 * MAX_VALUES:
                raise SpecError({"": _TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY})
        trees = [tree for tree in yaml.compose_all(text, yaml.CSafeLoader) if tree.value != ""]
    except yaml.reader.ReaderError as error:
        raise SpecError({"": f"the spec is not UTF-8 text (at byte {error.position}); save it as UTF-8"}) from None
    except yaml.MarkedYAMLError as error:
        raise SpecError({"": f"the spec is not valid YAML: {_locate(error, text)}"}) from None
    if len(trees) != 1:
        raise SpecError({"": f"the file holds {len(trees)} specs; give one" if trees else "the spec is empty"})
    return _Builder().build(trees[0], ())


def parse_value(text: str, path: str = "") -> Any:
    """One value from the command line. Only a bracket or a quote begins YAML, so `*.csv` and `run #2` stay text."""
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text.encode(errors="surrogateescape"))
    value, (section, _, field) = _Builder().build(yaml.ScalarNode("", text), ()), path.partition(".")
    return text if section in _VERBATIM and field else value


def _locate(error: yaml.MarkedYAMLError, text: bytes) -> str:
    if not (mark := error.problem_mark):
        return str(error)
    tab = any(line.lstrip(b" ").startswith(b"\t") for line in text.splitlines()[mark.line : mark.line + 1])
    cause = "a tab; indent with spaces" if tab else error.problem
    return f"line {mark.line + 1}, column {mark.column + 1}: {cause}"


def _check_size(text: bytes) -> None:
    if len(text) > MAX_SPEC_BYTES:
        raise SpecError({"": "the spec is larger than 1 MiB"})


def _scalar(node: yaml.ScalarNode) -> object:
    text: str = node.value
    if node.style:  # quoted
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if len(text) < 200 and _FLOAT.fullmatch(text):
        return float(text)
    if text.lower() in _NOT_FINITE:
        return float(text.replace(".", ""))
    return _WORDS.get(text.lower(), text)


class _Builder:
    """Makes plain values, and counts them: an alias counts each time that it is used."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def build(self, node: Any, path: tuple[str, ...]) -> Any:
        self._values += 1
        if len(path) > MAX_DEPTH or self._values > MAX_VALUES:
            raise SpecError({"": _TOO_DEEP if len(path) > MAX_DEPTH else _TOO_MANY})
        if isinstance(node, yaml.ScalarNode):
            self._text(node.value, path)
            return node.value if len(path) > 1 and path[0] in _VERBATIM else _scalar(node)
        content = node.value if isinstance(node, yaml.Node) else node
        if isinstance(node, yaml.MappingNode | _Pairs):
            return self._mapping(content, path)
        if isinstance(content, list):
            return [self.build(item, (*path, str(index))) for index, item in enumerate(content)]
        return self._text(content, path) if isinstance(content, str) else content

    def _text(self, text: str, path: tuple[str, ...]) -> str:
        self._characters += len(text)
        if self._characters > MAX_SPEC_BYTES:
            raise SpecError({"": "the spec's aliases expand to more than 1 MiB"})
        if _NOT_TEXT.search(text):
            raise SpecError({".".join(path): "holds a character that is not text"})
        return text

    def _mapping(self, pairs: list[tuple[Any, Any]], path: tuple[str, ...]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            key = key.value if isinstance(key, yaml.ScalarNode) else key
            if not isinstance(key, str):
                raise SpecError({".".join(path): "has a key that is not a word"})
            if self._text(key, path) in mapping:
                raise SpecError({".".join((*path, key)): "is given twice"})
            mapping[key] = self.build(value, (*path, key))
        merged = mapping.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise SpecError({".".join((*path, "<<")): "must merge a mapping"})
            mapping = base | mapping
        return mapping
