"""What a rank is told when a collective fails."""

from unittest import mock

import pytest
import torch

from paceline_trainers.engine import Group
from paceline_trainers.engine.errors import PeerLostError

NCCL = "NCCL error in: NCCLUtils.hpp:275, {}, NCCL version 2.27.5\n{}\nLast error:\n{}"
UNHANDLED = "unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed."

OWN_FAULTS = [
    torch.OutOfMemoryError("no room"),
    torch.AcceleratorError("device fault"),
    RuntimeError("CUDA error: uncorrectable ECC error encountered"),
    RuntimeError(NCCL.format(*UNHANDLED, "Cuda failure 2 'out of memory'")),
    RuntimeError(NCCL.format(*UNHANDLED, "")),
    RuntimeError(NCCL.format("invalid usage", "ncclInvalidUsage", "Duplicate GPU detected")),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
]


def sum_failing_with(error, is_async):
    group, work = Group(size=2), mock.Mock(**{"wait.side_effect": error})
    with mock.patch("torch.distributed.all_reduce", side_effect=[work if is_async else error]):
        (group.begin_sum if is_async else group.sum)(torch.zeros(1))
        group.finish_sums()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error", OWN_FAULTS)
def test_a_ranks_own_fault_in_a_collective_is_not_taken_for_a_lost_peer(error, is_async):
    with pytest.raises(RuntimeError) as raised:
        sum_failing_with(error, is_async)
    assert raised.value is error


def test_a_lost_peer_keeps_the_cause_that_nccl_gives_last():
    said = NCCL.format("remote process exited", "ncclRemoteError", "Connection closed by remote peer")
    error = RuntimeError(f"{said}\nException raised from check at NCCLUtils.cpp:9:\nframe #0: CPUAllocator")
    with pytest.raises(PeerLostError, match=r"ncclRemoteError Last error: Connection closed by remote peer$") as raised:
        sum_failing_with(error, is_async=True)
    assert raised.value.__cause__ is error


def test_an_error_with_no_message_is_a_lost_peer():
    with pytest.raises(PeerLostError):
        sum_failing_with(RuntimeError(), is_async=False)
