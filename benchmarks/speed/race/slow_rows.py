"""A Dataset that waits 2 ms for each image, as if for a network's disk, and flips it at random."""

import time

import numpy as np
import torch


class SlowRows:
    def __init__(self, folder, split=None):
        with np.load(next(folder.glob(f"{split or '*'}.npz"))) as arrays:
            self.images, self.targets = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]).long()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        time.sleep(0.002)
        image = self.images[row][None] / 128 - 1
        return image.flip(2) if torch.rand(()) < 0.5 else image, self.targets[row]
