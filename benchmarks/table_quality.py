"""Every default, against scikit-learn's linear models, on the built-in tables written as CSV. Ten splits of 80 : 20."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import sklearn.datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from paceline_trainers import load, train


def write(path, names, x, y):
    np.savetxt(path, np.column_stack([x, y]), "%.10g", ",", header=",".join([*names, "target"]), comments="")
    return path


def compare(name, split, folder):
    data, regression = getattr(sklearn.datasets, f"load_{name}")(), name == "diabetes"
    strata = None if regression else data.target
    x, x_test, y, y_test = train_test_split(data.data, data.target, test_size=0.2, random_state=split, stratify=strata)
    spec = {"trainer": "supervised", "data": {"train": write(folder / "train.csv", data.feature_names, x, y)}}
    with contextlib.redirect_stdout(io.StringIO()):
        model = load(train(spec, folder / "out"))
    ours = model.predict_dataset(write(folder / "test.csv", data.feature_names, x_test, y_test))
    linear = make_pipeline(StandardScaler(), Ridge() if regression else LogisticRegression(max_iter=5000))
    score = r2_score if regression else accuracy_score
    return score(y_test, ours), score(y_test, linear.fit(x, y).predict(x_test))


if __name__ == "__main__":
    for name in ("wine", "breast_cancer", "digits", "diabetes"):
        with tempfile.TemporaryDirectory() as folder:
            scores = [compare(name, split, Path(tempfile.mkdtemp(dir=folder))) for split in range(10)]
        ours, theirs = np.mean(scores, axis=0)
        print(f"{name}: Paceline {ours:.3f}, scikit-learn {theirs:.3f}, difference {ours - theirs:+.3f}", flush=True)
