"""Which columns of a table hold the texts, the image files and the labels."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from unifreeze._cli._data._csv import Table, read_table
from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._images import is_image
from unifreeze._errors import DataError, listing

# A column with the first name is taken. Of those with the others, there may be only one.
_NAMES = {
    "text": (
        *("text", "texts", "sentence", "review", "comment", "message", "tweet", "content"),
        *("document", "body", "question", "utterance", "reviewtext", "commenttext"),
    ),
    "image": (
        *("image", "images", "img", "picture", "photo", "file", "filename", "filepath", "path"),
        *("imagefile", "imagename", "imagepath", "imageid"),
    ),
    "label": ("label", "labels", "class", "classname", "category", "target", "sentiment", "intent"),
}
_PARTS = ("split", "set", "subset")


@dataclass(frozen=True)
class Columns:
    """Finds a table's columns, by the names that the user gave or else by the usual ones."""

    text: str | None = None
    image: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if self.text is not None and self.image is not None:
            raise DataError("A model reads texts or images. Drop --text-column or --image-column.")

    @property
    def given(self) -> bool:
        return self != Columns()

    def require_none(self, source: object) -> None:
        if self.given:
            raise DataError(f'"{source}" is no table, so it has no columns to name. Check --data.')

    def read(self, path: Path, labelled: bool) -> Table:
        def rate(row: list[str]) -> int:
            found = 1 if self._matches(row, "text") or self._matches(row, "image") else 0
            return found + 1 if labelled and self._matches(row, "label") else found

        return read_table(path, rate)

    def inputs(self, table: Table, wanted: Kind | None) -> tuple[Kind, int]:
        """The kind and column of the inputs. If there are both, the model's `wanted` decides."""
        if self.text is not None or self.image is not None:
            kind: Kind = "text" if self.image is None else "image"
            return kind, self.find(table, kind)
        first = table.rows[0].cells if table.rows else []
        files = [at for at, cell in enumerate(first) if is_image(cell)]
        texts = [at for at in self._matches(table.header, "text") if at not in files]
        if texts and files and wanted is None:
            raise DataError(
                f'"{table.path}" holds both texts and images. Choose with --text-column '
                f'"{table.header[texts[0]]}" or --image-column "{table.header[files[0]]}".'
            )
        named = self._matches(table.header, "image")
        if (wanted == "text" and texts) or (texts and not files and not (wanted and named)):
            return "text", self.find(table, "text")
        if len(files) == 1 or not (files or named):
            ids = [at for at, name in enumerate(table.header) if _plain(name) == "id"]
            if files:
                return "image", files[0]
            if ids and wanted == "image":
                return "image", ids[0]
        kind = "image" if named or files else wanted or "text"
        return kind, self.find(table, kind)

    def find(self, table: Table, role: str) -> int:
        """The one column for the role "text", "image" or "label"."""
        found = self._matches(table.header, role)
        if len(found) == 1:
            return found[0]
        if found:
            names = listing([f'"{table.header[at]}"' for at in found])
            fault = f"several columns that may hold the {role}s: {names}"
        else:
            names = listing([f'"{name:.40}"' for name in table.header], 20)
            given = getattr(self, role)
            fault = f'no column named "{given or role}". Its columns seem to be {names}'
        raise DataError(f'"{table.path}" has {fault}. Name the right one with --{role}-column.')

    def parts(self, table: Table) -> int | None:
        """The column that may say which rows train and which are held out."""
        return next((at for at, name in enumerate(table.header) if _plain(name) in _PARTS), None)

    def _matches(self, row: list[str], role: str) -> list[int]:
        given = getattr(self, role)
        if exact := [at for at, name in enumerate(row) if name == given]:
            return exact
        best, *others = _NAMES[role] if given is None else [_plain(given)]
        names = list(enumerate(map(_plain, row)))
        return [at for at, name in names if name == best] or [at for at, n in names if n in others]


def _plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", unicodedata.normalize("NFKC", name).casefold())
