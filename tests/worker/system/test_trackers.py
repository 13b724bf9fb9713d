"""The lines are as wandb 0.32 and MLflow 3.19 word them."""

import pytest

from paceline_worker.attempt.trackers import TrackerWatch

WANDB, MLFLOW = "https://wandb.example/team/vision/runs/job-1", "http://mlflow.example:5000/#/experiments/7/runs/0af3"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"wandb: 🚀 View run at {WANDB}", ("wandb", WANDB)),
        (f"wandb:  View run look at me at: {WANDB}?apiKey=hidden", ("wandb", WANDB)),
        (f"[rank0]: \x1b[34m\x1b[1mwandb\x1b[0m: 🚀 View run at \x1b[34m\x1b[4m{WANDB}\x1b[0m", ("wandb", WANDB)),
        (f"🏃 View run calm-fox-12 at: {MLFLOW}", ("mlflow", MLFLOW)),
        (f"🏃 View run a at: {MLFLOW.replace('//', '//ada:sesame@')}?workspace=b", ("mlflow", f"{MLFLOW}?workspace=b")),
        ("wandb: ⭐️ View project at https://wandb.example/team/vision", None),
        ("wandb: View run at javascript:alert(1)//https://wandb.example/runs/1", None),
        ("🏃 View run a at: file:///mlruns/#/experiments/7/runs/0af3", None),
        ("View run logs at https://elsewhere.example/a", None),
        (f"wandb: View run at {WANDB}\u202e", None),
        (f"wandb: View run at {WANDB}{'a' * 2000}", None),
    ],
)
def test_a_run_is_found_once_in_what_its_tracker_prints(line, expected):
    assert [(run.tracker, run.url) for run in TrackerWatch().runs([line, line])] == ([expected] if expected else [])


def test_a_script_with_thousands_of_runs_gets_twenty_links():
    assert len(list(TrackerWatch().runs(f"wandb: View run at {WANDB}{number}" for number in range(5000)))) == 20
