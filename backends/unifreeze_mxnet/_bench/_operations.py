"""A step run one operator at a time, so that its FLOPs and memory show, and have no noise.

Compiled graphs hide their operators, and the engine frees arrays whenever its threads get to it.
"""

import ctypes
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.base import _LIB, c_str, check_call

from unifreeze.backend import Profile
from unifreeze_mxnet._graph import Wire, nodes_of, read_symbol, shapes_of
from unifreeze_mxnet._step._multiplications import MULTIPLICATIONS
from unifreeze_mxnet._step._tracing import Compiled

_invoke, _call_graph = nd.register._imperative_invoke, nd.CachedOp.__call__
_START, _BACKWARD, _BACKWARD_END = "start", "backward", "backward end"


def profile(step: Callable[[], Any], context: Any) -> Profile:
    operations = _Operations(context)
    with TemporaryDirectory() as folder:
        file = Path(folder, "profile.json")
        with profiling(file, profile_memory=True), operations.watching():
            step()  # so that the profiler has seen the arrays which the next step frees
            operations.flops = 0
            operations.mark(_START)
            step()
            operations.mark("end")
        mx.profiler.dump()
        # From its second file on, the profiler begins the list with a comma.
        events = json.loads(re.sub(r"\[\s*,", "[", file.read_text(), count=1))["traceEvents"]
    kept, peak = _memory(events, f"Memory: {context.device_type}/{context.device_id}")
    if operations.opaque:
        why = "A graph holds control flow or fused operators, which MXNet does not show."
        return Profile(None, kept, None, (why,))
    return Profile(operations.flops, kept, peak)


@contextmanager
def profiling(file: Path, **wanted: bool) -> Iterator[None]:
    """The profiler deletes the file that it is given, even a device."""
    parts = ("profile_symbolic", "profile_imperative", "profile_memory", "profile_api")
    nd.waitall()
    options = dict.fromkeys(parts, False) | wanted
    mx.profiler.set_config(
        filename=str(file), aggregate_stats=True, continuous_dump=False, **options
    )
    mx.profiler.set_state("run")
    try:
        yield
    finally:
        mx.profiler.set_state("stop")


@contextmanager
def around_backward(context: Callable[[], Any]) -> Iterator[None]:
    """Runs each backward pass in a context."""

    def wrapped(differentiate: Any) -> Any:
        def run(*args: Any, **options: Any) -> Any:
            with context():
                return differentiate(*args, **options)

        return run

    with ExitStack() as stack:
        for owner, name in ((nd.NDArray, "backward"), (autograd, "backward"), (autograd, "grad")):
            stack.enter_context(patch.object(owner, name, wrapped(getattr(owner, name))))
        yield


def _memory(events: Sequence[Any], counter: str) -> tuple[int, int]:
    """What the backward pass freed, and the peak outside that pass, whose threads race."""
    level = start = peak = before = kept = 0
    racing = False
    for event in sorted((e for e in events if "ts" in e), key=lambda event: event["ts"]):
        if (name := event["name"]) == counter:
            level = event["args"][counter]
        elif name == _START:
            start, peak, kept = level, level, 0
        elif name == _BACKWARD:
            before, racing = level, True
        elif name == _BACKWARD_END:
            kept, racing = max(kept, before - level), False
        peak = peak if racing else max(peak, level)
    return kept, peak - start


class _Operations:
    def __init__(self, context: Any) -> None:
        self.flops, self.opaque = 0, False
        self._context, self._domain = context, mx.profiler.Domain("unifreeze")
        self._spare = nd.zeros(1, context)
        self._symbols: list[Callable[[], Any]] = []  # of the graphs whose owners are being called
        self._formulas = {_handle(name): formula for name, formula in MULTIPLICATIONS.items()}

    @contextmanager
    def watching(self) -> Iterator[None]:
        def naming(call: Any, symbol_of: Callable[[Any], Any]) -> Any:
            def run(owner: Any, *args: Any) -> Any:
                self._symbols.append(lambda: symbol_of(owner))
                try:
                    return call(owner, *args)
                finally:
                    self._symbols.pop()

            return run

        @contextmanager
        def marked() -> Iterator[None]:
            self.mark(_BACKWARD)
            yield
            self.mark(_BACKWARD_END)

        hybrid = naming(gluon.HybridBlock._call_cached_op, lambda block: block._cached_graph[1])
        with (
            patch.object(nd.register, "_imperative_invoke", self._run_operator),
            patch.object(nd.CachedOp, "__call__", lambda *args: self._run_graph(*args)),
            patch.object(gluon.HybridBlock, "_call_cached_op", hybrid),
            patch.object(Compiled, "__call__", naming(Compiled.__call__, lambda c: c.symbol)),
            around_backward(marked),
        ):
            yield

    def mark(self, name: str) -> None:
        self._settle()
        self._domain.new_marker(name).mark()

    def _settle(self) -> None:
        """The worker lets go of an operator's arrays only after it has reported that one done."""
        nd.waitall()
        with autograd.pause():
            _invoke(_handle("negative"), [self._spare], [], [], self._spare, False, False)
        nd.waitall()

    def _run_operator(self, handle: int, inputs: Any, keys: Any, values: Any, *rest: Any) -> Any:
        output = _invoke(handle, inputs, keys, values, *rest)
        if formula := self._formulas.get(handle):
            first = output[0] if isinstance(output, list | tuple) else output
            attrs = dict(zip(keys, map(str, values), strict=True))
            self.flops += 2 * formula([array.shape for array in inputs], first.shape, attrs)
        self._settle()
        return output

    def _run_graph(self, graph: Any, *arrays: Any) -> Any:
        symbol = self._symbols[-1]() if self._symbols else None
        outputs = [] if symbol is None else read_symbol(symbol)
        nodes = nodes_of(outputs)
        if symbol is None or any(node.subgraphs for node in nodes):
            self.opaque = True
            return _call_graph(graph, *arrays)
        given = dict(zip(symbol.list_inputs(), arrays, strict=True))
        # An RNN's first state is made with a batch size of 0, which only the whole graph fills in.
        if sources := [
            Wire(n) for n in nodes if not n.inputs and n.op != "null" and "shape" in n.attrs
        ]:
            known = {name: array.shape for name, array in given.items()}
            for wire, shape in zip(sources, shapes_of([*sources, *outputs], known), strict=False):
                wire.node.attrs["shape"] = str(shape)
        uses = Counter(wire.node for wire in (*outputs, *(w for n in nodes for w in n.inputs)))
        results = {node: [given[node.name]] for node in nodes if node.op == "null"}
        for node in [node for node in nodes if node.op != "null"]:
            attrs = {key: text for key, text in node.attrs.items() if not key.startswith("__")}
            attrs |= {} if node.inputs else {"ctx": str(self._context)}
            inputs, rest = [results[w.node][w.output] for w in node.inputs], (graph.is_np_sym, True)
            if node.op != "_copy":  # for which a compiled graph makes no array
                inputs = self._run_operator(
                    _handle(node.op), inputs, list(attrs), list(attrs.values()), None, *rest
                )
            results[node] = inputs
            for wire in node.inputs:
                uses[wire.node] -= 1
                if not uses[wire.node]:
                    del results[wire.node]
        made = [results[wire.node][wire.output] for wire in outputs]
        return made[0] if len(made) == 1 else made


@cache
def _handle(operator: str) -> Any:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(c_str(operator), ctypes.byref(handle)))
    return handle.value
