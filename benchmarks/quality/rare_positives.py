"""F1 with 5% positives and `threshold: auto`, against boosting with the threshold that is best on the test rows."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score, precision_recall_curve

from paceline_trainers import load, train

ROWS = 10_000


def compare(seed, folder):
    x, y = make_classification(2 * ROWS, 20, n_informative=6, weights=[0.955], random_state=seed)
    frame = pd.DataFrame(x).add_prefix("x").assign(label=y)
    frame[:ROWS].to_csv(folder / "train.csv", index=False)
    spec = {"trainer": {"kind": "supervised", "threshold": "auto"}, "data": {"train": folder / "train.csv"}}
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        model = load(train(spec, folder / "out"))
    seconds, ours = time.perf_counter() - began, f1_score(y[ROWS:], model.predict(frame[ROWS:]))
    boosting = HistGradientBoostingClassifier(random_state=0).fit(x[:ROWS], y[:ROWS])
    precision, recall, _ = precision_recall_curve(y[ROWS:], boosting.predict_proba(x[ROWS:])[:, 1])
    theirs = (2 * precision * recall / (precision + recall).clip(min=1e-30)).max()
    print(f"{y.mean():.1%} positives: Paceline {ours:.3f} in {seconds:.0f} s, boosting {theirs:.3f}", flush=True)


if __name__ == "__main__":
    for seed in range(2):
        with tempfile.TemporaryDirectory() as folder:
            compare(seed, Path(folder))
