"""What is kept of the files that a script writes, however it ends. A real process writes them, with no service."""

import gzip
import hashlib
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.spec import ScriptSpec
from paceline_control.store.contents import shards
from paceline_worker.attempt import leaks, packs
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.runtime.sandbox import Sandbox
from paceline_worker.workload import Resumed
from paceline_worker.workloads.scripts.outputs import fitting, saving, tearing, writers
from paceline_worker.workloads.scripts.outputs.places import Places
from paceline_worker.workloads.scripts.outputs.saving import Saver
from paceline_worker.workloads.scripts.outputs.scanning import Stamp

PRELUDE = "import os, pathlib, signal, sys, time\nout = pathlib.Path(os.environ['OUT'])\n"


@pytest.fixture(autouse=True)
def _no_other_processes(monkeypatch):
    """A saver takes all of its process's children for the script's, and here servers of other tests are among them."""
    children, others = psutil.Process.children, set(psutil.Process().children())

    def own(process, recursive=False):
        first = [each for each in children(process) if each not in others]
        return first + [each for child in first if recursive for each in children(child, recursive)]

    monkeypatch.setattr(psutil.Process, "children", own)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0, time_ns=time.time_ns)
    for module in (saving, writers):
        monkeypatch.setattr(module, "time", clock)
    return clock


class Attempt:
    """One worker's folders. `resumed` is a checkpoint that an earlier attempt gave."""

    def __init__(self, parent, code=(), resumed=None, node=0, nodes=1, max_bytes=1 << 30, sandbox=None, **spec):
        (scratch := Path(tempfile.mkdtemp(dir=parent)) / "scratch" / "job").mkdir(parents=True)
        self.scratch, self.warnings, self.serial, hashes = scratch, {}, 0, {}
        for folder in ("work", "checkpoints", "home"):
            (scratch / folder).mkdir()
        for name, text in dict(code).items():
            write(scratch / "work" / name, text.encode())
            hashes[name] = Path(hashlib.sha256(text.encode()).hexdigest())
        for name, content in resumed.contents.items() if resumed else ():
            write(scratch / "resume" / name, content)
        launch = SimpleNamespace(scratch=scratch, checkpoints=scratch / "checkpoints", node=node, nodes=nodes)
        launch.resume, launch.max_output_bytes = resumed and scratch / "resume", max_bytes
        launch.resumed = Resumed(files=resumed.files, details=resumed.details) if resumed else Resumed()
        runtime = Runtime(sandbox=sandbox).showing(writable=[scratch / "home"])
        launch.datasets, launch.user = {"code": SimpleNamespace(files=hashes)}, SimpleNamespace(runtime=runtime)
        spec = ScriptSpec.model_validate({"command": "true", "checkpoint": {"every_seconds": 0.1}} | spec)
        self.places, self.saver = Places(spec, launch), Saver(spec, launch, self.warnings.setdefault)
        self.work, self.out = self.places.work, self.places.output
        self.saver.restore()

    def start(self, source):
        """The script lies in a folder that is never stored."""
        write(script := self.work / "__pycache__" / "train.py", (PRELUDE + textwrap.dedent(source)).encode())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, "-S", script], cwd=self.work, env={"OUT": self.out}, **pipes)

    def run(self, source="", explicit=False):
        return self.end(self.start(source), explicit)

    def end(self, process, explicit=False):
        lines = process.communicate()[0].splitlines()
        self.saver.note_lines(lines)
        code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        self.saver.settle(code, lines, has_failed=code not in (0, 128 + 9, 128 + 15))
        return self.store("final", explicit)

    def rest(self):
        time.sleep(0.08)
        self.saver.watch()

    def store(self, occasion, explicit=False):
        self.serial += 1
        note = {"occasion": occasion, "explicit": explicit, "serial": self.serial, "details": {}}
        if report := self.saver.report(note | {"checkpoint": {"step": self.serial}}, 0):
            contents = {name: (report.folder / report.local_name(name)).read_bytes() for name in report.files}
            fields = json.loads(report.model_dump_json(include={"files", "details"}))
            return SimpleNamespace(**fields, contents=contents, untouched=report.shard.untouched)
        return None


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_what_is_new_or_changed_around_the_code_is_stored_and_put_back(tmp_path):
    code = {"same.py": "1", "edited.cfg": "old", "removed": "2", ".gitignore": "*.pt", "a/.pacelineignore": "cache/"}
    first = Attempt(tmp_path, code)
    for name in ("model.pt", "edited.cfg", "../m/x", "../../../y", "__parent__/z", "a/cache/no", "cache/yes"):
        write(first.work / name, name.encode())
    for name in ("pkg/__pycache__/a.pyc", "env/pyvenv.cfg", "env/lib/big"):
        write(first.work / name, b"")
    write(first.out / "workdir/model.pt", b"of the output")
    saved = first.run("os.remove('removed'); os.mkdir('empty'); os.symlink('../m', 'up'); os.symlink('.', 'here')")
    assert saved.contents == {
        "workdir/model.pt": b"of the output",
        "workdir+/model.pt": b"model.pt",
        "workdir+/edited.cfg": b"edited.cfg",
        "workdir+/cache/yes": b"cache/yes",
        "workdir+/___parent__/z": b"__parent__/z",
        "workdir+/__parent__/m/x": b"../m/x",
        "workdir+/__parent__/__parent__/__parent__/y": b"../../../y",
    }
    assert "a/cache/no, which is not stored" in first.warnings["stray"]

    second = Attempt(tmp_path, code, saved)
    assert files_in(second.out) == {"workdir/model.pt": b"of the output"}
    for name in ("model.pt", "edited.cfg", "../m/x", "../../../y", "__parent__/z"):
        assert (second.work / name).read_bytes() == name.encode()
    assert ((second.work / "removed").exists(), (second.work / "empty").is_dir()) == (True, True)
    assert [str((second.work / name).readlink()) for name in ("up", "here")] == ["../m", "."]
    assert second.run().contents == saved.contents


def test_a_stored_file_does_not_undo_mended_code(tmp_path):
    first = Attempt(tmp_path, {"train.py": "bug", "count": "0"})
    for name in ("train.py", "count", "config.yaml", "model.pt"):
        write(first.work / name, b"by the script")
    second = Attempt(tmp_path, {"train.py": "mended", "count": "0", "config.yaml": "given"}, first.run())
    expected = {"train.py": b"mended", "config.yaml": b"given", "count": b"by the script", "model.pt": b"by the script"}
    assert files_in(second.work) == expected
    assert all(name in second.warnings["code"] for name in ("train.py", "config.yaml"))
    assert set(second.run().contents) == {"workdir/count", "workdir/model.pt"}


def test_what_a_build_has_left_is_not_stored_and_no_link_of_it_is_written_through(tmp_path, monkeypatch):
    first = Attempt(tmp_path)
    write(first.work / "runs/model", b"weights")
    saved, arrange = first.run(), Places.arrange
    (elsewhere := tmp_path / "elsewhere").mkdir()

    def after_a_build(places):
        arrange(places)
        (places.work / "runs").symlink_to(elsewhere)
        write(places.work / "build/lib/a.py", b"built")

    monkeypatch.setattr(Places, "arrange", after_a_build)
    assert Attempt(tmp_path, resumed=saved).run("open('new', 'w')").contents == {"workdir/new": b""}
    assert not list(elsewhere.iterdir())


def test_with_an_output_folder_of_its_own_a_stray_model_is_stored_if_it_is_linked_or_is_all_there_is(tmp_path):
    stray = "open('model', 'w').write('w'); open('junk', 'w'); "
    assert Attempt(tmp_path, output="runs").run(stray + "open('runs/a', 'w')").contents == {"a": b""}
    linked = Attempt(tmp_path, output="runs").run(stray + "os.symlink('../model', 'runs/best')")
    assert linked.contents == {"best": b"w", "workdir/model": b"w"}
    assert (Attempt(tmp_path, resumed=linked, output="runs").out / "best").readlink() == Path("../model")
    assert Attempt(tmp_path, output="runs").run(stray).contents == {"workdir/model": b"w", "workdir/junk": b""}


@pytest.mark.parametrize(
    ("sandbox", "followed"), [(None, {"new", "run/a"}), (Sandbox(system=[], covered=[]), {"home"})]
)
def test_a_link_out_is_followed_only_to_what_the_script_could_have_written(tmp_path, sandbox, followed):
    write(tmp_path / "old", b"x")
    attempt = Attempt(tmp_path, sandbox=sandbox)
    home = attempt.scratch.parent.parent
    targets = {"new": tmp_path / "new", "home": attempt.scratch / "home/a", "token": home / "token"}
    for path in (*targets.values(), tmp_path / "run/a"):
        write(path, b"x")
    for name, target in (targets | {"old": tmp_path / "old", "run": tmp_path / "run", "all": tmp_path}).items():
        (attempt.out / name).symlink_to(target)
    assert set(attempt.run().contents) == followed


DEATHS = {
    "an exception": "with open(p, 'w') as f:\n f.write('HAL'); raise MemoryError",
    "an exception after more bytes": "with open(p, 'w') as f:\n f.write('HALF of a far longer one'); raise OSError",
    "an exception before any": "open(p, 'w').write(str(1 / 0))",
    "an exit": "f = open(p, 'w'); f.write('HAL'); sys.exit(3)",
    "a crash": "f = open(p, 'w'); f.write('HALF of a far longer one'); f.flush(); os.kill(os.getpid(), signal.SIGBUS)",
    "a kill": "f = open(p, 'w'); f.write('HALF of a far longer one'); f.flush(); os.kill(os.getpid(), 9)",
}


@pytest.mark.parametrize("place", ["out", "work"])
@pytest.mark.parametrize("death", DEATHS)
def test_dying_while_overwriting_a_checkpoint_leaves_the_last_whole_one_though_it_was_never_stored(
    tmp_path, death, place
):
    first, whole = Attempt(tmp_path), {"optimizer": b"WHOLE step 100", "ckpt": b"WHOLE step 100"}
    for name, content in whole.items():
        write(getattr(first, place) / name, content)
    first.rest()
    folder = "out" if place == "out" else "pathlib.Path()"
    source = f"({folder} / 'optimizer').write_text('WHOLE step 200'); time.sleep(0.03); p = {folder} / 'ckpt'\n"
    assert files_in(getattr(Attempt(tmp_path, resumed=first.run(source + DEATHS[death])), place)) == whole


def test_a_file_is_not_whole_while_the_kernel_empties_it_for_the_next_write(tmp_path, monkeypatch):
    """Until `open(…, "w")` returns, which takes a while for a large file, that has no bytes and its old time."""
    first = Attempt(tmp_path)
    write(model := first.out / "model", b"the first")
    first.rest()
    before, stamp_of = model.stat(), Stamp.of
    model.write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(Stamp, "of", lambda status: stamp_of(before)._replace(size=status.st_size))
        first.rest()
        assert first.store("quiet") is None
    first.rest()
    assert first.store("quiet").contents == {"model": b""}


def test_nor_is_one_that_was_being_emptied_when_the_script_was_stopped(tmp_path):
    first = Attempt(tmp_path)
    write(first.out / "model", b"the first")
    first.rest()
    first.saver.note_signal()
    assert first.run("file = open(out / 'model', 'w'); os.kill(os.getpid(), 15)").contents == {"model": b"the first"}


@pytest.mark.parametrize("place", ["out", "work"])
def test_nor_is_a_folder_whole_right_after_a_checkpoint_was_deleted_to_make_room(tmp_path, clock, place):
    first = Attempt(tmp_path)
    for name in ("config", "model"):
        write(getattr(first, place) / name, b"the first")
    first.rest()
    (getattr(first, place) / "model").unlink()
    now = getattr(first, place).stat().st_ctime_ns
    clock.time_ns = lambda: now
    assert first.store("quiet") is None
    clock.time_ns = lambda: now + 10**9
    assert [Path(name).name for name in first.store("quiet").contents] == ["config"]


LAUNCHER = """
    import subprocess
    if not (rank := os.fork()):
        print(flush=True)
        input()
        (file := open(out / 'model', 'w')).write('the next'); file.flush()
        print(os.getpid(), flush=True)
        signal.pause()
    os.waitpid(rank, 0)
    {afterwards}
    print(flush=True)
    sys.stdin.read()
    os._exit(128 + 9)
"""


def killed_in_mid_write(attempt, afterwards="pass", is_seen=True):
    """A launcher whose rank was killed over a second into a write. Nearer to it, a write counts as cut off anyway."""
    write(attempt.out / "model", b"the first")
    attempt.rest()
    process = attempt.start(LAUNCHER.format(afterwards=afterwards))
    process.stdout.readline()
    attempt.rest()
    print(file=process.stdin, flush=True)
    rank = int(process.stdout.readline())
    time.sleep(1.1)
    if is_seen:
        attempt.rest()
    os.kill(rank, 9)
    process.stdout.readline()
    attempt.rest()
    return process


@pytest.mark.parametrize("is_seen", [True, False], ids=["seen open", "between two looks"])
@pytest.mark.parametrize(
    ("afterwards", "kept"),
    [("pass", b"the first"), ("subprocess.Popen(['/bin/cat'])", b"the next")],
    ids=["the launcher lingers", "the command goes on"],
)
def test_a_file_that_was_open_when_its_process_ended_is_whole_only_if_the_command_goes_on(
    tmp_path, clock, afterwards, kept, is_seen
):
    process = killed_in_mid_write(first := Attempt(tmp_path), afterwards, is_seen)
    assert bool(first.store("quiet")) == (kept == b"the next")
    assert files_in(Attempt(tmp_path, resumed=first.end(process)).out) == {"model": kept}


@pytest.mark.parametrize(("is_running", "kept"), [(True, b"the next"), (False, b"the first")])
def test_time_alone_makes_such_a_file_whole_only_if_the_command_is_seen_to_live_on(tmp_path, clock, is_running, kept):
    process = killed_in_mid_write(first := Attempt(tmp_path))
    clock.monotonic = lambda: writers.LAUNCHER_SECONDS + 1
    if is_running:
        first.rest()
    assert files_in(Attempt(tmp_path, resumed=first.end(process)).out) == {"model": kept}


@pytest.mark.parametrize(
    "failure",
    [
        "raise KeyError",
        "sys.exit(1)",
        "import json; json.dump({'a': 1, 'b': object()}, open(out / 'scores.json', 'w'))",
        "with open(out / 'notes', 'w') as f:\n f.write('a'); raise KeyError",
    ],
)
def test_a_whole_model_is_kept_when_the_script_fails_right_after_saving_it(tmp_path, failure):
    first = Attempt(tmp_path)
    write(first.out / "model", b"step 100")
    first.rest()
    saved = first.run(f"with open(out / 'model', 'w') as f:\n f.write('step 200')\ntime.sleep(0.03)\n{failure}")
    assert files_in(Attempt(tmp_path, resumed=saved).out) == {"model": b"step 200"}


def test_a_half_written_folder_is_set_aside_and_the_checkpoint_that_made_room_for_it_comes_back(tmp_path):
    first = Attempt(tmp_path)
    write(first.out / "step-1/model", b"one")
    first.rest()
    shutil.rmtree(first.out / "step-1")
    write(first.out / "step-2/model", b"two")
    saved = first.run("(out / 'step-2/state.json').write_text('{\"step\":'); sys.exit(1)")
    assert saved.contents == {"step-1/model": b"one", "unfinished/step-2/model": b"two"}
    assert os.listdir(Attempt(tmp_path, resumed=saved).out) == ["step-1"]  # noqa: PTH208


def test_after_its_last_save_a_script_that_fails_leaves_only_whole_models_and_its_wandb_run(tmp_path):
    first, model = Attempt(tmp_path), FORMATS["model.pt"]()
    write(first.out / "state", b"saved")
    first.store("save", explicit=True)
    for name, content in {"final.pt": model, "half.pt": model[:-9], "wandb/run/a.wandb": b"run"}.items():
        write(first.work / name, content)
    saved = first.run("(out / 'state').write_text('later'); sys.exit(1)", explicit=True)
    assert saved.contents == {
        "state": b"saved",
        "unfinished/workdir/final.pt": model,
        "workdir/wandb/run/a.wandb": b"run",
    }


def test_a_database_and_a_status_file_in_the_working_folder_hold_a_save_up_only_for_a_while(tmp_path, clock):
    attempt = Attempt(tmp_path)
    process = attempt.start("""
        kept = open('runs.db', 'wb', buffering=0)
        (out / 'model').write_text('whole')
        open('status', 'w').close()
        print(flush=True)
        while True:
            kept.write(b'x'); open('status', 'w').write('busy'); time.sleep(0.005)
    """)
    try:
        process.stdout.readline()
        attempt.rest()
        assert attempt.store("quiet") is None
        clock.monotonic = lambda: 0.3
        assert attempt.store("quiet").contents["model"] == b"whole"
    finally:
        process.kill()
        process.communicate()


def saved_by(save):
    save(file := io.BytesIO())
    return file.getvalue()


FORMATS = {
    "model.pt": lambda: saved_by(lambda file: torch.save({"w": torch.ones(50)}, file)),
    "model.safetensors": lambda: safetensors.numpy.save({"a": np.ones(9), "b": np.ones(5)}, {"k": "v"}),
    "a.npy": lambda: saved_by(lambda file: np.save(file, np.ones((3, 7), "f4"))),
    "a.npz": lambda: saved_by(lambda file: np.savez(file, a=np.ones(9))),
    "a.json": lambda: json.dumps({"a": [1, 2], "b": {"c": "long enough"}}, indent=1).encode(),
    "a.pkl": lambda: pickle.dumps(list(range(40))),
}


def verdict(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with (tmp_path / name).open("rb") as file:
        return tearing.is_whole(name, file)


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_of_a_known_format_is_found_torn_wherever_it_is_cut(tmp_path, name):
    content = FORMATS[name]()
    assert verdict(tmp_path, name, content) is not False
    assert {verdict(tmp_path, name, content[:cut]) for cut in (0, *range(9, len(content), 7))} == {False}


def test_the_tidy_zip_that_torch_leaves_when_it_raises_is_found_torn(tmp_path):
    with pytest.raises((pickle.PicklingError, AttributeError)):
        torch.save({"w": torch.ones(3), "f": lambda: 0}, tmp_path / "left.pt")
    assert verdict(tmp_path, "a.pt", (tmp_path / "left.pt").read_bytes()) is False


def test_past_the_limit_of_files_the_crowded_folder_gives_way_and_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_FILES", 30)
    attempt, rare = Attempt(tmp_path), ["z/model.pt", "z/samples/final.png", "z/config.json"]
    for name in [*rare, *(f"z/samples/{n}.png" for n in range(60)), *(f"a/{n}/{n}.txt" for n in range(12))]:
        write(attempt.out / name, b"x")
    kept = attempt.run().contents
    assert (len(kept), set(rare) <= set(kept), sum(name[0] == "a" for name in kept)) == (30, True, 12)
    assert (
        "45 of the script's files are not stored; most are in $PACELINE_OUTPUT/z/samples." in attempt.warnings["excess"]
    )


def test_past_the_limit_of_bytes_the_newest_checkpoints_are_kept_before_the_working_folder(tmp_path):
    attempt = Attempt(tmp_path, max_bytes=250)
    for path in (attempt.out / "1.pt", attempt.out / "2.pt", attempt.out / "3.pt", attempt.work / "data"):
        write(path, bytes(100))
        time.sleep(0.02)
    assert set(attempt.run().contents) == {"2.pt", "3.pt"}
    assert all(each in attempt.warnings["excess"] for each in ("PACELINE_MAX_OUTPUT_BYTES", "1.pt", "data"))


def union(*saved):
    whole = shards._union(
        [{"files": each.files, "details": each.details, "untouched": each.untouched} for each in saved]
    )
    by_hash = {hashlib.sha256(content).hexdigest(): content for each in saved for content in each.contents.values()}
    return SimpleNamespace(**whole, contents={name: by_hash[file["sha256"]] for name, file in whole["files"].items()})


def test_two_workers_files_of_one_name_are_both_kept_and_each_gets_its_own_back(tmp_path):
    def on_two_workers(resumed, *sources):
        attempts = [Attempt(tmp_path, resumed=resumed, node=node, nodes=2) for node in range(2)]
        return union(*(each.run(source) for each, source in zip(attempts, sources, strict=True)))

    append = "(out / 'same').write_text('='); open(out / 'state', 'a').write('{}')".format
    saved = on_two_workers(None, append("a"), append("b"))
    assert saved.contents == {"same": b"=", "state": b"a", "node-1/state": b"b"}
    saved = on_two_workers(saved, "", append("c"))
    assert saved.contents == {"same": b"=", "state": b"a", "node-1/state": b"bc"}
    assert union(Attempt(tmp_path, resumed=saved).run(append("d"))).contents == saved.contents | {"state": b"ad"}
    assert on_two_workers(saved, "(out / 'state').unlink()", "").contents == {"same": b"="}


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.sampled_from([0, 1, 1000, packs.SMALL_BYTES, packs.SMALL_BYTES + 1, 10**9]), max_size=120))
def test_each_file_lies_in_one_object_and_a_pack_takes_one_request(sizes):
    sizes = {str(number): size for number, size in enumerate(sizes)}
    objects = list(packs.objects(sizes))
    assert sorted(name for each in objects for name in each) == sorted(sizes)
    assert all(len(each) == 1 or 0 <= sum(map(sizes.get, each)) <= 4 << 20 for each in objects)


def test_a_pack_that_is_mostly_dead_is_not_kept_alive():
    stored = {name: {"key": "pack", "offset": 0, "pack": 100} for name in "ab"} | {"c": {"key": "own"}}
    assert set(packs.still_useful(stored, {"a": 60, "c": 1})) == {"a", "c"}
    assert set(packs.still_useful(stored, {"b": 40, "c": 1})) == {"c"}


def test_a_secret_is_found_however_it_is_written_and_wherever_a_block_ends(monkeypatch):
    monkeypatch.setattr(leaks, "BLOCK_BYTES", 16)
    secret = 'p"ä\\ss/word'
    finder, zipped = leaks.SecretFinder({"KEY": secret}), io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config", secret * 9)
    holders = [json.dumps(secret).encode(), pickle.dumps(secret), gzip.compress(secret.encode() * 9), zipped.getvalue()]
    holders += [saved_by(lambda file: torch.save({"token": secret}, file))]
    holders += [bytes(offset) + secret.encode() for offset in range(17)]
    assert {finder.in_file(io.BytesIO(each)) for each in holders} == {"KEY"}
    assert {finder.in_file(io.BytesIO(each)) for each in (secret[:-1].encode(), b"\x1f\x8bno", b"PK\x03\x04")} == {None}
