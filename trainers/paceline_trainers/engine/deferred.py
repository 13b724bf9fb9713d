"""Tensors that are read only when they are needed, and then only the rows that are.

transformers and peft take them for CPU tensors, so a model is renamed, tied, cast and given adapters by the code that
does so for real weights, and with the same random numbers. On the meta device, new layers and buffers would be empty.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from paceline_trainers.engine.distributed.slices import local, own_part

Span = slice | EllipsisType
"""Some consecutive rows, or the whole tensor."""
DEFERRING = ContextVar("deferring", default=False)
aten = torch.ops.aten
_CPU = torch.device("cpu")


@dataclass
class _Recipe:
    """A tensor shares it with its aliases, so that a change in place reaches them all."""

    read: Callable[[Span], Tensor]
    role: Literal["weight", "view", "result"] = "weight"
    """A change to a view of a weight would not reach the weight."""


class Deferred(Tensor):
    """An operation on it gives another, which remembers how to compute itself."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    recipe: _Recipe

    def __new__(cls, like: Tensor, read: Callable[[Span], Tensor]) -> "Deferred":
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=_CPU)
        self.recipe = _Recipe(read)
        return self

    @classmethod
    def of(cls, tensor: Tensor) -> "Deferred":
        """With the values that `tensor` has. Changing it leaves `tensor` as it is."""
        if isinstance(tensor, Deferred):
            return cls(tensor, tensor.recipe.read)
        plain = tensor.detach()
        return cls(plain, lambda rows: plain[rows].cpu())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, value := Deferred.of(value))  # type: ignore[attr-defined]
        self.recipe = value.recipe

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs, schema = args[0], kwargs or {}, func._schema
        if func in (aten.detach.default, aten.alias.default):
            alias = cls.of(first)
            alias.recipe = first.recipe
            alias.recipe.role = "view" if first.recipe.role == "view" else "weight"  # as it may become a parameter
            return alias
        changes = schema.is_mutable and isinstance(first, Deferred)
        if torch.Tag.nondeterministic_seeded in func.tags or (changes and first.recipe.role == "view"):
            raise NotImplementedError(f"{func} needs a weight that has not been read yet")
        args, kwargs = tree_map_only(Deferred, cls.of, (args, kwargs))  # as they are now
        if changes:
            first.recipe.read = _changed(func, args, kwargs)
            return first
        gives_tensors = all("Tensor" in str(each.type) for each in schema.returns)
        if schema.is_mutable or not gives_tensors or torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return _call(func, args, kwargs)
        results = _results(func, args, kwargs)
        for each in tree_leaves(results):
            each.recipe.role = "view" if func.is_view and first.recipe.role != "result" else "result"
        return results


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Deferred, lambda each: each.recipe.read(...), (args, kwargs))
    return func(*args, **kwargs)


def _changed(func: Any, args: Any, kwargs: Any) -> Callable[[Span], Tensor]:
    target, *others = args
    if func is aten.copy_.default and others[0].shape == target.shape:
        source = Deferred.of(others[0] if isinstance(others[0], Deferred) else others[0].clone())
        return lambda rows: source.recipe.read(rows).to(target.dtype)
    return lambda rows: _call(func, [read_rows(target), *others], kwargs)[rows]


def _results(func: Any, args: Any, kwargs: Any) -> Any:
    def on_meta(each: Tensor) -> Tensor:
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")

    meta_args, meta_kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    likes = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    if func in (aten._to_copy.default, aten.clone.default):
        return Deferred(likes, lambda rows: func(args[0].recipe.read(rows), **kwargs))
    if func is aten.slice.Tensor and (*args[1:], 0)[0] == 0 and (*args[4:], 1)[0] == 1:
        kept = range(len(args[0]))[slice(*(*args[2:], None, None)[:2])]
        return Deferred(likes, lambda rows: args[0].recipe.read(_as_slice(kept if rows is ... else kept[rows])))
    is_one, unread = isinstance(likes, Tensor), dict[int, Tensor]()

    def result(place: int, like: Tensor) -> Deferred:
        def read(rows: Span) -> Tensor:
            if place not in unread:  # a stack of experts is computed once, and not once for each expert
                found = _call(func, args, kwargs)
                unread.update(enumerate([found] if is_one else found))
            return unread.pop(place)[rows]

        return Deferred(like, read)

    return result(0, likes) if is_one else type(likes)(result(*each) for each in enumerate(likes))


def _as_slice(rows: range) -> slice:
    return slice(rows.start, max(rows.start, rows.stop))


def read_rows(tensor: Tensor, rows: Span = ...) -> Tensor:
    """A new tensor on the CPU. No other rows of a file are read for it, unless they go into these."""
    with torch.no_grad():
        return Deferred.of(tensor).recipe.read(rows).clone(memory_format=torch.contiguous_format)


def _become(tensor: Tensor, new: Tensor) -> None:
    """In place, so that tied weights stay tied."""
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(new, tensor.requires_grad) if is_parameter else new)


def defer(tensors: Iterable[Tensor]) -> None:
    """So that what is computed from them is deferred too."""
    for each in tensors:
        if not isinstance(each, Deferred):
            _become(each, Deferred.of(each.data))


def materialize(tensors: Iterable[Tensor], device: torch.device | None = None) -> None:
    """Read those that are deferred, one by one."""
    for each in tensors:
        if isinstance(each, Deferred):
            _become(each, read_rows(each).to(device))


@contextmanager
def deferring(is_on: bool = True) -> Iterator[None]:
    """A pretrained model that is built within this has deferred weights."""
    before = DEFERRING.set(is_on)
    try:
        yield
    finally:
        DEFERRING.reset(before)


@contextmanager
def filled_after(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Shard the module within this, while its deferred weights are on the meta device. Then it is on `device`."""
    sources = {name: Deferred.of(each) for name, each in module.named_parameters() if isinstance(each, Deferred)}
    for name, source in sources.items():
        _become(module.get_parameter(name), torch.empty(source.shape, dtype=source.dtype, device="meta"))
    yield
    module._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device))
    for name, source in sources.items():
        local(weight := module.get_parameter(name)).copy_(own_part(source, weight))
