"""A data set of texts, as it is grouped by length so that little padding is computed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from unifreeze.backend._structure import Batch
from unifreeze.backend._view import Layer

_Numbers = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Texts:
    """Examples that are padded on the right, and whose inputs all have an entry for each token.

    Attributes:
        lengths: How many of each example's positions are needed.
        widths: The width at which each example is computed, whatever its batch.
        sizes: For each of those widths, the number of examples in a group.
        inputs: Gives the model's inputs for some rows, cut or padded to a width.
        obstacle: Says why a model's results may depend on the width, or gives "".
    """

    lengths: _Numbers
    widths: _Numbers
    sizes: Mapping[int, int]
    inputs: Callable[[_Numbers, int], Batch]
    obstacle: Callable[[Layer], str]

    def called_like(self, batch: Batch) -> "Texts":
        """The same texts, whose inputs also have those arguments of a batch that are no arrays."""
        settings = {name: x for name, x in batch.named.items() if not hasattr(x, "shape")}

        def inputs(rows: _Numbers, width: int) -> Batch:
            return Batch((), {**self.inputs(rows, width).named, **settings})

        return replace(self, inputs=inputs)

    def groups(self, rows: _Numbers) -> Iterator[tuple[_Numbers, Batch]]:
        """Some rows in groups of one width, each with its inputs.

        A group that is not full repeats its examples, so that each width has one shape.
        """
        widths = self.widths[rows]
        for width in np.unique(widths).tolist():
            alike, size = rows[widths == width], self.sizes[width]
            for start in range(0, len(alike), size):
                group = alike[start : start + size]
                yield group, self.inputs(np.resize(group, size), width)
