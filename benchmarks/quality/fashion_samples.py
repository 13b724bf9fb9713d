"""The generative examples on one thread each, and what a `supervised` classifier sees in 2,000 of their samples."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality.training import trained
from paceline.formats.files.local import LocalSpec
from tests.harness.compose import ROOT

EXAMPLES = ROOT / "examples" / "generative"
SAMPLES = 2000


def changed(spec, more):
    """The spec in that file, with the fields in `more` set."""
    local = LocalSpec(spec, more)
    return local.document(local.paths)


def measure(spec, folder, judge, more):
    model, _, seconds = trained(changed(spec, more), out := folder / spec.stem)
    minutes = seconds / 60
    scores = ", ".join(f"{name} {value:.4g}" for name, value in model.manifest.metrics.items() if "val/" in name)
    print(f"{spec.stem}: {minutes:.1f} minutes of CPU; the best checkpoint, of epoch {model.manifest.epoch}: {scores}")
    shares = np.bincount(judge.predict(model.sample(SAMPLES)), minlength=10) / SAMPLES
    print(f"  each class has from {shares.min():.1%} to {shares.max():.1%} of the samples")
    if model.data.target:
        asked = [(judge.predict(model.sample(SAMPLES // 10, seed=each, label=each)) == each) for each in range(10)]
        print(f"  {np.mean(asked):.1%} are of the class asked for; of the worst class, {np.mean(asked, 1).min():.1%}")
    model.sampler().write(out / f"{spec.stem}.png", 100, 0, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints and the pictures")
    parser.add_argument("specs", type=Path, nargs="*", default=sorted(EXAMPLES.glob("fashion-*.yaml")))
    parser.add_argument("--spec", type=json.loads, default={}, help="fields to set, also for the classifier, as JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    judge = changed(ROOT / "examples" / "fashion-mnist.yaml", arguments.spec)
    classifier = trained(judge, arguments.folder / "judge").model
    print(f"the classifier's test accuracy is {classifier.manifest.metrics['val/accuracy']:.4f}")
    for spec in arguments.specs:
        measure(spec, arguments.folder, classifier, arguments.spec)
