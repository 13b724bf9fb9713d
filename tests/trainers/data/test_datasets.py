"""The same data, saved in each of the ways that people save it, gives the same model."""

import gzip
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.formats.roles import BUILTINS
from paceline_trainers.data.arrays import read_array
from paceline_trainers.data.cache import Decoded, Location
from paceline_trainers.data.splits.methods import split_rows
from paceline_trainers.data.targets import guess_task
from paceline_trainers.engine import TrainingError
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, train, train_on, zipped

X = np.random.default_rng(0).integers(0, 256, (30, 4, 6), dtype=np.uint8)
Y = (np.arange(30) % 3).astype(np.uint8)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


SAME = {
    "compressed": {"a.npz": npz(np.savez_compressed, x=X, y=Y)},
    "capitals": {"A.NPZ": npz(X=X, Y=Y)},
    "other names": {"a.npz": npz(images=X, labels=Y, ids=np.arange(30))},
    "no names": {"a.npz": npz(arr_0=X, arr_1=Y)},
    "a pickled array beside them": {"a.npz": npz(x=X, y=Y, notes=np.array([{}], dtype=object))},
    "two npy": {"x.npy": npy(X), "y.npy": npy(Y)},
    "two npy, as scikit-learn names them": {"X_train.npy": npy(X), "y_train.npy.gz": gzip.compress(npy(Y))},
    "zipped on a Mac": {"a.zip": zipped({"d/x.npy": npy(X), "d/y.npy": npy(Y), "__MACOSX/d/._x.npy": b"junk"})},
    "idx": {"b": idx(X), "a": idx(Y)},
    "idx, gzipped": {"images.gz": gzip.compress(idx(X)), "labels.gz": gzip.compress(idx(Y))},
    "idx, unpacked but still called gz": {"images.gz": idx(X), "labels.gz": idx(Y)},
    "by column": {"a.npz": npz(x=np.asfortranarray(X), y=Y)},
    "one channel": {"a.npz": npz(x=X[..., None], y=Y)},
    "big-endian labels": {"a.npz": npz(x=X, y=Y.astype(">u4"))},
    "labels as floats in a column": {"a.npz": npz(x=X, y=Y[:, None].astype(np.float32))},
    "labels as bytes": {"a.npz": npz(x=X, y=Y.astype("S"))},
    "one-hot": {"a.npz": npz(x=X, y=np.eye(3)[Y])},
}


@pytest.mark.parametrize("files", SAME.values(), ids=SAME)
def test_each_way_of_saving_gives_the_clean_files_model(files, tmp_path):
    clean = train_on({"a.npz": npz(x=X, y=Y)}, tmp_path)
    assert largest_difference(train_on(files, tmp_path).weights, clean.weights) < 1e-6


def with_nan():
    x = X.astype(np.float32)
    x[17, 2, 3] = np.nan
    return x


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 0xFF]) + content[position + 1 :]


BAD = {
    "a pickle": ({"a.bin": b"\x80\x04\x95\0\0\1"}, "a.bin cannot be read: it is not a table.* nor an IDX"),
    "empty": ({"a.npz": b""}, "a.npz cannot be read: it is empty"),
    "a cut zip": ({"a.npz": npz(x=X, y=Y)[:-40]}, "a.npz cannot be read"),
    "a flipped byte": ({"a.npz": flipped(npz(x=X, y=Y), 400)}, "a.npz.* cannot be read: Bad CRC"),
    "a cut npy": ({"x.npy": npy(X)[:-1], "y.npy": npy(Y)}, "x.npy cannot be read: it ends before"),
    "a cut gzip": ({"i.gz": gzip.compress(idx(X))[:-30], "l": idx(Y)}, "i.gz cannot be read"),
    "too long": ({"i": idx(X) + b"0", "l": idx(Y)}, "i cannot be read: it holds more"),
    "a header that lies": ({"i": struct.pack(">HBB3I", 0, 8, 3, *[2**31] * 3), "l": idx(Y)}, "i claims the shape"),
    "an endless header": ({"x.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff"}, "x.npy cannot be read: its header"),
    "pickled": ({"a.npz": npz(x=X, y=Y.astype(object))}, r'a.npz \(array "y"\) holds pickled'),
    "nan": ({"a.npz": npz(x=with_nan(), y=Y)}, r'a.npz \(array "x"\) holds nan in row 17'),
    "nan by column": ({"a.npz": npz(x=np.asfortranarray(with_nan()), y=Y)}, "holds nan in row 17"),
    "no rows": ({"a.npz": npz(x=X[:0], y=Y[:0])}, "a.npz.* is empty"),
    "unequal": ({"x.npy": npy(X), "y.npy": npy(Y[1:])}, "x.npy has 30 rows, but y.npy has 29"),
    "one class": ({"a.npz": npz(x=X, y=Y * 0)}, "a.npz.* has only one class"),
    "words as inputs": ({"a.npz": npz(x=X.astype(str), y=Y)}, "a.npz.* holds text"),
    "complex": ({"a.npz": npz(x=X * 1j, y=Y)}, "a.npz.* has the type complex"),
    "no labels": ({"x.npy": npy(X)}, "needs both inputs and a target"),
    "two sets at once": ({"a": idx(X), "b": idx(Y), "c": idx(X), "d": idx(Y)}, 'a and c both hold "x"'),
    "ambiguous": ({"a.npz": npz(x_train=X, y_train=Y, x_test=X, y_test=Y)}, "name it in data.target"),
}


@pytest.mark.parametrize(("files", "message"), BAD.values(), ids=BAD)
def test_a_bad_file_fails_as_data_and_names_the_cause(files, message, tmp_path):
    with pytest.raises(TrainingError, match=message) as caught:
        train_on(files, tmp_path)
    assert caught.value.kind == "data"
    assert not list(tmp_path.rglob("*draft*"))


def test_arrays_can_be_named_where_they_are_ambiguous(tmp_path):
    files = {"a.npz": npz(x_train=X, y_train=Y, x_test=X[:9], y_test=Y[:9])}
    recorder = train_on(files, tmp_path, features=["x_test"], target="y_test", validation_fraction=0)
    assert "Read 9 training and 0 validation images" in recorder.events[0]


def test_a_validation_class_that_training_lacks_is_named(tmp_path):
    data = {"train": dataset(tmp_path, x=X, y=Y), "validation": dataset(tmp_path, x=X[:3], y=[0, 7, 1])}
    with pytest.raises(TrainingError, match="has the class 7 in row 1"):
        train(None, {"data": data}, tmp_path)


def test_a_convolutional_network_on_a_table_says_what_to_use(tmp_path):
    with pytest.raises(TrainingError, match=r"needs images.*use mlp"):
        train(None, {"trainer": {"kind": "supervised", "network": "cnn"}, "data": "builtin:wine"}, tmp_path)


@pytest.mark.parametrize("name", BUILTINS)
def test_the_api_knows_the_built_in_shapes_and_a_second_reader_decodes_nothing(name, tmp_path):
    location = Location(name, tmp_path)
    assert {array: read_array(location, array).values.shape for array in "xy"} == BUILTINS[name]
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.npy")}
    assert len(written) == 2
    assert isinstance(read_array(location, "x").values, np.memmap)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.npy")} == written


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (np.arange(5000) % 1000, "classification"),
        (np.arange(5000) % 60 + 18, "regression"),
        (np.arange(100), "regression"),
        (np.array([120_000, 95_000, 310_000, 99_500]), "regression"),
        (np.array([0.5, 1.5] * 10), "regression"),
    ],
    ids=["a thousand classes", "ages", "all different", "a few prices", "halves"],
)
def test_the_task_follows_the_target(values, task):
    assert guess_task(Decoded(values, "y")) == task


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.floats(0, 0.95), st.integers(0, 99))
def test_a_split_of_sorted_rows_gives_each_class_its_share_and_leaves_it_a_row(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    train_rows, held = split_rows(len(labels), fraction, seed, labels)
    assert sorted([*train_rows, *held]) == list(range(len(labels)))
    assert set(labels[train_rows]) == set(labels)
    for label, count in enumerate(counts):
        assert abs((labels[held] == label).sum() - count * fraction) <= 1 + 1e-9


def test_a_split_is_shuffled_by_the_seed():
    first, second = (split_rows(1000, 0.1, seed, None)[1] for seed in (0, 1))
    assert len(first) == 100
    assert len(set(first) & set(second)) < 30
    assert len(set(np.diff(first))) > 5
