"""A language model's rows: chats, prompts with their completions, or text. Each is checked, and named by its line."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.formats.columns import column_finder
from paceline.formats.streams import DataError
from paceline.spec import DataSpec
from paceline.spec.fields import unknown

ROLES = ("system", "developer", "user", "assistant", "tool")
FIELDS = ("messages", "prompt", "completion", "text")
_NOT_TEXT = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Either `messages`, or a `prompt` with its `completion`. Plain text is a completion of nothing."""

    place: str
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    context: int = 0
    """So many of the messages are only the prompt, even those of the assistant."""
    prompt: str = ""
    completion: str = ""

    @property
    def answers(self) -> list[int]:
        """The places of the messages that are trained."""
        return [at for at, each in enumerate(self.messages) if each["role"] == "assistant" and at >= self.context]

    @property
    def is_empty(self) -> bool:
        said = (self.messages[at]["content"].strip() or self.messages[at].get("tool_calls") for at in self.answers)
        return not (self.completion.strip() or any(said))


def field_names(data: DataSpec) -> dict[str, str]:
    """The column that holds each field."""
    if data.text and data.targets:
        return {"prompt": data.text[0], "completion": data.targets[0]}
    return {"text": data.text[0]} if data.text else {name: name for name in FIELDS}


def conversations(records: Iterable[tuple[str, Any]], data: DataSpec, to_train: bool = True) -> Iterator[Conversation]:
    """`records` are rows with their places. To predict, a row needs no answer, and its text is a prompt."""
    names = field_names(data) if to_train else {name: name for name in FIELDS} | field_names(data)
    for place, record in records:
        try:
            yield _conversation(place, record, names, to_train)
        except ValueError as error:
            raise DataError(f"{place}: {error}") from None


def _conversation(place: str, record: Any, names: Mapping[str, str], to_train: bool) -> Conversation:
    if not isinstance(record, Mapping):
        raise ValueError(f'a row must be an object, such as {{"text": "..."}}, and this is {_kind_of(record)}')
    find = column_finder(record)
    row = {name: record[key] for name, column in names.items() if (key := find(column)) and record[key] is not None}
    tools = _parsed(record.get("tools") or None, "tools")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise ValueError('"tools" must be a list of JSON schemas')
    if row.get("messages") not in (None, ""):
        found = Conversation(place, _messages(row["messages"], "messages"), tools)
    elif isinstance(row.get("prompt"), list) and (not to_train or "completion" in row):
        asked = _messages(row["prompt"], "prompt")
        found = Conversation(
            place, asked + (_messages(row["completion"], "completion") if to_train else []), tools, len(asked)
        )
    elif "prompt" in row and (not to_train or "completion" in row):
        completion = _text(row["completion"], names["completion"]) if to_train else ""
        return Conversation(place, prompt=_text(row["prompt"], names["prompt"]), completion=completion)
    elif "text" in row:
        text = _text(row["text"], names["text"])
        return Conversation(place, completion=text) if to_train else Conversation(place, prompt=text)
    else:
        raise ValueError(_lack(list(map(str, record)), row, names))
    if to_train and not found.answers:
        raise ValueError('no message has the role "assistant", so there is nothing to learn from it')
    return found


def _lack(keys: list[str], row: Mapping[str, Any], names: Mapping[str, str]) -> str:
    if "prompt" in row or "completion" in row:
        has, lacks = ("prompt", "completion") if "prompt" in row else ("completion", "prompt")
        return f'it has a {has}, and no "{names[lacks]}"'
    if len(names) < len(FIELDS):
        return f"it has {unknown('value for', next(iter(names.values())), keys)}"
    has = "their values are null" if set(keys) & set(FIELDS) else f"this one has {', '.join(keys[:20]) or 'no key'}"
    return (
        f"a row needs `messages`, or `prompt` and `completion`, or `text`; {has}. For other names, give the text's "
        "or the prompt's in data.text, and the completion's in data.target"
    )


def _parsed(value: Any, name: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f'"{name}" must be a list, or a list written as JSON, and this is other text') from None


def _messages(value: Any, name: str) -> list[Message]:
    if not (isinstance(value := _parsed(value, name), list) and value):
        raise ValueError(f'"{name}" must be a list of {{"role": ..., "content": ...}}, and this is {_kind_of(value)}')
    messages = []
    for number, given in enumerate(value, start=1):
        message = {key: each for key, each in given.items() if each is not None} if isinstance(given, dict) else {}
        if "role" not in message or not ("content" in message or message.get("tool_calls")):
            has = f"; it has {', '.join(list(message)[:20])}" if message else ""
            raise ValueError(f'message {number} needs a "role" and a "content"{has}')
        if (role := str(message["role"]).strip().lower()) not in ROLES:
            raise ValueError(f"message {number} has {unknown('known role', str(message['role']), ROLES)}")
        content = message.get("content", "")
        if isinstance(content, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in content):
            content = "".join(_text(each.get("text"), f"a part of message {number}") for each in content)
        messages.append(message | {"role": role, "content": _text(content, f"the content of message {number}")})
    return messages


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, and is {_kind_of(value)}")
    if _NOT_TEXT.search(value):
        raise ValueError(f"{name} is not valid Unicode; save the file as UTF-8")
    return value


def _kind_of(value: Any) -> str:
    kinds = {str: "text", list: "a list", dict: "an object", bool: "true or false", type(None): "null"}
    return (
        "an empty list"
        if value == []
        else kinds.get(type(value), "a number" if isinstance(value, int | float) else "no text")
    )
