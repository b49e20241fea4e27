"""Image files as a viewer shows them, and a set of images that is decoded batch by batch."""

import io
import math
import tempfile
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from unifreeze._cli._data._preprocessing import Preprocessing
from unifreeze._errors import DataError
from unifreeze.data._augmented import Augmentation, MayAugment

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
# Not all that Pillow knows: it hands PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_MEMORY = 2**29  # bytes of resized images to keep, so that each is decoded once
_MAX_PIXELS = 300_000_000
_SENSOR_DEPTHS = (1, 255, 1023, 4095, 16383, 65535)  # 10 to 14 bits are stored in 16
_LEAST_AREA = 0.6  # that an augmented image shows

# Pillow refuses twice this, and by default a 200-megapixel phone's photos with it.
Image.MAX_IMAGE_PIXELS = _MAX_PIXELS // 2


@dataclass(frozen=True, slots=True)
class Embedded:
    """An image file that is stored inside a table."""

    place: str
    key: str  # tells it from other images
    read_bytes: Callable[[], bytes]

    def __str__(self) -> str:
        return self.place


class Spool:
    """Keeps embedded images in a temporary file, so that they may be larger than memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def add(self, place: str, data: bytes) -> Embedded:
        try:
            start = self._file.seek(0, io.SEEK_END)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"Cannot unpack the image in {place} to a temporary file: {error.strerror}. "
                "Free some space, or set TMPDIR to another folder."
            ) from None
        key = f"{zlib.crc32(data)} {len(data)}"
        return Embedded(place, key, partial(self._read, start, len(data)))

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


ImageFile = Path | Embedded
Picture = ImageFile | Callable[[], Image.Image]


class Images(MayAugment):
    """Looks like an array of preprocessed images, and reads only the rows that are asked for.

    With the seed `augment`, each read crops and mirrors them at random. With `views` too, so
    many fixed versions of each take turns, one for each epoch.
    """

    def __init__(
        self,
        pictures: Sequence[Picture],
        preprocessing: Preprocessing,
        augment: int | None = None,
        views: int | None = None,
    ) -> None:
        self._pictures = pictures
        self._preprocessing = preprocessing
        self._augment = augment
        self._views = views
        self._epoch = 1
        self._by_pixel = False
        if augment is not None:
            self.augmentation = Augmentation.VIEWS if views else Augmentation.FRESH
        self.shape = (len(pictures), len(preprocessing.mean), *preprocessing.size)
        self.dtype = np.dtype(np.float32)
        self._room = _MEMORY // (4 * math.prod(preprocessing.size))
        self._kept: dict[int, Image.Image] = {}

    def __getitem__(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        numbers = np.asarray(rows).tolist()
        images = self.cut(numbers)
        if self._augment is not None:
            images = list(map(_augmented, images, self._generators(self._augment, numbers)))
        return self._preprocessing.normalise(images, self._by_pixel)

    def unaugmented(self, by_pixel: bool) -> "Images":
        """The same images as they are. What one of the two has decoded, the other has too.

        With `by_pixel`, batches have their channels last in memory.
        """
        plain = Images(self._pictures, self._preprocessing)
        plain._kept = self._kept
        plain._by_pixel = by_pixel
        return plain

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def _generators(self, seed: int, rows: Sequence[int]) -> list[np.random.Generator]:
        """What each image of a batch is augmented with."""
        if self._views:
            return [np.random.default_rng([seed, row, self._epoch % self._views]) for row in rows]
        # Each epoch deals other batches, and a resumed run the same ones as an unbroken run.
        return [np.random.default_rng([seed, *rows])] * len(rows)

    def cut(self, rows: Iterable[int]) -> list[Image.Image]:
        with ThreadPoolExecutor(4) as pool, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # odd EXIF data does no harm here
            return list(pool.map(self._cut, rows))

    def _cut(self, row: int) -> Image.Image:
        if (image := self._kept.get(row)) is None:
            picture = self._pictures[row]
            steps = self._preprocessing
            image = steps.cut(picture() if callable(picture) else open_image(picture, steps.white))
            if len(self._kept) < self._room:
                self._kept[row] = image
        return image


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_image_data(data: bytes) -> bool:
    """Whether some bytes start as an image file does."""
    with suppress(DataError):
        check_images([Embedded("", "", lambda: data)])
        return True
    return False


def open_image(path: ImageFile, white: float | None) -> Image.Image:
    """The image upright, in 8 bits, and over white where it is transparent."""
    with _opened(path) as image:
        image.load()
        with suppress(SyntaxError, ValueError, TypeError):  # viewers pass over damaged EXIF data
            ImageOps.exif_transpose(image, in_place=True)
        if not _is_deep(image):
            return opaque(image)
        pixels = _levels(image)
        if white is None:
            white = 65535 if image.mode.startswith("I;16") else full_scale(float(pixels.max()))
        return Image.fromarray(to_bytes(pixels, 0, white))


def check_images(pictures: Iterable[object]) -> list[ImageFile]:
    """Refuses files whose headers are bad, before any work. Gives those of over 8 bits a pixel."""
    faults: list[str] = []
    deep: list[ImageFile] = []
    for path in (picture for picture in pictures if isinstance(picture, ImageFile)):
        try:
            with warnings.catch_warnings(action="ignore"), _opened(path) as image:
                if _is_deep(image):
                    deep.append(path)
        except DataError as error:
            faults.append(str(error))
    if len(faults) > 20:
        faults[20:] = [f"And {len(faults) - 20} more."]
    if faults:
        raise DataError("\n".join(faults))
    return deep


def white_of(deep: Sequence[ImageFile]) -> float | None:
    """One scale for all files of over 8 bits a pixel, so that a dark image stays darker."""
    brightest = 0.0
    for path in deep:
        with warnings.catch_warnings(action="ignore"), _opened(path) as image:
            brightest = max(brightest, float(_levels(image).max()))
    return full_scale(brightest, _SENSOR_DEPTHS) if deep else None


def opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def full_scale(brightest: float, scales: Sequence[int] = (1, 255, 65535)) -> float:
    """What stands for white among pixels that reach this value."""
    return float(next((top for top in scales if brightest <= top * 1.001), brightest))


def to_bytes(pixels: NDArray[np.generic], black: float, white: float) -> NDArray[np.uint8]:
    scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)


def _is_deep(image: Image.Image) -> bool:
    """Whether an image has over 8 bits a pixel. Pillow would clip it at 255."""
    return image.mode.startswith("I") or image.mode == "F"


def _levels(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0)


def _augmented(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    area = rng.uniform(_LEAST_AREA, 1)
    shape = (4 / 3) ** rng.uniform(-1, 1)
    shares = np.minimum(np.sqrt([area * shape, area / shape]), 1)
    starts = rng.uniform(0, 1 - shares)
    left, top, right, bottom = np.clip([starts, starts + shares], 0, 1).ravel() * (image.size * 2)
    image = image.resize(image.size, Image.Resampling.BILINEAR, (left, top, right, bottom))
    return ImageOps.mirror(image) if rng.random() < 0.5 else image


@contextmanager
def _opened(path: ImageFile) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        # Given a path, Pillow maps an uncompressed TIFF, and garbles one that is to be turned.
        file = path.open("rb") if isinstance(path, Path) else io.BytesIO(path.read_bytes())
        with file, Image.open(file, formats=formats) as image:
            yield image
    except Exception as error:  # decoders fail in many ways
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "it is empty, damaged or in an unknown format"
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it has over {_MAX_PIXELS // 10**6} megapixels, which is the limit"
        raise DataError(f'Cannot read the image "{path}": {cause}. Replace or remove it.') from None
