"""Folders and arrays of images, as people keep them."""

import json
import struct
import unicodedata
import zipfile
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

import unifreeze as uf
from support.families import library
from support.files import COLOURS, photo, photo_folder, write_csv
from unifreeze._checkpoint._sources import Files
from unifreeze._cli._data import _image_arrays, _images
from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._image_arrays import read_arrays, read_digits
from unifreeze._cli._data._image_folders import read_folder as read
from unifreeze._cli._data._images import Images, check_images, white_of
from unifreeze._cli._data._preprocessing import Preprocessing, preprocessing_of
from unifreeze._cli._data._stock_steps import stock_preprocessing

PLAIN = Preprocessing((8, 8), 8, "bilinear", (0.0,) * 3, (1.0,) * 3)
RAMP = Image.fromarray(np.tile(np.arange(0, 256, 8, dtype="uint8"), (32, 1)))


def seen(path, preprocessing=PLAIN):
    return Images([path], preprocessing)[np.arange(1)][0]


def read_folder(root):
    return read(root, Columns(), None)


def sideways(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    RAMP.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


def see_through(path):
    image = Image.new("RGBA", RAMP.size, "black")
    image.putalpha(RAMP.point(lambda level: 255 - level))
    image.save(path)


SAVERS = {
    "grey.JPG": RAMP.save,
    "lossless.webp": partial(RAMP.convert("RGB").save, lossless=True),
    "palette.png": RAMP.convert("RGB").quantize(64).save,
    "cmyk.jpeg": RAMP.convert("CMYK").save,
    "deep.png": Image.fromarray(np.asarray(RAMP).astype("uint16") * 257).save,
    "larger.png": RAMP.resize((96, 96), Image.Resampling.NEAREST).save,
    "really a png.jpg": partial(RAMP.save, format="PNG"),
    "sideways.jpg": sideways,
    "transparent.png": see_through,
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_picture_is_the_same_however_it_was_saved(tmp_path, name):
    SAVERS[name](tmp_path / name)
    expected = np.asarray(RAMP.resize((8, 8), Image.Resampling.BILINEAR)) / 255
    np.testing.assert_allclose(seen(tmp_path / name), np.stack([expected] * 3), atol=0.02)


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (41, 62, 3), dtype="uint8"))
PROCESSORS = [
    ("ViT", {"size": 16}),
    ("ViT", {"size": {"height": 12, "width": 20}, "do_rescale": False, "resample": 0}),
    ("ViT", {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 17}),
    ("ViT", {"size": 16, "rescale_factor": 0.01, "do_normalize": False}),
    ("ConvNext", {"size": 16}),
    ("ConvNext", {"size": {"shortest_edge": 21}, "crop_pct": 0.7, "image_std": [0.1, 0.2, 0.3]}),
    ("ConvNext", {"size": 384, "crop_pct": 0.875}),
    ("Bit", {"size": 20, "crop_size": {"height": 15, "width": 18}}),
    ("Bit", {"size": {"height": 20, "width": 20}, "crop_size": 25}),
    ("Bit", {"do_resize": False, "crop_size": 44}),
    ("CLIP", {}),
    ("DeiT", {}),
]


@pytest.mark.parametrize(("family", "options"), PROCESSORS)
def test_preprocessing_and_its_export_equal_transformers(tmp_path, family, options):
    config = {"image_processor_type": f"{family}ImageProcessor", **options}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    steps = preprocessing_of(Files(tmp_path / "model.safetensors"))
    assert Preprocessing.from_dict(json.loads(json.dumps(steps.to_dict()))) == steps
    theirs = getattr(library(), f"{family}ImageProcessorPil").from_pretrained(tmp_path)
    exported = library().BitImageProcessorPil(**json.loads(*steps.files().values()))
    for image in (NOISE, NOISE.transpose(Image.Transpose.TRANSPOSE)):
        for processor in (theirs, exported):
            expected = processor(image, return_tensors="np")["pixel_values"][0]
            np.testing.assert_allclose(seen(image.copy, steps), expected, rtol=1e-5, atol=1e-5)


def test_an_unknown_processor_is_refused_by_name(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Owl"}')
    files = Files(tmp_path / "model.safetensors")
    assert preprocessing_of(files) is None
    with pytest.raises(uf.CheckpointError, match='image processor of "owl"'):
        stock_preprocessing("owl", files)


def test_version_1_cuts_where_it_did():
    stored = {"size": 16, "crop": 0.8, "interpolation": "bicubic", "mean": [0] * 3, "std": [1] * 3}
    steps = Preprocessing.from_dict(
        json.loads(json.dumps(vars(Preprocessing.from_version_1(stored))))
    )
    image = NOISE.resize((70, 40))  # 19 columns are spare, and transformers would skip 9
    square = np.asarray(image.resize((35, 20), Image.Resampling.BICUBIC))[2:18, 10:26] / 255
    np.testing.assert_allclose(seen(image.copy, steps), square.transpose(2, 0, 1), atol=0.008)


@pytest.mark.parametrize(("dtype", "suffix"), [("uint16", "png"), ("int32", "tif"), ("f4", "tif")])
def test_deep_images_share_one_scale(tmp_path, dtype, suffix):
    paths = [tmp_path / f"{level}.{suffix}" for level in (205, 4095)]
    for path in paths:
        Image.fromarray(np.full((8, 8), int(path.stem), dtype)).save(path)
    steps = replace(PLAIN, white=white_of(check_images(paths)))
    assert [seen(path, steps).mean() for path in paths] == pytest.approx([0.05, 1], abs=0.002)


def test_a_200_megapixel_photo_is_read_and_a_larger_one_refused(tmp_path):
    Image.new("1", (16320, 12240), 1).save(path := tmp_path / "phone.png", compress_level=1)
    grey = replace(PLAIN, interpolation="nearest", mean=(0.0,), std=(1.0,))
    assert not check_images([path]) and seen(path, grey).min() == 1
    data = bytearray(path.read_bytes())
    data[16:20] = struct.pack(">I", 30000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(uf.DataError, match="over 300 megapixels"):
        check_images([path])


def test_views_are_a_few_versions_of_an_image_in_any_batch():
    images, seen = Images([RAMP.copy] * 8, PLAIN, augment=0, views=3), []
    for epoch in range(1, 8):
        images.begin_epoch(epoch)
        seen.append(images[np.array([0, epoch])])
    assert len({first.tobytes() for first, _ in seen}) == 3
    assert len({second.tobytes() for _, second in seen}) == 7


def test_augmentation_differs_by_batch_and_repeats_by_seed():
    def first(seed, rows):
        return Images([RAMP.copy] * 3, PLAIN, seed)[np.array(rows)][0].tobytes()

    assert first(0, [0, 1]) == first(0, [0, 1])
    assert len({first(None, [0, 1]), first(0, [0, 1]), first(0, [0, 2]), first(1, [0, 1])}) == 4


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("training_set", "test_set"),
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
        ("zip/TrainData", "zip/eval"),
        ("trn", "tst"),
        ("", "val"),
    ],
)
def test_the_parts_of_a_set_are_no_classes(tmp_path, training, held_out):
    photo_folder(tmp_path / training, 3)
    photo_folder(tmp_path / held_out, 2)
    data = read_folder(tmp_path)
    assert (data.classes, len(data.training), len(data.held_out)) == (tuple(sorted(COLOURS)), 9, 6)


def test_parts_that_are_not_used_are_named(tmp_path):
    for part in ("train", "test", "eval"):
        photo_folder(tmp_path / part, 2)
    (tmp_path / "val").mkdir()
    photo("red").save(tmp_path / "val" / "1.png")
    assert [note.rpartition(": ")[2] for note in read_folder(tmp_path).notes] == [
        *("val.", "eval.", "The images in test are held out.")
    ]


def test_a_lone_folder_of_images_is_no_class(tmp_path):
    for part in (*(f"train/{colour}" for colour in COLOURS), "val", "test"):  # as in Tiny ImageNet
        (folder := tmp_path / part / "images").mkdir(parents=True)
        for number in range(5):
            photo("red").save(folder / f"{number}.png")
    data = read_folder(tmp_path)
    assert (data.classes, len(data.training), len(data.held_out)) == (tuple(sorted(COLOURS)), 12, 3)
    assert data.notes == ["Passed over, as it has no folder for each class: val, test."]


def test_parts_are_not_taken_for_classes_without_a_word(tmp_path):
    for part in ("held/val", "held/test", "sites/north", "sites/south"):
        photo_folder(tmp_path / part, 2)
    with pytest.raises(uf.DataError, match="test, val, which are parts of a set"):
        read_folder(tmp_path / "held")
    assert "has the folders blue, green, red" in read_folder(tmp_path / "sites").notes[0]


@pytest.mark.parametrize("turn", range(2, 9))
def test_an_uncompressed_tiff_is_turned_as_a_png_is(tmp_path, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    image = Image.fromarray(np.arange(24, dtype="uint8").reshape(4, 6))
    for name in ("a.png", "a.tif"):
        image.save(tmp_path / name, exif=exif)
    png, tiff = (_images.open_image(tmp_path / name, None) for name in ("a.png", "a.tif"))
    np.testing.assert_array_equal(tiff, png)


def test_flat_parts_take_their_labels_from_the_table_beside_them(tmp_path):
    rows = [(f"{colour}{number}", colour) for colour in COLOURS for number in range(3)]
    for part in ("train", "test"):
        (tmp_path / part).mkdir()
        for name, colour in rows:
            photo(colour).save(tmp_path / part / f"{name}.jpg")
    with pytest.raises(uf.DataError, match='"train" has no folder for each class'):
        read_folder(tmp_path)
    write_csv(tmp_path / "sample_submission.csv", [("x", "red")], ("id", "label"))
    for header, suffix in (
        (("id", "label"), ".jpg"),
        (("Image ID", "Class"), ""),
        (("id", "label"), ""),
    ):
        write_csv(
            tmp_path / "train.csv", [(name + suffix, colour) for name, colour in rows], header
        )
        data = read_folder(tmp_path)
        assert {(e.content, e.label) for e in (*data.training, *data.held_out)} == {
            (tmp_path / "train" / f"{name}.jpg", colour) for name, colour in rows
        }
        assert "test, sample_submission.csv" in data.notes[1]


def test_clutter_accents_and_an_extra_level_change_nothing(tmp_path):
    clean, messy = photo_folder(tmp_path / "clean"), photo_folder(tmp_path / "zip" / "my photos")
    (clean / "red").rename(clean / "rosé wine")
    (messy / "red").rename(messy / unicodedata.normalize("NFD", "rosé wine"))
    (messy / "__MACOSX" / "blue").mkdir(parents=True)
    for name in (
        ".DS_Store",
        "blue/Thumbs.db",
        "blue/._0.png",
        "__MACOSX/blue/0.png",
        "blue/a.txt",
    ):
        (messy / name).write_text("clutter")
    (messy / "blue" / "loop").symlink_to(messy / "blue")
    data = read_folder(tmp_path / "zip")
    assert data.classes == ("blue", "green", "rosé wine")
    assert data.digest() == read_folder(clean).digest()
    assert sorted(e.label for e in data.held_out) == list(data.classes) and len(data.training) == 12
    assert data.notes == ["Passed over, as no images of a class: blue/a.txt."]


def test_given_splits_are_kept_and_a_class_may_be_named_train(tmp_path):
    photo_folder(tmp_path / "a" / "Train", 3)
    photo_folder(tmp_path / "a" / "val", 2)
    data = read_folder(tmp_path / "a")
    assert (len(data.training), len(data.held_out)) == (9, 6)
    (tmp_path / "a" / "val" / "red").rename(tmp_path / "a" / "val" / "train")
    assert read_folder(tmp_path / "a" / "val").classes == ("blue", "green", "train")
    with pytest.raises(uf.DataError, match="holds out images of train"):
        read_folder(tmp_path / "a")
    with pytest.raises(uf.DataError, match="0 classes"):
        read_folder(tmp_path / "a" / "val" / "blue")


def test_unreadable_images_are_named(tmp_path):
    cut = photo_folder(tmp_path) / "red" / "0.png"
    cut.write_bytes(cut.read_bytes()[:200])
    with pytest.raises(uf.DataError, match=r"red/0\.png"):
        seen(cut)
    (tmp_path / "blue" / "empty.jpg").touch()
    (tmp_path / "green" / "page.png").write_text("<html>")
    with pytest.raises(uf.DataError, match=r"(?s)empty\.jpg.*page\.png"):
        check_images(sorted(tmp_path.glob("*/*")))


def test_a_set_larger_than_memory_is_read_batch_by_batch(monkeypatch):
    opened = []
    monkeypatch.setattr(_images, "_MEMORY", 2 * 4 * 8 * 8)
    images = Images([lambda n=n: opened.append(n) or RAMP for n in range(100)], PLAIN)
    for rows in ([5, 6], [7], [5, 6], [7]):
        assert images[np.array(rows)].shape == (len(rows), 3, 8, 8)
    assert sorted(opened) == [5, 6, 7, 7]


X = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), dtype="uint8")
Y = np.arange(10) % 2
ARCHIVES = {
    "plain": {"x": X, "y": Y},
    "channels first": {"images": X.transpose(0, 3, 1, 2) / 255, "labels": Y[:, None] * 1.0},
    "one-hot": {"arr_0": X.astype("float32"), "arr_1": np.eye(2)[Y]},
    "signed": {"X": X / 127.5 - 1, "Y": np.array(["0", "1"])[Y]},
    "named": {"x_train": X, "y_train": Y, "classes": np.array([b"0", b"1", b"unused"])},
}


@pytest.mark.parametrize("form", ARCHIVES)
@pytest.mark.parametrize("memory", [0, 2**20])
def test_arrays_are_the_same_in_any_layout(tmp_path, monkeypatch, form, memory):
    monkeypatch.setattr(_image_arrays, "_IN_MEMORY", memory)
    np.savez_compressed(tmp_path / "d.npz", **ARCHIVES[form])
    data = read_arrays(tmp_path / "d.npz")
    examples = [*data.training, *data.held_out]
    images, labels = Images([e.content for e in examples], PLAIN), data.labels(examples)
    pixels = np.rint(images[np.arange(10)] * 255).astype("uint8").transpose(0, 2, 3, 1)
    assert data.classes == ("0", "1")
    assert dict(zip(map(bytes, pixels), labels, strict=True)) == dict(
        zip(map(bytes, X), Y, strict=True)
    )


BAD = {
    "holds a, b": {"a": X, "b": Y},
    "each of the 10 images": {"x": X, "y": Y[1:]},
    r"\(10, 192\)": {"x": X.reshape(10, -1), "y": Y},
    "NaN": {"x": X * np.nan, "y": Y},
    "pickle": {"x": X, "y": Y.astype(object)},
}


@pytest.mark.parametrize("words", BAD)
def test_bad_arrays_are_explained(tmp_path, words):
    np.savez(tmp_path / "d.npz", **BAD[words])
    with pytest.raises(uf.DataError, match=words):
        read_arrays(tmp_path / "d.npz")


def test_images_labelled_minus_one_are_not_held_out(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, x_test=X, y_test=np.full(10, -1))
    data = read_arrays(tmp_path / "d.npz")
    assert (data.classes, len(data.training)) == (("0", "1"), 8) and "all -1" in data.notes[0]


def test_a_file_of_another_kind_is_not_called_a_damaged_npz(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    with pytest.raises(uf.DataError, match=r"no kind that --data takes.*\.jsonl.*spreadsheet"):
        read_arrays(tmp_path / "d.xlsx")


def test_a_fifth_of_the_digits_is_held_out():
    digits = read_digits()
    assert (len(digits.classes), len(digits.training), len(digits.held_out)) == (10, 1438, 359)
    assert not {e.key for e in digits.training} & {e.key for e in digits.held_out}
