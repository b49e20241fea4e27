"""Image files as a viewer shows them, and a set of images that is decoded batch by batch."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from unifreeze._cli._data._preprocessing import Preprocessing
from unifreeze._errors import DataError

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
}
# Not all that Pillow knows: it hands PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_MEMORY = 2**29  # bytes of resized images to keep, so that each is decoded once

Opener = Callable[[], Image.Image]


class Images:
    """Looks like an array of preprocessed images, and reads only the rows that are asked for."""

    def __init__(self, openers: Sequence[Opener], preprocessing: Preprocessing) -> None:
        self._openers, self._preprocessing = openers, preprocessing
        size, channels = preprocessing.size, len(preprocessing.mean)
        self.shape = (len(openers), channels, size, size)
        self.dtype = np.dtype(np.float32)
        self._room = _MEMORY // (channels * size * size)
        self._squares: dict[int, NDArray[np.uint8]] = {}

    def __getitem__(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        with ThreadPoolExecutor(4) as pool, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # odd EXIF data does no harm here
            squares = list(pool.map(self._square, np.asarray(rows).tolist()))
        return self._preprocessing.normalise(np.stack(squares))

    def _square(self, row: int) -> NDArray[np.uint8]:
        if (square := self._squares.get(row)) is None:
            square = self._preprocessing.square(self._openers[row]())
            if len(self._squares) < self._room:
                self._squares[row] = square
        return square


def open_image(path: Path) -> Image.Image:
    """The image upright, in 8 bits, and over white where it is transparent."""
    with _opened(path) as file:
        file.load()
        try:
            image = ImageOps.exif_transpose(file)
        except (SyntaxError, ValueError, TypeError):  # viewers show it in spite of its EXIF data
            image = file.copy()
        if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
            pixels = np.asarray(image, np.float32)
            top = 65535 if image.mode.startswith("I;16") else full_scale(float(pixels.max()))
            image = Image.fromarray(to_bytes(pixels, 0, top))
        return opaque(image)


def check_image(path: Path) -> None:
    """Reads only the header, so that most bad files are named before training starts."""
    with warnings.catch_warnings(action="ignore"), _opened(path):
        pass


def opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def full_scale(brightest: float) -> float:
    """What stands for white among pixels that reach this value."""
    return next((top for top in (1, 255, 65535) if brightest <= top * 1.001), brightest)


def to_bytes(pixels: NDArray[np.generic], black: float, white: float) -> NDArray[np.uint8]:
    scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    except Exception as error:  # decoders fail in many ways
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "it is empty, damaged or in an unknown format"
        raise DataError(f'Cannot read the image "{path}": {cause}. Replace or remove it.') from None
