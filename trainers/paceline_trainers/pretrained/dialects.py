"""Renders chats with a model's template, after putting each into the form that this template takes."""

import datetime
import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from paceline.formats.files.streams import DataError
from paceline.spec.families.language_model import TEMPLATE_FIELD
from paceline_trainers.data.text.conversations import Conversation
from paceline_trainers.data.text.messages import Message

MARK = "9f2c71PacelineAnswer4be0d8"
"""Stands in for some text, to show whether and where the template puts it."""
TODAY = datetime.datetime(2025, 1, 1)
"""For templates that write today's date, which would make a resume on another day train on other tokens."""

_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_QUESTION = {"role": "user", "content": "a"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
SOME_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _SCHEMA}}


class Dialect:
    """One template. What it takes is found by trying it on small chats."""

    def __init__(self, tokenizer: Any, source: str | None, model: str) -> None:
        self._tokenizer, self._model = tokenizer, model
        self._source = source and _NOW.sub(lambda found: json.dumps(TODAY.strftime(found[2])), source)
        self._options = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}

    def render(self, row: Conversation, messages: list[Message], add_generation_prompt: bool = False) -> str:
        if not self._source:
            raise DataError(
                f"{row.place} has messages, and {self._model} has no chat template. Choose an instruction-tuned model, "
                f"which has one; or give one in {TEMPLATE_FIELD}; or write the rows as `prompt` and `completion`"
            )
        for name in self._options.intersection(row.variables):
            raise DataError(f'{row.place}: "chat_template_kwargs" is for the template\'s variables, and not for {name}')
        try:  # transformers renders it in Jinja's sandbox
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=row.tools,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **row.variables,
            )
        except Exception as error:  # a template can raise anything
            raise DataError(
                f"{row.place}: the model's chat template refuses it: {str(error)[:300].rstrip('.!')}. "
                f"Change the row, or give another template in {TEMPLATE_FIELD}"
            ) from None
        return text

    def try_on(self, *messages: Message, tools: list[Any] | None = None) -> str:
        """What it writes of these, or nothing if it refuses them."""
        try:
            return self.render(Conversation("", tools=tools), list(messages))
        except DataError:
            return ""

    def adapted(self, row: Conversation) -> Conversation:
        """The same chat, with nothing lost."""
        messages: list[Message] = [
            each | {"role": "system"} if each["role"] == "developer" and not self._has_developer else each
            for each in row.messages
        ]
        declared = {tool["function"]["name"]: parameters_of(tool) for tool in row.tools or []}
        for at, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                place = f"{row.place}, message {at + 1}"
                messages[at] = message | {"tool_calls": [self._call(each, declared, place) for each in calls]}
        if any(each.get("tool_calls") for each in messages) and self._needs_short_ids:
            messages = _with_short_ids(messages)
        return replace(row, messages=messages)

    def _call(self, call: Mapping[str, Any], declared: Mapping[str, list[str]], place: str) -> dict[str, Any]:
        function = call["function"]
        arguments = function["arguments"]
        if isinstance(arguments, str) and not self._needs_text:
            try:
                arguments = json.loads(arguments.strip() or "{}", strict=False)
            except (ValueError, RecursionError):
                raise DataError(
                    f"{place}: the arguments of its call of {function['name']} are not valid JSON"
                ) from None
        if isinstance(arguments, dict) and (names := declared.get(function["name"])) is not None:
            # A file that was once Parquet still has the other tools' arguments, as nulls.
            arguments = {key: each for key, each in arguments.items() if each is not None or key in names}
        if self._needs_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": function | {"arguments": arguments}}

    @cached_property
    def _has_developer(self) -> bool:
        """`developer` is OpenAI's newer name for `system`, which most templates pass over or refuse."""
        return MARK in self.try_on({"role": "developer", "content": MARK}, _QUESTION)

    @cached_property
    def _needs_text(self) -> bool:
        """Given an object, such a template fails or writes it as Python does."""
        arguments = {"a": MARK}
        written, as_text = self._try_call(arguments), json.dumps(arguments)
        return (MARK not in written or str(arguments) in written) and as_text in self._try_call(as_text)

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's take only ids of nine letters and digits."""
        arguments = "{}" if self._needs_text else {"a": "a"}
        return not (self._try_call(arguments, None) and self._try_call(arguments, "call_1"))

    def _try_call(self, arguments: object, call_id: str | None = "call00001") -> str:
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}} | (
            {"id": call_id} if call_id else {}
        )
        return self.try_on(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, tools=[SOME_TOOL])


def parameters_of(tool: Mapping[str, Any]) -> list[str]:
    schema = tool["function"].get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return list(properties) if isinstance(properties, dict) else []


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """An id only ties a result to its call. A result that has none answers the earliest call that is still open."""
    changed, waiting, count = [], list[tuple[Any, str]](), 0
    for message in messages:
        if calls := message.get("tool_calls"):
            given = [each.get("id") for each in calls]
            ids = [
                each if isinstance(each, str) and _SHORT_ID.fullmatch(each) else f"call{count + at:05}"
                for at, each in enumerate(given, start=1)
            ]
            waiting, count = list(zip(given, ids, strict=True)), count + len(calls)
            changed.append(message | {"tool_calls": [each | {"id": ids[at]} for at, each in enumerate(calls)]})
        elif message["role"] == "tool" and waiting:
            at = next((at for at, (each, _) in enumerate(waiting) if each == message.get("tool_call_id")), 0)
            changed.append(message | {"tool_call_id": waiting.pop(at)[1]})
        else:
            changed.append(message)
    return changed
