"""Turns a language model's row into tokens, with the model's own chat template, and marks those that are trained."""

import re
from collections.abc import Sequence
from typing import Any

from paceline.formats.files.streams import DataError
from paceline.formats.rules import Since
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.text.conversations import Conversation
from paceline_trainers.data.text.tokens import TokenRow
from paceline_trainers.pretrained.answers import MarkedChat, Piece, pieces_by_rules_2
from paceline_trainers.pretrained.dialects import MARK, SOME_TOOL, Dialect
from paceline_trainers.pretrained.reading import refusal

_PROBE = ({"role": "user", "content": "a"}, {"role": "assistant", "content": MARK})
_LATER = ({"role": "user", "content": "b"}, {"role": "assistant", "content": "c"})


class Template:
    """Attributes:
    stops: The ids of the tokens with which the model ends an answer.
    """

    def __init__(self, base: PretrainedBase, tokenizer: Any, stops: Sequence[int]) -> None:
        if tokenizer.eos_token is None:
            raise refusal(base, "has a tokenizer with no end token, so it could not learn to stop")
        self._base, self.tokenizer = base, tokenizer
        named = tokenizer.chat_template
        named = named if isinstance(named, dict) else {"default": named}
        self._usual = self._with_tools = Dialect(tokenizer, named.get("default"), base.name)
        if "tool_use" in named and base.rules >= Since.CHAT_FORMATS:
            self._with_tools = Dialect(tokenizer, named["tool_use"], base.name)
        plain, whole = self._ids("a"), tokenizer("a")["input_ids"]
        self._start: list[int] = whole[: whole.index(plain[0])] if plain and plain[0] in whole else []
        closers = self._end_of_turn(self._usual.try_on(*_PROBE))
        if base.rules >= Since.CHAT_FORMATS:
            closers += self._end_of_turn(self._with_tools.try_on(*_PROBE, tools=[SOME_TOOL]))
        self.stops = list(dict.fromkeys([*closers, tokenizer.eos_token_id, *stops]))
        self._ends = tuple(filter(None, tokenizer.convert_ids_to_tokens(self.stops)))
        # gpt-oss and OLMo close an answer with another token once a later turn follows it. That one ends no completion.
        may_differ = closers and base.rules >= Since.CHAT_FORMATS
        earlier = self._end_of_turn(self._usual.try_on(*_PROBE, *_LATER)) if may_differ else []
        ends = (*self._ends, *tokenizer.convert_ids_to_tokens(earlier))
        self._ending = re.compile(rf"\s*({'|'.join(map(re.escape, ends))})")

    def _end_of_turn(self, probe: str) -> list[int]:
        """The token that the template closes an answer with. It need not be the tokenizer's end token."""
        after, added = probe.partition(MARK)[2].lstrip(), self.tokenizer.get_added_vocab()
        return [added[each] for each in sorted(added, key=len) if each.strip() and after.startswith(each)][-1:]

    def _dialect(self, row: Conversation) -> Dialect:
        return self._with_tools if row.tools else self._usual

    def sequences(self, row: Conversation, max_tokens: int) -> list[TokenRow]:
        """Each goes up to the last token that is trained, and has one token more than `max_tokens` if it is longer.

        Most rows give one. Long plain text goes on in further ones, and a chat may need one for each answer.
        """
        if row.messages:
            found = [self._tokenize(pieces, max_tokens) for pieces in self._chat(row)]
        else:
            end = "" if row.completion.endswith(self.tokenizer.eos_token) else self.tokenizer.eos_token
            ids, marks = self._tokenize([(row.prompt, False), (row.completion + end, True)], max_tokens)
            start = self._missing_start(ids)
            found = [(start + ids, [0] * len(start) + marks)]
            if row.is_text and self._base.rules >= Since.LONG_TEXTS:
                found = self._windows(*found[0], max_tokens)
        # Nothing comes before the first token to predict it.
        return [(ids[: max_tokens + 1], [0, *marks[1 : max_tokens + 1]]) for ids, marks in found]

    def _chat(self, row: Conversation) -> list[list[Piece]]:
        end = [(self.tokenizer.eos_token, True)]
        if self._base.rules < Since.CHAT_FORMATS:
            pieces, is_closed = pieces_by_rules_2(row, self._usual, self._ending)
            return [pieces if is_closed else pieces + end]
        found = MarkedChat(row, self._dialect(row)).sequences(self._ending)
        return [pieces if pieces[-1][0].endswith(self._ends) else pieces + end for pieces in found]

    def _windows(self, ids: list[int], marks: list[int], size: int) -> list[tuple[list[int], list[int]]]:
        """Every token is trained once. Each window begins with the start token, or else with the token before it."""
        start = self._start[: size - 1]
        lead, windows = len(start) or 1, [(ids[:size], marks[:size])]
        for at in range(size, len(ids), size - lead):
            own = ids[at : at + size - lead]
            windows.append(((start or [ids[at - 1]]) + own, [0] * lead + [1] * len(own)))
        return windows

    def prompt(self, row: Conversation) -> list[int]:
        """What the model is given to complete. A model that was trained on chats gets plain text as a user's turn."""
        if not (row.messages or self._base.chats):
            ids = self._ids(row.prompt)
            return self._missing_start(ids) + ids or [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id]
        row = row if row.messages else Conversation(row.place, [{"role": "user", "content": row.prompt}])
        if not (count := len(row.messages) - (row.messages[-1]["role"] == "assistant")):
            raise DataError(f"{row.place}: it has no message for the model to answer")
        if self._base.rules < Since.CHAT_FORMATS:
            return self._ids(self._usual.render(row, row.messages[:count], add_generation_prompt=True))
        return self._ids(MarkedChat(row, self._dialect(row)).prompt(count))

    def _missing_start(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._start)] == self._start else self._start

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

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
