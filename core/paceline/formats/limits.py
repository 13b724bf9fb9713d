"""How large a dataset may be. An operator sets each as PACELINE_ and its name in capitals."""

from pydantic import BaseModel, ByteSize, Field

from paceline.sizes import Bytes

AUTO_STREAM_BYTES = 2 * 10**9
"""`stream: auto` streams a larger dataset."""
SCORED_STREAM_BYTES = 250 * 10**6
"""A job that streams does so with a larger validation or test set too."""
MAX_IMAGE_SAMPLE_BYTES = 400 * 10**6


def image_sample_bytes(dataset_bytes: int) -> int:
    """The disk for the sample of streamed images, with its copies and its pixels."""
    return min(dataset_bytes // 10, MAX_IMAGE_SAMPLE_BYTES)


class Limits(BaseModel):
    max_expanded_bytes: Bytes = ByteSize(500 << 30)
    """What a zip or a gzipped table holds, unpacked."""
    max_files: int = Field(2_000_000, ge=1)
    """Entries in a zip, or files in a registered dataset."""
    max_image_pixels: int = Field(200_000_000, ge=1)
    max_columns: int = Field(10_000, ge=1)
    max_categories: int = Field(2000, ge=1)
    """In one column."""
