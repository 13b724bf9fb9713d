"""With `shard_weights`, a weight and each tensor of its state is a DTensor, of which a rank holds some rows."""

from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor

from paceline.formats.checkpoint import rows_of

if TYPE_CHECKING:  # importing it takes a second, which a job that is not sharded should not pay
    from torch.distributed.tensor import DTensor  # noqa: TID251


def is_sliced(value: object) -> TypeGuard["DTensor"]:
    return hasattr(value, "_local_tensor")


def own_rows(tensor: "DTensor") -> slice:
    return rows_of(tensor.device_mesh.get_local_rank(), tensor.device_mesh.size(), len(tensor))


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of any tensor, in the same memory."""
    return tensor._local_tensor.detach() if is_sliced(tensor) else tensor.detach()


def own_part(whole: Any, like: Tensor) -> Tensor:
    """What this rank holds of `whole`, if that is cut as `like` is. Only those rows are read from it."""
    part: Tensor = whole[own_rows(like)] if is_sliced(like) else whole
    return part


def cut_like(part: Tensor, like: Tensor) -> Tensor:
    """The reverse of `local`."""
    if not is_sliced(like):
        return part
    return type(like)(part, like._spec, requires_grad=False)
