import json
from unittest import mock

import numpy as np
import pytest

from paceline_trainers import load
from paceline_trainers.data.streaming import image_formats
from paceline_trainers.engine import TrainingError
from tests.trainers.jobs import tarred, written
from tests.trainers.ranks import assert_same_training, first_rank
from tests.trainers.shards import hub_files, png, stripes, tars
from tests.trainers.streaming.shards import Counted, size_of, streamed

ROWS, NAMES = 120, ["ant", "bee", "cat"]
PIXELS, LABELS = stripes(ROWS)
PIXELS[:, -1, -1] = np.arange(ROWS)
IMAGES = list(map(png, PIXELS))
SPEC = {"batch_size": 12, "chunk_size": 4}


def layouts(images, labels):
    """The same rows in each way that images can be streamed."""
    rows = list(enumerate(zip(images, labels, strict=True)))
    files = {f"set/{NAMES[label]}/{row:03}.png": image for row, (image, label) in rows}
    table = "file_name;label\n" + "".join(f"{row:03}.png;{NAMES[label]}\n" for row, (_, label) in reversed(rows))
    return {
        "tars": tars([{"cls": str(label), "png": image} for _, (image, label) in rows], 5),
        "json": tars([{"png": image, "json": json.dumps({"label": NAMES[label]})} for _, (image, label) in rows], 5),
        "plain tar": {"set.tar": tarred(files, "w")},
        "parquet": hub_files(images, 5, NAMES, rows_a_group=6, label=labels),
        "folder": files | {"set/notes.txt": "Hello"},
        "metadata": {f"{row:03}.png": image for row, (image, _) in rows} | {"metadata.csv": table},
    }


LAYOUTS = layouts(IMAGES, LABELS)


def small_blocks(layout, sample_rows=10_000):
    """Of about six images, and four of them to a window."""
    block_bytes = {"parquet": 1, "plain tar": 6000, "folder": 90_000, "metadata": 90_000}.get(layout, 12_000)
    return mock.patch.dict(vars(image_formats.FOLDER), lanes=4, block_bytes=block_bytes, sample_rows=sample_rows)


def rows_of(recorder):
    return [row for batch in recorder.batches for row in batch.inputs[:, -1, -1, 0].tolist()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_image_comes_once_an_epoch_with_its_pixels_and_its_class_in_mixed_batches(layout, tmp_path):
    with small_blocks(layout):
        spec, data = SPEC | {"epochs": 2, "chunk_size": 12}, {"validation_fraction": 0}
        recorder = streamed(written(LAYOUTS[layout], tmp_path), tmp_path, spec, data=data, ranged=Counted)
    first, second = np.split(np.array(rows := rows_of(recorder)), 2)
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first.tolist() != second.tolist()
    np.testing.assert_array_equal(np.concatenate([each.inputs[..., 0] for each in recorder.batches]), PIXELS[rows])
    np.testing.assert_array_equal(np.concatenate([each.targets for each in recorder.batches]), LABELS[rows])
    assert all(len(each.targets.unique()) > 1 for each in recorder.batches)


def train_on_ranks(group, path, folder, layout, **options):
    with small_blocks(layout):
        recorder = streamed(path, folder, SPEC | {"epochs": 2}, group, {"augment": {"shift": 1}}, **options)
    recorder.batches = None
    return recorder


@pytest.mark.parametrize("layout", ["tars", "parquet", "folder"])
def test_images_have_the_same_bits_on_any_ranks_and_after_a_resume(layout, tmp_path):
    arguments = written(LAYOUTS[layout], tmp_path), tmp_path, layout
    one = first_rank(1, train_on_ranks, *arguments, forked=True)
    for ranks in (2, 3):
        assert_same_training(one, first_rank(ranks, train_on_ranks, *arguments, forked=True))
    stopped = train_on_ranks(None, *arguments, stop_at=7)
    resumed = train_on_ranks(None, *arguments, resume=stopped.latest)
    resumed.epochs = stopped.epochs + resumed.epochs
    assert_same_training(train_on_ranks(None, *arguments), resumed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_class_that_the_sample_lacks_is_known_from_the_index(layout, tmp_path):
    labels = np.r_[LABELS[:-1].clip(max=1), 2]
    with small_blocks(layout, sample_rows=8):
        recorder = streamed(written(layouts(IMAGES, labels)[layout], tmp_path), tmp_path, SPEC)
    target = load(recorder.latest).target
    assert (target.classes, target.counts[2]) == ([0, 1, 2] if layout == "tars" else NAMES, 1)
    assert sum(each.targets.tolist().count(2) for each in recorder.batches) == 1


@pytest.mark.parametrize(
    ("layout", "place"),
    [
        ("tars", "shard-4.tar: 00100.png"),
        ("parquet", "row 5 of train-00004-of-00005.parquet"),
        ("folder", "set/cat/100.png"),
    ],
)
def test_a_corrupt_image_fails_the_job_with_its_place_and_the_remedy(layout, place, tmp_path):
    files = layouts([*IMAGES[:100], IMAGES[100][:60], *IMAGES[101:]], LABELS)[layout]
    with small_blocks(layout, sample_rows=8), pytest.raises(TrainingError) as caught:
        streamed(written(files, tmp_path), tmp_path, SPEC)
    assert caught.value.kind == "data"
    assert f"{place} cannot be read" in str(caught.value)
    assert str(caught.value).endswith("Replace that image, or remove it")


@pytest.mark.parametrize("layout", ["tars", "parquet"])
def test_the_sample_of_images_that_decode_to_much_is_bounded_by_its_bytes(layout, tmp_path):
    files = layouts(IMAGES * 20, np.tile(LABELS, 20))[layout]
    streamed(written(files, tmp_path), tmp_path, SPEC, data={"image_size": 200}, stop_at=1)
    (pixels,) = (tmp_path / "cache").rglob("pixels.npy")
    assert 500 <= len(np.load(pixels, "r")) < 550
    assert size_of(tmp_path / "cache") < 32e6


def test_compressed_tars_are_refused_with_the_remedy(tmp_path):
    files = tars([{"cls": "1", "png": each} for each in IMAGES], 2, "w:gz")
    with pytest.raises(TrainingError, match=r"shard-0.tar.gz is compressed, and so cannot be read by range; unpack"):
        streamed(written(files, tmp_path), tmp_path)


@pytest.mark.parametrize("layout", ["tars", "metadata"])
def test_no_image_of_a_held_out_group_is_trained_on_and_numbers_are_targets(layout, tmp_path):
    fields = [{"who": f"p{row % 10}", "size": row / 2} for row in range(ROWS)]
    table = "file_name,who,size\n" + "".join(f"{row:03}.png,p{row % 10},{row / 2}\n" for row in range(ROWS))
    files = tars([{"png": image, "json": json.dumps(each)} for image, each in zip(IMAGES, fields, strict=True)], 5)
    files = files if layout == "tars" else LAYOUTS["metadata"] | {"metadata.csv": table}
    with small_blocks(layout):
        recorder = streamed(
            written(files, tmp_path), tmp_path, SPEC, data={"target": "size", "split": {"group": "who"}}
        )
    rows, target = np.array(rows_of(recorder)), load(recorder.latest).target
    assert np.unique(rows % 10, return_counts=True)[1].tolist() == [12] * 9
    sizes = np.concatenate([each.targets[:, 0] for each in recorder.batches]) * target.std + target.mean
    np.testing.assert_allclose(sizes, rows / 2, atol=1e-4)


def test_no_copy_of_a_held_out_image_is_trained_on(tmp_path):
    picks = np.arange(3 * ROWS) % 40
    files = layouts([IMAGES[each] for each in picks], picks % 3)["tars"]
    with small_blocks("tars"):
        recorder = streamed(written(files, tmp_path), tmp_path, SPEC)
    held_out = load(recorder.latest).data.held_out.groups
    assert held_out > 0
    assert np.unique(rows_of(recorder), return_counts=True)[1].tolist() == [9] * (40 - held_out)
