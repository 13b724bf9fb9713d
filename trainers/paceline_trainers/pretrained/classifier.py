"""Supervised learning on a pretrained model of text or of images. The tasks and their scores are the usual ones."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from paceline.formats.rules import RULES, Since
from paceline.spec import DataSpec, JobSpec
from paceline.spec.families.kind import KindSpec, Labels
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import Description, some
from paceline_trainers.data.fitting import fit_inputs
from paceline_trainers.data.images.augment import Augment
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.labels import encode_targets
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.data.reading import DatasetReader, Fitted, Reading, form_for
from paceline_trainers.data.rows import FileRows, Views
from paceline_trainers.data.streaming.rows import Decoding
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.data.streaming.tables import TableBlocks
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.table import Table, row_of_table
from paceline_trainers.data.targets import Target
from paceline_trainers.data.text.tokens import Padding, TokenSource, by_length, draw_by_length, token_columns
from paceline_trainers.engine import Batch, Part, Run, Source, Splits, TensorSource, TrainingError
from paceline_trainers.families.family import Family
from paceline_trainers.families.supervised.family import Supervised, SupervisedLoader, SupervisedPredictor
from paceline_trainers.pretrained import defaults, saving
from paceline_trainers.pretrained.features import head_inputs
from paceline_trainers.pretrained.images import ImagePreprocessor
from paceline_trainers.pretrained.networks import Tuning, head_of, last_layer, load_model, outline
from paceline_trainers.pretrained.positions import resize_positions_deterministically
from paceline_trainers.pretrained.reading import read_config, refusal
from paceline_trainers.pretrained.texts import TextPreprocessor, find_text
from paceline_trainers.pretrained_files import open_base

_PROBLEMS = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


def _auto_class(base: PretrainedBase, config: Any, is_text: bool) -> Any:
    auto = transformers.AutoModelForSequenceClassification if is_text else transformers.AutoModelForImageClassification
    if type(config) not in auto._model_mapping:
        data = "a table, whose text" if is_text else "no table, and images"
        raise refusal(base, f"is a {config.model_type} model. The data is {data} transformers cannot classify with it")
    if config.is_encoder_decoder or getattr(config, "summary_type", None) == "last":
        raise refusal(base, f"is a {config.model_type} model, which Paceline cannot classify with; choose an encoder")
    return auto


def _label_names(target: Target) -> list[str]:
    several = target.names or [f"{target.name} {at}" for at in range(target.outputs)]
    return list(map(str, target.classes)) or (several if target.outputs > 1 else [target.name])


def _build_model(data: Description, pad: int | None) -> Any:
    """The base with a head for the target. The head that it came with stays only if that has the same classes."""
    base, target = data.base, data.target
    assert base
    assert target
    config, labels = read_config(base), _label_names(target)
    has_same_classes = bool(target.classes) and config.id2label == dict(enumerate(labels))
    config.id2label, config.label2id = dict(enumerate(labels)), {label: at for at, label in enumerate(labels)}
    config.problem_type = _PROBLEMS[target.task]
    if pad is not None:
        # By this a decoder finds each row's last token. One that also sees images has it in its config for text.
        config.pad_token_id = config.get_text_config().pad_token_id = pad
    model = load_model(base, _auto_class(base, config, pad is not None), config)
    if not has_same_classes and (last := last_layer(model, base.head)):
        torch.nn.init.normal_(last.weight, std=0.02)
        if last.bias is not None:
            torch.nn.init.zeros_(last.bias)
    return model


class PretrainedClassifier(Supervised):
    traceable = False

    def build(self) -> Part:
        base, network = self.data.base, self.spec.pretrained
        assert base
        assert network
        self.text = TextPreprocessor(base, read_config(base), None) if self.data.inputs.form == "table" else None
        model = _build_model(self.data, self.text.tokenizer.pad_token_id if self.text else None)
        # The two backward passes round differently, so a job that began with torch's own on a CPU keeps that.
        if getattr(self.data.inputs, "rules", RULES) >= Since.EXACT_POSITIONS or torch.cuda.is_available():
            resize_positions_deterministically(model)
        self.tuning = Tuning(model, network, base, "SEQ_CLS" if self.text else None)
        return self.tuning.part

    def step(self, run: Run) -> None:
        self.tuning.begin_step(run.device)
        run.update(self.objective, draw_by_length(run))

    def predict(self, batch: Batch) -> Tensor:
        assert self.data.base
        if "features" in batch:
            logits: Tensor = self.network.get_submodule(self.data.base.head[0])(batch.features)
        else:
            given = self.text.arguments(self.network, batch) if self.text else {"pixel_values": batch.inputs}
            logits = self.network(**given).logits
        return logits.float()


class _PretrainedRows(FileRows):
    def __init__(self, spec: JobSpec, context: DataContext, data: Description) -> None:
        network = spec.base_model()
        assert network
        data.base = self._base = base = open_base(network, context)
        config, is_text = read_config(base), form_for(context.locations["train"], spec.data)[0] == "table"
        auto = _auto_class(base, config, is_text)
        self._own: TextPreprocessor | ImagePreprocessor
        if is_text:
            self._own = TextPreprocessor(base, config, spec.data.max_tokens, context.alive)
            columns = find_text(spec.data, context)
            spec = spec.replace(data=spec.data.replace(text=columns, features=columns))
        else:
            self._own = ImagePreprocessor(base, config, context.alive)
            if spec.data.image_size not in (None, size := self._own.shape[:2]):
                raise TrainingError("data", f"data.image_size: {base.name} takes {size[0]} by {size[1]}; leave it out")
        super().__init__(spec, context, data)
        if not context.resumed:
            self._describe_model(outline(base, auto, config))
        if isinstance(self._own, TextPreprocessor) and isinstance(data.inputs, TableInputs):
            data.detected |= {"text": data.inputs.columns, "max_tokens": self._own.max_tokens}
            self._describe_text(self._own, *self._views[0])

    def _describe_model(self, model: Any) -> None:
        base, target = self._base, self._data.target
        base.head, base.parameters = head_of(model), model.num_parameters(exclude_embeddings=True)
        if model.base_model is model or not (last := last_layer(model, base.head)):
            raise refusal(base, f"is a {type(model).__name__}, whose head Paceline cannot tell from the rest")
        if target and target.task == "regression" and last.bias is None:  # so that the head can give the user's units
            target.std, target.mean = np.hypot(target.std, target.mean).tolist(), [0.0] * target.outputs

    def _describe_text(self, text: TextPreprocessor, reading: Reading, fitted: Fitted) -> None:
        table = reading.inputs
        assert isinstance(table, Table)
        assert isinstance(fitted, TableInputs)
        lengths = text.tokens(self._context.locations["train"], reading, fitted).lengths[self.training]
        self._base.mean_tokens, self._base.most_tokens = float(lengths.mean()), int(lengths.max())
        cut = (
            f" {long:,} reach data.max_tokens, and are cut there."
            if (long := (lengths == text.max_tokens).sum())
            else ""
        )
        unused = [name for name in table.columns if name not in (*fitted.columns, *reading.target_names)]
        self._context.event(
            f"The training rows have {lengths.mean():.1f} tokens on average, and {lengths.max():,} at most.{cut}"
            + (f" A pretrained model reads only data.text, and not {some(unused)}." if unused else "")
        )

    def _fit(self, spec: JobSpec, reading: Reading) -> Fitted:
        if isinstance(self._own, ImagePreprocessor):
            return self._own.fit(reading, self._context.rules)
        return fit_inputs(spec, reading, self.training, "pretrained", self._context)

    def decoding(self, spec: JobSpec, stream: Stream) -> Decoding:
        if not isinstance(self._own, TextPreprocessor):
            return super().decoding(spec, stream)
        text = self._own

        class TextBlocks(TableBlocks):
            def inputs(self, name: str, fitted: TableInputs, table: Table) -> dict[str, Any]:
                return token_columns([[each] for each in text.of_block(table, fitted)])

        blocks = TextBlocks(spec, stream, self._context.locations["train"], self._views, self._data.target, self._sides)
        return Decoding(blocks, [blocks.key, text.key()], collate=Padding(text.tokenizer.pad_token_id))

    def _reader(self, role: str, view: DataSpec, labels: Labels, like: Fitted | None) -> DatasetReader:
        return replace(super()._reader(role, view, labels, like), whole_text=True, resize=self._own.resize)

    def _source(
        self, spec: JobSpec, role: str, views: Views, rows: NumpyArray | None, augment: Augment | None = None
    ) -> Source:
        ((reading, fitted),), location = views, self._context.locations[role]
        targets = encode_targets(spec, self._data.target, reading.target, len(reading))
        rows = np.arange(len(reading)) if rows is None else rows
        if isinstance(self._own, TextPreprocessor):
            tokens = self._own.tokens(location, reading, fitted)
            if role != "train" and (cut := self._own.news_of_cuts(reading, fitted, tokens)):
                self._context.event(f"In data.{role}, {cut}")
            rows = rows if rows is self.training else by_length(tokens, rows)
            return TokenSource(tokens, rows, self._own.tokenizer.pad_token_id, location.place or row_of_table, targets)
        assert isinstance(fitted, ArrayInputs)
        assert targets is not None
        tensors = {"inputs": torch.from_numpy(self._own.pixels(location, reading)), "targets": targets}
        if defaults.keeps_features(spec, self._data):
            if spec.shard_weights:
                once = "a frozen model sees each image only once, whole and on one device"
                raise TrainingError("data", f"shard_weights: {once}; leave it out, or give data.augment")
            key = [fitted.array, fitted.window, fitted.rules, reading.images and reading.images.names]
            build, device = partial(_build_model, self._data, None), torch.device(spec.resources.accelerator)
            features = head_inputs(
                location, key, tensors["inputs"], fitted.encoder(), self._base, build, device, self._context.alive
            )
            tensors |= {} if features is None else {"features": features}
        names = reading.images.names if reading.images else ()
        return TensorSource(tensors, torch.from_numpy(rows), fitted.encoder(augment), names)


class _ClassifierLoader(SupervisedLoader):
    def open_files(self, spec: JobSpec, data: Description) -> FileRows:
        return _PretrainedRows(spec, self.context, data)

    def load(self, spec: JobSpec, options: KindSpec) -> Splits:
        base = self._data.base
        assert base
        base.place(base.folder, half=spec.precision == "bf16")
        return super().load(spec, options)


class _ClassifierPredictor(SupervisedPredictor):
    trainer: PretrainedClassifier

    def __init__(self, trainer: PretrainedClassifier, spec: JobSpec, data: Description) -> None:
        super().__init__(trainer, spec, data)
        assert data.base
        trainer.tuning.merge()
        if trainer.text:
            trainer.text.max_tokens = spec.data.max_tokens or trainer.text.max_tokens
        self.preprocessor = self._own = trainer.text or ImagePreprocessor(data.base, trainer.network.config)

    def open(
        self, rows: Any, encode: bool, keep: Sequence[str]
    ) -> AbstractContextManager[tuple[Source, dict[str, Any]]]:
        inputs = self.data.inputs
        are_texts = isinstance(rows, list | tuple) and all(isinstance(each, str) for each in rows)
        if are_texts and isinstance(inputs, TableInputs):
            rows = {inputs.columns[0]: rows}
        return super().open(rows, encode, keep)

    @property
    def block_rows(self) -> int:
        return super().block_rows * (16 if self.trainer.text else 1)  # enough for its chunks to need little padding

    def block(self, source: Source, indices: Tensor) -> NumpyArray:
        return self.trainer.target.finish(self.logits(source, indices)).cpu().numpy()

    def logits(self, source: Source, indices: Tensor) -> Tensor:
        if not isinstance(source, TokenSource):
            return super().logits(source, indices)
        order = source.lengths[indices].argsort(stable=True)
        found = [self._unfinished(source.fetch(each)) for each in indices[order].split(self.spec.rows_a_chunk)]
        return torch.cat(found)[order.argsort()]

    def graph_inputs(self, batch: Batch | None = None) -> dict[str, Tensor]:
        if not (text := self.trainer.text):
            return super().graph_inputs(batch)
        mask = torch.tensor([[1, 1, 1], [1, 1, 0]])  # with padding, or the graph would leave the mask out
        ids = torch.where(mask > 0, int(not text.tokenizer.pad_token_id), text.tokenizer.pad_token_id)
        return text.arguments(self.trainer.network, batch or Batch(input_ids=ids, attention_mask=mask, marks=0 * mask))

    def save_pretrained(self, folder: Path, adapter_only: bool, dtype: str | None) -> None:
        if isinstance(self._own, TextPreprocessor):
            self._own.tokenizer.model_max_length = self._own.max_tokens
        reader = self._own.tokenizer if isinstance(self._own, TextPreprocessor) else self._own.processor
        saving.save(self.trainer.tuning, reader, self.spec, self.data, folder, adapter_only, dtype)


FAMILY = Family(
    PretrainedClassifier, defaults.resolve, _ClassifierLoader, _ClassifierPredictor, defaults=defaults.size_job
)
