import io
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from paceline.formats.files.local import local_files
from paceline.formats.limits import Limits
from paceline.spec.data import AugmentSpec
from paceline_trainers import load
from paceline_trainers.data.cache import Location
from paceline_trainers.data.images.augment import Augment
from paceline_trainers.data.images.decoding import read_images
from paceline_trainers.engine import TrainingError
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, tarred, train, train_on, written, zipped
from tests.trainers.ranks import on_ranks

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8), dtype=np.uint8)
LABELS = ["1"] * 4 + ["10"] * 4 + ["2"] * 4


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


FILES = {f"{label}/{row:02}.png": saved(PIXELS[row]) for row, label in enumerate(LABELS)}
JUNK = {"__MACOSX/1/._00.png": b"x", ".DS_Store": b"x", "1/.ipynb_checkpoints/00.png": b"x", "2/Thumbs.db": b"x"}

SAME = {
    "a zip": {"a.zip": zipped(FILES)},
    "a folder": FILES,
    "a tar": {"a.tar.gz": tarred({f"./set/{k}": v for k, v in FILES.items()} | JUNK)},
    "in another order": {"a.zip": zipped(dict(reversed(FILES.items())))},
    "wrapped, with junk": {"a.zip": zipped({f"all/set/{k}": v for k, v in FILES.items()} | JUNK | {"README": b"x"})},
    "capitals": {"A.ZIP": zipped({name.upper(): content for name, content in FILES.items()})},
    "backslashes": {"a.zip": zipped({name.replace("/", "\\"): content for name, content in FILES.items()})},
    "16 bits": {name: saved(PIXELS[row].astype(np.uint16) * 257) for row, name in enumerate(FILES)},
    "called jpg, but bitmaps": {f"{name}.JPG": saved(PIXELS[row], "BMP") for row, name in enumerate(FILES)},
}


@pytest.mark.parametrize("files", SAME.values(), ids=SAME)
def test_image_files_give_the_model_of_the_same_pixels_as_an_array(files, tmp_path):
    expected = train(None, {"data": dataset(tmp_path, x=PIXELS[..., None], y=LABELS), "epochs": 1}, tmp_path)
    assert largest_difference(train_on(files, tmp_path).weights, expected.weights) == 0


def read(files, folder, size=None):
    path = Path(written(files, folder))
    return read_images(Location("images", folder / "cache" / path.name, local_files([path])), size, None)


def test_every_mode_and_size_is_read_as_a_viewer_shows_it(tmp_path):
    palette = Image.new("P", (3, 3), 1)
    palette.putpalette([0, 0, 0, 10, 200, 30])
    images = {
        "a.png": (saved(Image.new("L", (5, 9), 77)), (77, 77, 77)),
        "b.png": (saved(Image.new("RGBA", (40, 7), (0, 0, 255, 51))), (204, 204, 255)),
        "c.gif": (saved(palette, "GIF"), (10, 200, 30)),
        "d.png": (saved(palette, transparency=1), (255, 255, 255)),
        "e.jpg": (saved(Image.new("CMYK", (900, 700), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        "f.png": (saved(np.full((4, 4), 32_896, np.uint16)), (128, 128, 128)),
        "g.tif": (saved(np.full((4, 4), 0.2, np.float32), "TIFF"), (51, 51, 51)),
        "h.bmp": (saved(Image.new("1", (4, 4), 1), "BMP"), (255, 255, 255)),
    }
    pixels = read({name: content for name, (content, _) in images.items()}, tmp_path).pixels.values
    assert pixels.shape == (8, 64, 64, 3)
    np.testing.assert_allclose(pixels[:, 30, 30], [colour for _, colour in images.values()], atol=1)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    pixels = read({"a.png": saved(PIXELS[0], exif=exif)}, tmp_path).pixels.values
    np.testing.assert_array_equal(pixels[0, ..., 0], np.rot90(PIXELS[0], -1))


def test_one_colour_image_among_many_grey_ones_keeps_its_colour(tmp_path):
    files = {f"{number:03}.png": saved(PIXELS[0]) for number in range(300)}
    files["001.png"] = saved(Image.new("RGB", (8, 6), "red"))
    assert read(files, tmp_path).pixels.values[1, 0, 0].tolist() == [255, 0, 0]


def test_a_class_from_a_mac_has_its_name_as_it_was_typed(tmp_path):
    files = {unicodedata.normalize("NFD", f"{name}/a.png"): saved(PIXELS[0]) for name in ("café", "thé")}
    assert read({"a.zip": zipped(files)}, tmp_path).labels(True, partial=False).values.tolist() == ["café", "thé"]


def test_predictions_name_each_file_and_a_validation_set_may_lack_classes(tmp_path):
    only_twos = written({"v.zip": zipped({k: v for k, v in FILES.items() if k.startswith("2/")})}, tmp_path)
    recorder = train_on(FILES, tmp_path, {"epochs": 20}, validation=only_twos)
    assert recorder.epochs[-1]["val/accuracy"] == 1
    assert recorder.spec["data"]["image_size"] == [6, 8]
    larger = {"z.png": PIXELS[0], "a.png": PIXELS[5]}
    new = {name: saved(Image.fromarray(pixels).convert("RGB").resize((32, 24), 0)) for name, pixels in larger.items()}
    report = load(recorder.latest).report(written(new, tmp_path))
    assert list(report) == ["file", "prediction", "probability_1", "probability_10", "probability_2"]
    assert (report["file"].tolist(), report["prediction"].tolist()) == (["a.png", "z.png"], ["10", "1"])


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"), [(np.uint16, 1, 30_000), (np.float32, 1e-5, 0), (np.float32, 3, -500)]
)
def test_deep_images_with_a_narrow_range_keep_their_contrast_also_in_later_files(dtype, scale, offset, tmp_path):
    pixels = PIXELS.astype(dtype) * scale + offset
    files = {f"{name}.tif": saved(pixels[row], "TIFF") for row, name in enumerate(FILES)}
    model = load(train_on(files, tmp_path).latest)
    stretched = (PIXELS[0] - float(PIXELS.min())) * 255 / np.ptp(PIXELS)
    alone = model.inputs(written({"a.tif": saved(pixels[0], "TIFF")}, tmp_path))
    np.testing.assert_allclose(alone[0, ..., 0], stretched, atol=2)


def test_metadata_gives_the_images_their_targets_in_any_order(tmp_path):
    files = {f"set/{row:02}.png": saved(each) for row, each in enumerate(PIXELS)}
    rows = [f"{label},{row:02}.png\n" for row, label in enumerate(LABELS)][::-1]
    expected = train_on(FILES, tmp_path).weights
    extra = {"set/99.png": saved(PIXELS[0]), "set/metadata.csv": "kind,file_name\n" + "".join(rows)}
    recorder = train_on(files | extra, tmp_path, categories="kind")
    assert largest_difference(recorder.weights, expected) == 0
    assert f"Left out 1 of {len(LABELS) + 1} rows" in " ".join(recorder.events)
    with pytest.raises(TrainingError, match=r'metadata.csv: row 1 names "gone.png"'):
        train_on(files | {"set/metadata.csv": "file_name,label\ngone.png,a\n"}, tmp_path)


BAD = {
    "splits by other names": (
        {f"seg_{s}/{k}": v for s in ("a", "b") for k, v in FILES.items()},
        {},
        "look like splits",
    ),
    "cut short": (FILES | {"2/bad.png": saved(PIXELS[0])[:60]}, {}, "2/bad.png cannot be read"),
    "not an image": (FILES | {"2/bad.jpg": b"<html>"}, {}, "2/bad.jpg cannot be read: it is not an image"),
    "outside a class": (FILES | {"loose.png": saved(PIXELS[0])}, {}, "loose.png is not in the folder of a class"),
    "no classes": ({"a.png": saved(PIXELS[0])}, {}, "has no classes"),
    "one class": ({k: v for k, v in FILES.items() if k.startswith("2/")}, {}, "only one class"),
    "two sets": ({f"{s}/{k}": v for s in ("train", "test") for k, v in FILES.items()}, {}, "make each a dataset"),
    "a name that climbs": (FILES | {"../../evil.png": b"x"}, {}, "leads outside"),
    "pixels": (FILES, {"max_image_pixels": 47}, "1/00.png.*48 pixels.*PACELINE_MAX_IMAGE_PIXELS"),
    "entries": (FILES, {"max_files": 11}, "PACELINE_MAX_FILES"),
    "expansion": (FILES | {"2/bomb.png": bytes(10**6)}, {"max_expanded_bytes": 10**5}, "PACELINE_MAX_EXPANDED_BYTES"),
}


@pytest.mark.parametrize(("files", "limits", "message"), BAD.values(), ids=BAD)
def test_a_bad_zip_names_the_file(files, limits, message, tmp_path):
    with pytest.raises(TrainingError, match=f"^a.zip.*{message}") as caught:
        train_on({"a.zip": zipped(files)}, tmp_path, limits=Limits(**limits))
    assert caught.value.kind == "data"


def augmented(**spec):
    torch.manual_seed(0)
    image = torch.arange(1.0, 101).view(1, 1, 10, 10)
    return image[0, 0], Augment(AugmentSpec(**spec))(image.expand(400, 1, 10, 10))[:, 0]


def test_a_flip_mirrors_about_half_and_a_shift_moves_by_whole_pixels():
    image, results = augmented(flip=True)
    mirrored = (results == image.flip(1)).all((1, 2))
    assert (mirrored | (results == image).all((1, 2))).all()
    assert 160 < mirrored.sum() < 240
    image, results = augmented(shift=2)
    moves = (results[:, 2:8, 2:8] - image[2:8, 2:8]).round(decimals=3).flatten(1)
    assert (moves == moves[:, :1]).all()
    assert set(moves[:, 0].tolist()) == {10 * down + right for down in range(-2, 3) for right in range(-2, 3)}


def test_crop_colour_and_erase_keep_within_their_bounds():
    _, results = augmented(crop=0.25)
    zoom = results[:, 5, 5] - results[:, 5, 4]  # neighbours differ by 1 in the original
    assert 0.499 < zoom.min() < 0.55 < 0.95 < zoom.max() < 1.001
    image, results = augmented(color=0.2)
    brightness = results.mean((1, 2)) / image.mean()
    assert 0.8 <= brightness.min() < 0.82 < 1.18 < brightness.max() <= 1.2
    image, results = augmented(erase=0.25)
    erased = (results != image).sum((1, 2))
    assert 70 < (erased > 0).sum() < 130
    assert erased.max() <= 25


def test_augmentation_belongs_to_the_chunk_and_spares_validation(tmp_path):
    augment = {"crop": 0.5, "shift": 1, "flip": True, "color": 0.3, "erase": 0.5}
    images = written(FILES, tmp_path)
    plain = {"data": {"train": images, "validation": images}, "epochs": 4, "chunk_size": 5, "optimizer": "SGD"}
    spec = plain | {"data": plain["data"] | {"augment": augment}}
    one, two = (on_ranks(ranks, train, spec, tmp_path)[0] for ranks in (1, 2))
    resumed = train(None, spec, tmp_path, resume=train(None, spec, tmp_path, stop_at=2).latest)
    assert largest_difference(one.weights, two.weights) < 1e-5
    assert largest_difference(resumed.weights, train(None, spec, tmp_path).weights) == 0
    assert largest_difference(one.weights, train(None, plain, tmp_path).weights) > 1e-3
    report = load(one.latest).report(images)
    losses = [-np.log(report[f"probability_{label}"][row]) for row, label in enumerate(LABELS)]
    assert one.epochs[-1]["val/loss"] == pytest.approx(np.mean(losses), rel=1e-4)
