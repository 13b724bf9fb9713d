"""A language model's rows: chats, prompts with their completions, or text. Each is checked, and named by its line."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from paceline.errors import unknown
from paceline.formats.files.streams import DataError
from paceline.formats.prompts import FIELDS, SHAREGPT, field_names
from paceline.formats.rules import RULES, Since
from paceline.formats.tables.columns import column_finder
from paceline.spec import DataSpec
from paceline_trainers.data.text.messages import (
    MEDIA,
    REASONING,
    REASONING_NAMES,
    Message,
    as_list,
    as_objects,
    as_text,
    kind_of,
    read_messages,
    read_messages_by_rules_2,
    read_tools,
)

OTHER_NAMES = "For other names, give the text's or the prompt's in data.text, and the completion's in data.target"

_SYSTEM = ("system", "system_prompt", "system_message")
_ASKED = ("instruction", "context", "input")
"""The parts of an Alpaca row's question."""
_ANSWERED = ("output", "response")
_SEEN = (*_SYSTEM, *_ASKED, "prompt", "history", "tools", "functions", "documents")
_LEARNT = ("completion", *_ANSWERED, *REASONING_NAMES)
"""A row is refused if it has something in one of these two sets of columns that its form has no place for."""
_REJECTED = ("rejected", "rejected_response", "non_preferred_output")
_JUDGEMENTS = ("label", "kto_tag")
_CHAT_IN_A_CELL = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')
_PREFERENCES = (
    "so this is preference data, and supervised fine-tuning would teach the bad answers or leave them unused. Run "
    'DPO or KTO as a script: see "Preference data" in docs/pretrained.md'
)


@dataclass(frozen=True)
class Conversation:
    """Either `messages`, or a `prompt` with its `completion`. Plain text is a completion of nothing."""

    place: str
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    untrained: Collection[int] = ()
    """The places of messages that are only context, even if they are the assistant's."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """What else the chat template is given, such as `documents`."""
    prompt: str = ""
    completion: str = ""
    unread: Collection[str] = ()
    """The row's other columns."""
    expected: str = ""
    """Of a row to predict for, the answer that it has."""

    @cached_property
    def answers(self) -> list[int]:
        """The places of the messages that are trained."""
        return [at for at, each in enumerate(self.messages) if each["role"] == "assistant" and at not in self.untrained]

    @property
    def is_empty(self) -> bool:
        return not (self.completion.strip() or any(_says_something(self.messages[at]) for at in self.answers))

    @property
    def is_text(self) -> bool:
        return not (self.messages or self.prompt)


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def conversations(
    records: Iterable[tuple[str, Any]], data: DataSpec, to_train: bool = True, rules: int = RULES
) -> Iterator[Conversation]:
    """`records` are rows with their places. To predict, a row needs no answer, and its text is a prompt."""
    names = field_names(data) if to_train else {name: name for name in FIELDS} | field_names(data)
    for place, record in records:
        try:
            if not isinstance(record, Mapping):
                raise ValueError(f'a row must be an object, such as {{"text": "..."}}, and this is {kind_of(record)}')
            row = _Row(place, record, names, data, to_train)
            found = row.read() if rules >= Since.CHAT_FORMATS else row.read_by_rules_2()
            yield found if to_train else replace(found, expected=row.answer(found))
        except ValueError as error:
            raise DataError(f"{place}: {error}") from None


class _Row:
    def __init__(
        self, place: str, record: Mapping[str, Any], names: Mapping[str, str], data: DataSpec, to_train: bool
    ) -> None:
        ignored = set(map(column_finder(record), data.ignore)) if data.ignore else ()
        self._record = {key: each for key, each in record.items() if key not in ignored}
        self._place, self._names, self._data, self._to_train = place, names, data, to_train
        self._find, self._read = column_finder(self._record), set[str]()

    def _get(self, column: str | None) -> Any:
        return self._record[key] if column and (key := self._find(column)) else None

    def _take(self, *columns: str | None) -> Any:
        """The value in the first of these columns that has one."""
        values = [(column, value) for column in columns if column and (value := self._get(column)) is not None]
        column, value = next((each for each in values if _has_content(each[1])), values[0] if values else ("", None))
        self._read.add(self._find(column) or "")
        return value

    def read(self) -> Conversation:
        if self._to_train:
            self._refuse_preferences()
        found = self._by_form()
        unread = [key for key, each in self._record.items() if key not in self._read and _has_content(each)]
        if unread:
            self._refuse_losses(found, unread)
        return replace(found, unread=unread)

    def answer(self, found: Conversation) -> str:
        """The assistant's last message, or else what stands beside the prompt. Empty if that is no text."""
        last = found.messages[-1] if found.messages else {}
        if last.get("role") == "assistant" and last["content"]:
            return str(last["content"])
        given = next(filter(_has_content, map(self._get, (self._names["completion"], *_ANSWERED))), "")
        try:
            return str(read_messages(given, "completion")[0][-1]["content"]) if _is_chat(given) else _cell(given, "")
        except ValueError:
            return ""

    def _by_form(self) -> Conversation:
        messages, prompt, completion, text = map(self._names.get, FIELDS)
        usual = not (self._data.text and self._to_train)
        if self._get(messages) not in (None, ""):
            return self._chat(self._take(messages), "messages")
        if self._get(prompt) is not None and (not self._to_train or self._get(completion) is not None):
            return self._pair(self._take(prompt), self._take(completion))
        if self._get(text) is not None:
            if _is_chat(given := self._take(text)) and self._data.text:
                return self._chat(given, str(text))
            return self._plain(given)
        if usual and (column := next(filter(lambda name: _has_content(self._get(name)), SHAREGPT), None)):
            return self._chat(self._take(column), column)
        if usual and any(map(self._find, ("instruction", "input"))) and not self._get(completion):
            return self._alpaca()
        if self._get(prompt) is not None:
            return self._pair(self._take(prompt), "")
        keys = [*self._names.values(), *SHAREGPT * usual]
        if self._to_train and any(map(self._find, keys)) and not any(map(self._get, keys)):
            return Conversation(self._place)
        raise ValueError(self._lack())

    def _plain(self, value: Any) -> Conversation:
        text = as_text(value, self._names["text"])
        return Conversation(self._place, completion=text) if self._to_train else Conversation(self._place, prompt=text)

    def _pair(self, prompt: Any, completion: Any) -> Conversation:
        """Text that has a system prompt or tools beside it is a chat, as only a template has a place for those."""
        completion = completion if self._to_train else ""
        beside = any(self._get(name) is not None for name in (*_SYSTEM, "tools"))
        if not (beside or _is_chat(prompt) or _is_chat(completion)):
            prompt, completion = as_text(prompt, self._names["prompt"]), as_text(completion, self._names["completion"])
            return Conversation(self._place, prompt=prompt, completion=completion)
        asked = as_list(prompt, "prompt") if _is_chat(prompt) else [{"role": "user", "content": prompt}]
        said = as_list(completion, "completion") if _is_chat(completion) else [_answer(completion)]
        said = said[len(asked) :] if said[: len(asked)] == asked else said  # as a `chosen` chat repeats its prompt
        return self._chat([*asked, *said * self._to_train], "prompt", context=len(asked))

    def _alpaca(self) -> Conversation:
        if isinstance(self._get("input"), list):
            return self._pair(self._take("input"), self._take(*_ANSWERED))
        history = as_list(self._take("history") or [], "history")
        if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
            raise ValueError('"history" must be a list of [question, answer] pairs')
        asked = [_cell(each, name) for name in _ASKED if _has_content(each := self._take(name))]
        said = self._take(*_ANSWERED)
        said = "" if said is None or not self._to_train else _cell(said, "output")
        if said and not asked:
            raise ValueError('it has an answer, and no "instruction"')
        turns = [*history * bool(said or not self._to_train), ("\n".join(asked), said)]
        return self._chat([each for q, a in turns for each in ({"role": "user", "content": q}, _answer(a))], "history")

    def _chat(self, given: Any, name: str, context: int = 0) -> Conversation:
        messages, untrained = read_messages(given, name)
        said = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        untrained |= {*range(context), *(said[:-1] if self._take("only_last") is True else ())}
        untrained |= {at for at in said if not _says_something(messages[at])}
        if _has_content(system := self._take(*_SYSTEM)):
            (first,), _ = read_messages([{"role": "system", "content": system}], "system")
            if (first["role"], first["content"]) != (messages[0]["role"], messages[0]["content"]):
                messages, untrained = [first, *messages], {at + 1 for at in untrained}
        variables = as_list(self._take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise ValueError(f'"chat_template_kwargs" must be an object, and is {kind_of(variables)}')
        if documents := as_objects(self._take("documents"), "documents"):
            variables = variables | {"documents": documents}
        return Conversation(self._place, messages, read_tools(self._take("tools", "functions")), untrained, variables)

    def _refuse_preferences(self) -> None:
        if self._data.text and not self._data.targets:
            return
        for name in _JUDGEMENTS if self._get("text") is None or self._data.text else ():
            is_named = self._find(name) in map(self._find, self._names.values())
            if not is_named and str(self._get(name)).strip().lower() in ("false", "0", "0.0"):
                advice = f'To train anyway, remove the bad rows, or name "{name}" in data.ignore'
                raise ValueError(f'its "{name}" is {json.dumps(self._get(name))}, {_PREFERENCES}. {advice}')
        has_chosen = self._data.targets or self._get("chosen") == (self._get("messages") or ...)
        for name in _REJECTED if not has_chosen else ():
            if _has_content(self._get(name)):
                advice = "To train on the chosen answers alone, name their columns in data.text and data.target"
                raise ValueError(f'it has a "{name}" answer, {_PREFERENCES}. {advice}')

    def _refuse_losses(self, found: Conversation, unread: list[str]) -> None:
        advice = "If the model does not need it, name it in data.ignore"
        for key in map(self._find, MEDIA):
            if key in unread:
                raise ValueError(f'it has "{key}", and a language model reads only text. {advice}')
        if (self._data.text and not self._data.targets) or (self._to_train and found.is_empty):
            return
        is_alpaca = self._data.text and self._find("instruction")
        remedy = "Leave out data.text and data.target, and the row is read as Alpaca's" if is_alpaca else ""
        for name in (*_SEEN, *(_LEARNT if self._to_train and not self._data.text else ())):
            if (key := self._find(name)) and key in unread and not _holds(found, self._record[key], name in _LEARNT):
                remedy = remedy or "Put it into the row's messages or its prompt"
                raise ValueError(f'its "{key}" would never reach the model. {remedy}. {advice}')

    def _lack(self) -> str:
        keys = list(map(str, self._record))
        if self._get(self._names.get("completion")) is not None:
            return f'it has a completion, and no "{self._names["prompt"]}"'
        if len(self._names) < len(FIELDS):
            return f"it has {unknown('value for', next(iter(self._names.values())), keys)}"
        has = "their values are null" if set(keys) & set(FIELDS) else f"this one has {', '.join(keys[:20]) or 'no key'}"
        return (
            "a row needs `messages` or `conversations`, or `prompt` and `completion`, or `instruction` and `output`, "
            f"or `text`; {has}. {OTHER_NAMES}"
        )

    def read_by_rules_2(self) -> Conversation:
        """Jobs that began under those rules read only `FIELDS` and `tools`, and go on with the same rows."""
        messages, prompt, completion, text = (self._get(self._names.get(name)) for name in FIELDS)
        tools, is_whole = as_objects(self._record.get("tools"), "tools"), not self._to_train or completion is not None
        if messages not in (None, ""):
            return Conversation(self._place, read_messages_by_rules_2(messages, "messages"), tools)
        if isinstance(prompt, list) and is_whole:
            asked = read_messages_by_rules_2(prompt, "prompt")
            said = read_messages_by_rules_2(completion, "completion") if self._to_train else []
            return Conversation(self._place, asked + said, tools, range(len(asked)))
        if prompt is not None and is_whole:
            completion = as_text(completion, self._names["completion"]) if self._to_train else ""
            return Conversation(self._place, prompt=as_text(prompt, self._names["prompt"]), completion=completion)
        if text is None:
            raise ValueError(f"this model reads `messages`, `prompt` or `text`, and the row has {list(self._record)}")
        return self._plain(text)


def _answer(content: Any) -> Message:
    return {"role": "assistant", "content": content}


def _cell(value: Any, name: str) -> str:
    """Alpaca's files have answers such as 42."""
    return str(value) if type(value) in (int, float) else as_text(value, name)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_CHAT_IN_A_CELL.match(value)))


def _has_content(value: Any) -> bool:
    return value.strip() not in ("", "[]") if isinstance(value, str) else value not in (None, [], {})


def _holds(row: Conversation, value: Any, is_answer: bool) -> bool:
    """Whether a column only repeats some of what is read, as the `prompt` beside many a public chat does."""
    if isinstance(value, list) and all(isinstance(each, dict) and "content" in each for each in value):
        return all(_holds(row, each["content"], each.get("role") == "assistant") for each in value)
    texts = [row.completion if is_answer or row.is_text else row.prompt]
    for message in row.messages:
        if (message["role"] == "assistant") == is_answer:
            texts += [message["content"], message.get(REASONING, "")]
    return isinstance(value, str) and any(value.strip() in each for each in texts)
