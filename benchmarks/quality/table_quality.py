"""The smallest spec against HistGradientBoosting's defaults, on the same five splits of 80 : 20.

    python -m benchmarks.quality.table_quality [FOLDER] [TABLE ...]

FOLDER holds the public tables that `PUBLIC` names. Without it, only scikit-learn's own four are scored.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import sklearn.datasets
from python_calamine import CalamineWorkbook
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split

from paceline_trainers import load, train

SPLITS = 5


@dataclass(frozen=True)
class Table:
    target: str | int
    """A name or a position."""
    classes: bool = False
    options: dict = field(default_factory=dict)
    """For `pandas.read_csv`."""
    dates: dict = field(default_factory=dict)
    """The format of each column of dates or times. Boosting gets them as seconds."""


NO_HEADER = {"header": None}
PUBLIC = {
    "monthly-car-sales.csv": Table("Sales", dates={"Month": "%Y-%m"}),
    "breast-cancer.csv": Table(-1, True, NO_HEADER | {"quotechar": "'"}),
    "mpg.csv": Table("mpg"),
    "housing.data": Table(-1, options=NO_HEADER | {"sep": r"\s+"}),
    "credit.csv": Table("default", True),
    "Concrete_Data.xls": Table(-1),
    "AmesHousing.csv": Table("SalePrice"),
    "abalone.csv": Table(-1, options=NO_HEADER),
    "winequality-white.csv": Table("quality", True),
    "taxis.csv": Table("fare", dates={"pickup": "ISO8601", "dropoff": "ISO8601"}),
    "telco.csv": Table("Churn", True, {"na_values": " "}),
    "AirQualityUCI.csv": Table("CO_GT", dates={"Date": "%d/%m/%Y", "Time": "%H:%M:%S"}),
    "AirQuality-semicolon.csv": Table(
        2, options=NO_HEADER | {"sep": ";", "decimal": ","}, dates={"column 1": "%d/%m/%Y", "column 2": "%H.%M.%S"}
    ),
    "adult.data.gz": Table(-1, True, NO_HEADER | {"skipinitialspace": True, "na_values": "?"}),
    "pollution.csv": Table("pm2.5"),
}
BUILT_IN = {name: Table("target", name != "diabetes") for name in ("wine", "breast_cancer", "digits", "diabetes")}


def read(folder, name):
    """The table's rows that have a target, as pandas reads them, and the target's name."""
    table = (PUBLIC | BUILT_IN)[name]
    if name in BUILT_IN:
        frame = getattr(sklearn.datasets, f"load_{name}")(as_frame=True).frame
    elif name.endswith(".xls"):
        header, *rows = CalamineWorkbook.from_path(folder / name).get_sheet_by_index(0).to_python()
        frame = pd.DataFrame(rows, columns=header)
    else:
        frame = pd.read_csv(folder / name, **table.options).dropna(axis=1, how="all")
    frame.columns = [each.strip() if isinstance(each, str) else f"column {each + 1}" for each in frame.columns]
    target = table.target if isinstance(table.target, str) else frame.columns[table.target]
    return frame.dropna(subset=target), target


def for_boosting(frame, table):
    """Boosting takes up to 255 categories a column, and gets every column that it can take."""
    columns = {}
    for name, column in frame.items():
        if name in table.dates:
            columns[name] = (pd.to_datetime(column, format=table.dates[name]) - pd.Timestamp(0)).dt.total_seconds()
        elif pd.api.types.is_numeric_dtype(column):
            columns[name] = column
        elif column.nunique() <= 255:
            columns[name] = column.astype("category")
    return pd.DataFrame(columns)


def split_of(frame, target, table, number):
    strata = frame[target] if table.classes else None
    return train_test_split(np.arange(len(frame)), test_size=0.2, random_state=number, stratify=strata)


def paceline(frame, target, training, test, more):
    no_plots = mock.patch("paceline_trainers.local._Console.write_artifacts")  # the service draws them on request
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), no_plots:
        frame.iloc[training].to_csv(path := Path(folder, "train.csv"), index=False)
        spec = {"trainer": "supervised", "data": {"train": path, "target": target}} | more
        model = load(train(spec, Path(folder, "out")))
        return model.predict(frame.iloc[test].drop(columns=target))


def boosting(frame, target, training, test, table):
    inputs = for_boosting(frame.drop(columns=target), table)
    model = (HistGradientBoostingClassifier if table.classes else HistGradientBoostingRegressor)(random_state=0)
    return model.fit(inputs.iloc[training], frame[target].iloc[training]).predict(inputs.iloc[test])


def compare(folder, name, changes):
    """Paceline's mean score and CPU seconds, and boosting's."""
    table, (frame, target) = (PUBLIC | BUILT_IN)[name], read(folder, name)
    score, results = accuracy_score if table.classes else r2_score, []
    for number in range(SPLITS):
        training, test = split_of(frame, target, table, number)
        for method, more in ((paceline, (changes,)), (boosting, (table,))):
            began = time.process_time()
            predictions = method(frame, target, training, test, *more)
            results += [score(frame[target].iloc[test], predictions), time.process_time() - began]
    means = ours, our_time, theirs, their_time = np.reshape(results, (SPLITS, 4)).mean(0)
    figures = f"{ours:.3f} | {theirs:.3f} | {ours - theirs:+.3f} | {our_time:.1f} | {their_time:.1f}"
    print(f"| `{name}` | {len(frame):,} | {'accuracy' if table.classes else 'R²'} | {figures} |", flush=True)
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="of the public tables")
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--spec", type=json.loads, default={}, help="fields to set, as JSON")
    arguments = parser.parse_args()
    names = arguments.tables or (PUBLIC if arguments.folder else BUILT_IN)
    ours, _, theirs, _ = np.mean([compare(arguments.folder, name, arguments.spec) for name in names], 0)
    print(f"mean: Paceline {ours:.3f}, boosting {theirs:.3f}")
