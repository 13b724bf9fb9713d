"""Turns a language model's row into tokens, with the model's own chat template, and marks those that are trained."""

import datetime
import json
import re
from collections.abc import Sequence
from typing import Any

from paceline.formats.streams import DataError
from paceline_trainers.datasets.base import PretrainedBase
from paceline_trainers.datasets.conversations import Conversation, Message
from paceline_trainers.datasets.tokens import TokenRow
from paceline_trainers.pretrained.reading import refusal

MARK = "9f2c71PacelineAnswer4be0d8"
"""Stands in for an answer, to show where the template puts it. Searching for the answer could find the question."""
TODAY = datetime.datetime(2025, 1, 1)
"""For templates that write today's date, which would make a resume on another day train on other tokens."""
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

Piece = tuple[str, bool]
"""Some text, and whether it is trained."""


class Template:
    """Attributes:
    stops: The ids of the tokens with which the model ends an answer.
    """

    def __init__(self, base: PretrainedBase, tokenizer: Any, stops: Sequence[int]) -> None:
        if tokenizer.eos_token is None:
            raise refusal(base, "has a tokenizer with no end token, so it could not learn to stop")
        self._base, self.tokenizer = base, tokenizer
        source = tokenizer.chat_template
        source = source.get("default") if isinstance(source, dict) else source
        self._source = source and _NOW.sub(lambda found: json.dumps(TODAY.strftime(found[2])), source)
        plain, whole = self._ids("a"), tokenizer("a")["input_ids"]
        self._start: list[int] = whole[: whole.index(plain[0])] if plain and plain[0] in whole else []
        self.stops = list(dict.fromkeys([*self._end_of_turn(), tokenizer.eos_token_id, *stops]))
        ends = filter(None, tokenizer.convert_ids_to_tokens(self.stops))
        self._ending = re.compile(rf"\s*({'|'.join(map(re.escape, ends))})")

    def _end_of_turn(self) -> list[int]:
        """The token that the template closes an answer with. It need not be the tokenizer's end token."""
        probe = Conversation("", [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}])
        try:
            after = self._render(probe, probe.messages).partition(MARK)[2].lstrip()
        except DataError:  # only a chat's row has to be rendered, and it will be named
            return []
        added = self.tokenizer.get_added_vocab()
        return [added[each] for each in sorted(added, key=len) if each.strip() and after.startswith(each)][-1:]

    def row(self, row: Conversation, max_tokens: int) -> TokenRow:
        """Up to the last token that is trained, and one token more than `max_tokens` if the row is longer."""
        if row.messages:
            ids, marks = self._tokenize(self._pieces(row), max_tokens)
        else:
            end = "" if row.completion.endswith(self.tokenizer.eos_token) else self.tokenizer.eos_token
            ids, marks = self._tokenize([(row.prompt, False), (row.completion + end, True)], max_tokens)
            start = self._missing_start(ids)
            ids, marks = start + ids, [0] * len(start) + marks
        return ids[: max_tokens + 1], [0, *marks[1 : max_tokens + 1]]  # nothing comes before the first to predict it

    def prompt(self, row: Conversation) -> list[int]:
        """What the model is given to complete. A model that was trained on chats gets plain text as a user's turn."""
        messages = row.messages or ([{"role": "user", "content": row.prompt}] if self._base.chats else [])
        if not messages:
            ids = self._ids(row.prompt)
            return self._missing_start(ids) + ids or [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id]
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not asked:
            raise DataError(f"{row.place}: it has no message for the model to answer")
        return self._ids(self._render(row, asked, add_generation_prompt=True))

    def _missing_start(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._start)] == self._start else self._start

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _render(self, row: Conversation, messages: list[Message], add_generation_prompt: bool = False) -> str:
        if not self._source:
            raise DataError(
                f"{row.place} has messages, and {self._base.name} has no chat template. Choose an instruction-tuned "
                "model, which has one; or write the rows as `prompt` and `completion`; or add a chat_template.jinja "
                "to a local copy of the model"
            )
        try:  # transformers renders it in Jinja's sandbox
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=row.tools,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template can raise anything
            raise DataError(f"{row.place}: the model's chat template refuses it: {str(error)[:300]}") from None
        return text

    def _pieces(self, row: Conversation) -> list[Piece]:
        text, pieces, done, is_closed = self._render(row, row.messages), list[Piece](), 0, False
        for at in row.answers:
            start, end = self._span(row, at, text)
            if not done <= start <= end:
                raise DataError(f"{row.place}: the model's chat template does not show where message {at + 1} is")
            closing = self._ending.match(text, end)
            end, is_closed = closing.end() if closing else end, bool(closing)
            pieces += [(text[done:start], False), (text[start:end], True)]
            done = end
        return pieces if is_closed else [*pieces, (self.tokenizer.eos_token, True)]

    def _span(self, row: Conversation, at: int, text: str) -> tuple[int, int]:
        """Where in `text` the model would write the answer at `at`, without its end token. -1 for what is unclear."""
        messages = row.messages
        prompt = self._render(row, messages[:at], add_generation_prompt=True) if at else MARK
        start = len(prompt) if text.startswith(prompt) else -1
        if messages[at].get("tool_calls"):
            return start, closing.start() if (closing := self._ending.search(text, max(start, 0))) else -1
        marked = self._render(row, [*messages[:at], messages[at] | {"content": MARK}, *messages[at + 1 :]])
        before, found, after = marked.partition(MARK)
        if start < 0 and text.startswith(before):  # some templates write the earlier turns anew for each answer
            start = len(before)
        return start, len(text) - len(after) if found and text.endswith(after) else -1

    def _tokenize(self, pieces: list[Piece], max_tokens: int) -> tuple[list[int], list[int]]:
        """As one text, unless a token would span two pieces. Then each prompt keeps the tokens that it has alone."""
        ids, marks, text, earlier = list[int](), list[int](), "", list[int]()
        for piece, is_trained in pieces:
            joint = self._ids(text := text + piece)
            if joint[: len(earlier)] != earlier:
                text, joint, earlier = piece, self._ids(piece), []
            ids += joint[len(earlier) :]
            marks += [int(is_trained)] * (len(joint) - len(earlier))
            earlier = joint
            if len(ids) > max_tokens:
                break
        return ids, marks
