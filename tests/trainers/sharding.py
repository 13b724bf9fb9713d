"""Compares jobs that have `shard_weights` with unsharded ones. Many jobs share each set of ranks."""

import traceback

from tests.trainers.ranks import assert_same_training, first_rank


def _each(group, how, jobs):
    results = []
    for job in jobs:
        try:
            results.append(how(group, *job))
        except Exception as error:
            raise RuntimeError(f"{job[0]}: {traceback.format_exc()}") from error
    return results


def sharded_runs(how, specs, folder, sizes=(2, 3, 4), moves=(2, 4, 3), **options):
    """For each spec by name: its unsharded run, and by their names its sharded ones, on each of `sizes` and on a move.

    `how(group, spec, folder, resume, stop_at)` trains. The move stops after steps 1 and 2, within the first epoch.
    A GPU stops a step later, so there it is one stop, after step 2.
    """
    moves = moves[-2:] if options.get("device") == "cuda" else moves

    def attempt(ranks, shard=True, after=None, stop_at=None):
        resumes = [each.latest for each in after] if after else [None] * len(specs)
        jobs = [
            (spec | {"shard_weights": shard}, folder, resume, stop_at)
            for spec, resume in zip(specs.values(), resumes, strict=True)
        ]
        return first_rank(ranks, _each, how, jobs, **options)

    whole, moved = attempt(1, shard=False), None
    for ranks in moves[:-1]:
        moved = attempt(ranks, after=moved, stop_at=1)
        assert not any(each.epochs for each in moved)
    runs = {"moved": attempt(moves[-1], after=moved)} | {f"on {ranks}": attempt(ranks) for ranks in sizes}
    return {name: (whole[at], {key: each[at] for key, each in runs.items()}) for at, name in enumerate(specs)}


def assert_all_same(whole, sharded):
    for name, run in sharded.items():
        assert not (run.latest / "model.safetensors").exists(), f"the run {name} was not sharded"
        assert_same_training(run, whole)
