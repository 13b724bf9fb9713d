"""The options of a network that begins as a pretrained model."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from paceline.spec.data import DataSpec, Names
from paceline.spec.fields import NOT_BOOLEAN, Fraction, Name, Positive, Section, refuse
from paceline.spec.parents import Parent

BASE = "base"
"""The role of a pretrained model's files among a job's datasets."""
BASE_FIELD = "trainer.network.pretrained"
TOKEN = "HF_TOKEN"
"""The secret with which a gated or private model is downloaded."""
ALL_LINEAR = "all-linear"

_UPLOAD = re.compile(r"ds-[0-9a-f]{12}")
_PART = r"\w([\w.-]{0,73}\w)?"
_HUB_ID = re.compile(rf"(?!.*(\.\.|--))({_PART}/)?{_PART}(@\w[\w./-]{{0,99}})?", re.ASCII)


def _reference(text: str) -> str:
    if text.startswith((".", "/", "~")):
        raise ValueError(
            "is a folder, which `paceline run`, `submit` and the Python client upload. "
            "Over the API, upload its files as a dataset, and give that dataset's id"
        )
    if not (_HUB_ID.fullmatch(text) or Parent.parse(text)):
        raise ValueError(
            "must be a model's id on the hub, as in google-bert/bert-base-uncased, ID@REVISION, ./folder or a job's id"
        )
    return text


def _switch_or_rank(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return {"rank": value} if isinstance(value, int) else value


class LoraSpec(Section):
    """Low-rank adapters, which train while the model's own weights stay frozen."""

    rank: Annotated[int, Field(ge=1, le=4096), NOT_BOOLEAN] = 8
    alpha: Positive | None = Field(None, description="Updates are scaled by alpha / rank. By default twice the rank.")
    dropout: Fraction = 0.0
    modules: Annotated[Names, Field(min_length=1, max_length=1000)] = Field(
        [ALL_LINEAR], description="The endings of the names of the layers that get an adapter, such as q_proj."
    )

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        if ALL_LINEAR in self.modules and len(self.modules) > 1:
            refuse({("modules",): f"give {ALL_LINEAR} or a list of layers, not both"})
        self.alpha = self.alpha or 2.0 * self.rank
        return self


class PretrainedSpec(Section):
    """A model in the format of Hugging Face's transformers."""

    name: Literal["pretrained"] = "pretrained"
    pretrained: Annotated[Name, AfterValidator(_reference)] = Field(
        description="A hub id, ID@REVISION, or an uploaded folder's or a job's id.",
        examples=["distilbert/distilgpt2"],
    )
    lora: Annotated[LoraSpec | None, BeforeValidator(_switch_or_rank)] = None
    frozen: bool = Field(False, description="Train the head alone.")
    gradient_checkpointing: bool = Field(False, description="Compute activations again, to save memory.")

    @model_validator(mode="after")
    def _one_way_to_tune(self) -> Self:
        if self.frozen and self.lora:
            refuse({("frozen",): "give this or lora, not both; LoRA freezes the model's own weights too"})
        return self

    @property
    def is_uploaded(self) -> bool:
        return bool(_UPLOAD.fullmatch(self.pretrained))

    @property
    def parent(self) -> Parent | None:
        """The job whose fine-tuned model it is, if any."""
        return Parent.parse(self.pretrained, "model")

    @property
    def is_on_hub(self) -> bool:
        return not (self.is_uploaded or self.parent)

    @property
    def repository(self) -> str:
        return self.pretrained.partition("@")[0]

    @property
    def revision(self) -> str | None:
        return self.pretrained.partition("@")[2] or None

    @property
    def keeps_base(self) -> bool:
        """Whether checkpoints leave out the frozen weights, and so need the base model's."""
        return self.frozen or self.lora is not None

    def misfits(self, data: DataSpec) -> dict[tuple[str, ...], str]:
        wrong: dict[tuple[str, ...], str] = {}
        if data.dataset:
            wrong["data", "dataset"] = "does not go with a pretrained model, whose own tokenizer reads the files"
        if len(data.text or data.features or []) > 2:
            wrong["data", "text"] = "a pretrained model takes one column of text, or a pair"
        if data.text and data.features and set(data.text) != set(data.features):
            wrong["data", "features"] = "a pretrained model reads only the columns of data.text"
        return wrong
