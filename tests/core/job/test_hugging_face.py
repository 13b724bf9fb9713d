"""A script for Hugging Face's Trainer that is stopped or killed ends as it does with no job around it."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "per_device_train_batch_size": 1, "learning_rate": 0.1}
ROWS = 4


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture
def callback():
    from paceline.job.huggingface import PacelineCallback

    return PacelineCallback


@pytest.fixture
def trainer_of(hf, seen):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(3))

        def forward(self, labels):
            seen.extend(labels.tolist() if self.training else [])
            return {"loss": ((self.weight - labels.mean() - 0.1 * torch.randn(3)) ** 2).mean(), "logits": labels}

    def trainer_of(callbacks, target=1.0, folder="out", **options):
        rows = [{"labels": target + row / 8} for row in range(ROWS)]
        scores = lambda _: {"score": (9, 3, 2, 1, 4, 5, 0, 0, 0)[int(trainer.state.epoch)]}  # noqa: E731
        arguments = hf.TrainingArguments(folder, **QUIET, **options)
        data = {"train_dataset": rows, "eval_dataset": rows[:1]}
        trainer = hf.Trainer(Model(), arguments, **data, callbacks=callbacks, compute_metrics=scores)
        return trainer

    return trainer_of


def ending(trainer):
    return trainer.model.weight.tolist(), trainer.state.global_step


def checkpoints(trainer):
    return sorted(path.name for path in Path(trainer.args.output_dir).glob("checkpoint-*"))


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 6, "save_steps": 2, "save_total_limit": 2},
        {"num_train_epochs": 2, "gradient_accumulation_steps": 3, "save_strategy": "no"},
        {"num_train_epochs": 2, "save_steps": 4, "eval_strategy": "epoch", "eval_on_start": True},
        {"num_train_epochs": 2, "save_strategy": "epoch", "save_only_model": True},
    ],
    ids=str,
)
def test_stopped_after_every_step_it_has_the_same_bits_and_checkpoints(
    attempts, hf, callback, trainer_of, seen, options
):
    def script():
        hf.set_seed(0)
        (trainer := trainer_of([callback()], **options)).train()
        scored = [each["step"] for each in trainer.state.log_history if "eval_loss" in each]
        return ending(trainer), checkpoints(trainer), scored, torch.rand(()).item()

    expected, rows = attempts.outside(script), seen.copy()
    seen.clear()
    assert attempts.run_to_end(script, stop_at=1) == expected
    assert seen == rows
    assert len(attempts.saves) == expected[0][1]


@pytest.mark.parametrize(("saves", "limit", "stop_at"), [("epoch", None, ROWS), ("epoch", 1, ROWS), ("best", 2, 2)])
def test_stopped_on_each_epochs_last_step_it_stops_early_with_the_same_best_model(
    attempts, hf, callback, trainer_of, saves, limit, stop_at
):
    def script():
        hf.set_seed(0)
        options = {"eval_strategy": "epoch", "save_strategy": saves, "save_total_limit": limit, "num_train_epochs": 8}
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
        (trainer := trainer_of([callback(), hf.EarlyStoppingCallback(2)], **options)).train()
        best = Path(trainer.state.best_model_checkpoint)
        assert best.exists()
        return ending(trainer), best.name, checkpoints(trainer)

    expected = attempts.outside(script)
    assert (expected[0][1], expected[1]) == (5 * ROWS, f"checkpoint-{3 * ROWS}")
    assert attempts.run_to_end(script, stop_at=stop_at) == expected


@pytest.mark.parametrize(
    ("folder", "fault"),
    [("out", {}), ("out", {"kill_at": 9, "save_always": True}), ("{}/out", {"stop_at": 4})],
    ids=str,
)
def test_each_fold_trains_once_and_the_code_after_it_sees_its_weights(
    attempts, hf, callback, trainer_of, seen, folder, fault
):
    def script():
        hf.set_seed(0)
        shared, endings, folders = callback(), [], []
        for target in (1.0, 5.0, 9.0):
            trainer = trainer_of([shared], target, folder.format(target), max_steps=6)
            result = trainer.train()
            endings.append((ending(trainer), result.global_step, trainer.evaluate()["eval_loss"]))
            trainer.save_model()
            folders.append(trainer.args.output_dir)
        return endings, [
            safetensors.torch.load_file(f"{each}/model.safetensors")["weight"].tolist() for each in folders
        ]

    expected, rows = attempts.outside(script), seen.copy()
    seen.clear()
    assert attempts.run_to_end(script, **fault) == expected
    assert len(seen) - len(rows) == (2 if "kill_at" in fault else 0)  # each kill loses the step that it came in
    assert attempts.steps() == sorted(attempts.steps())
    assert attempts.steps()[-1] == 18
    assert attempts.trainings == [1 + (step - 1) // 6 for step in attempts.saves]


@pytest.mark.parametrize("resume", [None, True])
def test_one_trainer_may_train_twice(attempts, hf, callback, trainer_of, resume):
    def script():
        hf.set_seed(0)
        (trainer := trainer_of([callback()], max_steps=4)).train()
        first, trainer.args.max_steps = ending(trainer), 8
        trainer.train(resume_from_checkpoint=resume)
        return first, ending(trainer)

    expected = attempts.outside(script)
    assert attempts.run_to_end(script, stop_at=3) == expected
    assert attempts.saves[-1] == (8 if resume else 12)


def test_folds_that_all_ask_to_resume_each_train(attempts, callback, trainer_of, seen):
    def script():
        return [trainer_of([callback()], target, max_steps=ROWS).train(True) for target in (1.0, 5.0)]

    attempts.run_to_end(script, stop_at=3)
    assert sorted(seen) == [target + row / 8 for target in (1.0, 5.0) for row in range(ROWS)]


@pytest.mark.parametrize("folder", ["runs/2027-01-31/09-30-0{}", "Jan31_09-30-0{}", "run-180000000{}.25"])
def test_folds_whose_output_dir_is_named_after_the_time_each_train_once(attempts, callback, trainer_of, seen, folder):
    def script():
        now = folder.format(os.environ["PACELINE_ATTEMPT"])
        return [trainer_of([callback()], target, f"{now}/{target}", max_steps=ROWS).train() for target in (1.0, 5.0)]

    attempts.run_to_end(script, stop_at=6)
    assert sorted(seen) == [target + row / 8 for target in (1.0, 5.0) for row in range(ROWS)]


def test_an_output_dir_that_is_named_anew_in_each_attempt_still_resumes(attempts, callback, trainer_of, seen):
    def script():
        return trainer_of([callback()], folder=f"run-{os.environ['PACELINE_ATTEMPT']}", max_steps=ROWS).train()

    attempts.run(script, stop_at=2)
    attempts.run(script)
    assert sorted(seen) == [1 + row / 8 for row in range(ROWS)]


def test_a_checkpoint_as_0_2_0_saved_it_goes_on(attempts, hf, callback, trainer_of, seen):
    class Released(hf.TrainerCallback):
        def on_save(self, *_, **__):
            raise SystemExit

    def script(callbacks, folder="out"):
        hf.set_seed(0)
        (trainer := trainer_of(callbacks, folder=folder, max_steps=7, save_steps=3)).train()
        return ending(trainer)

    expected, rows = attempts.outside(lambda: script([])), seen.copy()
    seen.clear()
    attempts.run(lambda: script([Released()], os.fspath(attempts.stored / "output" / "out")))
    assert attempts.run(lambda: script([callback()])) == expected
    assert seen == rows
