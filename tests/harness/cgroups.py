"""The cgroups below which a test may make its own."""

import pytest

from paceline_worker.limits.cgroups import Cgroups


def own_cgroups():
    if len(set((found := Cgroups.find()).parents.values())) < 3:
        pytest.skip("this user cannot make cgroups of version 1")
    return found
