"""Supervised fine-tuning of a causal language model: cross-entropy on the answers' tokens, and greedy completions."""

import itertools
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from paceline.formats.checkpoint import CheckpointError
from paceline.formats.figures import COMPLETIONS, Completion, Completions, Figure
from paceline.formats.files.local import local_files
from paceline.formats.files.streams import DataError
from paceline.formats.prompts import known_columns
from paceline.formats.rules import Since
from paceline.formats.tables.json_rows import Placed
from paceline.spec import JobSpec
from paceline.spec.families.language_model import LanguageModelSpec
from paceline_trainers.data.cache import Location, NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.inference import Fetched, columns_of, kept_columns
from paceline_trainers.data.text.conversations import conversations
from paceline_trainers.data.text.messages import without_padding
from paceline_trainers.data.text.packing import Documents, PackedSource, draw_packed
from paceline_trainers.data.text.records import read_records
from paceline_trainers.data.text.tokens import Tokens, TokenSource, draw_by_length
from paceline_trainers.engine import Batch, Losses, Run, Source, Trainer
from paceline_trainers.engine.batches import send
from paceline_trainers.families.family import Family
from paceline_trainers.families.predictor import Predictor
from paceline_trainers.pretrained import defaults, saving
from paceline_trainers.pretrained.attention import end_to_end
from paceline_trainers.pretrained.exact_match import ExactMatch
from paceline_trainers.pretrained.examples import ExampleLoader, read_template
from paceline_trainers.pretrained.loss import TokenLosses, token_losses
from paceline_trainers.pretrained.networks import Tuning, load_model, router_weight
from paceline_trainers.pretrained.reading import context_length, quietly

SHOWN_ROWS = 4
SHOWN_TOKENS = 64
"""The most that is generated for each of those rows, each epoch."""
SHOWN_CHARACTERS = 2000
MAX_NEW_TOKENS = 256
PREDICTED_TOKENS = 4096
"""The prompts that are completed together have up to so many."""


class LanguageModel(Trainer):
    def __init__(self, spec: LanguageModelSpec, data: Description) -> None:
        assert data.base
        config, self.template = read_template(data.base, spec.network.chat_template)
        self.tokenizer = tokenizer = self.template.tokenizer
        self.context_length = context_length(config, tokenizer)
        self.model = load_model(data.base, transformers.AutoModelForCausalLM, config)
        # In place of the base's own, which may sample, and may not stop at the token that the template ends with.
        self.model.generation_config = transformers.GenerationConfig(
            do_sample=False,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=self.template.stops,
            pad_token_id=tokenizer.pad_token_id,
        )
        self.router_weight = router_weight(self.model) if data.base.rules >= Since.EXPERTS else 0.0
        self._packs, self._in_pieces = bool(data.base.packed_rows), data.base.rules >= Since.PACKING
        self.tuning = Tuning(self.model, spec.network, data.base, "CAUSAL_LM")
        self.parts = {"model": self.tuning.part}

    def step(self, run: Run) -> None:
        self.tuning.begin_step(run.device, self._packs)
        run.update(self.objective, draw_packed(run) if self._packs else draw_by_length(run))

    def losses(self, chunk: Batch, **options: Any) -> tuple[TokenLosses, Tensor]:
        """Those of the trained tokens, and a mask for each row: of its own tokens or, if packed, of those losses."""
        if self._packs:
            documents, device = Documents.of(chunk), self.model.device
            ids, places, targets, rows = (send(each, device) for each in documents[:4])
            trained = rows == torch.arange(chunk.rows, device=device)[:, None]
            with end_to_end(self.model, ids, documents.lengths) as inputs:
                return token_losses(self.model, places, targets, inputs | options), trained
        trained = chunk.marks[:, 1:].bool()
        places = trained.flatten().nonzero()[:, 0]
        # The padding is on the right, where causal attention never looks. Only the experts' loads need a mask.
        options |= {"attention_mask": chunk.attention_mask[:, 1:]} if options else {}
        inputs, targets = {"input_ids": chunk.input_ids[:, :-1]} | options, chunk.input_ids[:, 1:].flatten()[places]
        return token_losses(self.model, places, targets, inputs, self._in_pieces), trained

    def objective(self, chunk: Batch) -> Losses:
        # The experts' loads are the chunk's, whichever rank has it.
        (mean, each, router), _ = self.losses(chunk, **{"output_router_logits": True} if self.router_weight else {})
        tokens = mean.new_full((), len(each))
        if router is None or not self.router_weight:
            return Losses(model=mean, denominator=tokens)
        return Losses(model=mean + self.router_weight * router, metrics={"router_loss": router}, denominator=tokens)

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        (_, each, _), trained = self.losses(batch)
        by_row = each * trained if self._packs else each.new_zeros(trained.shape).masked_scatter(trained, each)
        return {"loss": by_row.sum(1), "tokens": trained.sum(1)}

    def score(self, outputs: Batch) -> Mapping[str, float]:
        loss = (outputs.loss.double().sum() / outputs.tokens.sum()).item()
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def generate(self, prompts: Sequence[Sequence[int]], new: int) -> Tensor:
        """Greedily, up to `new` tokens for each prompt: (rows, new), with -1 after the last."""
        width, device = max(map(len, prompts)), self.model.device
        ids = [[self.tokenizer.pad_token_id] * (width - len(each)) + list(each) for each in prompts]
        mask = [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
        with quietly():
            written = self.model.generate(
                input_ids=torch.tensor(ids, device=device),
                attention_mask=torch.tensor(mask, device=device),
                max_new_tokens=min(new, self.context_length - width),
                use_cache=True,
            )[:, width:]
        ends = torch.isin(written, torch.tensor(self.template.stops, device=device)).long()
        written = written.masked_fill(ends.cumsum(1) - ends > 0, -1)
        return functional.pad(written, (0, new - written.shape[1]), value=-1)

    def text_of(self, ids: Sequence[int]) -> str:
        words = [each for each in ids if each >= 0 and each not in self.template.stops]
        return str(self.tokenizer.decode(words, skip_special_tokens=True))

    def review(self, run: Run, source: Source) -> tuple[Mapping[str, float], Mapping[str, Figure]]:
        source = source.documents if isinstance(source, PackedSource) else source
        assert isinstance(source, TokenSource)
        count = min(SHOWN_ROWS, len(source))
        numbers = [(2 * at + 1) * len(source) // (2 * count) for at in range(count)]
        prompts, answers = zip(*(_last_answer(*source.row(each)) for each in numbers), strict=True)
        new = min(SHOWN_TOKENS, 2 * max(map(len, answers)))

        def complete(chunk: Batch) -> Mapping[str, Tensor]:
            return {"ids": self.generate([prompts[each] for each in chunk.numbers.tolist()], new)}

        written = run.map(complete, Batch(numbers=torch.arange(count))).ids.tolist()
        items = [
            Completion(
                row=source.name_of(number),
                prompt=self.tokenizer.decode(prompt)[-SHOWN_CHARACTERS:],
                expected=self.text_of(answer)[:SHOWN_CHARACTERS],
                completion=self.text_of(ids),
                stopped=not set(ids).isdisjoint(self.template.stops),
            )
            for number, prompt, answer, ids in zip(numbers, prompts, answers, written, strict=True)
        ]
        return {}, {COMPLETIONS: Completions(items=items)}


def _last_answer(ids: Sequence[int], marks: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """A row's last prompt and its answer. Plain text is split in the middle, or after `SHOWN_TOKENS`."""
    start = len(marks) - list(marks)[::-1].index(0)
    start = start if start > 1 else max(1, min(len(ids) // 2, SHOWN_TOKENS))
    return ids[:start], ids[start:]


class _Completer(Predictor):
    trainer: LanguageModel

    def __init__(self, trainer: LanguageModel, spec: JobSpec, data: Description) -> None:
        super().__init__(trainer, spec, data)
        assert data.base
        self._rules = data.base.rules
        trainer.tuning.merge()

    @contextmanager
    def open(self, rows: Any, encode: bool, keep: Sequence[str]) -> Iterator[tuple[Source, dict[str, Any]]]:
        trainer = self.trainer
        with tempfile.TemporaryDirectory() as scratch:
            records = list(self._records(rows, Path(scratch)))
            if not records:
                raise DataError("the input has no rows")
            found = list(conversations(records, self.spec.data, to_train=False, rules=self._rules))
            prompts = list(map(trainer.template.prompt, found))
            for row, ids in zip(found, prompts, strict=True):
                if len(ids) >= trainer.context_length:
                    limit = f"the model takes {trainer.context_length:,} with its answer"
                    raise DataError(f"{row.place}: the prompt has {len(ids):,} tokens, and {limit}")
            names = dict.fromkeys(name for _, record in records for name in record) if keep else {}
            kept = kept_columns(
                {name: np.fromiter((_cell(each.get(name)) for _, each in records), object) for name in names}, keep
            )
            Tokens.write(Path(scratch), ((ids, [0] * len(ids)) for ids in prompts))
            pad = trainer.tokenizer.pad_token_id
            yield TokenSource(Tokens.load(Path(scratch)), np.arange(len(found)), pad, lambda at: found[at].place), kept

    def scorer(self, max_new_tokens: int | None) -> ExactMatch:
        return ExactMatch(partial(self.outputs, max_new_tokens=max_new_tokens), self._answers)

    def _answers(self, dataset: Fetched) -> Iterator[str]:
        records = self._records(dataset, dataset.location.cache)
        return (each.expected for each in conversations(records, self.spec.data, to_train=False, rules=self._rules))

    def _records(self, rows: Any, scratch: Path) -> Iterator[Placed]:
        if isinstance(rows, str | os.PathLike | Fetched):
            location = (
                rows.location
                if isinstance(rows, Fetched)
                else Location(os.fspath(rows), scratch, local_files([Path(rows)]))
            )
            known = known_columns(self.spec.data, self._rules, to_train=False)
            return read_records(location, self.spec.data, known, self._rules)
        if isinstance(rows, list | tuple):
            records = [
                {"prompt": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
                for row in rows
            ]
        else:
            columns = {name: [_listed(each, self._rules) for each in cells] for name, cells in columns_of(rows).items()}
            records = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        return ((f"row {number}", record) for number, record in enumerate(records, start=1))

    @property
    def block_rows(self) -> int:
        return 32

    def block(self, source: Source, indices: Tensor) -> NumpyArray:
        return self.complete(source, indices, MAX_NEW_TOKENS)

    def complete(self, source: Source, indices: Tensor, max_new_tokens: int) -> NumpyArray:
        assert isinstance(source, TokenSource)
        if max_new_tokens < 1:
            raise DataError("max_new_tokens must be at least 1")
        trainer, texts, lengths = self.trainer, [""] * len(indices), source.lengths[indices].tolist()
        # Rows go together only if they have the same room for their answers, so that none depends on another.
        room = [min(max_new_tokens, trainer.context_length - each) for each in lengths]
        for new, group in itertools.groupby(sorted(range(len(indices)), key=lengths.__getitem__), key=room.__getitem__):
            waiting = list(group)
            size = max(1, PREDICTED_TOKENS // lengths[waiting[-1]])
            for numbers in (waiting[at : at + size] for at in range(0, len(waiting), size)):
                written = trainer.generate([source.row(int(indices[each]))[0] for each in numbers], new).tolist()
                for number, ids in zip(numbers, written, strict=True):
                    texts[number] = trainer.text_of(ids)
        return np.array(texts, np.str_)

    def graph_inputs(self, batch: Batch | None = None) -> dict[str, Tensor]:
        raise CheckpointError("a language model has no ONNX form here; give --format huggingface, or peft")

    def save_pretrained(self, folder: Path, adapter_only: bool, dtype: str | None) -> None:
        self.trainer.tokenizer.padding_side = "left"  # as `generate` needs it
        saving.save(self.trainer.tuning, self.trainer.tokenizer, self.spec, self.data, folder, adapter_only, dtype)


def _listed(value: Any, rules: int) -> Any:
    """A frame holds a row's messages as an array, and a gap as NaN."""
    value = list(value) if hasattr(value, "__array__") and not np.isscalar(value) else value
    if isinstance(value, float) and math.isnan(value):
        return None
    return without_padding(value) if rules >= Since.CHAT_FORMATS and isinstance(value, list | dict) else value


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value


FAMILY = Family(LanguageModel, defaults.resolve, ExampleLoader, _Completer, defaults=defaults.size_job)
