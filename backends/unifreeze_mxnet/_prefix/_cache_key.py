"""The cache key of a frozen prefix, written for one example so that all sizes of batch agree.

The rules promise that each operator gives an example what it would give it alone. So two prefixes
that read the same here give an example the same features.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from unifreeze_mxnet._graph import Node, Wire, types_of
from unifreeze_mxnet._prefix._batch_axis import BatchAxis, Use
from unifreeze_mxnet._prefix._batch_rules import RULES


@dataclass(frozen=True)
class CacheKey:
    """What a prefix computes. `MxnetSplit.recipe` digests it with the contents of its values.

    Attributes:
        text: The operations. Frozen values have numbers here, since Gluon's names vary by run.
        values: The names of those values, in the order of their numbers.
    """

    text: str
    values: list[str]


def cache_key_of(
    edge: Sequence[Wire], axis: BatchAxis, types: Mapping[str, str], inputs: Collection[str]
) -> CacheKey:
    """Describes the work behind an edge.

    Args:
        edge: The results that are stored.
        axis: Where the graph holds the batch.
        types: The type of each variable.
        inputs: The names of the variables that are no frozen values.
    """
    ends = [Use(wire, axis.strides[wire]) for wire in edge]
    uses = list(_inputs_first(ends, axis))
    wires = [use.wire for use in uses]
    values: dict[str, int] = {}
    steps: dict[str, int] = {}  # equal steps share a number, however often the graph holds them
    numbers: dict[Use, int] = {}
    for use, kind in zip(uses, types_of(wires, types), strict=True):
        node = use.wire.node
        sources = axis.sources(use)
        shape = axis.example_shape(use)
        if node.op != "null" and RULES[node.op].copies and axis.example_shape(sources[0]) == shape:
            # Code leaves such an operator out where the shapes already fit, as for one example.
            numbers[use] = numbers[sources[0]]
            continue
        if node.op != "null":
            read = [numbers[source] for source in sources]
            what = f"{node.op}[{use.wire.output}] of {read} with {_settings(node)}"
        elif node.name in inputs:
            what = node.name if use.stride else f"shared {node.name}"
        else:
            what = f"value {values.setdefault(node.name, len(values))}"
        numbers[use] = steps.setdefault(f"{kind}{shape}: {what}", len(steps))
    return CacheKey("\n".join([*steps, str([numbers[end] for end in ends])]), list(values))


def _inputs_first(ends: Sequence[Use], axis: BatchAxis) -> Iterator[Use]:
    done: set[Use] = set()
    stack = [(use, False) for use in reversed(ends)]
    while stack:
        use, ready = stack.pop()
        if use in done:
            continue
        if ready:
            done.add(use)
            yield use
        else:
            stack.append((use, True))
            stack.extend((source, False) for source in reversed(axis.sources(use)))


def _settings(node: Node) -> list[tuple[str, str]]:
    """The attributes that say more than the shapes do. Those in underscores are only notes."""
    rule = RULES[node.op]
    if rule.copies:
        return []
    kept = (name for name in node.attrs if name not in rule.sizes and not name.startswith("__"))
    return [(name, node.attrs[name]) for name in sorted(kept)]
