"""bf16 is for the networks. Coordinates and data keep their precision."""

import pytest
import torch
from torch import nn

from paceline.spec import TrainingSpec
from paceline.spec.data import AugmentSpec
from paceline_trainers.data.images.augment import Augment
from paceline_trainers.engine import Group, Losses, Part, Reporter, Splits, TensorSource, Trainer
from paceline_trainers.engine.train_state import TrainState
from paceline_trainers.families.routing.networks import _OverNodes


def augmented(images, bf16, **options):
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        return Augment(AugmentSpec(**options))(images)


def test_a_shift_under_autocast_moves_an_image_by_whole_pixels():
    board = ((torch.arange(224)[:, None] + torch.arange(224)) % 2).float().expand(4, 1, -1, -1)
    shifted = augmented(board, bf16=True, shift=3)
    assert (shifted - shifted.round()).abs().max() < 1e-3


@pytest.mark.parametrize("options", [{"crop": 0.5}, {"shift": 2, "flip": True}, {"color": 0.4, "erase": 0.9}])
def test_autocast_changes_no_bit_of_an_augmentation(options):
    images = torch.rand(4, 3, 50, 70)
    assert torch.equal(augmented(images, True, **options), augmented(images, False, **options))


def test_normalisation_over_nodes_takes_its_statistics_in_fp32():
    nodes = (30 + torch.randn(2, 20, 8)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        normalised = _OverNodes(8)(nodes)
    torch.testing.assert_close(normalised, nn.functional.instance_norm(nodes.float().mT).mT, rtol=0, atol=1e-4)


class Rotation(nn.Module):
    def forward(self, rows):
        return rows @ torch.tensor([[0.6, -0.8], [0.8, 0.6]])


class Joint(Trainer):
    def __init__(self):
        self.layer, self.seen = nn.Linear(2, 2), []
        self.parts = {"model": Part(self.layer)}

    def embed(self, chunk):
        self.seen.append(chunk.inputs)
        return {"code": self.layer(chunk.inputs)}

    def step(self, run):
        run.update_jointly(self.embed, lambda whole: Losses(model=whole.code.var()), run.draw())


def test_both_passes_of_a_joint_loss_load_the_same_rows_in_bf16():
    source = TensorSource({"inputs": torch.rand(4, 2)}, encoder=Rotation())
    spec = TrainingSpec(batch_size=4, chunk_size=2, precision="bf16")
    state = TrainState(Joint, spec, Splits(source), Group(), False, Reporter())
    state.step()
    torch.testing.assert_close(state.trainer.seen[2:], state.trainer.seen[:2], rtol=0, atol=0)
