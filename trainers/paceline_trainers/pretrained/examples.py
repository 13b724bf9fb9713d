"""Loads a language model's rows. They are tokenised once, into the worker's cache, or block by block as they stream."""

import itertools
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from pydantic import BaseModel

from paceline.formats.files.ranged import RangedFiles
from paceline.formats.files.streams import DataError
from paceline.formats.pretrained import TEMPLATE, TOOL_TEMPLATE
from paceline.formats.prompts import field_names, known_columns
from paceline.formats.rules import Since
from paceline.spec import JobSpec
from paceline.spec.data import SplitSpec
from paceline.spec.families.language_model import LanguageModelSpec
from paceline.spec.training.chunks import USUAL_MAX_TOKENS
from paceline.spec.training.pretrained import BASE
from paceline_trainers.data.cache import Alive, Location, NumpyArray
from paceline_trainers.data.description import Description, some
from paceline_trainers.data.forked import share_of_cores
from paceline_trainers.data.loading import Loader
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.splits import fingerprints
from paceline_trainers.data.splits.holdout import hold_out, picks_split
from paceline_trainers.data.splits.ties import Ties
from paceline_trainers.data.streaming.index import Block
from paceline_trainers.data.streaming.records import KEPT, Records, records_of
from paceline_trainers.data.streaming.rows import Decoding, Sampled, with_samples
from paceline_trainers.data.streaming.source import StreamSource
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.data.streaming.withholding import Sides, among
from paceline_trainers.data.text.conversations import OTHER_NAMES, conversations
from paceline_trainers.data.text.packing import PackedSource, PackedStream, Packing, row_length
from paceline_trainers.data.text.records import read_records
from paceline_trainers.data.text.tokens import Padding, TokenRow, Tokens, TokenSource, by_length, token_columns
from paceline_trainers.engine import Source, Splits, TrainingError
from paceline_trainers.pretrained.attention import keeps_documents_apart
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
from paceline_trainers.pretrained_files import open_base

LONG_MAX_TOKENS = 32_768
"""The default if some row needs more than is usual, and the model takes that."""
MOST_LOST = 0.1
"""The share of the rows that a length which the spec does not give may cut."""
SHOWN_SEQUENCES = 4
SHOWN_CHARACTERS = 600
"""Of each stretch of the row that an event shows."""


def read_template(base: PretrainedBase, source: str | None) -> tuple[Any, Template]:
    """The config of a causal language model, and its template. `source` stands in place of its own."""
    config = read_config(base)
    # transformers also builds these for "causal" use, and each token would then see the one that it is to predict.
    looks_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or looks_ahead or config.is_encoder_decoder:
        raise refusal(base, f"is a {config.model_type} model, and not a causal language model such as GPT-2 or Llama")
    stops = getattr(config, "eos_token_id", None)
    if "generation_config.json" in base.files:
        with explained(base, "a generation config"):
            stops = json.loads((base.folder / "generation_config.json").read_bytes()).get("eos_token_id", stops)
    tokenizer = read_tokenizer(base)
    if source:
        tokenizer.chat_template = source
    elif TOOL_TEMPLATE in base.files:
        with explained(base, "a chat template"):
            named = tokenizer.chat_template
            named = named if isinstance(named, dict) else {"default": named} if named else {}
            tokenizer.chat_template = named | {"tool_use": (base.folder / TOOL_TEMPLATE).read_text("utf-8")}
    # A config that was made with its defaults names a token that this tokenizer has for some word.
    special = set(tokenizer.get_added_vocab().values())
    return config, Template(base, tokenizer, [each for each in np.ravel(stops or []).tolist() if each in special])


class _Tokenized(BaseModel):
    places: list[str] = []
    row_of: list[int] = []
    """For each sequence of tokens. A row that is left out has none."""
    unread: list[str] = []
    chats: int = 0
    texts: int = 0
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
    def sequences(self) -> NumpyArray:
        return np.arange(len(self.found.row_of))

    def place(self, sequence: int) -> str:
        return self.found.places[self.found.row_of[sequence]]


class ExampleLoader(Loader):
    def describe(self, spec: JobSpec, options: LanguageModelSpec) -> Description:
        self._data = data = super().describe(spec, options)
        self.context = with_samples(spec, self.context)
        self._sampled = Sampled(spec, self.context, data) if self.context.locations["train"].ranged else None
        self.context = self._sampled.context if self._sampled else self.context
        data.base = self._base = base = open_base(options.network, self.context)
        self._config, self._template = read_template(base, options.network.chat_template)
        if source := options.network.chat_template:
            folder = self.context.locations[BASE].decoded(
                ["template", source], lambda to: _write(to / TEMPLATE, source)
            )
            base.carry_template(folder / TEMPLATE)
        self._limit = limit = context_length(self._config, self._template.tokenizer)
        self._max_tokens = choose_max_tokens(spec.data.max_tokens, base, limit, USUAL_MAX_TOKENS[spec.kind])
        self._examples = {role: self._read(spec, role) for role in spec.data.datasets()}
        may_grow = base.rules >= Since.LONG_TEXTS and not spec.data.max_tokens and limit > self._max_tokens
        if may_grow and any(each.found.cut or each.found.lost for each in self._examples.values()):
            self._max_tokens = min(limit, LONG_MAX_TOKENS)
            self._examples = {role: self._read(spec, role) for role in self._examples}
        for role, examples in self._examples.items():
            self._report(role, examples, is_given=bool(spec.data.max_tokens) or base.rules < Since.LONG_TEXTS)
        train = self._examples["train"]
        self._training, self._held_out = self._split(spec, train)
        lengths = train.tokens.lengths[self._training]
        base.mean_tokens, base.most_tokens, base.chats = (
            float(lengths.mean()),
            int(lengths.max()),
            bool(train.found.chats),
        )
        model = outline(base, transformers.AutoModelForCausalLM, self._config)
        base.parameters, data.train_rows = model.num_parameters(exclude_embeddings=True), len(self._training)
        if self._sampled:
            data.train_rows = self._sampled.stream.index.rows - len(self._sampled.left_out(self._training_rows))
        self._train = self._source(train, self._training)
        if packs := self._should_pack(spec, model):
            self._pack(may_shorten=not spec.data.max_tokens)
        data.detected = {"max_tokens": self._max_tokens} | ({"pack": packs} if base.rules >= Since.PACKING else {})
        return data

    def _should_pack(self, spec: JobSpec, model: Any) -> bool:
        found, asked = self._examples["train"].found, spec.data.pack
        if self.context.resumed or self._base.rules < Since.PACKING:
            return bool(self._base.packed_rows)
        if not (found.texts == len(found.places) if asked is None else asked):
            return False
        if not (can := keeps_documents_apart(model)):
            fault = "cannot keep the documents of one row apart"
            if asked:
                raise TrainingError("data", f"data.pack: {self._base.name} {fault}; leave it out")
            self.context.event(f"{self._base.name} {fault}, so each has a row of its own.")
        return can

    def _pack(self, may_shorten: bool) -> None:
        base, train = self._base, self._examples["train"]
        lengths = train.tokens.lengths[self._training]
        self._of_records = np.bincount(train.found.row_of, train.tokens.lengths)[self._training_rows]
        tokens = self._of_records.mean() * self._data.train_rows if self._sampled else lengths.sum()
        if may_shorten:
            longest = max(each.tokens.lengths.max() for each in self._examples.values())
            self._max_tokens = row_length(tokens, longest, self._max_tokens)
        self._packed = packed = PackedSource(self._train, self._max_tokens, alive=self.context.alive)
        base.packed_rows = math.ceil(tokens / self._max_tokens) if self._sampled else len(packed)
        base.mean_tokens, base.most_tokens = float(packed.lengths.mean()), self._max_tokens

    def _split(self, spec: JobSpec, train: _Examples) -> tuple[NumpyArray, NumpyArray]:
        """The training sequences and the validation ones. Those of a row stay on one side, and so do equal rows."""
        rows, firsts, row_of = np.unique(train.found.row_of, return_index=True, return_inverse=True)
        ties = None
        if picks_split(spec, self.context):
            ties = Ties(fingerprints.of_bytes(train.tokens.row(each).tobytes() for each in firsts))
        training, held_out = hold_out(spec, len(firsts), None, None, self.context, ties, self._data)
        sides = Sides(training, held_out, spec.data.split or SplitSpec(), ties, self._data.held_out)
        self._training_rows = rows[training]
        self._held_keys = sides.held_keys(ties.keys) if ties else np.zeros(0, np.uint64)
        return np.flatnonzero(np.isin(row_of, training)), np.flatnonzero(np.isin(row_of, held_out))

    def load(self, spec: JobSpec, options: LanguageModelSpec) -> Splits:
        base, data = self._base, self._data
        base.place(base.folder, half=spec.precision == "bf16")
        scored = {"validation": (self._examples["train"], self._held_out)}
        scored |= {role: (each, each.sequences) for role, each in self._examples.items() if role != "train"}
        sources = {role: self._source(each, by_length(each.tokens, rows)) for role, (each, rows) in scored.items()}
        data.validation_rows = len(sources["validation"])
        lengths = self._train.lengths.numpy()
        self.context.event(
            f"Read {data.train_rows:,} training and {data.validation_rows:,} validation rows. The training rows have "
            f"{lengths.mean():.1f} tokens on average, and {lengths.max():,} at most."
        )
        self.context.reporter.event("example", self._shown(self._train))
        if not base.packed_rows:
            padding = Padding(self._template.tokenizer.pad_token_id)
            train = self._streamed(spec, padding) if self._sampled else self._train
            return Splits(train, sources["validation"] or None, sources.get("test"))
        packed = {role: PackedSource(each, self._max_tokens) for role, each in sources.items() if each}
        return Splits(self._packed_training(spec), packed.get("validation"), packed.get("test"))

    def _packed_training(self, spec: JobSpec) -> Source:
        rows = f"rows of up to {self._max_tokens:,} tokens"
        if not self._sampled:
            self.context.event(f"They are packed into {len(self._packed):,} {rows}, which batch_size counts.")
            return self._packed
        packing = Packing(self._max_tokens, spec.decided_batch_size)
        records = packing.records_a_batch(self._of_records)
        self.context.event(f"Each batch packs {records:,} of them into about {packing.batch_size:,} {rows}.")
        return PackedStream(self._streamed(spec, packing), records)

    def _streamed(self, spec: JobSpec, collate: Padding | Packing) -> StreamSource:
        """A place in a stream's order is a row of the files, which brings all its sequences into the batch."""
        assert self._sampled
        decode, key = partial(self._decode, spec, self._sampled.stream), [self._key(spec), self._held_keys.tolist()]
        decoding = Decoding(decode, key, collate=collate, processes=share_of_cores())
        return self._sampled.source(decoding, self._train, self._training_rows)

    def _decode(self, spec: JobSpec, stream: Stream, files: RangedFiles, block: Block) -> Records:
        found, rows = _Tokenized(), [list[TokenRow]() for _ in range(block.rows)]
        with tempfile.TemporaryDirectory(dir=self.context.locations["train"].cache) as folder:
            stream.write_part(files, picks := [(block, np.arange(block.rows))], Path(folder))
            for sequence in self._tokenize(spec, stream.part(picks, Path(folder)), found, lambda: None):
                rows[found.row_of[-1]].append(sequence)
        check_vocabulary(self._base, self._config, max((max(ids) for row in rows for ids, _ in row), default=0))
        keys = fingerprints.of_bytes(np.array(row[:1], np.int32).T.tobytes() for row in rows)
        kept = np.array([bool(row) for row in rows]) & ~among(keys, self._held_keys)
        return records_of(token_columns(rows) | {KEPT: kept})

    def _source(self, examples: _Examples, rows: NumpyArray) -> TokenSource:
        pad = self._template.tokenizer.pad_token_id
        return TokenSource(examples.tokens, rows, pad, examples.place)

    def _shown(self, source: TokenSource) -> str:
        place = source.name_of(0)
        first = [source.row(at) for at in range(min(SHOWN_SEQUENCES, len(source))) if source.name_of(at) == place]
        marks = [mark for _, each in first for mark in each]
        about = f"{sum(marks):,} of its {len(marks):,} tokens are trained, and stand between ⟦ and ⟧"
        shown = "\n\nAnd as a further sequence:\n".join(self._marked(*each) for each in first)
        return f"This is how the model sees {place}. {about}:\n{shown}"

    def _marked(self, ids: Sequence[int], marks: Sequence[int]) -> str:
        stretches = []
        for is_trained, pairs in itertools.groupby(zip(ids, marks, strict=True), key=lambda pair: pair[1]):
            text = self._template.tokenizer.decode([each for each, _ in pairs], clean_up_tokenization_spaces=False)
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]} […] {text[-half:]}" if len(text) > SHOWN_CHARACTERS else text
            stretches.append(f"⟦{text}⟧" if is_trained else text)
        return "".join(stretches if len(stretches) <= 8 else [*stretches[:4], " […] ", *stretches[-4:]])

    def _read(self, spec: JobSpec, role: str) -> _Examples:
        location = self.context.locations[role]

        def write(folder: Path) -> None:
            found = _Tokenized()
            Tokens.write(folder, self._tokenize(spec, location, found, self.context.alive))
            (folder / "found.json").write_text(found.model_dump_json(), "utf-8")

        folder = location.decoded([sorted(location.files), self._key(spec)], write)
        examples = _Examples(Tokens.load(folder), _Tokenized.model_validate_json((folder / "found.json").read_bytes()))
        highest = max(int(examples.tokens.pairs[:, 0].max()), self._template.tokenizer.pad_token_id)
        check_vocabulary(self._base, self._config, highest)
        return examples

    def _key(self, spec: JobSpec) -> object:
        """All that decides a row's sequences."""
        reading = [field_names(spec.data), spec.data.columns, spec.data.sheet, spec.data.ignore]
        model = [self._base.sha256, self._base.rules, self._template.tokenizer.chat_template]
        return ["sequences", reading, model, self._max_tokens, transformers.__version__]

    def _tokenize(self, spec: JobSpec, location: Location, found: _Tokenized, alive: Alive) -> Iterator[TokenRow]:
        rules, limit = self._base.rules, self._max_tokens
        records = read_records(location, spec.data, known_columns(spec.data, rules), rules)
        for number, row in enumerate(conversations(records, spec.data, rules=rules)):
            found.places.append(row.place)
            found.chats += bool(row.messages)
            found.texts += row.is_text
            found.unread += [key for key in row.unread if key not in found.unread][: 100 - len(found.unread)]
            before, is_long = len(found.row_of), False
            for ids, marks in [] if row.is_empty else self._template.sequences(row, limit):
                is_long |= len(ids) > limit
                if len(trained := np.flatnonzero(marks[:limit])):
                    found.row_of.append(number)
                    yield ids[: trained[-1] + 1], marks[: trained[-1] + 1]
            if len(found.row_of) == before:
                (found.lost if is_long else found.empty).append(number)
            elif is_long:
                found.cut.append(number)
            alive()

    def _report(self, role: str, examples: _Examples, is_given: bool) -> None:
        """`is_given` is whether the user chose the length at which rows are cut."""
        found, limit = examples.found, f"data.max_tokens, which is {self._max_tokens:,}"
        whole = self.context.locations[role].whole_rows or len(found.places)
        source = f"data.{role}" + "'s sample" * (whole > len(found.places))
        rows = f"of the {len(found.places):,} rows of {source}"
        long = sorted(found.lost + found.cut)
        if role == "train" and not is_given and len(long) > MOST_LOST * len(found.places):
            longer = "raise" if self._max_tokens < self._limit else "choose a model that takes more; or set"
            raise DataError(
                f"{len(long):,} {rows} have more than {self._max_tokens:,} tokens, and would lose some or all of their "
                f"answer. The first is {found.places[long[0]]}, and the model takes {self._limit:,}. Shorten them; or "
                f"{longer} data.max_tokens, the length at which rows are cut"
            )
        if not found.row_of:
            if found.lost:
                raise DataError(
                    f"Cutting at {limit}, removes the whole answer of all {len(found.lost):,} {rows}. Raise it"
                )
            others = f". Its rows also have {some(found.unread)}. {OTHER_NAMES}" if found.unread else ""
            raise DataError(f"data.{role} has no row with an answer, or with any text to learn from{others}")
        for numbers, account in (
            (found.lost, f"Left out {len(found.lost):,} {rows}, as cutting at {limit}, removes all of their answer"),
            (found.cut, f"Cut {len(found.cut):,} {rows} at {limit}, so that they lack their end"),
            (found.empty, f"Left out {len(found.empty):,} {rows}, as their answer is empty or missing"),
        ):
            if numbers:
                self.context.reporter.event("warning", f"{account}. The first is {found.places[numbers[0]]}.")
        if (kept := len(found.places) - len(found.lost) - len(found.empty)) < len(found.row_of):
            streamed = role == "train" and self._sampled
            use = "a batch takes all those of its rows" if streamed else "each counts as a row from here on"
            self.context.event(
                f"The {kept:,} rows of {source} give {len(found.row_of):,} sequences, and {use}. Long text goes on in "
                "further ones, and some chat templates need one for each answer."
            )
        if found.unread:
            self.context.event(f"The model does not see these columns of data.{role}: {some(found.unread)}.")
        self.context.reporter.contents(role, {"rows": whole})


def _write(file: Path, text: str) -> None:
    file.write_bytes(text.encode())
