"""Which columns of a table hold the texts, the image files and the labels."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._images import is_image
from unifreeze._cli._data._labels import with_marks_joined
from unifreeze._cli._data._table import ImageCell, Table
from unifreeze._cli._data._table_files import read_table
from unifreeze._cli._tasks import Classes, MultiLabel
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
    "pair": ("textpair",),
}
# Labels are looked for under these only where no column has a usual name.
_RARER_LABELS = ("score", "similarity", "similarityscore", "rating", "tags", "genres", "topics")
_PAIRS = (
    *(("text", "textpair"), ("text1", "text2"), ("texta", "textb"), ("premise", "hypothesis")),
    *(("sentence1", "sentence2"), ("sentencea", "sentenceb"), ("question1", "question2")),
    ("question", "sentence"),
)
_PARTS = ("split", "set", "subset")
_SAMPLE = 20  # rows, by which a column is judged to hold texts


@dataclass(frozen=True)
class Columns:
    """Finds a table's columns, by the names that the user gave or else by the usual ones."""

    text: str | None = None
    image: str | None = None
    label: str | None = None
    pair: str | None = None
    task: str | None = None  # as --task names it
    paired: bool | None = None  # whether the model reads pairs, if that is settled already
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.text is not None and self.image is not None:
            raise DataError("A model reads texts or images. Drop --text-column or --image-column.")

    @property
    def given(self) -> bool:
        """Whether the options can only be meant for a table."""
        names = self.text, self.image, self.label, self.pair
        return any(name is not None for name in names) or self.task not in (None, Classes.name)

    def require_none(self, source: object) -> None:
        if self.task not in (None, Classes.name):
            raise DataError(
                f'--task {self.task} needs a table, and "{source}" is none. Pass one with a column '
                "of texts or image files, and one of labels, as --data."
            )
        if self.given:
            raise DataError(f'"{source}" is no table, so it has no columns to name. Check --data.')

    def read(self, path: Path, labelled: bool) -> Table:
        def rate(row: list[str]) -> int:
            found = 1 if self._matches(row, "text") or self._matches(row, "image") else 0
            return found + 1 if labelled and self._matches(row, "label") else found

        table = read_table(path, rate, self.encoding)
        if self.task != MultiLabel.name or self.label:
            return table
        return with_marks_joined(table, self._matches(table.header, "label"))

    def inputs(self, table: Table, wanted: Kind | None) -> tuple[Kind, int]:
        """The kind and column of the inputs. If there are both, the model's `wanted` decides."""
        if self.text is not None or self.image is not None:
            kind: Kind = "text" if self.image is None else "image"
            return kind, self.find(table, kind)
        first = table.rows[0].cells if table.rows else []
        files = [
            at for at, cell in enumerate(first) if isinstance(cell, ImageCell) or is_image(cell)
        ]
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

    def second(self, table: Table, kind: Kind, first: int) -> int | None:
        """The column of a pair's second text. A first one that the user names alone has none."""
        if self.pair is None:
            usual = self._usual_pair(table.header)
            if kind == "text" and usual and usual[0] == first and (self.paired or not self.text):
                return usual[1]
            if not self.paired:
                return None
        if kind != "text" or self.paired is False:
            raise DataError(f"This model reads one {kind} at a time. Leave --pair-column out.")
        second = self.find(table, "pair")
        if second == first:
            raise DataError(f'"{table.header[first]}" cannot hold both texts. Name another.')
        return second

    def unused(self, table: Table, kind: Kind, used: Collection[int]) -> list[str]:
        """A note that names the columns which are not read, if there are any."""
        rest = [at for at in range(len(table.header)) if at not in (*used, self.parts(table))]
        if not rest:
            return []
        names = listing([f'"{table.header[at]:.40}"' for at in rest], 20)
        note = f"These columns are not used: {names}."
        wordy = any(" " in cells[at] for _, cells in table.rows[:_SAMPLE] for at in rest)
        if kind == "text" and wordy and len(used) < 3:
            note += " To read one as a second text, pass --pair-column."
        return [note]

    def find(self, table: Table, role: str) -> int:
        """The one column for the role "text", "pair", "image" or "label"."""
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
        names = list(enumerate(map(_plain, row)))
        if given is not None:
            return [at for at, name in names if name == _plain(given)]
        if role == "text" and self.pair is not None:
            names = [(at, name) for at, name in names if name != _plain(self.pair)]
        if role == "text" and (usual := self._usual_pair(row)) and usual[0] in dict(names):
            return [usual[0]]
        best, *others = _NAMES[role]
        choices = [best], others, _RARER_LABELS if role == "label" else ()
        found = ([at for at, name in names if name in choice] for choice in choices)
        return next(filter(None, found), [])

    def _usual_pair(self, row: list[str]) -> tuple[int, int] | None:
        """Two columns that are named as a pair's texts. A column "text" goes before such names."""
        names = list(map(_plain, row))
        for first, second in _PAIRS if self.paired is not False else ():
            named = names.count(first) == names.count(second) == 1
            if named and (first == "text" or "text" not in names):
                return names.index(first), names.index(second)
        return None


def _plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", unicodedata.normalize("NFKC", name).casefold())
