"""The options of the trainer that fine-tunes a language model."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import AfterValidator, StringConstraints

from paceline.spec.data import DataSpec
from paceline.spec.families.kind import Faults, Labels
from paceline.spec.families.sized import SizedSpec
from paceline.spec.fields import optional
from paceline.spec.training.pretrained import PretrainedSpec

TEMPLATE_FIELD = "trainer.network.chat_template"
MAX_TEMPLATE_CHARACTERS = 100_000

_NOT_READ = ("features", "label_separator", "categories", "missing", "image_size", "augment")


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _jinja(text: str) -> str:
    if not is_jinja(text):
        raise ValueError(
            "must be a Jinja template. `paceline run`, `submit` and the Python client also take a local file with one. "
            "Over the API, give the file's text"
        )
    return text


_Verbatim = StringConstraints(strip_whitespace=False, max_length=MAX_TEMPLATE_CHARACTERS, pattern=r"^[^\x00]*$")


class LanguageNetworkSpec(PretrainedSpec):
    """A causal language model in the format of Hugging Face's transformers."""

    chat_template: Annotated[str, _Verbatim, AfterValidator(_jinja)] | None = optional(
        "A Jinja template, in place of the model's own."
    )


class LanguageModelSpec(SizedSpec):
    """Supervised fine-tuning (SFT) of a causal language model, on chats, on prompts and completions, or on text."""

    family = "paceline_trainers.pretrained.language_model:FAMILY"
    preloaded = False
    part_names = ("model",)
    reads = "files"

    kind: Literal["language_model"]
    network: LanguageNetworkSpec

    @property
    def labels(self) -> Labels:
        return "unused"

    @property
    def reads_text(self) -> bool:
        return True

    def metric_names(self, validated: bool = True) -> list[str]:
        return ["train/loss", *(["val/loss", "val/perplexity"] if validated else [])]

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        wrong = super().misfits(data, batch_size, parts)
        wrong |= {("data", name): "does not apply to a language model" for name in _NOT_READ if getattr(data, name)}
        wrong |= {
            ("data", role): "holds arrays, and a language model reads text"
            for role, name in data.datasets().items()
            if name.lower().startswith("builtin:")
        }
        if self.network.frozen:
            wrong["trainer", "network", "frozen"] = "a language model has no new head to train; use lora"
        if len(data.text or []) > 1 or len(data.targets) > 1 or (data.targets and not data.text):
            wrong["data", "text"] = "name one column of text; or the prompt's, with the completion's in data.target"
        if data.split and data.split.column:
            wrong["data", "split"] = "a language model's rows are held out at random or by fold; give data.validation"
        return wrong
