"""Which positions of a padded batch are real, and where a tensor keeps them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """The axis of a tensor's examples, and those of its tokens.

    Scores of attention have two axes of tokens. A tensor that is flattened to (examples * tokens,
    width) has one axis for both. A constant that is broadcast over the examples has none for them.
    """

    examples: int | None
    axes: tuple[int, ...] = ()


class Skip(NamedTuple):
    """The rows that a linear map computes, and for every row the one whose result it takes.

    A masked row takes a real row's result, since zeros could turn into NaN in a later division.
    """

    kept: Tensor
    source: Tensor

    @property
    def share(self) -> float:
        """Of all rows, those that are not computed."""
        return 1 - len(self.kept) / len(self.source)

    def gather(self, x: Tensor) -> Tensor:
        """The kept rows of a tensor whose last axis has the features."""
        return x.reshape(-1, x.shape[-1]).index_select(0, self.kept.to(x.device))

    def spread(self, rows: Tensor, like: Tensor) -> Tensor:
        """A whole tensor from its kept rows. It has another's shape, but for the features."""
        return rows.index_select(0, self.source.to(rows.device)).view(*like.shape[:-1], -1)

    def run(self, linear: Callable[..., Any], args: Sequence[Any], place: int) -> Tensor:
        """Calls a linear map on the kept rows of its input, which is at a place of `args`."""
        x = args[place]
        return self.spread(linear(*args[:place], self.gather(x), *args[place + 1 :]), x)


class Positions:
    """The real positions of a batch.

    Args:
        real: (examples, tokens), and False for padding.
        shared: How many tokens all examples begin with.
    """

    def __init__(self, real: Tensor, shared: int = 0) -> None:
        self.real = real
        self.shared = shared
        self.batch, self.width = real.shape
        self._skips: dict[int, Skip] = {}
        self._slices: dict[range, Positions] = {range(self.width): self}

    @cached_property
    def patterns(self) -> list[bytes]:
        """Each example's mask, up to its last real token."""
        return [bytes(row).rstrip(b"\0") for row in self.real.tolist()]

    @cached_property
    def lengths(self) -> list[int]:
        return [pattern.count(1) for pattern in self.patterns]

    @property
    def is_padded_on_right(self) -> bool:
        """Whether no masked position comes before a real one."""
        return all(0 not in pattern for pattern in self.patterns)

    def of_examples(self, places: Sequence[int] | None, width: int | None = None) -> "Positions":
        """Those of some examples, or of all, cut to a width."""
        if places is None:
            return self
        return Positions(self.real[list(places), :width], self.shared)

    def sliced(self, part: slice) -> "Positions":
        """Those of a slice of the tokens. The same slice gives the same object."""
        taken = range(self.width)[part]
        if taken not in self._slices:
            self._slices[taken] = Positions(self.real[:, part])
        return self._slices[taken]

    def skip(self, shares: bool) -> Skip:
        """The rows for a linear map. With `shares`, the shared beginning is computed once."""
        shared = self.shared if shares else 0
        if shared not in self._skips:
            places = torch.arange(self.real.numel(), device=self.real.device).view_as(self.real)
            first_real = places.gather(1, self.real.byte().argmax(1, keepdim=True))
            stands_in = places.where(self.real, first_real)
            stands_in = stands_in.where(stands_in % self.width >= shared, stands_in % self.width)
            self._skips[shared] = Skip(*stands_in.flatten().unique(return_inverse=True))
        return self._skips[shared]

    def arranged(self, x: Tensor, layout: Layout) -> Tensor:
        """A view with the examples first, and then the axes of tokens."""
        if layout.examples is None:
            x = x.expand(self.batch, *x.shape)
        else:
            x = torch.unflatten(x, layout.examples, (self.batch, -1))
        places = _places(layout)
        return x.movedim(places, list(range(len(places))))

    def packed(self, x: Tensor, layout: Layout) -> tuple[Tensor, list[int]]:
        """A row for each real position of a tensor, and how many of those each example has."""
        real = self.real.to(x.device)
        if len(layout.axes) == 2:
            real = real[:, :, None] & real[:, None, :]
        sizes = [length ** len(layout.axes) for length in self.lengths]
        return self.arranged(x, layout)[real], sizes

    def spread(self, elements: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
        """A tensor of a shape from the rows that `packed` gave. It has one axis of tokens."""
        assert layout.examples is not None
        arranged = self.arranged(torch.empty(shape, device="meta"), layout).shape
        source = self.skip(shares=False).source.to(elements.device)
        rows = elements.view(sum(self.lengths), -1).index_select(0, source)
        x = rows.view(arranged).movedim([0, 1], _places(layout))
        return x.flatten(layout.examples, layout.examples + 1)

    def cut(self, x: Tensor, layout: Layout, width: int) -> Tensor:
        """A tensor of so many examples, without the tokens beyond a width."""
        for axis in layout.axes:
            if axis == layout.examples:
                by_example = torch.unflatten(x, axis, (-1, self.width))
                x = by_example.narrow(axis + 1, 0, width).flatten(axis, axis + 1)
            else:
                x = x.narrow(axis, 0, width)
        return x

    def like(self, x: Tensor, layout: Layout) -> Tensor:
        """Whether each element of a tensor with one axis of tokens is real, to be broadcast."""
        examples, (axis,) = layout
        assert examples is not None
        real = self.real.to(x.device)
        if axis != examples:
            real = real.repeat_interleave(x.shape[examples] // self.batch, 0)
        sizes = [size if at in (examples, axis) else 1 for at, size in enumerate(x.shape)]
        return (real.T if axis < examples else real).reshape(sizes)

    def covered_by(self, hidden: Tensor, layout: Layout, leaves_one: bool) -> bool:
        """Whether a tensor is True at all masked positions of its last axis of tokens.

        Of an axis before that, only the real positions count. With `leaves_one`, it must also be
        False somewhere, since a softmax over nothing but hidden positions reads them all.
        """
        real = self.real.to(hidden.device)
        hidden = self.arranged(hidden, layout)
        if len(layout.axes) == 1:
            hidden = hidden.unsqueeze(1)
        # As bytes and with the tokens last, since torch is slow to reduce in any other way.
        hidden = hidden.reshape(*hidden.shape[:3], -1).mT.byte()
        wrong = (hidden | real[:, None, None].byte()).amin(-1) == 0
        if leaves_one:
            wrong |= hidden.amin(-1) == 1
        counts = real & ~real.all(1, keepdim=True)
        return not (wrong & counts[:, :, None]).any()

    def begin_alike(self, x: Tensor, layout: Layout) -> bool:
        """Whether all examples of a tensor are equal at the shared beginning."""
        beginning = self.arranged(x, layout)[slice(None), *[slice(self.shared)] * len(layout.axes)]
        return bool((beginning == beginning[:1]).all())


def at_places(x: Tensor, layout: Layout, examples: int, places: Tensor) -> Tensor:
    """Picks positions from so many examples, numbered through all of them, for other examples.

    `places` has a row for each new example. The layout has one axis of tokens, and stays.
    """
    axis = layout.examples
    if axis is None:
        (tokens,) = layout.axes
        return x.index_select(tokens, places.to(x.device).flatten() % x.shape[tokens])
    rows = torch.unflatten(x, axis, (examples, -1)).movedim(_places(layout), [0, 1]).flatten(0, 1)
    picked = torch.unflatten(rows.index_select(0, places.to(x.device).flatten()), 0, places.shape)
    return picked.movedim([0, 1], _places(layout)).flatten(axis, axis + 1)


def _places(layout: Layout) -> list[int]:
    """Where the examples and the tokens lie, once the examples have an axis of their own."""
    examples = layout.examples or 0
    return [examples, *(axis + 1 if axis >= examples else axis for axis in layout.axes)]
