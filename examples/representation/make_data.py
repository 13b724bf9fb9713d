"""Writes instruments.csv: made-up samples of ten materials, each measured by two unlike and noisy instruments."""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MATERIALS = 10


def measurements(rows: int, seed: int = 0) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.int64]]:
    """Each instrument also picks up five disturbances of its own, which are as strong as the material's signal."""
    random = np.random.default_rng(seed)
    materials = random.integers(MATERIALS, size=rows)

    def instrument(width: int) -> NDArray[np.float64]:
        signal = random.normal(size=(MATERIALS, width))[materials]
        disturbance = random.normal(size=(rows, 5)) @ random.normal(size=(5, width)) / np.sqrt(5)
        return np.asarray(signal + disturbance + random.normal(size=(rows, width)))

    return 500 + 40 * instrument(24), np.tanh(instrument(40) / 2), materials


if __name__ == "__main__":
    optical, acoustic, materials = measurements(2000)
    with Path(__file__).with_name("instruments.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow([*(f"optical_{at}" for at in range(24)), *(f"acoustic_{at}" for at in range(40)), "label"])
        for row, values in enumerate(np.c_[optical, acoustic].round(3)):
            table.writerow([*values, f"material {materials[row]}" if row % 4 == 0 else ""])
