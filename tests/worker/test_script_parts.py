"""The parts of a script's agent that need no service."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline_worker.attempt.environment import visible_devices
from paceline_worker.disk import open_within
from paceline_worker.lines import LineSplitter
from paceline_worker.runtime import sandbox
from paceline_worker.workloads.scripts import reports
from paceline_worker.workloads.scripts.endings import ending_of
from tests.harness.compose import ROOT

REDRAWS = st.lists(st.text("abé█", min_size=1, max_size=4), min_size=1, max_size=3)


@given(st.lists(st.tuples(REDRAWS, st.sampled_from(["\n", "\r\n"])), max_size=5), st.integers(1, 9))
def test_however_the_output_is_cut_each_line_is_its_last_redraw(lines, size):
    data, splitter = "".join("\r".join(redraws) + end for redraws, end in lines).encode(), LineSplitter()
    found = [line for at in range(0, len(data), size) for line in splitter.feed(data[at : at + size])]
    assert found + splitter.feed(b"") == [redraws[-1] for redraws, _ in lines]


def test_a_nested_bar_and_one_that_never_ends_are_not_logged_at_every_redraw(monkeypatch):
    splitter = LineSplitter()
    assert splitter.feed(b"\router" + b"".join(b"\n\rinner %d\x1b[A" % n for n in range(9))) == ["outer"]
    assert splitter.unfinished() == []
    monkeypatch.setattr("paceline_worker.lines.REDRAW_SECONDS", 0)
    assert (splitter.unfinished(), splitter.unfinished()) == (["inner 8"], [])


def test_a_flood_of_reports_is_thinned_and_its_last_values_are_kept():
    sent, warnings = [], {}
    flooded = reports.Reports(SimpleNamespace(send=sent.append), 0, warnings.setdefault)
    for step in range(1, 30_001):
        flooded.add(reports.Report(rank=0, step=step, values={"loss": step} | ({"rare": 1} if step == 20_000 else {})))
    flooded.flush(at_any_rate=True)
    points = [each for each in sent if each.type == "metrics"]
    assert [each.step for each in points[:10_000]] == list(range(1, 10_001))
    assert (len(points) < 12_000, points[-1].step, points[-1].values["loss"]) == (True, 30_000, 30_000)
    assert sum("rare" in each.values for each in points) == 1
    assert "20 reports a second" in warnings["rate"]


def test_an_expression_may_give_the_step_and_the_epoch():
    matcher = reports.LineMatcher({"loss": r"(?P<epoch>\d+)/(?P<step>\d+) loss=(\S+)"}, 0, print)
    (report,) = matcher.reports(["other", "2/300 loss=1e-3,"])
    assert (report.epoch, report.step, report.values) == (2, 300, {"loss": 0.001})


@pytest.mark.parametrize(("action", "outcome"), [("1 / 0", "failed"), ("import os; os.kill(os.getpid(), 9)", "killed")])
def test_the_cause_is_found_behind_torchruns_own_traceback(tmp_path, action, outcome):
    (tmp_path / "a.py").write_text(action)
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "a.py"]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    ended = ending_of(done.returncode, done.stdout.splitlines(), 0, 1)
    assert ended.outcome == outcome
    assert outcome == "killed" or ended.message.endswith("ZeroDivisionError: division by zero")


def test_a_job_sees_only_its_own_gpus(tmp_path, monkeypatch):
    assert visible_devices([0, 2], {}) == "0,2"
    assert visible_devices([0, 2], {"CUDA_VISIBLE_DEVICES": "4, GPU-b, 1"}) == "4,1"
    for bus, uuid, minor in (("0000:01", "aaaa", 3), ("0000:02", "bbbb", 0)):
        (tmp_path / bus).mkdir()
        (tmp_path / bus / "information").write_text(f"GPU UUID: \t GPU-{uuid}\nDevice Minor: \t {minor}\n")
    monkeypatch.setattr(sandbox, "GPU_FACTS", tmp_path)
    assert sandbox.gpu_node("aaaa") == "/dev/nvidia3"
    with pytest.raises(PacelineError, match="cannot find the device file"):
        sandbox.gpu_node("cccc")


def test_a_file_that_was_swapped_for_a_link_or_a_pipe_is_not_opened(tmp_path):
    (folder := tmp_path / "job").mkdir()
    for path in (tmp_path / "token", folder / "own"):
        path.write_text(path.name)
    (folder / "link").symlink_to(tmp_path / "token")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    with open_within(folder, "own") as file:
        assert file.read() == b"own"
    for name in ("link", "up/token", "pipe"):
        with pytest.raises(FileNotFoundError):
            open_within(folder, name)


def test_outside_a_job_and_with_only_the_standard_library_the_module_does_nothing():
    source = (
        "from paceline import job; job.report({'a': 1}, step=1); job.save(); print(job.should_stop(), job.output())"
    )
    assert subprocess.check_output([sys.executable, "-S", "-c", source], cwd=ROOT / "core", text=True) == "False None\n"
