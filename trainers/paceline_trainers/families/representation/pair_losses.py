"""Losses between two views' embeddings. Row n of one belongs with row n of the other, over the whole batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

MOST_SCORES = 1 << 21
"""Of the scores of all pairs, only so many exist at a time."""


def _summed(of_block: Callable[[Tensor, Tensor], Tensor], queries: Tensor, keys: Tensor) -> Tensor:
    """The sum over blocks of queries of `of_block(their scores with every key, which key is each one's own)`."""
    size, columns = max(1, MOST_SCORES // len(keys)), torch.arange(len(keys), device=keys.device)

    def block(start: int) -> Tensor:
        rows = queries[start : start + size]
        return of_block(rows @ keys.T, columns == start + columns[: len(rows), None])

    if size >= len(queries):
        return block(0)
    return torch.stack([checkpoint(block, at, use_reentrant=False) for at in range(0, len(queries), size)]).sum()


def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Each of the 2n views must pick its partner from all the others."""
    both = functional.normalize(torch.cat([first, second]))
    partners = (both[: len(first)] * both[len(first) :]).sum(1).mean() / temperature
    others = _summed(
        lambda scores, own: scores.masked_fill(own, -torch.inf).logsumexp(1).sum(), both / temperature, both
    )
    return others / len(both) - partners


def info_nce(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """Each query must pick its own key from among the queue's. Keys have a length of 1."""
    queries = functional.normalize(queries) / temperature
    own, size = (queries * keys).sum(1), max(1, MOST_SCORES // len(queue))

    def others(rows: Tensor) -> Tensor:
        return (rows @ queue.T).logsumexp(1)

    blocks = queries.split(size)
    rest = [checkpoint(others, each, use_reentrant=False) for each in blocks] if blocks[1:] else [others(queries)]
    return (torch.logaddexp(own, torch.cat(rest)) - own).mean()


def cosine_distance(predictions: Tensor, targets: Tensor) -> Tensor:
    """The squared distance between the directions, which is 2 - 2 cos. The targets get no gradient."""
    return (functional.normalize(predictions) - functional.normalize(targets.detach())).square().sum(1).mean()


def barlow(first: Tensor, second: Tensor, off_diagonal: float) -> Tensor:
    one, other = (functional.batch_norm(each, None, None, training=True) for each in (first, second))
    correlation = one.T @ other / len(one)
    return (1 - correlation.diagonal()).square().sum() + off_diagonal * _off_diagonal(correlation)


def variance_and_covariance(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """VICReg's terms (Bardes et al. 2022)."""
    centred = embeddings - embeddings.mean(0)
    covariance = centred.T @ centred / (len(centred) - 1)
    return (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean(), _off_diagonal(covariance) / len(covariance)


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """The bound on mutual information, for a critic whose score is a product. Every wrong pair stands for a shuffle."""
    wrong = _summed(lambda scores, own: functional.softplus(scores).masked_fill(own, 0).sum(), first, second)
    return -functional.softplus(-(first * second).sum(1)).mean() - wrong / (len(first) * (len(first) - 1))


def _off_diagonal(matrix: Tensor) -> Tensor:
    return matrix.square().sum() - matrix.diagonal().square().sum()
