"""Finding the part of a graph whose results can be stored by example."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from mxnet import nd
from mxnet.ndarray import NDArray

from unifreeze.backend import Boundary, Cause, Cut, Purpose, Stop, Work, boundary_of, downstream
from unifreeze.backend._narrowing import find_narrow_cut
from unifreeze_mxnet._graph import MULTIPLICATIONS, Node, Shape, Wire, nodes_of
from unifreeze_mxnet._prefix._batch_axis import BatchAxis, Use
from unifreeze_mxnet._prefix._cache_key import CacheKey, cache_key_of
from unifreeze_mxnet._step._binding import free_buffers, name_of, side_name
from unifreeze_mxnet._step._dropout import switch_off_dropout
from unifreeze_mxnet._step._program import BoundGraph, Program
from unifreeze_mxnet._step._statistics import moving_norms, variance_of
from unifreeze_mxnet._step._tracing import TARGET


@dataclass(frozen=True)
class Feature:
    """An array at the edge, which is stored with a row for each example wherever it holds them."""

    shape: Shape
    rows: Shape
    stride: int

    def to_rows(self, array: NDArray) -> NDArray:
        size = self.rows[0]
        if array.size != size * self.stride:
            array = nd.swapaxes(array.reshape(-1, size, self.stride), 0, 1)
        return array if array.shape == self.rows else array.reshape(self.rows)

    def from_rows(self, array: NDArray) -> NDArray:
        size = self.rows[0]
        if array.size != size * self.stride:
            array = nd.swapaxes(array.reshape(size, -1, self.stride), 0, 1)
        return array if array.shape == self.shape else array.reshape(self.shape)


@dataclass(frozen=True)
class CutModel:
    """A model cut for one shape of batch.

    Attributes:
        program: Its two halves.
        features: The arrays at the edge.
        shared: The names of the inputs that have no row for each example.
        key: What the prefix computes.
        frozen: The arrays that the key names.
        boundary: Where the prefix ends, and why.
        dropouts_off: How many operators have had their dropout switched off.
    """

    program: Program
    features: Sequence[Feature]
    shared: Sequence[str]
    key: CacheKey
    frozen: Mapping[str, NDArray]
    boundary: Boundary
    dropouts_off: int


def cut_model(
    graph: BoundGraph, work: Work, purpose: Purpose, size: int, written: Collection[str]
) -> CutModel:
    """Cuts a graph, whose batch has `size` examples, as late as the rules allow.

    A free buffer counts as frozen, unless an operator writes to it or it is named in `written`.
    """
    inputs = graph.variables(graph.inputs)
    data = [node for node in inputs if graph.shape(Wire(node))[:1] == (size,)]
    shared = [node.name for node in inputs if node not in data]
    stops = _changing(graph, work)
    dropouts_off = switch_off_dropout(graph.nodes, stops) if purpose == "inference" else 0
    if purpose != "evaluate":
        stops = {node: Stop(Cause.DROPOUT, node.op) for node in graph.nodes if node.drops} | stops
    stops |= _written_buffers(graph, work, written)
    axis = BatchAxis(graph.nodes, graph.shapes, data, size)
    stops = axis.stops | stops
    cut = _narrow_cut(graph, data, stops, axis)
    edge = graph.edge(cut)
    features = [_feature(wire, graph, axis) for wire in edge]
    key = cache_key_of(edge, axis, graph.types, graph.inputs)
    frozen = {name: graph.arrays[name] for name in key.values}
    boundary = _boundary(graph, data, stops, cut.prefix)
    boundary = replace(boundary, after=_last_layer(key.values, work))
    program = Program(graph, cut, shared)  # last, since it rewrites sums by the batch's shape
    return CutModel(program, features, shared, key, frozen, boundary, dropouts_off)


def _narrow_cut(
    graph: BoundGraph, data: Collection[Node], stops: Collection[Node], axis: BatchAxis
) -> Cut[Node]:
    sizes: Counter[Node] = Counter()
    for wire, shape in graph.shapes.items():
        sizes[wire.node] += prod(shape)
    return find_narrow_cut(
        graph.sources,
        data,
        stops,
        [wire.node for wire in graph.outputs],
        axis.holds_batch,
        size=sizes.__getitem__,
        work=lambda node: _multiplications(node, graph) if node.op in MULTIPLICATIONS else 0,
    )


def _changing(graph: BoundGraph, work: Work) -> dict[Node, Stop]:
    """The nodes, dropout aside, that may give other results at the next step."""
    free = _free_values(work)
    stops = {node: free[node.name] for node in graph.variables(free)}
    for node in graph.variables([TARGET]):
        stops[node] = Stop(Cause.UNKNOWN, "the target")
    for node in graph.nodes:
        if node.impure:
            stops[node] = Stop(Cause.RANDOM if node.draws else Cause.UNKNOWN, node.op)
    for node in moving_norms(graph.nodes):
        stops[node] = Stop(Cause.MOVING_NORM, layer=_last_layer([variance_of(node)], work))
    return stops


def _free_values(work: Work) -> dict[str, Stop]:
    """Why each value that is not frozen ends a prefix, by the name of its variable."""
    stops = {side_name(unit.key): Stop(Cause.TRAINABLE, unit.item.path) for unit in work.units}
    for item in work.items:
        if item.trainable:
            stops[name_of(item)] = Stop(Cause.TRAINABLE, item.path)
        elif item.state.free and item.role == "statistic":
            stops[name_of(item)] = Stop(Cause.MOVING_NORM, layer=item.path.rpartition(".")[0])
    return stops


def _written_buffers(graph: BoundGraph, work: Work, by_code: Collection[str]) -> dict[Node, Stop]:
    """The variables of the free buffers that the model's code or its operators write to."""
    written = {wire.node.name for node in graph.nodes for wire in node.inputs if wire.version}
    paths = free_buffers(work)
    nodes = graph.variables(written.union(by_code) & paths.keys())
    return {node: Stop(Cause.UNFROZEN, paths[node.name]) for node in nodes}


def _last_layer(names: Sequence[str], work: Work) -> str:
    """The path of the layer that holds the last of these variables, or "" if none does."""
    paths = (item.path for item in work.items if name_of(item) in names[-1:])
    return next(paths, "").rpartition(".")[0]


def _feature(wire: Wire, graph: BoundGraph, axis: BatchAxis) -> Feature:
    stride = axis.strides[wire]
    example = axis.example_shape(Use(wire, stride))
    row = example[1:] if example[0] == 1 else example
    return Feature(graph.shape(wire), (axis.size, *row), stride)


def _boundary(
    graph: BoundGraph, data: Collection[Node], stops: Mapping[Node, Stop], prefix: Collection[Node]
) -> Boundary:
    """Describes the cut of the model itself, without a named loss."""
    loss = downstream(graph.sources, graph.variables([TARGET]))
    nodes = nodes_of(wire for wire in graph.outputs if wire.node not in loss)
    sources = {node: graph.sources[node] for node in nodes}
    work = {node: _multiplications(node, graph) for node in nodes if node.op in MULTIPLICATIONS}
    own_stops = {node: stops[node] for node in nodes if node in stops}
    return boundary_of(sources, data, own_stops, work, prefix)


def _multiplications(node: Node, graph: BoundGraph) -> int:
    inputs = [graph.shape(wire) for wire in node.inputs]
    if not all(inputs):
        return 0
    # Of an RNN only the last state may be read, and its formula needs no output.
    return MULTIPLICATIONS[node.op](inputs, graph.shapes.get(Wire(node), ()), node.attrs)
