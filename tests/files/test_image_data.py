"""Folders and arrays of images, as people keep them."""

import unicodedata
from functools import partial

import numpy as np
import pytest
from PIL import Image

import unifreeze as uf
from support.files import photo, photo_folder
from unifreeze._cli._data import _image_arrays, _images
from unifreeze._cli._data._image_arrays import read_arrays, read_digits
from unifreeze._cli._data._image_folders import read_folder
from unifreeze._cli._data._images import Images, open_image
from unifreeze._cli._data._preprocessing import Preprocessing

PLAIN = Preprocessing(8, 1.0, "bilinear", (0.0,) * 3, (1.0,) * 3)
RAMP = Image.fromarray(np.tile(np.arange(0, 256, 8, dtype="uint8"), (32, 1)))


def seen(path, preprocessing=PLAIN):
    return Images([partial(open_image, path)], preprocessing)[np.arange(1)][0]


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


def test_preprocessing_resizes_crops_and_normalises(tmp_path):
    image = photo("red", size=(60, 40))
    image.save(tmp_path / "a.png")
    steps = Preprocessing(16, 0.8, "bicubic", (0.1, 0.2, 0.3), (0.5, 1.0, 2.0))
    square = np.asarray(image.resize((30, 20), Image.Resampling.BICUBIC))[2:18, 7:23] / 255
    expected = ((square - steps.mean) / steps.std).transpose(2, 0, 1)
    np.testing.assert_allclose(seen(tmp_path / "a.png", steps), expected, atol=0.008)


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
        read_folder(tmp_path)


def test_a_set_larger_than_memory_is_read_batch_by_batch(monkeypatch):
    opened = []
    monkeypatch.setattr(_images, "_MEMORY", 2 * 3 * 8 * 8)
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
    images, labels = data.arrays([*data.training, *data.held_out], PLAIN)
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


def test_a_fifth_of_the_digits_is_held_out():
    digits = read_digits()
    assert (len(digits.classes), len(digits.training), len(digits.held_out)) == (10, 1438, 359)
    assert not {e.key for e in digits.training} & {e.key for e in digits.held_out}
