"""A classifier's columns of text, through its own tokenizer."""

import inspect
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from paceline.errors import unknown
from paceline.formats.files.streams import DataError
from paceline.formats.roles import choose_columns
from paceline.formats.tables.columns import column_finder
from paceline.spec import DataSpec
from paceline.spec.training.chunks import USUAL_MAX_TOKENS
from paceline_trainers.data.advice import CutTextsWarning
from paceline_trainers.data.cache import Alive, Location
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.reading import Fitted, Reading
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.options import table_options
from paceline_trainers.data.tables.table import Table, read_table, row_of_table
from paceline_trainers.data.text.tokens import TokenRow, Tokens, TokenSource
from paceline_trainers.engine import Batch, TrainingError
from paceline_trainers.pretrained.reading import check_vocabulary, choose_max_tokens, context_length, read_tokenizer

BLOCK_ROWS = 1000


def find_text(data: DataSpec, context: DataContext) -> list[str]:
    """The columns that the spec names, or else the one column that plainly holds the text."""
    if named := data.text or data.features:
        return named
    table = read_table(context.locations["train"], table_options(data, context.rules), context.alive)
    chosen = choose_columns(list(table.columns), data)
    others = {
        name: each
        for name, each in table.columns.items()
        if name not in (*chosen.targets, *chosen.ignore, chosen.split)
    }
    words = [name for name, each in others.items() if each.kind in ("text", "category")]
    prose = [name for name in words if others[name].looks_like == "prose" or name.lower() == "text"]
    if len(found := prose or words) != 1:
        raise DataError(f"data.text: name the column that holds the text. Choose from: {', '.join(list(others)[:50])}")
    return found


class TextPreprocessor:
    resize = None

    def __init__(self, base: PretrainedBase, config: Any, max_tokens: int | None, alive: Alive = lambda: None) -> None:
        self._base, self._config, self._alive, self._lock = base, config, alive, threading.Lock()
        self.tokenizer = tokenizer = read_tokenizer(base)
        self.max_tokens = choose_max_tokens(
            max_tokens, base, context_length(config, tokenizer), USUAL_MAX_TOKENS["supervised"]
        )

    def _columns(self, table: Table, fitted: TableInputs) -> list[str]:
        find = column_finder(table.columns)
        for name in fitted.columns:
            if not find(name):
                raise DataError(f"{table.file} has {unknown('column', name, table.columns)}")
        columns = [find(name) or name for name in fitted.columns]
        if self.max_tokens < self.tokenizer.num_special_tokens_to_add(len(columns) > 1) + len(columns):
            raise TrainingError("data", f"data.max_tokens: {self.max_tokens} leaves no room beside the special tokens")
        return columns

    def of_block(self, table: Table, fitted: TableInputs) -> list[TokenRow]:
        """For a block of a streamed table. Any thread may call it."""
        with self._lock:  # each call sets the tokenizer's truncation, which it refuses while another runs
            rows = list(self._rows(table, self._columns(table, fitted), lambda: None))
        check_vocabulary(self._base, self._config, max(max(ids) for ids, _ in rows))
        return rows

    def key(self) -> list[Any]:
        """All that decides a text's tokens."""
        return [self._base.sha256, self.max_tokens, transformers.__version__]

    def tokens(self, location: Location, reading: Reading, fitted: Fitted) -> Tokens:
        table = reading.inputs
        assert isinstance(table, Table)
        assert isinstance(fitted, TableInputs)
        columns = self._columns(table, fitted)

        def write(folder: Path) -> None:
            Tokens.write(folder, self._rows(table, columns, self._alive))

        tokens = Tokens.load(location.decoded(["tokens", table.folder.name, columns, *self.key()], write))
        check_vocabulary(self._base, self._config, max(int(tokens.pairs[:, 0].max()), self.tokenizer.pad_token_id))
        return tokens

    def _rows(self, table: Table, columns: list[str], alive: Alive) -> Iterator[TokenRow]:
        cells = [table.words(name) for name in columns]
        for start in range(0, len(table.values), BLOCK_ROWS):
            texts = [[words[code] for code in codes[start : start + BLOCK_ROWS]] for codes, words in cells]
            block = self.tokenizer(*texts, truncation=True, max_length=self.max_tokens)
            for at, ids in enumerate(block["input_ids"]):
                types = block["token_type_ids"][at] if "token_type_ids" in block else [0] * len(ids)
                yield (ids, types) if ids else ([self.tokenizer.pad_token_id], [0])  # GPT-2 adds no token of its own
            alive()

    def news_of_cuts(self, reading: Reading, fitted: Fitted, tokens: Tokens) -> str | None:
        table = reading.inputs
        assert isinstance(table, Table)
        assert isinstance(fitted, TableInputs)
        if not (full := np.flatnonzero(tokens.lengths == self.max_tokens).tolist()):
            return None
        cells, cut = [table.words(column_finder(table.columns)(name) or name) for name in fitted.columns], []
        for start in range(0, len(full), BLOCK_ROWS):  # a row may also just fit
            rows = full[start : start + BLOCK_ROWS]
            texts = [[words[code] for code in codes[rows]] for codes, words in cells]
            block = self.tokenizer(*texts, truncation=True, max_length=self.max_tokens + 1)["input_ids"]
            cut += [row for row, ids in zip(rows, block, strict=True) if len(ids) > self.max_tokens]
            self._alive()
        if not cut:
            return None
        return (
            f"{len(cut):,} of {len(reading):,} texts are cut at {self.max_tokens:,} tokens, and the model does not see "
            f"the rest; the first is in {table.place(cut[0])}. Shorten them, or train with a larger data.max_tokens."
        )

    def source(self, location: Location, reading: Reading, fitted: Fitted, encode: bool) -> TokenSource:
        tokens = self.tokens(location, reading, fitted)
        if cut := self.news_of_cuts(reading, fitted, tokens):
            warnings.warn(cut, CutTextsWarning, stacklevel=2)
        return TokenSource(tokens, np.arange(len(reading)), self.tokenizer.pad_token_id, location.place or row_of_table)

    def arguments(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """What the tokenizer would give the model for these rows."""
        given = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        name = "token_type_ids"
        if name in self.tokenizer.model_input_names and name in inspect.signature(model.forward).parameters:
            given[name] = batch[name if name in batch else "marks"]
        return given
