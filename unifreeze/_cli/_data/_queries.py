"""What `predict` is asked about: image files, folders of them, texts, and the rows of tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._csv import is_table
from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._image_folders import images_below
from unifreeze._cli._data._images import check_images, white_of
from unifreeze._cli._data._table_examples import inputs_in
from unifreeze._cli._terminal import say
from unifreeze._errors import DataError

_FORMS = {"image": "image files, folders or tables", "text": '--text "...", or a CSV or TSV table'}


@dataclass(frozen=True, slots=True)
class Query:
    content: str | Path  # a text, or the path of an image
    cells: Mapping[tuple[str, int], str]  # by their column's name, and how many before had it

    @property
    def name(self) -> str:
        return str(self.content)


def read_queries(
    kind: Kind, paths: Sequence[Path], texts: Sequence[str], columns: Columns, white: float | None
) -> list[Query]:
    """The texts or images to classify. `white` is the model's scale for those of over 8 bits."""
    fix = f"This model classifies {kind}s. Give it {_FORMS[kind]}."
    if not (paths or texts) or (texts and kind == "image"):
        raise DataError(fix)
    # Python hands on an argument's bytes that the locale could not decode.
    texts = [text.encode(errors="surrogateescape").decode(errors="replace") for text in texts]
    queries = [Query(text, {("text", 0): text}) for text in texts]
    for path in paths:
        if is_table(path):
            queries += _rows(path, kind, columns)
        elif kind == "text":
            raise DataError(f'"{path}" is no table. {fix}')
        else:
            files, notes = images_below(path) if path.is_dir() else ([path], [])
            queries += [Query(file, {("image", 0): str(file)}) for file in files]
            for note in notes:
                say(note)
    deep = check_images(query.content for query in queries)
    theirs = white_of(deep) if white else None
    if white and theirs and theirs > white:
        say(
            f"The model learnt with {white:g} as white, and these images go up to {theirs:g}. "
            "All that is brighter counts as white, so bring them to the scale of the training set."
        )
    return queries


def _rows(path: Path, kind: Kind, columns: Columns) -> Iterator[Query]:
    table = columns.read(path, labelled=False)
    found, at = columns.inputs(table, kind)
    if found != kind:
        raise DataError(
            f'"{table.header[at]}" in "{path}" holds {found}s, and this model classifies {kind}s. '
            f"Name another column with --{kind}-column."
        )
    if table.start > 1:
        say(f'Row {table.start} of "{path}" is taken as its header.')
    keys = [(name, table.header[:n].count(name)) for n, name in enumerate(table.header)]
    for (_, cells), content in zip(table.rows, inputs_in(table, kind, at), strict=True):
        yield Query(content, dict(zip(keys, cells, strict=True)))
