"""Runs a language model on documents that stand end to end, each as if it were alone.

transformers takes a mask function and an attention function by name. Ours work a document at a time, so no mask of the
whole row is made, and no pair of tokens from two documents is ever scored.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from paceline_trainers.engine.batches import send

_SUFFIX = "_by_document"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def keeps_documents_apart(model: Any) -> bool:
    """Whether tokens meet only in attention that we can replace. `model` needs no weights."""
    decoder = model.get_decoder()
    return bool(
        model.is_backend_compatible()
        and getattr(decoder, "_supports_flash_attn", False)  # which has no room for a mask of the model's own
        and "position_ids" in inspect.signature(model.forward).parameters
        and type(model.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING  # RoBERTa's positions begin at 2
        and set(getattr(model.config.get_text_config(), "layer_types", None) or ()) <= _PLAIN_LAYERS
        and not any(isinstance(each, nn.Conv1d) for each in decoder.modules())
    )


class _Layout:
    """Where the documents of one forward pass lie."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.runs = [(length, len(list(alike))) for length, alike in itertools.groupby(lengths)]
        """Neighbours of one length go through attention as one batch."""
        self.longest = max(lengths)
        edges = np.cumsum([0, *lengths])
        self.edges = send(torch.from_numpy(edges).int(), device)
        self.positions = send(torch.from_numpy(np.arange(edges[-1]) - np.repeat(edges[:-1], lengths)), device)


class _Masks:
    """What the layers get as their mask."""

    def __init__(self, layout: _Layout, usual: Callable[..., Tensor | None], options: dict[str, Any]) -> None:
        self.layout, self._make = layout, partial(usual, **options | {"attention_mask": None})
        self.window: int = options.get("local_size") or layout.longest
        self.is_plain: bool = options.get("allow_is_causal_skip", False)
        """Whether a token sees just those before it, within the window."""

    @cached_property
    def of_runs(self) -> list[Tensor | None]:
        """Those that the documents would have alone."""
        return [self._make(q_length=length, kv_length=length) for length, _ in self.layout.runs]


_layout = ContextVar[_Layout | None]("layout", default=None)


@contextmanager
def end_to_end(model: Any, ids: Tensor, lengths: Sequence[int]) -> Iterator[dict[str, Tensor]]:
    """Gives the arguments for a forward pass on `ids`, which are the tokens of documents of these lengths."""
    if not model.config._attn_implementation.endswith(_SUFFIX):  # for good, as a backward pass may run layers again
        for config in (each.config for each in model.modules() if isinstance(each, transformers.PreTrainedModel)):
            if not config._attn_implementation.endswith(_SUFFIX):
                config._attn_implementation_internal += _SUFFIX
    token = _layout.set(layout := _Layout(lengths, ids.device))
    try:
        # With no mask, transformers would look for the documents itself, and the host would wait for the GPU.
        mask = torch.ones_like(ids, dtype=torch.bool)
        yield {"input_ids": ids[None], "position_ids": layout.positions[None], "attention_mask": mask[None]}
    finally:
        _layout.reset(token)


def _mask(usual: Callable[..., Tensor | None], **options: Any) -> Tensor | _Masks | None:
    return _Masks(layout, usual, options) if (layout := _layout.get()) else usual(**options)


def _eager(module: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Each model has its own, which may cap the scores or have sinks."""
    return sys.modules[module.forward.__module__].eager_attention_forward(module, *arguments, **options)


def _attend(
    usual: Callable[..., Any],
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, width)
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | _Masks | None,
    **options: Any,
) -> Any:
    if not isinstance(masks := attention_mask, _Masks):
        return usual(module, query, key, value, attention_mask, **options)
    if usual is sdpa_attention_forward and (whole := _flash(query, key, value, masks, **options)) is not None:
        return whole, None
    layout = masks.layout
    sizes, outputs = [length * count for length, count in layout.runs], []
    pieces = (each[0].split(sizes, 1) for each in (query, key, value))
    for (length, _), mask, *three in zip(layout.runs, masks.of_runs, *pieces, strict=True):
        batch = (each.unflatten(1, (-1, length)).transpose(0, 1) for each in three)
        outputs.append(usual(module, *batch, mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs)[None], None  # (1, tokens, heads, width)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: _Masks,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> Tensor | None:
    """All documents in one kernel, if that takes them. torch's `varlen_attn` wraps the same one, but has no dropout."""
    if not (query.is_cuda and torch.is_autocast_enabled("cuda") and masks.is_plain):
        return None
    query, key, value = (each.to(torch.get_autocast_dtype("cuda")) for each in (query, key, value))
    wanted = torch.backends.cuda.SDPAParams(query, key, value, None, dropout, True, True)
    if query.shape[-1] % 8 or not torch.backends.cuda.can_use_flash_attention(wanted):
        return None
    layout, three = masks.layout, (each[0].transpose(0, 1) for each in (query, key, value))
    where, slides = (layout.edges, layout.edges, layout.longest, layout.longest), masks.window < layout.longest
    window = {"window_size_left": masks.window - 1, "window_size_right": 0} if slides else {}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *three, *where, dropout, is_causal=not slides, return_debug_mask=False, scale=scaling, **window
    )[0]
    return output[None]


for _name, _attention, _usual_mask in (("sdpa", sdpa_attention_forward, sdpa_mask), ("eager", _eager, eager_mask)):
    transformers.AttentionInterface.register(_name + _SUFFIX, partial(_attend, _attention))
    transformers.AttentionMaskInterface.register(_name + _SUFFIX, partial(_mask, _usual_mask))
