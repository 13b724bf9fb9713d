"""Event files as TensorBoard's and tensorboardX's own writers make them, and the curves that come of them."""

import math
import os
import shutil
import struct
import time
from collections import defaultdict
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import tensorboardX
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils import tensorboard as of_torch
from torch.utils.data import DataLoader

from paceline_worker.lines import Masker
from paceline_worker.workloads.scripts.reports import Report, Reports
from paceline_worker.workloads.scripts.tensorboard import following
from paceline_worker.workloads.scripts.tensorboard.following import EventFollower

each_writer = pytest.mark.parametrize(
    "writer", [of_torch.SummaryWriter, tensorboardX.SummaryWriter], ids=["torch", "X"]
)


class Attempt:
    """An agent's follower, and the coordinator's reports. `curves` is what the store would then hold."""

    def __init__(self, folder, earlier=None, printed=()):
        self.curves, self.warnings = earlier.curves if earlier else defaultdict(dict), {}
        state, warn = earlier.follower.names.state if earlier else {}, self.warnings.setdefault
        self.follower = EventFollower([folder], [str(folder / "input")], state, Masker(["sesame"]), warn)
        self.reports = Reports(SimpleNamespace(send=self._store), 0, warn, printed)

    def _store(self, point):
        for name, value in point.values.items():
            self.curves[name][point.step] = value

    def read(self, is_last=True):
        for report in self.follower.catch_up(is_last):
            self.reports.add_logged(report, self.follower.names.leader)
        return self.curves


def append(path, *events):
    """A new file begins with its version, as every writer's does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    first = [] if path.exists() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
    with path.open("ab") as file:
        for event in (*first, *events):
            RecordWriter(file).write(event if isinstance(event, bytes) else event.SerializeToString())
    return path


def log(folder, name="1", **curves):
    points = ((tag, *point) for tag, curve in curves.items() for point in curve.items())
    return append(folder / f"events.out.tfevents.{name}", *(scalar(*point) for point in points))


def scalar(tag, step, value=None, **fields):
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value, **fields)])
    return Event(wall_time=time.time(), step=step, summary=summary)


@each_writer
def test_scalars_come_under_their_tags_and_steps_and_nothing_else_does(tmp_path, writer):
    attempt = Attempt(tmp_path)
    with writer(str(tmp_path / "runs/Jan01_10-00-00_host")) as run:
        for step in range(3):
            run.add_scalar("Loss/train", 0.1 * (step + 1), 100 * step)
            run.add_scalars("top/1", {"train": step, "val": -step}, step)
        run.add_scalar("diverged", math.nan, 7)
        run.add_text("note", "hello", 1)
        run.add_histogram("weights", np.arange(9), 1)
        run.add_image("noise", np.random.default_rng(0).random((3, 200, 200)), 1)
        run.add_hparams({"lr": 0.1}, {"hparam/accuracy": 0.75})
        run.add_scalar("after", 1, 2)
    assert attempt.read() == {
        "Loss/train": {0: 0.1, 100: 0.2, 200: 0.3},
        "train/top/1": {0: 0, 1: 1, 2: 2},
        "val/top/1": {0: 0, 1: -1, 2: -2},
        "diverged": {7: None},
        "hparam/accuracy": {0: 0.75},
        "after": {2: 1},
    }
    assert (attempt.reports.progress.step, attempt.warnings) == (200, {})


def test_keras_has_tensors_for_scalars_and_a_folder_for_each_split(tmp_path):
    attempt, kinds = Attempt(tmp_path), ["float32", "float64", "float16", "int32", "int64"]

    def tensor(tag, step, value, plugin="scalars", **fields):
        return scalar(
            tag, step, tensor=fields or make_tensor_proto(value), metadata={"plugin_data": {"plugin_name": plugin}}
        )

    packed = tensor("epoch_loss", 5, None, dtype="DT_FLOAT", tensor_content=struct.pack("<f", 0.3))
    others = (
        tensor("histogram", 0, np.ones((1, 1), "f"), "histograms"),
        tensor("row", 0, np.ones(2, "f")),
        tensor("text", 0, "a"),
    )
    append(tmp_path / "logs/fit/validation/events.out.tfevents.1.v2", tensor("epoch_loss", 0, np.float32(0.9)))
    points = (tensor("epoch_loss", step, np.array(step + 2, kind)) for step, kind in enumerate(kinds))
    append(tmp_path / "logs/fit/train/events.out.tfevents.2.v2", *points, packed, *others)
    assert attempt.read() == {"epoch_loss": {0: 2, 1: 3, 2: 4, 3: 5, 4: 6, 5: 0.3}, "val/epoch_loss": {0: 0.9}}


def test_a_line_of_a_chart_is_known_before_its_run_has_flushed_and_a_folder_may_have_any_name(tmp_path):
    attempt = Attempt(tmp_path)
    log(tmp_path / "runs/loss/val", loss={1: 1})
    (tmp_path / "runs/events.out.tfevents.2").touch()
    for value, folder in enumerate(["first", os.fsdecode(b"caf\xe9")]):
        log(tmp_path / folder, lr={1: value})
    curves = attempt.read()
    assert (curves.pop("val/loss"), curves.pop("lr")) == ({1: 1}, {1: 0})
    assert [(name.encode()[:3], name[-3:], curve) for name, curve in curves.items()] == [(b"caf", "/lr", {1: 1})]


def test_half_a_record_is_read_when_it_is_whole(tmp_path):
    attempt = Attempt(tmp_path / "job")
    data = log(tmp_path, loss={1: 0.5, 2: 0.25}).read_bytes()
    (growing := tmp_path / "job/events.out.tfevents.1").parent.mkdir()
    counts = []
    with growing.open("wb", buffering=0) as file:
        for at in range(len(data)):
            file.write(data[at : at + 1])
            counts.append(len(attempt.read().get("loss", ())))
    record = 16 + scalar("loss", 2, 0.25).ByteSize()
    assert counts == [0] * (len(data) - record - 1) + [1] * record + [2]
    assert (attempt.curves, attempt.warnings) == ({"loss": {1: 0.5, 2: 0.25}}, {})


def test_a_resumed_script_goes_on_with_its_curve_in_a_new_folder_and_the_later_point_counts(tmp_path):
    first = Attempt(tmp_path)
    old = log(tmp_path / "lightning_logs/version_0", hp_metric={0: -1}, loss={1: 9, 2: 8, 3: 7})
    first.read()
    os.utime(old, (0, 0))
    second = Attempt(tmp_path, first)
    log(tmp_path / "lightning_logs/version_1", hp_metric={0: -1}, loss={3: 2, 4: 1})
    assert (second.read(), second.reports.progress.step) == ({"loss": {1: 9, 2: 8, 3: 2, 4: 1}}, 4)


def test_each_of_several_runs_keeps_a_curve_of_its_own_through_a_resume(tmp_path):
    first = Attempt(tmp_path / "1")
    for fold in (0, 1):
        log(tmp_path / f"1/work/runs/fold{fold}/tb", loss={1: fold})
    first.read()
    second = Attempt(shutil.move(tmp_path / "1", tmp_path / "old") and tmp_path / "1", first)
    for fold in (1, 2):
        log(tmp_path / f"1/work/runs/fold{fold}/tb", "2", loss={2: fold})
    assert second.read() == {"loss": {1: 0}, "fold1/tb/loss": {1: 1, 2: 1}, "fold2/tb/loss": {2: 2}}


@pytest.mark.parametrize("folder", ["runs", "runs/rank_{}", "runs/tb-rank{}"])
def test_of_several_ranks_the_first_counts_whichever_is_read_first(tmp_path, folder):
    attempt, places = Attempt(tmp_path), [(tmp_path / folder.format(rank), f"9.host.{100 + rank}") for rank in range(2)]
    for place in places:
        log(*place)
    for rank, steps in ((1, [1]), (0, [1, 2]), (1, [2, 3]), (0, [3])):
        log(*places[rank], loss=dict.fromkeys(steps, rank), **{f"memory{rank}": {1: 5}})
        attempt.read()
    assert attempt.curves == {"loss": {1: 0, 2: 0, 3: 0}, "memory0": {1: 5}, "memory1": {1: 5}}
    attempt.reports.add_logged(Report(rank=1, step=3, values={"loss": 1}), None)  # from another worker
    assert attempt.curves["loss"][3] == 0
    log(places[0][0], "99.host.200", loss={2: 7})  # a later program of the same command
    assert attempt.read()["loss"] == {1: 0, 2: 7, 3: 0}


def test_what_a_script_reports_or_prints_is_not_drawn_again_and_its_own_steps_count(tmp_path):
    attempt = Attempt(tmp_path, printed=["val/f1"])
    attempt.reports.add(Report(rank=0, values={"train/loss": 1, "val/loss": 2, "train/lr": 3}))
    tags = ["train/loss", "train_loss", "Loss/train", "eval/loss", "train/learning_rate", "F1/valid", "grad_norm"]
    log(tmp_path, **{tag: {500: 9} for tag in tags})
    assert attempt.read() == {"train/loss": {1: 1}, "val/loss": {1: 2}, "train/lr": {1: 3}, "grad_norm": {500: 9}}
    assert attempt.reports.progress.step == 1


def test_only_what_this_attempt_wrote_in_its_own_folders_is_read_and_a_copy_is_not_read_again(tmp_path):
    (job := tmp_path / "job").mkdir()
    attempt, others = Attempt(job), log(tmp_path / "others", theirs={1: 1})
    (job / "folder").symlink_to(others.parent)
    (job / "a.tfevents.link").symlink_to(others)
    os.mkfifo(job / "a.tfevents.pipe")
    log(job / "input", given={1: 1})
    (downloaded := job / "a.tfevents.hub").touch()
    append(downloaded, Event(wall_time=time.time() - 60, file_version="brain.Event:2"), scalar("old", 1, 1))
    swapped = log(job / "runs", "2")
    log(job / "runs", loss={1: 1}, **{"key sesame": {1: 1}})
    attempt.read()
    swapped.unlink()
    swapped.symlink_to(others)
    log(job / "runs", loss={2: 2})
    shutil.copytree(job / "runs", job / "kept", symlinks=True)
    assert attempt.read() == {"loss": {1: 1, 2: 2}, "key ***": {1: 1}}


def test_a_damaged_file_gives_what_is_sound_and_a_warning(tmp_path):
    attempt = Attempt(tmp_path)
    path = log(tmp_path, loss={1: 1, 2: 1234.5})
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", 1234.5), struct.pack("<f", 4321)))
    append(path, b"\xff not a message", scalar("loss", -1, 1), scalar("x" * 201, 1, 1), scalar("loss", 3, 3))
    with path.open("ab") as file:
        file.write(b"some text that was appended")
    with log(tmp_path, "2", other={1: 1}).open("ab") as file:  # a record that claims an exabyte
        file.write((length := struct.pack("<Q", 1 << 60)) + struct.pack("<I", masked_crc32c(length)))
    assert attempt.read() == {"loss": {1: 1, 3: 3}, "other": {1: 1}}
    assert sorted(attempt.warnings) == ["events damaged", "tag"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(at=st.integers(0, 200), junk=st.binary(max_size=20), cut=st.integers(0, 20))
def test_no_change_to_a_file_gives_a_point_that_was_not_logged(tmp_path_factory, at, junk, cut):
    attempt, points = Attempt(folder := tmp_path_factory.mktemp("events")), {step: step / 4 for step in range(1, 6)}
    data = (path := log(folder, loss=points)).read_bytes()
    path.write_bytes(data[:at] + junk + data[at + cut :])
    assert attempt.read().keys() <= {"loss"}
    assert attempt.curves["loss"].items() <= points.items()


def test_a_flood_is_thinned_evenly_and_spares_a_rare_curve_and_the_last_point(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline_worker.workloads.scripts.reports.BURST", 100)
    attempt = Attempt(tmp_path)
    log(tmp_path, loss={step: step for step in range(1, 3001)}, score={7: 1, 1234: 2})
    curves = attempt.read()
    assert (list(curves["loss"]), curves["score"]) == (list(range(30, 3001, 30)), {7: 1, 1234: 2})
    assert list(attempt.warnings) == ["events rate"]


def test_past_the_limits_of_files_names_and_time_the_job_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "MAX_FILES", 2)
    attempt = Attempt(tmp_path)
    for name in "123":
        log(tmp_path, name, **{f"{name}/{number}": {1: 1} for number in range(300)})
    assert (len(attempt.read()), sorted(attempt.warnings)) == (500, ["event files", "tags"])
    monkeypatch.setattr(following, "LAST_SECONDS", 0)
    for name in "123":
        log(tmp_path, name, late={1: 1})
    assert ("late" in attempt.read(), "its curves stop early" in attempt.warnings["events left"]) == (False, True)


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, labels=None):
        return {"loss": self.weight * x.mean()}

    def training_step(self, batch):
        self.log("train_loss", loss := self(batch["x"])["loss"])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)


def test_lightning_and_hugging_face_have_their_curves_with_no_callback_of_ours(tmp_path, monkeypatch):
    """Each step of plain SGD takes a quarter off the loss."""
    monkeypatch.chdir(tmp_path)
    attempt, rows = Attempt(tmp_path), [{"x": torch.ones(1), "labels": 0}] * 3
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    lightning.Trainer(max_steps=3, log_every_n_steps=1, accelerator="cpu", **quiet).fit(Line(), DataLoader(rows))
    assert attempt.read() == {"train_loss": {0: 1, 1: 0.75, 2: 0.5}, "epoch": {0: 0, 1: 0, 2: 0}}
    options = {"optim": "sgd", "learning_rate": 0.25, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"max_steps": 3, "logging_steps": 1, "eval_strategy": "steps", "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments("out", report_to="tensorboard", **options)
    transformers.Trainer(Line(), arguments, train_dataset=rows, eval_dataset=rows).train()
    curves = attempt.read()
    assert (curves["train/loss"], curves["eval/loss"]) == ({1: 1, 2: 0.75, 3: 0.5}, {1: 0.75, 2: 0.5, 3: 0.25})
