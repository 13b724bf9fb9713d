"""Names that the command's help and options need. This imports nothing slow, unlike the spec and the client."""

from typing import Literal

SearchKind = Literal["greedy", "sample", "symmetries"]
Precision = Literal["auto", "fp32", "bf16"]
MODEL_PREFIX = "model:"
LATEST = "latest"


def is_model_reference(text: str) -> bool:
    return text.startswith(MODEL_PREFIX)


def split_model_reference(text: str) -> tuple[str, str]:
    """The name, and the alias or the number. With neither, it is the latest version."""
    name, at, which = text.removeprefix(MODEL_PREFIX).partition("@")
    return name.strip(), which.strip() if at else LATEST


def is_dataset_id(text: str) -> bool:
    return text.startswith("ds-")


def is_sweep_id(text: str) -> bool:
    return text.startswith("sweep-")
