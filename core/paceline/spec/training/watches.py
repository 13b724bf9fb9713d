"""The sections that watch a metric from epoch to epoch."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from paceline.spec.fields import ANY_CASE, Count, Name, NonNegative, Section

Mode = Annotated[Literal["min", "max"], ANY_CASE]

HIGHER_IS_BETTER = ("accuracy", "r2", "spread", "mutual_information", "return")
"""The endings of the built-in metrics that are to rise."""

_WORDS: dict[Mode, str] = {
    "max": "accuracy acc auc auroc auprc aucpr rocauc prauc ap map f1 fbeta fscore precision recall sensitivity "
    "specificity iou miou jaccard dice bleu rouge meteor chrf cider psnr ssim reward return success r2 mcc kappa ndcg "
    "mrr pearson spearman top topk",
    "min": "loss logloss error err mae mse rmse msle rmsle mape smape nll crossentropy perplexity ppl bpc bpd wer cer "
    "eer fid kid lpips ece brier kl divergence distance cost regret",
}
_MODES = {word: mode for mode, words in _WORDS.items() for word in words.split()}
_LAST_WORDS: dict[str, Mode] = {"spread": "max", "information": "max", "reconstruction": "min", "energy": "min"}
"""These end built-in metrics. Elsewhere in a name, as in `reconstruction_psnr`, they say nothing."""
_MODIFIERS = {"neg", "negative", "minus", "inverse", "std", "var", "variance", "norm", "gap", "drop", "diff", "delta"}
"""Words that can turn a known metric into something else, as in `neg_log_loss` and `reward_std`."""


@lru_cache(maxsize=4096)  # it runs for each metric of each job in a list
def infer_mode(metric: str) -> Mode | None:
    """The direction that the words of a metric's name imply, or None if they leave it in doubt."""
    words = [word for piece in re.findall(r"[A-Za-z0-9]+", metric) for word in _words_of(piece)]
    modes = [_MODES[word] for word in words if word in _MODES]
    if not words or _MODIFIERS.intersection(words):
        return None
    if not modes:
        return _LAST_WORDS.get(words[-1])
    # `dice_loss` and `top5_error` are to fall, but `error_recall` and `loss_dice` could go either way.
    return None if modes[-1] == "max" and "min" in modes else modes[-1]


def _words_of(piece: str) -> list[str]:
    """A known word stays whole in any letter case, as `mIoU` and `map50` do. `valLoss` is split at its capital."""
    for word in (piece.lower(), piece.lower().rstrip("0123456789")):
        if word in _MODES:
            return [word]
    parts = re.split(r"(?<=[a-z0-9])(?=[A-Z])", piece)
    return [word for part in parts for word in _words_of(part)] if len(parts) > 1 else [piece.lower()]


def assumed_mode(metric: str) -> Mode:
    """The direction of a metric whose name leaves it in doubt. Only specs that were stored with no `mode` get it."""
    return "max" if metric.endswith(HIGHER_IS_BETTER) else "min"


def missing_mode(metric: str) -> str:
    return f'is required, as "{metric}" does not say whether min or max is better'


def stand_in(metric: str) -> str:
    """The metric that is watched in its place when there is no validation data."""
    return metric.replace("val/", "train/", 1)


class WatchSpec(Section):
    metric: Name | None = Field(None, description="By default the one that picks the best checkpoint.")
    mode: Mode | None = Field(None, description="Required, unless the metric's name tells it.")

    @model_validator(mode="after")
    def _mode_from_metric(self) -> Self:
        if self.metric and not self.mode:
            self.mode = infer_mode(self.metric)
        return self

    @property
    def doubt(self) -> str | None:
        """Why a new spec needs `mode`. Validation lets it pass, as specs that are stored without one must open."""
        return missing_mode(self.metric) if self.metric and not self.mode else None


class BestSpec(WatchSpec):
    shorthand = "metric"

    metric: Name


class EarlyStoppingSpec(WatchSpec):
    patience: Count = Field(5, description="Stop after this many epochs in a row with no improvement.")
    min_delta: NonNegative = Field(0.0, description="An improvement is a change of more than this.")

    @model_validator(mode="before")
    @classmethod
    def _bare_patience(cls, value: Any) -> Any:
        return {} if value is True else {"patience": value} if isinstance(value, int | float | str) else value
