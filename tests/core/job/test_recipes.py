"""TRL and sentence-transformers on tiny models: stopped or killed, each ends with the bits it has outside a job."""

import runpy
import sys
from pathlib import Path

import pytest

from paceline.spec import parse_job, parse_yaml
from tests.trainers.pretrained.tiny import build, sentences

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
RECIPES = Path(__file__).parents[3] / "examples/recipes"
QUIET = {"report_to": "none", "use_cpu": True, "bf16": False, "activation_checkpointing": False, "learning_rate": 0.01}


def recipe(monkeypatch, name, *words):
    def script():
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        trainer = runpy.run_path(str(RECIPES / name))["trainer"]
        return Path(trainer.args.output_dir, "model.safetensors").read_bytes()

    return script


def trained(trainer):
    from paceline.job.huggingface import PacelineCallback

    trainer.add_callback(PacelineCallback())
    trainer.train()
    return [each.tolist() for each in trainer.model.parameters()]


def rows(make, count):
    from datasets import Dataset

    return Dataset.from_list([make(text, colour) for text, colour in sentences(count)])


def check_resumes(attempts, script, saves, **fault):
    expected = attempts.outside(script)
    assert attempts.run_to_end(script, **fault) == expected
    assert attempts.saves == saves
    assert next(attempts.numbers) > 2


def test_the_dpo_recipe_is_killed_within_its_second_epoch(attempts, monkeypatch, tmp_path):
    runpy.run_path(str(RECIPES / "preferences/make_data.py"))["write"](data := tmp_path / "data")
    (pairs := tmp_path / "pairs").mkdir()
    (pairs / "pairs.jsonl").write_text("\n".join((data / "pairs.jsonl").read_text().splitlines()[:12]))
    words = ("--model", build("llama", tmp_path / "llama"), "--pairs", pairs, "--epochs", 2)
    script = recipe(monkeypatch, "preferences/dpo.py", *words)
    check_resumes(attempts, script, [1, 2, 3, 4, 5, 6], kill_at=5, save_always=True)


def test_the_grpo_recipe_saves_only_when_it_has_trained_on_all_that_it_generated(attempts, monkeypatch, tmp_path):
    words = ("--model", build("llama", tmp_path / "llama"), "--steps", 4, "--iterations", 2)
    check_resumes(attempts, recipe(monkeypatch, "grpo/grpo.py", *words), [2, 4], kill_at=2, save_always=True)
    assert "train/rewards/correct/mean" in {name for each in attempts.reports for name in each["values"]}


def test_the_embedding_recipe_is_killed_within_its_second_epoch(attempts, monkeypatch, tmp_path):
    words = ("--model", build("bert", tmp_path / "bert"), "--epochs", 2, "--batch-size", 64)
    script = recipe(monkeypatch, "embeddings/embed.py", *words)
    check_resumes(attempts, script, [1, 2, 3, 4, 5, 6], kill_at=5, save_always=True)
    ranked_by = parse_job(parse_yaml((RECIPES / "embeddings/job.yaml").read_bytes())).best.metric
    assert ranked_by in {name for each in attempts.reports for name in each["values"]}


def test_grpo_resumes_after_an_epoch_whose_last_step_was_short(attempts, tmp_path):
    import trl

    model, sizes = build("llama", tmp_path / "llama"), {"steps_per_generation": 3, "gradient_accumulation_steps": 2}
    sizes |= {"max_steps": 4, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 3}

    def script():
        reward = lambda completions, **_: [float(len(each)) for each in completions]  # noqa: E731
        data = rows(lambda text, _: {"prompt": text}, 6)
        return trained(trl.GRPOTrainer(str(model), reward, trl.GRPOConfig("out", **sizes, **QUIET), train_dataset=data))

    check_resumes(attempts, script, [2, 4], stop_at=1)


def test_a_reference_model_that_trl_moves_is_saved(attempts, tmp_path):
    import trl

    model, moving = build("llama", tmp_path / "llama"), {"sync_ref_model": True, "ref_model_sync_steps": 1}

    def script():
        data = rows(lambda text, colour: {"prompt": text, "chosen": f" {colour}", "rejected": " door"}, 4)
        settings = trl.DPOConfig("out", max_steps=2, per_device_train_batch_size=2, **moving, **QUIET)
        return trained(trl.DPOTrainer(str(model), args=settings, train_dataset=data))

    check_resumes(attempts, script, [1, 2], stop_at=1)


def test_the_weights_of_a_loss_of_sentence_transformers_are_saved(attempts, tmp_path):
    import sentence_transformers as library
    import transformers
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    folder = build("bert", tmp_path / "bert")

    def script():
        transformers.set_seed(0)
        model = library.SentenceTransformer(str(folder))
        data = rows(lambda text, colour: {"first": text, "second": "red", "label": int(colour == "red")}, 16)
        settings = library.SentenceTransformerTrainingArguments("out", max_steps=2, **QUIET)
        return trained(library.SentenceTransformerTrainer(model, settings, data, loss=SoftmaxLoss(model, 32, 2)))

    check_resumes(attempts, script, [1, 2], stop_at=1)
