"""The built-in datasets are scikit-learn's, and a worker's start does not wait for that package."""

import subprocess
import sys

import numpy as np
import pytest
import sklearn.datasets

from paceline.formats.roles import BUILTINS
from paceline_trainers.data.arrays import _builtin


@pytest.mark.parametrize("name", BUILTINS)
def test_a_built_in_dataset_has_the_bits_of_scikit_learns(name):
    theirs = getattr(sklearn.datasets, name.replace("builtin:", "load_"))()
    x = theirs.images.astype(np.uint8) if "images" in theirs else theirs.data
    np.testing.assert_array_equal(_builtin(name)["x"], x, strict=True)
    np.testing.assert_array_equal(_builtin(name)["y"], theirs.target, strict=True)


def test_the_trainers_load_without_the_packages_that_are_slowest_to_import():
    code = "import sys, paceline_worker.workloads.training; print(*{'sklearn', 'scipy.stats'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"\n"
