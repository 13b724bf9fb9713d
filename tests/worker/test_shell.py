"""A spec's command in a real bash: which failures end it, and what its words become."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_worker.workloads.scripts import shell

FAIL = "sh -c 'exit 3'"


def run(command, folder, **variables):
    done = subprocess.run(shell.words(command, variables), cwd=folder, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout.split()


@pytest.mark.parametrize(
    "line",
    [
        f"{FAIL} 2>&1 | tee log",
        f"{FAIL} | tee log | tail -n 1",
        f"{FAIL}\necho finished",
        f"{FAIL}; echo finished",
        f"{FAIL} && echo tested\necho finished",
        f"true || true\ncd . && \\\n  {FAIL} &&\n  echo tested; echo finished",
        f"{FAIL} | tee log && echo tested; echo finished",
        f"for fold in 1 2; do {FAIL}; done; echo finished",
        f"({FAIL}; echo tested); echo finished",
        f"train() {{ {FAIL}; echo tested; }}; train; echo finished",
        f"{FAIL} & sleep 0.2 & sleep 0.4; wait; echo finished",
        f"{FAIL} | cat & sleep 0.3; wait; echo finished",
        f"(sleep 0.2 && {FAIL} & wait); echo finished",
        f"nohup {FAIL} > log 2>&1 &",
        f"set -euo pipefail\n{FAIL} | cat\necho finished",
    ],
)
def test_a_program_that_fails_ends_the_line_with_its_status(line, tmp_path):
    assert run(line, tmp_path) == (3, [])


@pytest.mark.parametrize(
    "line",
    [
        "yes | head -n 1 > log; echo finished",
        "yes finished | head -n 1",
        f"{FAIL} || echo finished",
        f"{FAIL} && echo tested || echo finished",
        f"if {FAIL} && true; then echo tested; else echo finished; fi",
        "[ -f absent ] && echo tested\necho finished",
        "grep -q absent /dev/null && echo tested; echo finished",
        f"set +e\n{FAIL}\necho finished",
        "sleep 60 & kill $!; wait; echo finished",
        "(sleep 0.3 && echo finished > log & wait); cat log",
        "exec > >(cat); sleep 0.1 & wait; echo finished",
        "mkdir finished && cd $_ && basename $PWD",
        "printf 'false\\nX=finished' > activate; . ./activate; echo $X",
        "set -u; echo finished $@",
        "cat <<END\nfinished\nEND",
    ],
)
def test_a_failure_that_the_line_expects_does_not_end_it(line, tmp_path):
    assert run(line, tmp_path) == (0, ["finished"])


def test_a_program_that_fails_in_the_background_before_the_next_command_is_never_missed(tmp_path):
    assert {run(f"{FAIL} & sleep 0.01; wait", tmp_path)[0] for _ in range(30)} == {3}


def test_a_pipe_that_was_cut_short_cannot_skip_the_training_and_succeed(tmp_path):
    assert run("yes | head -n 1 > log && echo trained", tmp_path) == (141, [])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_in_a_list_a_variable_of_the_job_is_one_word_whatever_it_holds(value):
    command = ["python", "train.py", "-c", "$NAME", "--run=${NAME}-1", "$HOME", "$NAMES"]
    assert shell.words(command, {"NAME": value})[3:] == [value, f"--run={value}-1", "$HOME", "$NAMES"]


def test_a_value_is_never_pasted_into_a_shells_program():
    assert shell.words(["bash", "-lc", 'echo "$NAME"', "$NAME"], {"NAME": "; id"})[2:] == ['echo "$NAME"', "; id"]
