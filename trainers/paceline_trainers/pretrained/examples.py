"""Loads a language model's rows. They are tokenised once, into the worker's cache."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from pydantic import BaseModel

from paceline.formats.streams import DataError
from paceline.spec import JobSpec
from paceline.spec.language_model import LanguageModelSpec
from paceline_trainers.bases import open_base
from paceline_trainers.datasets.base import PretrainedBase
from paceline_trainers.datasets.cache import NumpyArray
from paceline_trainers.datasets.conversations import conversations, field_names
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.holdout import hold_out
from paceline_trainers.datasets.loading import Loader
from paceline_trainers.datasets.records import read_records
from paceline_trainers.datasets.tokens import TokenRow, Tokens, TokenSource, by_length
from paceline_trainers.engine import Splits
from paceline_trainers.pretrained.networks import outline
from paceline_trainers.pretrained.reading import (
    check_vocabulary,
    choose_max_tokens,
    context_length,
    explained,
    read_config,
    read_tokenizer,
    refusal,
)
from paceline_trainers.pretrained.templates import Template

USUAL_MAX_TOKENS = 2048
SHOWN_CHARACTERS = 600
"""Of each stretch of the row that an event shows."""


def read_template(base: PretrainedBase) -> tuple[Any, Template]:
    """The config of a causal language model, and its template."""
    config = read_config(base)
    # transformers also builds these for "causal" use, and each token would then see the one that it is to predict.
    looks_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or looks_ahead or config.is_encoder_decoder:
        raise refusal(base, f"is a {config.model_type} model, and not a causal language model such as GPT-2 or Llama")
    stops = getattr(config, "eos_token_id", None)
    if "generation_config.json" in base.files:
        with explained(base, "a generation config"):
            stops = json.loads((base.folder / "generation_config.json").read_bytes()).get("eos_token_id", stops)
    tokenizer = read_tokenizer(base, config)
    # A config that was made with its defaults names a token that this tokenizer has for some word.
    special = set(tokenizer.get_added_vocab().values())
    return config, Template(base, tokenizer, [each for each in np.ravel(stops or []).tolist() if each in special])


class _Tokenized(BaseModel):
    places: list[str] = []
    chats: int = 0
    cut: list[int] = []
    """The rows that lose some of their answer to `max_tokens`."""
    lost: list[int] = []
    """Those that lose all of it."""
    empty: list[int] = []


@dataclass(frozen=True)
class _Examples:
    tokens: Tokens
    found: _Tokenized

    @property
    def rows(self) -> NumpyArray:
        return np.flatnonzero(self.tokens.lengths)


class ExampleLoader(Loader):
    def describe(self, spec: JobSpec, options: LanguageModelSpec) -> Description:
        self._data = data = super().describe(spec, options)
        data.base = self._base = base = open_base(options.network, self.context)
        self._config, self._template = read_template(base)
        limit = context_length(self._config, self._template.tokenizer)
        self._max_tokens = choose_max_tokens(spec.data.max_tokens, base, limit, USUAL_MAX_TOKENS)
        self._train = train = self._read(spec, "train")
        self._training, self._held_out = (
            train.rows[each] for each in hold_out(spec, len(train.rows), None, None, self.context)
        )
        lengths = train.tokens.lengths[self._training]
        base.mean_tokens, base.most_tokens, base.chats = (
            float(lengths.mean()),
            int(lengths.max()),
            bool(train.found.chats),
        )
        base.parameters = outline(base, transformers.AutoModelForCausalLM, self._config).num_parameters(
            exclude_embeddings=True
        )
        data.train_rows, data.detected = len(self._training), {"max_tokens": self._max_tokens}
        return data

    def load(self, spec: JobSpec, options: LanguageModelSpec) -> Splits:
        base, data = self._base, self._data
        base.place(base.folder, half=spec.precision == "bf16")
        train = self._source(self._train, self._training)
        scored = {"validation": (self._train, self._held_out)}
        scored |= {
            role: (each := self._read(spec, role), each.rows) for role in spec.data.datasets() if role != "train"
        }
        sources = {role: self._source(each, by_length(each.tokens, rows)) for role, (each, rows) in scored.items()}
        data.validation_rows = len(sources["validation"])
        self.context.event(
            f"Read {data.train_rows:,} training and {data.validation_rows:,} validation rows. The training rows have "
            f"{base.mean_tokens:.1f} tokens on average, and {base.most_tokens:,} at most."
        )
        self.context.reporter.event("example", self._shown(train))
        return Splits(train, sources["validation"] or None, sources.get("test"))

    def _source(self, examples: _Examples, rows: NumpyArray) -> TokenSource:
        pad = self._template.tokenizer.pad_token_id
        return TokenSource(examples.tokens, rows, pad, examples.found.places.__getitem__)

    def _shown(self, source: TokenSource) -> str:
        ids, marks = source.row(0)
        stretches = []
        for is_trained, pairs in itertools.groupby(zip(ids, marks, strict=True), key=lambda pair: pair[1]):
            text = self._template.tokenizer.decode([each for each, _ in pairs], clean_up_tokenization_spaces=False)
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]} […] {text[-half:]}" if len(text) > SHOWN_CHARACTERS else text
            stretches.append(f"⟦{text}⟧" if is_trained else text)
        shown = "".join(stretches if len(stretches) <= 8 else [*stretches[:4], " […] ", *stretches[-4:]])
        about = f"{sum(marks):,} of its {len(ids):,} tokens are trained, and stand between ⟦ and ⟧"
        return f"This is how the model sees {source.name_of(0)}. {about}:\n{shown}"

    def _read(self, spec: JobSpec, role: str) -> _Examples:
        location, section = self.context.locations[role], spec.data

        def write(folder: Path) -> None:
            found = _Tokenized()
            Tokens.write(folder, self._tokenize(spec, role, found))
            (folder / "found.json").write_text(found.model_dump_json(), "utf-8")

        reading = [sorted(location.files), field_names(section), section.columns, section.sheet]
        folder = location.decoded(
            ["examples", reading, self._base.sha256, self._max_tokens, transformers.__version__], write
        )
        examples = _Examples(Tokens.load(folder), _Tokenized.model_validate_json((folder / "found.json").read_bytes()))
        highest = max(int(examples.tokens.pairs[:, 0].max()), self._template.tokenizer.pad_token_id)
        check_vocabulary(self._base, self._config, highest)
        self._report(role, examples)
        return examples

    def _tokenize(self, spec: JobSpec, role: str, found: _Tokenized) -> Iterator[TokenRow]:
        """A row that is left out has no tokens."""
        records = read_records(self.context.locations[role], spec.data, field_names(spec.data).values())
        for number, row in enumerate(conversations(records, spec.data)):
            found.places.append(row.place)
            found.chats += bool(row.messages)
            ids, marks = ([], []) if row.is_empty else self._template.row(row, self._max_tokens)
            trained = np.flatnonzero(marks[: self._max_tokens])
            if not len(trained):
                (found.lost if len(ids) > self._max_tokens else found.empty).append(number)
            elif len(ids) > self._max_tokens:
                found.cut.append(number)
            length = trained[-1] + 1 if len(trained) else 0
            yield ids[:length], marks[:length]
            self.context.alive()

    def _report(self, role: str, examples: _Examples) -> None:
        found, limit = examples.found, f"data.max_tokens, which is {self._max_tokens:,}"
        rows = f"of the {len(found.places):,} rows of data.{role}"
        if not len(examples.rows):
            if found.lost:
                raise DataError(
                    f"Cutting at {limit}, removes the whole answer of all {len(found.lost):,} {rows}. Raise it"
                )
            raise DataError(f"data.{role} has no row with any text to learn from")
        for numbers, account in (
            (found.lost, f"Left out {len(found.lost):,} {rows}, as cutting at {limit}, removes all of their answer"),
            (found.cut, f"Cut {len(found.cut):,} {rows} at {limit}, so that they lack their end"),
            (found.empty, f"Left out {len(found.empty):,} {rows}, as their answer is empty"),
        ):
            if numbers:
                self.context.reporter.event("warning", f"{account}. The first is {found.places[numbers[0]]}.")
        self.context.reporter.contents(role, {"rows": len(found.places)})
