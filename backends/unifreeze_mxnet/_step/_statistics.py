"""Making the statistics of batch norms move as PyTorch's do."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon.nn.basic_layers import _BatchNorm

from unifreeze import EngineError
from unifreeze.backend import Work, leaves_in
from unifreeze_mxnet._build._layers import BatchNorm
from unifreeze_mxnet._family import blocks_in, eager_blocks
from unifreeze_mxnet._graph import Node, Wire, operator
from unifreeze_mxnet._step._rows import SideTable
from unifreeze_mxnet._view._kinds import BATCH_NORMS
from unifreeze_mxnet._view._values import is_pinned

BETA, MEAN, VARIANCE = 2, 3, 4  # places among the inputs of a batch norm's operator
_TWIN = "_unifreeze_twin"  # ends the name of a split norm's copy of a statistic
_REPEAT = "_unifreeze_repeat"  # with the call's number, ends the name of a later call's copy
_CALL = "__unifreeze_call__"  # that number. Operators ignore an attribute in double underscores.


def moving_norms(nodes: Iterable[Node]) -> list[Node]:
    """The batch norms among these nodes that are not pinned."""
    return [node for node in nodes if node.op in BATCH_NORMS and not node.flag("use_global_stats")]


def variance_of(norm: Node) -> str:
    """The name of the model's own variance behind a norm, which may move a copy of it."""
    return norm.inputs[VARIANCE].node.name.partition(_REPEAT)[0].removesuffix(_TWIN)


def norms_in(block: gluon.Block) -> list[_BatchNorm]:
    """The batch norms in a block, each once."""
    return list(dict.fromkeys(part for part in blocks_in(block) if isinstance(part, _BatchNorm)))


@contextmanager
def numbering_calls(norms: Iterable[_BatchNorm]) -> Iterator[None]:
    """Within a trace, numbers the later calls of each norm. A graph keeps no order of calls."""
    calls: Counter[gluon.Parameter] = Counter()

    def number(norm: _BatchNorm, inputs: object, output: mx.sym.Symbol) -> None:
        if calls[norm.running_var]:
            output._set_attr(**{_CALL: str(calls[norm.running_var])})
        calls[norm.running_var] += 1

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(number))
        yield


def split_statistics(name: str, why: str) -> EngineError:
    """The error for a norm with frozen channels, where no twin can move the others."""
    return EngineError(
        f'"{name}" belongs to a batch norm whose statistics are frozen in some rows only. On MXNet '
        f"that needs the compiled step of a uf.Trainer, and {why}. Pin the statistics whole with "
        'block.freeze(uf.role("statistic")), or release them whole with unfreeze.'
    )


class SplitNorms:
    """The batch norms whose statistics move in some channels only.

    The operator moves all or none. So the model's own stays pinned, a twin in the trainer's graph
    moves copies of the statistics, and the free rows of those are written back after each step.
    """

    def __init__(self, work: Work, arrays: Mapping[str, nd.NDArray]) -> None:
        split = (item for item in work.items if item.role == "statistic" and item.state.rows)
        rows = {item.value.native.name: item.state.rows or () for item in split}
        self._sides = {name: SideTable(arrays[name], rows[name]) for name in rows}
        self.twins = {name + _TWIN: arrays[name].copy() for name in rows}

    def bind(self, nodes: Sequence[Node]) -> dict[str, nd.NDArray]:
        """Puts the twins in a graph, and gives the arrays that that adds."""
        added = dict(self.twins)
        for node in nodes:
            if node.op in BATCH_NORMS and node.inputs[VARIANCE].node.name in self._sides:
                side = self._sides[node.inputs[VARIANCE].node.name]
                free = np.isin(np.arange(len(side.array)), side.rows)
                for name, mask in ((f"{node.name}_live", free), (f"{node.name}_pinned", ~free)):
                    added[f"{name}_mask"] = nd.array(mask, side.array.context, side.array.dtype)
                _split(node)
        return added

    def pull(self) -> None:
        for name, side in self._sides.items():
            side.array.copyto(self.twins[name + _TWIN])

    def push(self) -> None:
        for name, side in self._sides.items():
            side.rows_of(self.twins[name + _TWIN], side.table)
            side.push()


def _split(node: Node) -> None:
    """Turns a pinned norm into the masked sum of itself and its twin."""
    copies = [_statistic(wire.node.name + _TWIN) for wire in node.inputs[MEAN:]]
    live = node.attrs | {"use_global_stats": "False"}
    halves = [
        Node(node.op, f"{node.name}_live", [*node.inputs[:MEAN], *copies], live),
        Node(node.op, f"{node.name}_pinned", node.inputs, node.attrs),
    ]
    last = {"dim1": node.attrs.get("axis", "1"), "dim2": "-1"}  # where a vector broadcasts
    parts = [
        operator(
            "broadcast_mul",
            f"{half.name}_part",
            operator("SwapAxis", f"{half.name}_last", Wire(half), **last),
            operator("null", f"{half.name}_mask"),
        )
        for half in halves
    ]
    node.become("SwapAxis", [operator("elemwise_add", f"{node.name}_sum", *parts)], last)


def _statistic(name: str) -> Wire:
    """A new variable that an operator writes to."""
    return Wire(Node("null", name), version=1)


@dataclass(frozen=True)
class _Repeat:
    """A later call of a norm: the mean and variance, and the copies that it moves instead."""

    statistics: Sequence[nd.NDArray]
    copies: Sequence[nd.NDArray]
    momentum: float


class MovingNorms:
    """Corrects two ways in which MXNet moves statistics otherwise than PyTorch.

    It tracks a biased variance, which built norms must not. And it moves statistics in the backward
    pass, and so takes several calls of one norm in no fixed order. So each later call moves copies
    that begin at zero, and those are added to the statistics in the order of the calls.
    """

    def __init__(self, block: gluon.Block, arrays: Mapping[str, nd.NDArray]) -> None:
        self._arrays = dict(arrays)  # gains the copies
        self._repeats: dict[tuple[Hashable, int], _Repeat] = {}  # by variance and number of call
        self._built = {
            norm.running_var.name + (_TWIN if is_pinned(norm) else ""): norm
            for norm in norms_in(block)
            if isinstance(norm, BatchNorm)
        }
        # In an eager step, hooks fire on the outermost hybridized blocks and on no block in them.
        eager = dict.fromkeys(eager_blocks(block))
        callees = [block, *(child for part in eager for child in part._children.values())]
        self._callees = {
            part: [norm for norm in norms_in(part) if not is_pinned(norm)]
            for part in callees
            if part not in eager or isinstance(part, _BatchNorm)
        }

    def bind(self, nodes: Sequence[Node]) -> dict[str, nd.NDArray]:
        """Gives the later calls in a graph their copies, and returns the arrays that that adds."""
        added: dict[str, nd.NDArray] = {}
        calls: Counter[str] = Counter()
        for norm in sorted(moving_norms(nodes), key=lambda node: int(node.attrs.get(_CALL, 0))):
            names = [wire.node.name for wire in norm.inputs[MEAN:]]
            variance = names[-1]
            if calls[variance]:
                statistics = [self._arrays[name] for name in names]
                momentum = float(norm.attrs.get("momentum", 0.9))
                copies = self._copies((variance, calls[variance]), statistics, momentum)
                names = [f"{name}{_REPEAT}{calls[variance]}" for name in names]
                norm.inputs[MEAN:] = map(_statistic, names)
                added.update(zip(names, copies, strict=True))
            calls[variance] += 1
        self._arrays |= added
        return added

    @contextmanager
    def watching(self) -> Iterator[dict[str, int]]:
        """Like `bind`, for an eager pass. Gives how many numbers each built norm averages."""
        counts: dict[str, int] = {}
        calls: Counter[gluon.Parameter] = Counter()
        replaced: dict[gluon.Parameter, list[nd.NDArray]] = {}

        def enter(block: gluon.Block, inputs: Sequence[object]) -> None:
            traced = any(isinstance(leaf, mx.sym.Symbol) for leaf in leaves_in(inputs))
            if traced or not autograd.is_training():
                return
            for variance, norm in {n.running_var: n for n in self._callees[block]}.items():
                name = variance.name
                if calls[variance] and variance._data:
                    name += f"{_REPEAT}{calls[variance]}"
                    own = {p: p._data for p in (norm.running_mean, variance)}
                    statistics = [arrays[0] for arrays in own.values()]
                    key = (variance, calls[variance])
                    copies = self._copies(key, statistics, norm._kwargs["momentum"])
                    norm.running_mean._data, variance._data = ([copy] for copy in copies)
                    self._arrays[name] = variance._data[0]
                    replaced.update(own)
                if norm is block and isinstance(norm, BatchNorm):
                    (data,) = leaves_in(inputs)
                    counts[name] = data.size // data.shape[1]
                calls[variance] += 1

        def leave(*_: object) -> None:
            while replaced:
                parameter, arrays = replaced.popitem()
                parameter._data = arrays

        with ExitStack() as hooks:
            hooks.callback(leave)  # a block that raises calls no hook
            for block, norms in self._callees.items():
                if norms:
                    hooks.enter_context(block.register_forward_pre_hook(enter))
                    hooks.enter_context(block.register_forward_hook(leave))
            yield counts

    @contextmanager
    def corrected(self, counts: Mapping[str, int]) -> Iterator[None]:
        """Put this around a backward pass. `counts` is by the name of the variance that moves."""
        norms = {name: self._built.get(name.partition(_REPEAT)[0]) for name in counts}
        built = {name: norm for name, norm in norms.items() if norm is not None}
        # Dividing the old variance by n / (n - 1), and multiplying the new one, scales just the
        # batch's share.
        factors = {name: counts[name] / max(counts[name] - 1, 1) for name in built}
        for name, factor in factors.items():
            self._arrays[name] /= factor
        try:
            yield
        finally:
            for name, factor in factors.items():
                self._arrays[name] *= factor
        for norm in built.values():
            norm.num_batches_tracked += 1
        for repeat in self._repeats.values():
            _add_to_statistics(repeat)

    def _copies(
        self, key: tuple[Hashable, int], statistics: Sequence[nd.NDArray], momentum: float
    ) -> Sequence[nd.NDArray]:
        known = self._repeats.get(key)
        copies = known.copies if known else [nd.zeros_like(array) for array in statistics]
        self._repeats[key] = _Repeat(statistics, copies, momentum)
        return copies


def _add_to_statistics(repeat: _Repeat) -> None:
    """Moves the statistics as a call has moved its copies, if it has, and zeroes those again."""
    for copy in repeat.copies:
        copy *= 1  # the backward pass moves it without telling the engine, and a write waits
    moved = nd.concat(*repeat.copies, dim=0).abs().max().sign()
    for statistic, copy in zip(repeat.statistics, repeat.copies, strict=True):
        statistic *= 1 - moved * (1 - repeat.momentum)
        statistic += copy
        copy[:] = 0
