"""What `predict` is asked about: image files, folders of them, texts, and the rows of tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._examples import Kind
from unifreeze._cli._data._image_folders import images_below
from unifreeze._cli._data._images import check_images, white_of
from unifreeze._cli._data._table_examples import Content, contents_in
from unifreeze._cli._data._table_files import is_table
from unifreeze._cli._terminal import say
from unifreeze._errors import DataError

_FORMS = {
    "image": "image files, folders or tables",
    "text": '--text "...", or a table',
    "pair": '--text "..." with a --text-pair "..." for each, or a table',
}
_PAIR_KEYS = "text", "text_pair"


@dataclass(frozen=True, slots=True)
class Query:
    content: Content
    cells: Mapping[tuple[str, int], str]  # by their column's name, and how many before had it

    def named(self, kind: Kind) -> dict[str, str]:
        """The input in words, under the keys that transformers' pipeline takes."""
        if isinstance(self.content, tuple):
            return dict(zip(_PAIR_KEYS, self.content, strict=True))
        return {kind: str(self.content)}


def read_queries(
    kind: Kind,
    paths: Sequence[Path],
    texts: Sequence[str],
    seconds: Sequence[str],
    columns: Columns,
    white: float | None,
) -> list[Query]:
    """The inputs to answer. `white` is the model's scale for images of over 8 bits."""
    noun = "pair" if columns.paired else kind
    fix = f"This model reads {noun}s. Give it {_FORMS[noun]}."
    if not (paths or texts) or (texts and kind == "image"):
        raise DataError(fix)
    if len(seconds) != (len(texts) if columns.paired else 0):
        raise DataError(fix)
    queries = []
    for typed in zip(texts, seconds, strict=True) if seconds else zip(texts):
        # Python hands on an argument's bytes that the locale could not decode.
        parts = [text.encode(errors="surrogateescape").decode(errors="replace") for text in typed]
        cells = {(key, 0): text for key, text in zip(_PAIR_KEYS, parts, strict=False)}
        queries.append(Query((parts[0], parts[1]) if seconds else parts[0], cells))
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
            f'"{table.header[at]}" in "{path}" holds {found}s, and this model reads {kind}s. '
            f"Name another column with --{kind}-column."
        )
    if table.start > 1:
        say(f'Row {table.start} of "{path}" is taken as its header.')
    keys = [(name, table.header[:n].count(name)) for n, name in enumerate(table.header)]
    second = columns.second(table, kind, at)
    other = replace(columns, paired=None).second(table, kind, at)
    if second is None and other is not None:
        say(f'This model reads single texts, so "{table.header[other]}" is not used.')
    contents = contents_in(table, kind, at, second)
    for (_, cells), content in zip(table.rows, contents, strict=True):
        yield Query(content, dict(zip(keys, cells, strict=True)))
