"""Finds a chat's answers in what its template writes, and checks that nothing that the chat holds was left out.

Each piece of text in the chat is put between two numbered marks, and the chat is rendered with them. The marks that
come out show what was written, and where. Searching for the text itself could find an answer in its question.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from paceline.formats.files.streams import DataError
from paceline.spec.families.language_model import TEMPLATE_FIELD
from paceline_trainers.data.text.conversations import Conversation
from paceline_trainers.data.text.messages import REASONING, Message
from paceline_trainers.pretrained.dialects import MARK, Dialect, parameters_of

Piece = tuple[str, bool]
"""Some text, and whether it is trained."""

_PREFIX = "4816230957"
"""Digits pass unchanged through a template's filters, such as `tojson` and `upper`."""
_MARKS = re.compile(rf"{_PREFIX}(\d{{8}})", re.ASCII)
_TAGS = re.compile(r"(</?(?:think|thinking|reasoning|tool_response)>|\[/?THINK\]|<\|channel>|<channel\|>)")
"""Templates take a message apart at these, so the stretches between them are marked one by one."""
_ENDS_REASONING = re.compile(r"</think|</reasoning|\[/THINK|<channel\|")
_BESIDE = -1
"""The place of the tools and the documents, which are in no message."""


@dataclass(frozen=True)
class _Part:
    at: int
    name: str
    text: str
    is_reasoning: bool


class _Written:
    """A rendering without its marks. Part n lies between `places[2 * n]` and `places[2 * n + 1]`."""

    def __init__(self, marked: str) -> None:
        pieces, length = _MARKS.split(marked), 0
        self.text, self.places = "".join(pieces[::2]), dict[int, int]()
        for before, number in zip(pieces[::2], pieces[1::2], strict=False):
            self.places.setdefault(int(number), length := length + len(before))

    def has(self, part: int, before: int | None = None) -> bool:
        end = self.places.get(2 * part + 1)
        return 2 * part in self.places and end is not None and (before is None or end <= before)


class MarkedChat:
    def __init__(self, row: Conversation, dialect: Dialect) -> None:
        self._row, self._dialect, self._parts = dialect.adapted(row), dialect, list[_Part]()
        self._by_place: dict[int, list[int]] = {}
        row, variables = self._row, dict(row.variables)
        tools = row.tools and [self._tool(each) for each in row.tools]
        if documents := variables.get("documents"):
            variables["documents"] = [self._document(each) for each in documents]
        messages = [self._message(at, each) for at, each in enumerate(row.messages)]
        self._marked = replace(row, messages=messages, tools=tools, variables=variables)

    def prompt(self, at: int) -> str:
        """What the model is given to write message `at`."""
        text = self._dialect.render(self._row, self._row.messages[:at], add_generation_prompt=True)
        self._check_context(at, self._render(self._marked, at, True))
        return text

    def sequences(self, ending: re.Pattern[str]) -> list[list[Piece]]:
        """One for the chat, or one for each answer if the template would hide from an answer what came before it.

        Mistral's put the system prompt and the tools beside the last question, and the former only in a prompt.
        """
        answers = self._row.answers
        text, spans, is_whole = self._locate(answers, ending)
        if is_whole:
            edges = [0, *(edge for span in spans for edge in span)]
            return [[(text[start:end], bool(at % 2)) for at, (start, end) in enumerate(pairwise(edges))]]
        alone = ((at, *self._locate([at], ending)) for at in answers)
        return [[(self.prompt(at), False), (text[start:end], True)] for at, text, ((start, end),), _ in alone]

    def _locate(self, answers: list[int], ending: re.Pattern[str]) -> tuple[str, list[tuple[int, int]], bool]:
        """The chat up to its last answer, where each answer is, and whether each has all of its context before it."""
        count, plain = answers[-1] + 1, self._row
        text, marked = self._dialect.render(plain, plain.messages[:count]), self._marked
        written = located = self._render(marked, count)
        for at in answers:
            self._check_answer(at, written, at == answers[-1])
        if written.text != text:  # the template acts on what a system prompt or a tool's result says
            pairs = zip(marked.messages, plain.messages, strict=True)
            marked = replace(plain, messages=[a if a["role"] in ("user", "assistant") else b for a, b in pairs])
            located = self._render(marked, count)
        spans, is_whole = list[tuple[int, int]](), True
        for at in answers:
            if at:
                self._check_context(at, prompt := self._render(self._marked, at, True))
            own = [place for part in self._by_place[at] for place in self._edges(located, part)]
            if located.text != text or not own:
                raise self._unclear(at)
            start = min(own)  # a chat that opens with an answer has no prompt for it
            if at:
                first = min(place for part in self._by_place[at] for place in self._edges(written, part))
                is_whole &= all(written.has(part, first) for part in self._context(at))
                start = _start(prompt if marked is self._marked else self._render(marked, at, True), located, min(own))
            span = (start, self._end(at, located, max(own), ending))
            # Gemma 4 writes the text beside a call after the call's result, which would be trained with it.
            later = (place for mark, place in located.places.items() if mark // 2 > self._by_place[at][-1])
            if (spans and span[0] < spans[-1][1]) or any(start < place < max(own) for place in later):
                raise self._unclear(at)
            self._check_calls(at, text[span[0] : span[1]])
            spans.append(span)
        return text, spans, is_whole

    def _render(self, row: Conversation, count: int, add_generation_prompt: bool = False) -> _Written:
        return _Written(self._dialect.render(row, row.messages[:count], add_generation_prompt))

    @staticmethod
    def _edges(written: _Written, part: int) -> list[int]:
        return [written.places[each] for each in (2 * part, 2 * part + 1) if each in written.places]

    def _end(self, at: int, written: _Written, last: int, ending: re.Pattern[str]) -> int:
        """After the token that closes the answer whose last mark is at `last`; or else after its own text."""
        text, message = written.text, self._row.messages[at]
        later = 2 * (self._by_place[at][-1] + 1)
        limit = min((place for mark, place in written.places.items() if mark >= later and place >= last), default=None)
        if closing := ending.search(text, last, len(text) if limit is None else limit):
            return closing.end()
        if message.get("tool_calls"):
            alone = self._dialect.render(self._row, self._row.messages[: at + 1]).rstrip()
            if not text.startswith(alone):
                raise self._unclear(at)
            return len(alone)
        tail = _tail(message["content"])
        return last + len(os.path.commonprefix([tail, text[last : last + len(tail)]]))  # noqa: RUF071 - not of paths

    def _context(self, at: int) -> Iterator[int]:
        """The parts that come before message `at`. Templates leave out earlier reasoning by design, also in use."""
        return (number for number, part in enumerate(self._parts) if part.at < at and not part.is_reasoning)

    def _check_context(self, at: int, prompt: _Written) -> None:
        for part in self._context(at):
            if not prompt.has(part):
                raise self._lost(self._parts[part].name)
        for tool in self._row.tools or []:
            if _lacks(prompt.text, parameters_of(tool)):
                raise self._lost(f"the parameters of the tool {tool['function']['name']}")

    def _check_answer(self, at: int, written: _Written, is_last: bool) -> None:
        for number in self._by_place.get(at, ()):
            part, edges = self._parts[number], self._edges(written, number)
            if not written.has(number) or _size(written.text[edges[0] : edges[1]]) < _size(part.text):
                earlier = "; or train only the last answer, by giving the earlier ones `weight: 0`"
                raise self._lost(part.name, earlier if part.is_reasoning and not is_last else "")

    def _check_calls(self, at: int, answer: str) -> None:
        """Marks go only into strings, so the names of the arguments are looked for."""
        for call in self._row.messages[at].get("tool_calls", ()):
            if isinstance(arguments := call["function"]["arguments"], dict) and _lacks(answer, arguments):
                raise self._lost(f"the arguments of the tool call in message {at + 1}")

    def _lost(self, name: str, more: str = "") -> DataError:
        return DataError(
            f"{self._row.place}: the model's chat template leaves out {name}, so the model would never see that. "
            f"Give a template that writes it in {TEMPLATE_FIELD}; or choose a model whose template does; or take it "
            f"out of the rows{more}"
        )

    def _unclear(self, at: int) -> DataError:
        return DataError(
            f"{self._row.place}: the model's chat template does not show where message {at + 1} is. "
            f"Give one that writes each message as it is, and in order, in {TEMPLATE_FIELD}"
        )

    def _mark(self, text: str, at: int, name: str, is_reasoning: bool = False) -> str:
        """The marks go within the spaces at its ends, which templates trim."""
        if not (core := text.strip()):
            return text
        start, number = text.index(core), len(self._parts)
        self._parts.append(_Part(at, name, core, is_reasoning))
        self._by_place.setdefault(at, []).append(number)
        first, second = (f"{_PREFIX}{each:08}" for each in (2 * number, 2 * number + 1))
        return f"{text[:start]}{first}{core}{second}{text[start + len(core) :]}"

    def _within(self, value: Any, at: int, name: str) -> Any:
        """With each string in it marked."""
        if isinstance(value, dict):
            return {key: self._within(each, at, name) for key, each in value.items()}
        if isinstance(value, list):
            return [self._within(each, at, name) for each in value]
        return self._mark(value, at, name) if isinstance(value, str) else value

    def _only(self, given: Mapping[str, Any], keys: Iterable[str], at: int, name: str) -> dict[str, Any]:
        return {**given, **{key: self._within(given[key], at, name) for key in keys if key in given}}

    def _tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **tool,
            "function": self._only(tool["function"], ("name", "description"), _BESIDE, 'the row\'s "tools"'),
        }

    def _document(self, document: Mapping[str, Any]) -> dict[str, Any]:
        keys = [key for key in ("text", "content") if key in document] or list(document)
        return self._only(document, keys, _BESIDE, 'the row\'s "documents"')

    def _message(self, at: int, message: Message) -> Message:
        role, name, marked = message["role"], f"message {at + 1}", dict(message)
        reasoning = f"the reasoning of {name}"
        if role != "tool":  # a result's name only repeats that of its call
            marked = self._only(marked, ["name"], at, f'the "name" of {name}')
        marked = (
            self._only(marked, ["tools"], at, f'the "tools" of {name}')
            if isinstance(marked.get("tools"), str)
            else marked
        )
        for key in (REASONING, "tool_plan"):
            if isinstance(marked.get(key), str):
                marked[key] = self._mark(marked[key], at, reasoning, is_reasoning=True)
        pieces = _TAGS.split(message["content"])
        if not ("".join(pieces[::2]).strip() or message.get("tool_calls")):
            pieces = [message["content"]]
        thought = max((n for n in range(1, len(pieces), 2) if _ENDS_REASONING.match(pieces[n])), default=0)
        for number in range(0, len(pieces), 2):
            is_reasoning = role == "assistant" and number < thought
            what = reasoning if is_reasoning else f"the text of {name}, whose role is {role}"
            pieces[number] = self._mark(pieces[number], at, what, is_reasoning)
        marked["content"] = "".join(pieces)
        if calls := message.get("tool_calls"):
            keys, what = ("name", "arguments"), f"the tool call in {name}"
            marked["tool_calls"] = [each | {"function": self._only(each["function"], keys, at, what)} for each in calls]
        return marked


def _start(prompt: _Written, whole: _Written, first: int) -> int:
    """Where the model would begin to write the answer whose first mark is at `first`."""
    if len(prompt.text) <= first and whole.text.startswith(prompt.text):
        return len(prompt.text)
    # The template writes earlier turns anew, or opens a prompt's answer with a tag that this answer lacks.
    shared = [mark for mark in prompt.places if whole.places.get(mark, first + 1) <= first]
    last = max(shared, key=whole.places.__getitem__, default=None)
    asked, start = (0, 0) if last is None else (prompt.places[last], whole.places[last])
    header = os.path.commonprefix([prompt.text[asked:], whole.text[start:first]])  # noqa: RUF071 - not of paths
    if len(header) < len(prompt.text) - asked:  # <think> and <tool_call> begin alike
        header = re.sub(r"[<\[][^<>\[\]\s]*$", "", header)
    return start + len(header)


def _tail(content: str) -> str:
    """The tags and spaces that stand after the last mark."""
    pieces = _TAGS.split(content)
    last = max((at for at in range(0, len(pieces), 2) if pieces[at].strip()), default=len(pieces) - 1)
    return pieces[last][len(pieces[last].rstrip()) :] + "".join(pieces[last + 1 :])


def _size(text: str) -> int:
    return len("".join(text.split()))


def _lacks(text: str, names: Iterable[str]) -> bool:
    """A name that JSON would escape is not looked for."""
    return any(name not in text for name in names if re.fullmatch(r"[\w.-]+", name, re.ASCII))


def pieces_by_rules_2(row: Conversation, dialect: Dialect, ending: re.Pattern[str]) -> tuple[list[Piece], bool]:
    """For jobs that began under those rules, and go on with the same tokens. Also whether the last answer is closed."""
    messages = row.messages
    text, pieces, done, closing = dialect.render(row, messages), list[Piece](), 0, None
    for at in row.answers:
        prompt = dialect.render(row, messages[:at], add_generation_prompt=True) if at else MARK
        start = len(prompt) if text.startswith(prompt) else -1
        if messages[at].get("tool_calls"):
            end = closing.start() if (closing := ending.search(text, max(start, 0))) else -1
        else:
            marked = dialect.render(row, [*messages[:at], messages[at] | {"content": MARK}, *messages[at + 1 :]])
            before, found, after = marked.partition(MARK)
            start = len(before) if start < 0 and text.startswith(before) else start
            end = len(text) - len(after) if found and text.endswith(after) else -1
        if not done <= start <= end:
            raise DataError(f"{row.place}: the model's chat template does not show where message {at + 1} is")
        end = closing.end() if (closing := ending.match(text, end)) else end
        pieces += [(text[done:start], False), (text[start:end], True)]
        done = end
    return pieces, bool(closing)
