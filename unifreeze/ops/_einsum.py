"""`einsum`. The equation is checked and spelled out here, so that every engine reads it alike."""

import math
import re
from collections.abc import Mapping
from string import ascii_letters

import numpy as np

from unifreeze._errors import DataError
from unifreeze.ops import _elementwise as each
from unifreeze.ops import _reductions as over
from unifreeze.ops import _shapes as shapes
from unifreeze.ops._dispatch import A, offers, prepared

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def einsum(equation: str, /, *operands: A) -> A:
    """Sums of products in Einstein's notation, as in `einsum("...ij,jk->...ik", x, w)`.

    Truth values count as 0 and 1.
    """
    _, arrays = prepared("matmul", operands)
    terms, output = _spelled_out(equation, [len(np.shape(x)) for x in arrays])
    sizes = _sizes(equation, terms, [np.shape(x) for x in arrays])
    for at, (x, term) in enumerate(zip(arrays, terms, strict=True)):
        # An axis of size 1 that broadcasts is the same as none.
        ones = tuple(axis for axis, letter in enumerate(term) if x.shape[axis] != sizes[letter])
        if ones:
            arrays[at] = shapes.squeeze(x, ones)
            terms[at] = "".join(letter for axis, letter in enumerate(term) if axis not in ones)
    if not offers(arrays[0], "einsum"):
        return _by_matmul(arrays, terms, output, sizes)
    method, arrays = prepared("einsum", _as_numbers(arrays))
    return method(f"{','.join(terms)}->{output}", *arrays)


def _as_numbers(arrays: list[A]) -> list[A]:
    """Truth values in another operand's float type, or in float32, which MXNet holds them in."""
    types = [str(getattr(x, "dtype", "")) for x in arrays]
    wanted = next((name for name in types if "float" in name), "float32")
    pairs = zip(arrays, types, strict=True)
    return [each.astype(x, wanted) if name.endswith("bool") else x for x, name in pairs]


def _spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the output, with new letters in place of "..."."""
    if not isinstance(equation, str):
        raise DataError('uf.ops.einsum takes the equation first, as in einsum("ij,jk->ik", a, b).')
    left, arrow, output = equation.replace(" ", "").partition("->")
    given = left.split(",")
    if not all(map(_TERM.fullmatch, [*given, output])):
        raise _misfit(equation, 'Write letters and at most one "..." for each array')
    if len(given) != len(ranks):
        raise _misfit(equation, f"It names {len(given)} arrays, and got {len(ranks)}")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    terms = []
    dots = ""  # the letters of the longest "..."
    for term, rank in zip(given, ranks, strict=True):
        unnamed = rank - len(term.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in term):
            raise _misfit(equation, f'"{term}" stands for an array with {rank} axes')
        letters = spare[len(spare) - unnamed :]
        terms.append(term.replace("...", letters))
        dots = max(dots, letters, key=len)
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = output.replace("...", dots)
    if len(set(output)) < len(output) or not set(output) <= set("".join(terms)):
        raise _misfit(equation, "The output may have each letter of the inputs once, and no other")
    return terms, output


def _sizes(equation: str, terms: list[str], given: list[tuple[int, ...]]) -> dict[str, int]:
    """The size of each letter, after broadcasting."""
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, given, strict=True):
        for letter, size in zip(term, shape, strict=False):  # MXNet shows a scalar with an axis
            known = sizes.get(letter, 1)
            if size != shape[term.index(letter)] or (size != known and 1 not in (size, known)):
                listed = " and ".join(str(tuple(shape)) for shape in given)
                raise _misfit(equation, f"Axes of one name need one size, but got {listed}")
            sizes[letter] = known if size == 1 else size
    return sizes


def _misfit(equation: str, reason: str) -> DataError:
    return DataError(f'uf.ops.einsum cannot compute "{equation}". {reason}.')


def _by_matmul(arrays: list[A], terms: list[str], output: str, sizes: Mapping[str, int]) -> A:
    """For an engine without an einsum: one batched product for each operand, from the left."""
    x, letters = _keeping(arrays[0], terms[0], output + "".join(terms[1:]))
    for at in range(1, len(arrays)):
        later = output + "".join(terms[at + 1 :])
        y, others = _keeping(arrays[at], terms[at], letters + later)
        paired = "".join(c for c in letters if c in others and c in later)
        summed = "".join(c for c in letters if c in others and c not in later)
        rows = "".join(c for c in letters if c not in others)
        columns = "".join(c for c in others if c not in letters)
        x = _grouped(x, letters, [paired, rows, summed], sizes)
        y = _grouped(y, others, [paired, summed, columns], sizes)
        letters = paired + rows + columns
        x = shapes.reshape(each.matmul(x, y), [sizes[letter] for letter in letters])
    return _ordered(x, letters, output)


def _keeping(x: A, letters: str, wanted: str) -> tuple[A, str]:
    """`x` with the diagonal of each letter that it has twice, summed over the unwanted letters."""
    gone = []
    for axis, letter in enumerate(letters):
        first = letters.index(letter)
        if first < axis:
            x = each.where(each.equal(_counted(x, first), _counted(x, axis)), x, 0)
        if first < axis or letter not in wanted:
            gone.append(axis)
    kept = "".join(letter for axis, letter in enumerate(letters) if axis not in gone)
    return over.sum(x, axis=tuple(gone)) if gone else x, kept


def _counted(x: A, axis: int) -> A:
    """0, 1, 2, ... along an axis, in a shape that broadcasts to that of `x`."""
    after = len(x.shape) - 1 - axis
    return shapes.reshape(shapes.arange(x.shape[axis], like=x), (-1,) + (1,) * after)


def _grouped(x: A, letters: str, groups: list[str], sizes: Mapping[str, int]) -> A:
    """`x` with one axis for each group of letters."""
    shape = [math.prod(sizes[letter] for letter in group) for group in groups]
    return shapes.reshape(_ordered(x, letters, "".join(groups)), shape)


def _ordered(x: A, letters: str, order: str) -> A:
    return x if letters == order else shapes.permute_dims(x, [letters.index(c) for c in order])
