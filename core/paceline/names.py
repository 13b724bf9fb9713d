"""Names that the command's help and options need. This imports nothing slow, unlike the spec and the client."""

from typing import Literal

SearchKind = Literal["greedy", "sample", "symmetries"]
Precision = Literal["auto", "fp32", "bf16"]


def is_sweep_id(text: str) -> bool:
    return text.startswith("sweep-")
