"""Which rows of a table train, which are held out, and which are no examples."""

from dataclasses import replace

from unifreeze._cli._data._examples import HELD_OUT_NAMES, TRAINING_NAMES
from unifreeze._cli._data._table import Table
from unifreeze._errors import listing

_NO_LABEL = ("-1", "-1.0")
_SUMS = ("total", "totals", "grand total", "sum")


def divided(
    table: Table, at: int | None, label_at: int, numeric: bool
) -> tuple[Table, set[int], list[str]]:
    """The rows to use, the numbers of those among them that are held out, and notes.

    `at` is the column that may name each row's part. `numeric` labels are those of a regression.
    """
    notes = []
    if _ends_in_sums(table, label_at):
        notes.append(f"Passed over, as it holds the totals: row {table.rows[-1].number}.")
        table = replace(table, rows=table.rows[:-1])
    parts = {number: "" if at is None else cells[at].lower() for number, cells in table.rows}
    unlabelled = _unlabelled(table, parts, label_at, numeric)
    if 0 < len(unlabelled) < len(table.rows):
        numbers = listing([str(number) for number in sorted(unlabelled)])
        notes.append(f"Passed over, as their label is -1 or missing: rows {numbers}.")
        parts = {number: part for number, part in parts.items() if number not in unlabelled}
        table = replace(table, rows=[row for row in table.rows if row.number in parts])
    found = set(parts.values())
    if at is None or found <= set(TRAINING_NAMES):
        return table, set(), notes
    column = table.header[at]
    held = next((name for name in HELD_OUT_NAMES if name in found), None)
    if held is None or found.isdisjoint(TRAINING_NAMES):
        note = f'"{column}" is not used, as it does not mark rows as "train" and "val" or "test".'
        return table, set(), [*notes, note]
    notes.append(f'The rows with "{held}" under "{column}" are held out.')
    if unused := found - {held, *TRAINING_NAMES}:
        names = listing([f'"{name}"' for name in sorted(unused)])
        notes.append(f"Passed over, as neither the training part nor the held-out one: {names}.")
    rows = [row for row in table.rows if parts[row.number] not in unused]
    return replace(table, rows=rows), {n for n, part in parts.items() if part == held}, notes


def _ends_in_sums(table: Table, at: int) -> bool:
    """Whether the last row is a spreadsheet's "Total", with a label that no other row has."""
    if not table.rows:
        return False
    *others, (_, last) = table.rows
    named = last[0].lower().rstrip(":") in _SUMS
    return named and all(cells[at] != last[at] for _, cells in others)


def _unlabelled(table: Table, parts: dict[int, str], at: int, numeric: bool) -> set[int]:
    """The rows whose label is left out on purpose, as that of a published test set is."""
    labels = {number: cells[at] for number, cells in table.rows}
    if table.header[at] in table.classes:
        return {number for number, label in labels.items() if not label}
    training = {labels[number] for number, part in parts.items() if part in TRAINING_NAMES}
    if not training:
        return set()
    # Where labels may be negative, -1 is one like any other.
    marks = () if any(label.startswith("-") for label in training) else _NO_LABEL
    blank: tuple[str, ...] = ("",)
    if numeric:  # there, only a whole part of -1 is left out on purpose
        marks, blank = (), ("", *_NO_LABEL)
    labelled = {parts[number] for number, label in labels.items() if label not in blank}
    return {
        number
        for number, part in parts.items()
        if part in HELD_OUT_NAMES and (labels[number] in marks or part not in labelled)
    }
