"""Version 2 of cgroups, in a folder that stands for the kernel's. The files are those of the kernel's manual."""

import os

import pytest

from paceline_worker.limits import cgroups
from paceline_worker.limits.cgroups import Cgroups


@pytest.fixture
def own(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/system.slice/paceline.service\n")
    (folder := tmp_path / "sys/fs/cgroup/system.slice/paceline.service").mkdir(parents=True)
    (folder / "cgroup.controllers").write_text("cpu memory pids\n")
    (folder / "cgroup.procs").write_text(f"{os.getpid()}\n")
    return folder


def test_a_worker_moves_below_its_own_cgroup_and_gives_each_job_one_beside_it(own, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_remove", lambda _: None)  # it would kill what the folder lists
    (stale := own / "paceline-job-of-a-killed-worker").mkdir()
    prepared = Cgroups.find(tmp_path).prepared()
    assert (own / "cgroup.subtree_control").read_text() == "+memory +pids +cpu"
    assert ((own / "paceline-worker/cgroup.procs").exists(), stale.exists()) == (True, False)
    with prepared.holding({"memory": 10**9, "processes": 500, "cpus": 2.5}) as job:
        (folder,) = set(job.folders.values())
        expected = {"memory.max": "1000000000", "pids.max": "500", "cpu.max": "250000 100000", "cpu.weight": "250"}
        assert (folder.parent, {path.name: path.read_text() for path in folder.iterdir()}) == (own, expected)
        (folder / "cgroup.controllers").touch()
        for own_limit, is_its_fault in ((0, False), (1, True)):
            (folder / "memory.events").write_text(f"low 0\nhigh 0\nmax 7\noom {own_limit}\noom_kill 1\n")
            assert job.has_run_out_of_memory() == is_its_fault


def test_a_cgroup_that_has_another_programs_process_is_left_alone(own, tmp_path):
    (own / "cgroup.procs").write_text(f"{os.getpid()}\n{os.getppid()}\n")
    assert Cgroups.find(tmp_path).parents == {}


def test_only_the_controllers_that_were_delegated_are_used(own, tmp_path):
    (own / "cgroup.controllers").write_text("memory pids\n")
    assert Cgroups.find(tmp_path).parents == {"memory": own, "processes": own}
