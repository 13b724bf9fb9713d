"""Optuna in one process, with the data in memory and no checkpoints: the limit for a sweep on one core."""

import time

import optuna

from benchmarks.speed.race.peers.contest import OPTIONS, images, report
from benchmarks.speed.race.peers.tuning import accuracies

DATA = images("train"), images("validation")


def objective(trial):
    lr, size = trial.suggest_float("lr", 1e-5, 1e-1, log=True), trial.suggest_categorical("size", [64, 128, 256])
    for epoch, accuracy in enumerate(accuracies(lr, size, DATA), start=1):
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy


optuna.logging.set_verbosity(optuna.logging.WARNING)
pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0), pruner=pruner)
began = time.perf_counter()
study.optimize(objective, OPTIONS.trials)
report(seconds=time.perf_counter() - began, epochs=sum(each.last_step for each in study.trials), best=study.best_value)
