"""A script's spec, and which files of its code folder go with it."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.formats.files.code_folder import EMPTY_MARK, list_code
from paceline.spec import SpecError, parse_job
from tests.e2e.commands import folder_of
from tests.harness.compose import program

TRAINER = {"trainer": "supervised", "data": "builtin:wine"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"command": " "}, "command: must be a shell line or a list of words"),
        ({"command": []}, "command: must be a shell line or a list of words"),
        ({"command": "a", "trainer": "supervised"}, "a job has only one of trainer and command"),
        ({"comand": "a"}, 'comand: unknown key; did you mean "command"?'),
        ({"command": "a", "epochs": 3}, "epochs: unknown key"),
        ({"command": "a", "pip": ["b"]}, 'did you mean "packages"?'),
        ({"command": "a", "env": {"A B": "c"}}, "env.A B: must be a variable's name"),
        ({"command": "a", "env": {"CUDA_VISIBLE_DEVICES": "0"}}, "is set by Paceline"),
        ({"command": "a", "env": {"A": "b"}, "secrets": ["A"]}, "env.A: is also one of `secrets`"),
        ({"command": "a", "metrics": {"loss": "loss ("}}, "metrics.loss: is not a regular expression"),
        ({"command": "a", "metrics": {"loss": r"(?P<step>\d+)"}}, "metrics.loss: needs a group"),
        ({"command": "a", "inputs": {"a-b": "x", "A_B": "y"}}, 'inputs.A_B: would have the same variable as "a-b"'),
        ({"command": "a", "inputs": {"a": "builtin:wine"}}, "inputs.a: must be an uploaded dataset"),
        ({"command": "a", "packages": ["--index-url=x"]}, "options go in a requirements file"),
        ({"command": "a", "packages": "../requirements.txt", "code": "c"}, "must be a file within `code`"),
        ({"command": "a", "output": "../up"}, "output: must be a relative path"),
        ({"command": "a", "checkpoint": {"every_steps": 5}}, "does not apply to a script"),
        (TRAINER | {"packages": ["a"]}, "packages: applies only to a command, or to a trainer with own code"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_field(spec, message):
    with pytest.raises(SpecError) as refusal:
        parse_job(spec)
    assert message in str(refusal.value)


def names(folder):
    return [entry.name for entry in list_code(folder) if not entry.name.endswith(EMPTY_MARK)]


def test_environments_caches_and_ignored_files_stay_behind(tmp_path):
    files = [".git/HEAD", "env3/pyvenv.cfg", "env3/lib/a.py", "a/__pycache__/b.pyc", "data/x.csv", "notes.md"]
    kept = [".gitignore", ".hydra/config.yaml", ".pacelineignore", "a/b.py", "local.yaml"]
    rules = {".gitignore": "\ufeffdata/\r\nlocal.yaml\r\n", ".pacelineignore": "*.md\n!local.yaml"}
    folder = folder_of(
        dict.fromkeys([*files, *kept], "") | {name: text.encode() for name, text in rules.items()}, tmp_path
    )
    (folder / "a/loop").symlink_to(folder)
    (folder / "broken").symlink_to("broken")
    os.mkfifo(folder / "pipe")
    assert names(folder) == kept


def test_past_the_limit_the_refusal_names_the_largest(tmp_path):
    folder = folder_of({"train.py": "pass", "data/big.bin": "", "model.pt": ""}, tmp_path)
    os.truncate(folder / "data/big.bin", 3 << 30)
    os.truncate(folder / "model.pt", 1 << 20)
    with pytest.raises(PacelineError, match=r"largest files are data/big.bin \(3.0 GiB\), model.pt \(1.0 MiB\), train"):
        list_code(folder)


FILES = ["p/a.py", "p/a.log", "p/b/a.py", "p/b/c.log", "p/b/b/c", "p/c/a.log", "p/d"]
PATTERNS = st.lists(
    st.sampled_from(["*.log", "!a.log", "b/", "!b/", "/a.py", "b/b", "c", "**/a.py", "d/", "!*.py", "p/b/*"]),
    max_size=3,
)


@settings(max_examples=25)
@given(st.fixed_dictionaries({".gitignore": PATTERNS, "p/.gitignore": PATTERNS, "p/b/.gitignore": PATTERNS}))
def test_a_folder_within_a_repository_sends_what_git_would_add(tmp_path_factory, rules):
    texts = {name: "\n".join(patterns) for name, patterns in rules.items()}
    root = folder_of(dict.fromkeys(FILES, "") | texts, tmp_path_factory.getbasetemp())
    subprocess.run([program("git"), "init", "--quiet", "--template="], cwd=root, check=True)
    listing = [program("git"), "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    assert names(root / "p") == sorted(subprocess.check_output(listing, cwd=root / "p", text=True).split())
