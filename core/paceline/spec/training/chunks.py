"""The batch and the chunks of a job that fine-tunes a pretrained model, where its spec leaves them out."""

import math

MANY_ROWS = 2000
FEWEST_TOKENS = 128
"""On a CPU, a smaller chunk spends more on reading the weights than it saves on padding."""
MOST_TOKENS = {"cpu": 2048, "cuda": 8192}
MOST_IMAGES = {"cpu": 16, "cuda": 64}
USUAL_MAX_TOKENS = {"language_model": 2048, "supervised": 512}
PIECE_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}
"""The loss takes enough tokens at a time that reading the output layer's weights again costs little."""


def usual_batch(kind: str, rows: int) -> int:
    return (8 if kind == "language_model" else 16) * (1 if rows < MANY_ROWS else 2)


def chunk_of_images(batch_size: int, devices: int, accelerator: str) -> int:
    return min(math.ceil(batch_size / devices), MOST_IMAGES[accelerator])


def chunk_of_texts(batch_size: int, devices: int, accelerator: str, mean_tokens: float, most_tokens: int) -> int:
    share = math.ceil(batch_size / devices)
    if accelerator == "cpu":  # a GPU does padding in parallel, and prefers one large chunk
        share = min(share, max(math.ceil(batch_size / 4), math.ceil(FEWEST_TOKENS / mean_tokens)))
    chunks = math.ceil(batch_size / max(1, min(share, MOST_TOKENS[accelerator] // most_tokens)))
    return math.ceil(batch_size / (math.ceil(chunks / devices) * devices))
