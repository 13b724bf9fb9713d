"""How good embeddings are: for a linear classifier with few labels, and in how far they differ at all."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from paceline_trainers.data.targets import UNLABELLED
from paceline_trainers.engine import Batch, Rows, Run, Source

BLOCK = 4096


def labelled_rows(run: Run, source: Source, classes: int, most: int) -> Tensor:
    """The numbers of up to `most` random rows of each class."""
    found: list[list[int]] = [[] for _ in range(classes)]
    for block in torch.randperm(len(source)).split(BLOCK):
        targets = run.map(lambda chunk: {"targets": targets_of(chunk)}, Rows(source, block)).targets
        for row, label in zip(block.tolist(), targets.tolist(), strict=True):
            if label != UNLABELLED and len(found[label]) < most:
                found[label].append(row)
        if all(len(rows) == most for rows in found):
            break
    return torch.tensor([row for rows in found for row in rows], dtype=torch.long)


def targets_of(chunk: Batch) -> Tensor:
    return chunk.get("targets", torch.full([chunk.rows], UNLABELLED, device=chunk.inputs.device))


def probe_accuracy(taught: Batch, asked: Batch) -> float:
    """Logistic regression, on embeddings that are scaled as a whole so that their size does not matter."""
    from sklearn.linear_model import LogisticRegression  # it takes a second, which no other job should pay

    known, new = taught.embeddings.double().cpu(), asked.embeddings.double().cpu()
    if not (known.isfinite().all() and new.isfinite().all()):
        return math.nan
    centre = known.mean(0)
    scale = (known - centre).square().mean().sqrt().clamp(min=1e-12)
    classifier = LogisticRegression(max_iter=1000).fit(((known - centre) / scale).numpy(), taught.targets.cpu().numpy())
    return float(classifier.score(((new - centre) / scale).numpy(), asked.targets.cpu().numpy()))


def spread(embeddings: Tensor) -> float:
    """The root mean square distance of their directions from the mean one: 0 if all are alike, and at most 1."""
    return float(functional.normalize(embeddings.double()).var(0, correction=0).sum().sqrt())
