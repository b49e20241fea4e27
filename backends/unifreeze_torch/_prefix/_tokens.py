"""What is known of the tokens in a tensor, and of what an operation does with them, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from unifreeze_torch._prefix._positions import Layout, Positions


class Fill(Enum):
    """What the masked positions of an axis are known to hold."""

    ZERO = auto()
    LOW = auto()  # so far below some real position that a softmax gives them 0


class Tokens(NamedTuple):
    """What is known of a tensor that has an axis of tokens.

    Attributes:
        positions: Which of them are real.
        layout: Where they lie.
        skipped: It comes after a product, so its masked positions may differ from the plain loop's.
        shared: At the batch's shared beginning, all examples are the same function of the weights.
        fill: An axis whose masked positions hold known numbers, and what those are.
    """

    positions: Positions
    layout: Layout
    skipped: bool
    shared: bool
    fill: tuple[int, Fill] | None = None


@dataclass(frozen=True)
class Carry:
    """What an operation does with the tokens of operands of certain shapes.

    Attributes:
        taken: For each operand, the axes on which it is taken by example and by token.
        layout: That of the result.
        moves: The result's axis for an operand's place and axis, or None where that axis ends.
        across: The places and axes of the operands along whose tokens it works.
        by_position: It treats tokens as it treats examples, and reads nothing else of an example.
        sizes: The shape that a reshape or an expansion asks for, with None for the tokens.
        digest: Of all this, which names neither the batch's size nor its width.
    """

    taken: tuple[Layout, ...]
    layout: Layout
    moves: Mapping[tuple[int, int], int | None]
    across: tuple[tuple[int, int], ...]
    by_position: bool
    sizes: tuple[int | None, ...] | None
    digest: bytes


class Step(NamedTuple):
    """An operation that leaves masked positions unread.

    Attributes:
        carry: What it does with the axes, or None if it mixes examples and so is never lazy.
        positions: Those of its operands.
        result: What is known of its results, or None if they have no axis of tokens.
        keeps_width: Its result at the real positions depends on the batch's width.
        takes_first: It reads each example's first position, and no other.
    """

    carry: Carry | None
    positions: Positions
    result: Tokens | None
    keeps_width: bool = False
    takes_first: bool = False
