"""Whether a watched metric is to rise or to fall."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.spec import BestSpec, SpecError, TrainingSpec, parse_job, parse_new_job, validate
from paceline.spec.sweep import parse_sweep
from paceline_trainers import train
from paceline_trainers.engine import TrainingError
from tests.trainers.toys import Line, fit, points

RISING = "auc roc_auc AUROC f1 F1-macro precision@5 recall average_precision acc top5 acc_top1 mIoU dice mAP50 bleu4 "
RISING += "rougeL psnr episode_reward valAccuracy accuracy/top1 reconstruction_psnr r2 mutual_information spread return"
FALLING = "loss MAE mse_x perplexity wer fid top5_error dice_loss reward_model_loss valLoss loss_layer2 reconstruction"
IN_DOUBT = "score accumulated bitmap sauce confidence terror reward_std neg_log_loss loss_dice error_recall größe 分数"
SCORES = [0.6, 0.9, 0.5, 0.7]


@pytest.mark.parametrize(("names", "mode"), [(RISING, "max"), (FALLING, "min"), (IN_DOUBT, None)])
def test_the_words_of_a_name_give_its_mode(names, mode):
    assert {name: BestSpec(metric=f"val/{name}").mode for name in names.split()} == dict.fromkeys(names.split(), mode)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.from_regex(r"[a-zA-Z0-9_@/é-]{1,20}", fullmatch=True), st.sampled_from([None, "min", "max"]))
def test_a_stored_spec_keeps_its_mode(metric, mode):
    spec = validate(TrainingSpec, {"best": {"metric": metric, "mode": mode}})
    assert mode in (None, spec.best.mode)
    assert validate(TrainingSpec, spec.model_dump(mode="json")) == spec


def scored(name, spec, folder, best=Line.best, **options):
    """An epoch has two steps, and ends with the next of SCORES."""
    members = {"score": lambda self, _: {name: SCORES[self.at // 2]}, "best": best}
    trainer = type("Scored", (Line,), members)
    return fit(None, trainer, {"batch_size": 5, "epochs": len(SCORES)} | spec, folder, 10, points(3), **options)


def best_score(recorder):
    return SCORES[[each.epoch for each in recorder.saved if each.improved][-1] - 1]


def warnings(recorder):
    return [event for event in recorder.events if ".mode" in event]


def test_the_best_auc_is_the_highest(tmp_path):
    recorder = scored("auc", {"best": "val/auc"}, tmp_path)
    assert (best_score(recorder), warnings(recorder)) == (0.9, [])


def test_a_job_that_was_stored_with_min_goes_on_with_it(tmp_path):
    spec = {"best": {"metric": "val/auc", "mode": "min"}}
    after = scored("auc", spec, tmp_path, resume=scored("auc", spec, tmp_path, stop_at=3).latest)
    assert (best_score(after), warnings(after)) == (0.5, [])


@pytest.mark.parametrize(
    ("path", "more"), [("best", {}), ("early_stopping", {"patience": 9}), ("schedule", {"kind": "plateau"})]
)
def test_in_a_stored_spec_an_unknown_name_is_to_fall_and_the_user_is_warned_once(path, more, tmp_path):
    spec = {path: {"metric": "val/quality", **more}}
    before = scored("quality", spec, tmp_path, best=None, stop_at=3)
    (warning,) = warnings(before)
    assert all(words in warning for words in ('"val/quality"', "lower counts as better", f"Set {path}.mode"))
    manifest = json.loads((before.latest / "manifest.json").read_text())
    assert before.spec[path]["mode"] == manifest["spec"][path]["mode"] == "min"
    assert not warnings(scored("quality", spec, tmp_path, best=None, resume=before.latest))


@pytest.mark.parametrize(
    ("path", "more"), [("best", {}), ("early_stopping", {"patience": 9}), ("schedule", {"kind": "plateau"})]
)
def test_a_new_spec_with_an_unknown_name_is_refused_and_a_stored_one_opens(path, more, tmp_path):
    spec = {"trainer": {"kind": "custom", "factory": "own:build"}, path: {"metric": "val/quality", **more}}
    sweep = {"sweep": {"parameters": {"seed": [1, 2]}, "metric": "val/loss"}}
    for submit in (parse_new_job, lambda given: parse_sweep(given | sweep), lambda given: train(given, tmp_path)):
        with pytest.raises(SpecError, match=rf'^{path}\.mode: is required, as "val/quality"'):
            submit(spec)
    assert getattr(parse_job(spec), path).metric == "val/quality"


def test_a_trainers_own_best_metric_of_unknown_name_is_refused_unless_its_job_has_begun(tmp_path):
    with pytest.raises(TrainingError, match=r'best\.mode.*"val/quality"'):
        scored("quality", {}, tmp_path, BestSpec(metric="val/quality"))
    before = scored("quality", {}, tmp_path, BestSpec(metric="val/quality", mode="min"), stop_at=3)
    assert best_score(scored("quality", {}, tmp_path, BestSpec(metric="val/quality"), resume=before.latest)) == 0.5


def test_a_mode_that_is_given_silences_the_warning(tmp_path):
    assert not warnings(scored("quality", {"best": {"metric": "val/quality", "mode": "min"}}, tmp_path))
