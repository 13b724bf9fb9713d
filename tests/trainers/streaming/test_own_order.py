"""With `data.stream`, a user's Dataset is drawn a few blocks at a time."""

import pytest

from paceline_trainers.engine import TrainingError
from tests.trainers.jobs import train, written
from tests.trainers.ranks import assert_same_training, first_rank

SHARDED = """
import torch
class Sharded:
    lanes, targets = 4, [row // 200 for row in range(400)]
    def __init__(self, folder, log, blocks):
        self.log, self.blocks = log, blocks
    def __len__(self):
        return 400
    def __getitem__(self, row):
        with open(self.log, "a") as file:
            print(row, file=file)
        return torch.randn(3) + row // 200, row // 200
"""


def sharded(tmp_path, blocks=(25,) * 16, **data):
    dataset = {"factory": "sharded:Sharded", "args": {"log": str(tmp_path / "log"), "blocks": list(blocks)}}
    spec = {"data": {"dataset": dataset, "stream": True, **data}, "code": written({"sharded.py": SHARDED}, tmp_path)}
    return spec | {"batch_size": 20, "chunk_size": 8, "epochs": 1}


def test_each_row_comes_once_and_each_block_is_needed_for_one_window_only(tmp_path):
    first_rank(1, train, sharded(tmp_path, validation_fraction=0), tmp_path)
    _, *rows = map(int, (tmp_path / "log").read_text().split())  # the first is read for its shape
    assert sorted(rows) == list(range(400))
    for start in range(0, 400, 100):
        assert sorted(block // 4 for block in {row // 25 for row in rows[start : start + 100]}) == [0, 1, 2, 3]


def test_it_has_the_same_bits_with_workers_on_other_ranks_after_a_stop(tmp_path):
    whole = first_rank(1, train, sharded(tmp_path), tmp_path)
    _, *rows = map(int, (tmp_path / "log").read_text().split())
    assert sorted(rows) == list(range(400))  # those that are not trained on are scored
    assert 1 < len({row // 25 for row in rows[-5:]}) <= 4
    stopped = first_rank(2, train, spec := sharded(tmp_path, workers=1), tmp_path, None, 7)
    assert_same_training(first_rank(1, train, spec, tmp_path, stopped.latest), whole)


def test_blocks_that_do_not_add_up_are_refused(tmp_path):
    with pytest.raises(TrainingError, match="`blocks` must be numbers of rows that add up to 400"):
        train(None, sharded(tmp_path, blocks=[100, 200]), tmp_path)
