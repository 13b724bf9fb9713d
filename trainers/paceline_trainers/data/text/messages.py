"""Turns messages and tools, as OpenAI, ShareGPT and other trainers write them, into those that templates take."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from paceline.errors import unknown

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_NAMES = (REASONING, "thinking", "reasoning")
MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_SWITCHES = {"weight": 1, "loss_weight": 1, "train": 1, "training": 1, "loss": 1, "masked": 0}
"""The keys by which a message says whether it is trained, with the value that means yes."""
_NOT_TEXT = re.compile("[\ud800-\udfff]")


def read_messages(value: Any, name: str) -> tuple[list[Message], set[int]]:
    """The messages, and the places of those that are marked as not to be trained."""
    messages, untrained = [], set()
    for at, given in enumerate(_objects(value, name)):
        messages.append(message := _message(given, f"message {at + 1}"))
        switches = {key: message.pop(key) for key in _SWITCHES if key in message}
        for key, switch in switches.items() if message["role"] == "assistant" else ():
            if switch not in (0, 1):
                raise ValueError(f'the "{key}" of message {at + 1} must be 0 or 1: a turn is trained, or it is not')
            if switch != _SWITCHES[key]:
                untrained.add(at)
    return messages, untrained


def read_messages_by_rules_2(value: Any, name: str) -> list[Message]:
    """Jobs that began under those rules gave the template each message as it stood, and trained every answer."""
    messages = []
    for number, given in enumerate(_objects(value, name), start=1):
        role, content = str(given.get("role")).strip().lower(), given.get("content", "")
        if role not in _ROLES or not ("content" in given or given.get("tool_calls")):
            raise ValueError(f'message {number} needs a "content", and a "role" among {", ".join(_ROLES)}')
        if isinstance(content, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in content):
            content = "".join(as_text(each.get("text"), f"a part of message {number}") for each in content)
        messages.append(given | {"role": role, "content": as_text(content, f"the content of message {number}")})
    return messages


def _objects(value: Any, name: str) -> list[Message]:
    if not (isinstance(value := as_list(value, name), list) and value):
        raise ValueError(f'"{name}" must be a list of {{"role": ..., "content": ...}}, and this is {kind_of(value)}')
    return [_without_nulls(each) if isinstance(each, dict) else {} for each in value]


def _message(given: Message, name: str) -> Message:
    rest = dict(given)
    written, content = _take(rest, "role", "from"), _take(rest, "content", "value", "text")
    if written is None:
        raise ValueError(f'{name} needs a "role" and a "content"; it has {", ".join(list(given)[:20]) or "no key"}')
    spelling = str(written).strip().lower()
    if (role := _OTHER_ROLES.get(spelling, spelling)) not in _ROLES:
        raise ValueError(f"{name} has {unknown('known role', str(written), _ROLES)}")
    content = content or _take(rest, "refusal") or content  # where OpenAI's logs have an answer that declines
    if content is None and role != "assistant":
        raise ValueError(f'{name} needs a "role" and a "content"; it has {", ".join(list(given)[:20])}')
    for key in filter(rest.get, MEDIA):
        raise ValueError(f'{name} has "{key}", and a language model reads only text')
    if rest.get("train_detail") or rest.get("training_detail"):
        raise ValueError(f"{name} marks stretches of its text to train; a turn is trained whole, or has `weight: 0`")
    calls = [*_listed(_take(rest, "tool_calls"), name), *_listed(_take(rest, "function_call"), name)]
    reasoning = [as_text(each, f"the reasoning of {name}") for key in REASONING_NAMES if (each := rest.pop(key, None))]
    if spelling in _CALL_ROLES:
        calls, content = calls + _listed(content, name), None
    elif role == "tool" and not (content is None or isinstance(content, str) or _are_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    texts = []
    for kind, value in _parts(content, name):
        if kind == "tool_call":
            calls += _listed(value, name)
        elif kind in REASONING_NAMES:
            reasoning.append("".join(as_text(each, f"the reasoning of {name}") for _, each in _parts(value, name)))
        else:
            texts.append(as_text(value, f"the content of {name}"))
    message = rest | {"role": role, "content": "".join(texts)}
    message |= {"tool_calls": [_call(each, name) for each in calls]} if calls else {}
    return message | ({REASONING: "\n".join(dict.fromkeys(reasoning))} if reasoning else {})


def _are_parts(content: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "input_image", *MEDIA)
    return isinstance(content, list) and any(isinstance(each, dict) and each.get("type") in kinds for each in content)


def _parts(content: Any, name: str) -> list[tuple[str, Any]]:
    """The kind and the value of each part of a message's content."""
    if not isinstance(content, list):
        return [] if content is None else [("text", content)]
    parts = []
    for each in content:
        part = _without_nulls(each) if isinstance(each, dict) else {"text": each}
        kind = str(part.get("type", "text" if "text" in part else next(iter(part), "text")))
        if kind not in ("text", "input_text", "output_text", "tool_call", *REASONING_NAMES):
            raise ValueError(f'{name} has a part of the type "{kind[:50]}", and a language model reads only text')
        parts.append((kind, _take(part, "text", "value", "content", kind)))
    return parts


def _listed(calls: Any, name: str) -> list[Any]:
    if isinstance(calls, str) and calls.strip():
        try:
            calls = json.loads(calls, strict=False)
        except (ValueError, RecursionError):
            raise ValueError(f"the tool call of {name} is not valid JSON") from None
    return calls if isinstance(calls, list) else [calls] if calls else []


def _call(given: Any, name: str) -> dict[str, Any]:
    """Arguments that are a string stay one, as some templates take only that."""
    call = _without_nulls(given) if isinstance(given, dict) else {}
    if "function" not in call:
        call["function"] = {key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call}
    function = _without_nulls(call["function"]) if isinstance(call["function"], dict) else {}
    if not (isinstance(function.get("name"), str) and function["name"].strip()):
        raise ValueError(f'a tool call of {name} needs the "name" of its function')
    arguments = _take(function, "arguments", "parameters") or {}
    with suppress(ValueError):
        while isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # JSON that was encoded again
            arguments = json.loads(arguments, strict=False)
    as_text(json.dumps([function, arguments], ensure_ascii=False, default=str), f"a tool call of {name}")
    return call | {"type": "function", "function": function | {"arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Each as {"type": "function", "function": SCHEMA}. ShareGPT lists the bare schemas."""
    tools = []
    for given in as_objects(value, "tools") or []:
        tool = _without_nulls(given)
        if "function" not in tool and "name" in tool:
            tool = {"type": "function", "function": {key: each for key, each in tool.items() if key != "type"}}
        if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
            raise ValueError('each of "tools" must be the JSON schema of a function, with its "name"')
        if schema := as_list(function.get("parameters") or None, "parameters"):
            # A file that was once Parquet still has the other tools' parameters, as nulls.
            has_properties = isinstance(schema, dict) and isinstance(schema.get("properties"), dict)
            schema = schema | {"properties": _without_nulls(schema["properties"])} if has_properties else schema
            tool["function"] = function | {"parameters": schema}
        tools.append(tool)
    as_text(json.dumps(tools, ensure_ascii=False, default=str), "a tool")
    return tools or None


def as_objects(value: Any, name: str) -> list[dict[str, Any]] | None:
    value = as_list(value or None, name)
    if value is not None and not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ValueError(f'"{name}" must be a list of JSON objects')
    return value


def without_padding(value: Any) -> Any:
    """Parquet and frames give each object the keys of all the others, as nulls. Their leaves become those of JSON."""
    if isinstance(value, Mapping):
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [without_padding(each) for each in value]
    if hasattr(value, "tolist"):
        return without_padding(value.tolist())
    if isinstance(value, Decimal):
        return float(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in given.items() if each is not None}


def _take(source: dict[str, Any], *keys: str) -> Any:
    """Remove and return the value of the first of these keys that `source` has."""
    return next((source.pop(key) for key in keys if key in source), None)


def as_list(value: Any, name: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f'"{name}" must be a list, or a list written as JSON, and this is other text') from None


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, and is {kind_of(value)}")
    if _NOT_TEXT.search(value):
        raise ValueError(f"{name} is not valid Unicode; save the file as UTF-8")
    return value


def kind_of(value: Any) -> str:
    kinds = {str: "text", list: "a list", dict: "an object", bool: "true or false", type(None): "null"}
    return (
        "an empty list"
        if value == []
        else kinds.get(type(value), "a number" if isinstance(value, int | float) else "no text")
    )
