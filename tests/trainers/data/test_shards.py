import io
import json
import tarfile

import numpy as np
import pytest

from paceline.errors import NotFoundError
from paceline.formats.files.archives import tar_members
from paceline.formats.files.local import local_files
from paceline.formats.inspection import inspect_files, stream_format
from paceline.formats.limits import Limits
from paceline.formats.roles import check_names
from paceline.spec import DataSpec, SpecError
from paceline_trainers import load
from paceline_trainers.engine import TrainingError
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, tarred, train, train_on, written, zipped
from tests.trainers.shards import hub_files, png, stripes, tars

PIXELS, LABELS = stripes(24)
IMAGES, NAMES = list(map(png, PIXELS)), ["ant", "NA", "zebra"]
SAMPLES = [{"cls": f"{label}\n", "png": image} for image, label in zip(IMAGES, LABELS, strict=True)]
DESCRIBED = [
    {"PNG": image, "json": json.dumps({"label": int(label), "id": f"00{row}"}), "txt": f"caption {row}"}
    for row, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True))
]
PLAIN = [{f"set/{LABELS[row]}/cat.{row:02}.png": IMAGES[row] for row in range(at, at + 12)} for at in (0, 12)]

SAME = {
    "tars": tars(SAMPLES, 12),
    "one tar": tars(SAMPLES, 1),
    "compressed": tars(SAMPLES, 2, "w:gz"),
    "in a zip": {"a.zip": zipped({f"set/{name}": each for name, each in tars(SAMPLES, 2).items()})},
    "beside notes and empty shards": tars(SAMPLES, 3)
    | {"README.md": "Hello", "banner.png": IMAGES[0], "a.tar": b"", "b.tar": tarred({}, "w")},
    "json and captions": tars(DESCRIBED, 2),
    "class folders in tars": {f"{at}.tar": tarred(each, "w") for at, each in enumerate(PLAIN)},
    "a mask beside each image": tars([each | {"mask.png": IMAGES[0]} for each in SAMPLES], 2),
    "parquet": hub_files(IMAGES, 3, label=LABELS, rows_a_group=5),
    "parquet in a zip": {"a.zip": zipped(hub_files(IMAGES, 2, label=LABELS))},
    "parquet with names": hub_files(IMAGES, 1, ["a", "b", "c"], label=LABELS, note=["x"] * 24),
}


@pytest.mark.parametrize("files", SAME.values(), ids=SAME)
def test_shards_give_the_model_of_the_same_pixels_as_an_array(files, tmp_path):
    arrays = {"train": dataset(tmp_path, x=PIXELS[..., None], y=LABELS), "validation_fraction": 0}
    expected = train(None, {"data": arrays, "epochs": 1}, tmp_path)
    assert largest_difference(train_on(files, tmp_path, validation_fraction=0).weights, expected.weights) == 0


def test_classes_have_their_names_and_predictions_keep_the_order_and_the_fields(tmp_path):
    labels = np.where(np.arange(24) == 5, -1, LABELS)
    files = hub_files(IMAGES, 2, NAMES, label=labels, id=[f"00{row}" for row in range(24)])
    recorder = train_on(files, tmp_path, {"epochs": 15})
    assert "Left out 1 of 24 rows" in (events := " ".join(recorder.events))
    assert "the first is row 6 of train-00000-of-00002.parquet" in events
    model = load(recorder.latest)
    report = model.report(written(files, tmp_path), keep="id")
    assert report["prediction"].tolist() == [NAMES[each] for each in LABELS]
    assert (report["file"][13], report["id"][13]) == ("row 2 of train-00001-of-00002.parquet", "0013")
    report = model.report(written(tars(SAMPLES, 12), tmp_path))
    assert report["file"].tolist() == [f"shard-{row // 2}.tar: {row:05}.png" for row in range(24)]


def test_any_field_may_be_the_target_or_the_group(tmp_path):
    samples = [{"png": IMAGES[row], "json": json.dumps({"age": row / 3, "who": f"p{row // 4}"})} for row in range(24)]
    recorder = train_on(tars(samples, 2), tmp_path, target="age", split={"group": "who"})
    assert 'Held out 1 of the 6 groups of "who".' in recorder.events
    assert load(recorder.latest).target.task == "regression"


def test_parquet_with_images_is_a_table_if_the_spec_predicts_from_other_columns(tmp_path):
    files = hub_files(IMAGES, 1, label=LABELS, size=LABELS * 2.5)
    model = load(train_on(files, tmp_path, features="size").latest)
    assert (model.data.inputs.columns, len(model.predict(written(files, tmp_path)))) == (["size"], 24)


def changed(row, **files):
    return tars([each | files if at == row else each for at, each in enumerate(SAMPLES)], 2)


WHOLE = tars(SAMPLES, 2)
UNSORTED = {f"{row}.{ending}": SAMPLES[row][ending] for ending in ("png", "cls") for row in range(24)}
BAD = {
    "a corrupt image": (changed(20, png=b"<html>"), "shard-1.tar: 00020.png cannot be read: .* Replace that image"),
    "corrupt json": (changed(20, json="{"), "shard-1.tar: 00020.json is not valid JSON .* remove it"),
    "two images": (changed(20, jpg=IMAGES[0]), 'shard-1.tar: the sample "00020" has the images png, jpg, so name'),
    "cut short": (WHOLE | {"shard-1.tar": WHOLE["shard-1.tar"][:5200]}, "shard-1.tar cannot be read: .*copy it again"),
    "a damaged header": (
        WHOLE | {"shard-1.tar": WHOLE["shard-1.tar"][:4096] + b"x" * 512 + WHOLE["shard-1.tar"][4608:]},
        "shard-1.tar cannot be read: it is damaged or cut short after 4,096 bytes",
    ),
    "unsorted": ({"a.tar": tarred(UNSORTED, "w")}, "a.tar: 0.cls has no image beside it.*--sort=name"),
    "only captions": (tars([{"png": each, "txt": "a"} for each in IMAGES], 2), "name one of the fields txt in data.t"),
    "two sets": ({"train.tar": WHOLE["shard-0.tar"], "test.tar": WHOLE["shard-1.tar"]}, "make each a dataset"),
    "no bytes": (
        hub_files([*IMAGES[1:], None], 1, label=LABELS),
        "row 24 of train-.*parquet has no image .* Remove the row",
    ),
    "no such class": (hub_files(IMAGES, 1, NAMES[:2], label=LABELS), "row 17 of .* has the class 2 .* classes 0 to 1"),
}


@pytest.mark.parametrize(("files", "message"), BAD.values(), ids=BAD)
def test_a_bad_shard_names_the_file_the_row_and_the_remedy(files, message, tmp_path):
    with pytest.raises(TrainingError, match=message) as caught:
        train_on(files, tmp_path)
    assert caught.value.kind == "data"


@pytest.mark.parametrize(
    ("files", "columns"), [(SAME["json and captions"], "label, id, txt"), (SAME["parquet in a zip"], "label")]
)
def test_inspection_finds_the_fields_so_that_a_wrong_name_is_refused_at_once(files, columns):
    found = inspect_files(files, lambda name: io.BytesIO(files[name]), Limits())
    assert (found.form, ", ".join(found.shards.columns), found.problem) == ("images", columns, None)
    check_names(DataSpec(target="label", image_size=8), "train", found, "needed")
    with pytest.raises(SpecError, match='did you mean "label"'):
        check_names(DataSpec(target="lable"), "train", found, "needed")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0.tar", "0.parquet", "0_stats.json"], "webdataset"),
        (["0.tar.gz", "1.tar.gz"], None),
        (["data/a.parquet", "README.md", "_SUCCESS"], "parquet"),
        (["a.jsonl", "b.JSONL"], "jsonl"),
        (["a.jsonl.gz"], None),
        (["a.csv"], None),
        (["cat/a.jpg", "dog/b.jpg", "metadata.parquet", "old.tar"], "images"),
        (["config.json", "model.safetensors"], None),
    ],
)
def test_the_names_tell_which_files_can_be_streamed(names, expected):
    assert stream_format(names) == expected


def test_a_range_in_braces_names_shards_and_none_may_be_missing(tmp_path):
    for number in (8, 9, 10, 11, 13):
        (tmp_path / f"s-{number:03}.tar").touch()
    assert list(local_files([tmp_path / "s-{009..011}.tar"])) == ["s-009.tar", "s-010.tar", "s-011.tar"]
    with pytest.raises(NotFoundError, match=r"s-012\.tar"):
        local_files([tmp_path / "s-{009..013}.tar"])


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tars_of_each_format_give_their_names_and_bytes_and_a_changed_header_is_noticed(form):
    names = ["a.png", "größe/犬.png", "n" * 96 + ".png", "folder/" * 20 + "b.png", "two\nlines.png"]
    files = {name: name.encode() * number**3 for number, name in enumerate(names)}
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as tar:
        for name, content in files.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    assert {name: each.read() for name, each in tar_members(io.BytesIO(file.getvalue()), Limits())} == files
    for at in set(range(512)) - {154, 155}:  # those end the checksum
        (damaged := bytearray(file.getvalue()))[at] ^= 1
        with pytest.raises(tarfile.ReadError):
            list(tar_members(io.BytesIO(damaged), Limits()))
