"""The network for tables: an embedding for each column, and an ensemble of MLPs that share most of their weights.

Numbers are embedded piecewise-linearly (Gorishniy et al. 2022), beside their softly clipped values (RealMLP,
Holzmüller et al. 2024). The ensemble is TabM-mini (Gorishniy et al. 2025): each member scales the embeddings in its own
way and has its own head.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.spec.training.networks import TabularSpec
from paceline_trainers.data.tables.tabular import Choice, Quantiles, TabularEncoding
from paceline_trainers.data.text.ngrams import HASHES

CLIP = 3.0
"""A scaled number tends to this, however large it is."""
RARE = 4
"""A category with so many training rows has half the say of a common one."""
TEXT_WIDTH = 32


def tabular(spec: TabularSpec, encoding: TabularEncoding, outputs: int) -> nn.Sequential:
    """Gives (members, rows, outputs). `spec` has nothing left open."""
    assert spec.hidden and spec.members and spec.embedding and spec.dropout is not None  # noqa: PT018
    body = nn.Sequential(embed := _Columns(encoding, spec.embedding), _MemberScales(spec.members, embed.widths))
    width = sum(embed.widths)
    for wider in spec.hidden:
        body.extend(
            [
                nn.Linear(width, wider),
                nn.SiLU() if spec.activation == "silu" else nn.ReLU(),  # in place on a view, it costs copies
                _SharedDropout(spec.dropout),
            ]
        )
        width = wider
    return nn.Sequential(OrderedDict(body=body, head=_Heads(spec.members, width, outputs)))


def _fixed(values: Tensor) -> Tensor:
    """The checkpoint's description of the data has these."""
    return nn.Buffer(values, persistent=False)


class _Numbers(nn.Module):
    def __init__(self, scales: Sequence[Quantiles], width: int) -> None:
        super().__init__()
        bins = max(1, *(len(each.knots) - 1 for each in scales))
        slopes, starts = torch.zeros(2, len(scales), 1, bins)
        for at, each in enumerate(scales):
            knots = torch.tensor(each.knots)
            slopes[at, 0, : len(knots) - 1], starts[at, 0, : len(knots) - 1] = 1 / knots.diff(), knots[:-1]
        self.slopes, self.starts = _fixed(slopes), _fixed(starts)
        self.at_centre = _fixed((-starts * slopes).clamp(0, 1))
        # The bins begin with no effect, so that the network starts out smooth.
        self.by_bin = nn.Parameter(torch.zeros(len(scales), bins, width))
        self.linear = nn.Parameter(torch.randn(len(scales), 1, width) / math.sqrt(width))

    def forward(self, scaled: Tensor) -> Tensor:
        numbers = scaled.T.unsqueeze(2)  # (columns, rows, 1)
        clipped = numbers * (1 + (numbers / CLIP).square()).rsqrt()
        filled = (numbers - self.starts).mul_(self.slopes).clamp_(0, 1).sub_(self.at_centre)  # (columns, rows, bins)
        return torch.baddbmm(clipped * self.linear, filled, self.by_bin).transpose(0, 1).flatten(1).float()


class _Categories(nn.Module):
    """The rarer a category was in training, the nearer its embedding is to that of an unknown one, which is zero."""

    def __init__(self, choices: Sequence[Choice], width: int) -> None:
        super().__init__()
        counts = torch.tensor([count for each in choices for count in (0, *each.counts)])
        self.firsts = _fixed(torch.tensor([0, *(len(each.counts) + 1 for each in choices[:-1])]).cumsum(0))
        self.trust = _fixed((counts / (counts + RARE)).unsqueeze(1))
        self.by_category = nn.Parameter(0.1 * torch.randn(len(counts), width))

    def forward(self, codes: Tensor) -> Tensor:
        return functional.embedding(codes.long() + self.firsts, self.by_category * self.trust).flatten(1)


class _Text(nn.Module):
    """The sum of the embeddings of a text's n-grams. Those that training never saw stay zero."""

    def __init__(self) -> None:
        super().__init__()
        self.by_ngram = nn.Parameter(torch.zeros(HASHES + 1, TEXT_WIDTH))

    def forward(self, codes: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # ONNX has no bags. Row 0, for padding, is zero
            total = functional.embedding(codes.long(), self.by_ngram).sum(1)
        else:
            total = functional.embedding_bag(codes.long(), self.by_ngram, mode="sum", padding_idx=0)
        return total * (codes > 0).float().sum(1, keepdim=True).clamp(min=1).rsqrt()


class _Columns(nn.Module):
    def __init__(self, encoding: TabularEncoding, width: int) -> None:
        super().__init__()
        scales, choices = encoding.scales, encoding.choices
        embedders = {
            "numbers": _Numbers(scales, width) if scales else None,
            "plain": nn.Identity(),
            "categories": _Categories(choices, width) if choices else None,
            **{f"text_{at}": _Text() for at in range(len(encoding.bags))},
        }
        self.embedders = nn.ModuleDict(
            {name: each for (name, each), size in zip(embedders.items(), encoding.widths, strict=True) if each and size}
        )
        self.sizes = list(filter(None, encoding.widths))
        self.widths = [width] * len(scales) + [1] * encoding.plain + [width] * len(choices)
        self.widths += [1] * TEXT_WIDTH * len(encoding.bags)
        """Of each group of outputs that stands for one thing."""

    def forward(self, inputs: Tensor) -> Tensor:
        pieces = zip(self.embedders.values(), inputs.split(self.sizes, 1), strict=True)
        return torch.cat([embed(piece) for embed, piece in pieces], 1)


class _MemberScales(nn.Module):
    """Each member begins by seeing each column with a random sign and strength."""

    def __init__(self, members: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.scales = nn.Parameter(torch.randn(members, 1, len(widths)).repeat_interleave(torch.tensor(widths), 2))

    def forward(self, embedded: Tensor) -> Tensor:
        return embedded * self.scales  # (members, rows, width)


class _SharedDropout(nn.Module):
    """One mask serves all the members, as drawing one for each would take a CPU a third of the step."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    def forward(self, hidden: Tensor) -> Tensor:
        if not (self.training and self.probability):
            return hidden
        return hidden * functional.dropout(torch.ones_like(hidden[0]), self.probability)


class _Heads(nn.Module):
    def __init__(self, members: int, width: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, members, width).uniform_(-1, 1) / math.sqrt(width))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, hidden, self.weight.permute(1, 2, 0))
