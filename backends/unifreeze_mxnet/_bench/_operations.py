"""A step run one operator at a time, so that its FLOPs and memory show, and have no noise.

Compiled graphs hide their operators, and the engine frees arrays whenever its threads get to it.
"""

import ctypes
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.base import _LIB, c_str, check_call

from unifreeze.backend import Profile, leaves_in
from unifreeze.backend._meter import growth
from unifreeze_mxnet._bench._by_value import ValueTracker
from unifreeze_mxnet._graph import MULTIPLICATIONS, Wire, nodes_of, read_symbol, shapes_of
from unifreeze_mxnet._step._tracing import Compiled

_invoke = nd.register._imperative_invoke
_call_graph = nd.CachedOp.__call__
_START, _BACKWARD, _BACKWARD_END = "start", "backward", "backward end"
_STRAY_GRADIENT = (
    "An input or an activation gets a gradient that the step never reads. "
    "Take out its attach_grad()."
)


def profile(step: Callable[[], object], context: mx.Context, tracker: ValueTracker) -> Profile:
    operations = _Operations(context, tracker)

    def counted() -> None:
        operations.flops = 0
        tracker.next_step()
        operations.mark(_START)
        step()
        operations.mark("end")

    with TemporaryDirectory() as folder:
        file = Path(folder, "profile.json")
        with profiling(file, profile_memory=True), operations.watching(), _following(tracker):
            step()  # so that the profiler has seen the arrays which the next step frees
            grown = +growth(counted, tracker.alive)
            tracker.counts.retained_bytes.update(grown)
            tracker.finish()
        mx.profiler.dump()
        # From its second file on, the profiler begins the list with a comma.
        events = json.loads(re.sub(r"\[\s*,", "[", file.read_text(), count=1))["traceEvents"]
    kept, peak = _memory(events, f"Memory: {context.device_type}/{context.device_id}")
    retained = tracker.counts.retained_bytes.total()
    if operations.opaque:
        why = "A graph holds control flow or fused operators, which MXNet does not show."
        return Profile(None, kept, None, (why,), retained)
    notes = (_STRAY_GRADIENT,) if tracker.counts.needless_work else ()
    return Profile(operations.flops, kept, peak, notes, retained, tracker.counts)


@contextmanager
def _following(tracker: ValueTracker) -> Iterator[None]:
    """Tells a tracker of all that happens to arrays outside operators."""
    base = nd.NDArray.__base__
    create, free = base.__init__, base.__del__
    attach, gradient = nd.NDArray.attach_grad, nd.NDArray.grad.fget

    def creating(array: nd.NDArray, *args: object, **options: object) -> None:
        create(array, *args, **options)
        tracker.note_new(array)

    def freeing(array: nd.NDArray) -> None:
        tracker.forget(array)
        free(array)

    def attaching(array: nd.NDArray, *args: object, **options: object) -> None:
        attach(array, *args, **options)
        tracker.note_marked(array)

    def reading(array: nd.NDArray) -> nd.NDArray | None:
        tracker.note_read(array)
        return gradient(array)

    def viewing(make: Callable[..., nd.NDArray]) -> Callable[..., nd.NDArray]:
        def view(array: nd.NDArray, *args: object, **options: object) -> nd.NDArray:
            result = make(array, *args, **options)
            tracker.note_view(array, result)
            return result

        return view

    def differentiating(arguments: Sequence[object]) -> AbstractContextManager[None]:
        heads, *others = arguments
        tracker.note_backward(leaves_in(heads))
        for array in leaves_in(others):  # `grad` names the arrays whose gradients it wants
            if isinstance(array, nd.NDArray):
                tracker.note_read(array)
        return nullcontext()

    with ExitStack() as stack:
        stack.enter_context(patched(base, "__init__", creating))
        stack.enter_context(patched(base, "__del__", freeing))
        stack.enter_context(patched(nd.NDArray, "attach_grad", attaching))
        stack.enter_context(patched(nd.NDArray, "grad", property(reading)))
        stack.enter_context(around_backward(differentiating))
        for name in ("detach", "reshape", "__getitem__"):
            stack.enter_context(patched(nd.NDArray, name, viewing(getattr(nd.NDArray, name))))
        yield


@contextmanager
def profiling(file: Path, **wanted: bool) -> Iterator[None]:
    """Runs MXNet's profiler. It deletes the file that it is given, even if that is a device."""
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
def patched(owner: type | ModuleType, name: str, replacement: object) -> Iterator[None]:
    """Replaces an attribute within the `with`."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def around_backward(
    context: Callable[[Sequence[object]], AbstractContextManager[None]],
) -> Iterator[None]:
    """Runs each backward pass in a context, which is made from its arguments."""

    def wrapped(differentiate: Callable[..., object]) -> Callable[..., object]:
        def run(*args: object, **options: object) -> object:
            with context([*args, *options.values()]):
                return differentiate(*args, **options)

        return run

    with ExitStack() as stack:
        for owner, name in ((nd.NDArray, "backward"), (autograd, "backward"), (autograd, "grad")):
            stack.enter_context(patched(owner, name, wrapped(getattr(owner, name))))
        yield


def _memory(events: Sequence[Mapping[str, Any]], counter: str) -> tuple[int, int]:
    """The bytes that the backward pass freed, and the peak outside it, where no threads race."""
    level = start = peak = before = kept = 0
    in_backward = False
    for event in sorted((e for e in events if "ts" in e), key=lambda event: event["ts"]):
        if event["name"] == counter:
            level = event["args"][counter]
        elif event["name"] == _START:
            start = peak = level
            kept = 0
        elif event["name"] == _BACKWARD:
            before = level
            in_backward = True
        elif event["name"] == _BACKWARD_END:
            kept = max(kept, before - level)
            in_backward = False
        if not in_backward:
            peak = max(peak, level)
    return kept, peak - start


class _Operations:
    def __init__(self, context: mx.Context, tracker: ValueTracker) -> None:
        self._tracker = tracker
        self.flops = 0
        self.opaque = False  # whether a graph ran whose operators cannot be seen
        self._context = context
        self._domain = mx.profiler.Domain("unifreeze")
        self._spare = nd.zeros(1, context)
        self._symbols: list[Callable[[], mx.sym.Symbol]] = []  # of the graphs being called
        self._formulas = {_handle(name): formula for name, formula in MULTIPLICATIONS.items()}

    @contextmanager
    def watching(self) -> Iterator[None]:
        def naming(
            call: Callable[..., object], symbol_of: Callable[..., mx.sym.Symbol]
        ) -> Callable[..., object]:
            def run(owner: gluon.HybridBlock | Compiled, *args: object) -> object:
                self._symbols.append(lambda: symbol_of(owner))
                try:
                    return call(owner, *args)
                finally:
                    self._symbols.pop()

            return run

        @contextmanager
        def marked(arguments: object) -> Iterator[None]:
            self.mark(_BACKWARD)
            yield
            self.mark(_BACKWARD_END)

        hybrid = naming(gluon.HybridBlock._call_cached_op, lambda block: block._cached_graph[1])
        with (
            patched(nd.register, "_imperative_invoke", self._run_operator),
            patched(nd.CachedOp, "__call__", lambda *args: self._run_graph(*args)),
            patched(gluon.HybridBlock, "_call_cached_op", hybrid),
            patched(Compiled, "__call__", naming(Compiled.__call__, lambda c: c.symbol)),
            around_backward(marked),
        ):
            yield

    def mark(self, name: str) -> None:
        self._settle()
        self._domain.new_marker(name).mark()

    def _settle(self) -> None:
        """Waits until arrays are freed, which is only after their operator was reported done."""
        nd.waitall()
        with autograd.pause():
            _invoke(_handle("negative"), [self._spare], [], [], self._spare, False, False)
        nd.waitall()

    def _run_operator(
        self,
        handle: int,
        inputs: Sequence[nd.NDArray],
        keys: Sequence[str],
        values: Sequence[object],
        *rest: object,
    ) -> nd.NDArray | list[nd.NDArray]:
        output = _invoke(handle, inputs, keys, values, *rest)
        outputs = output if isinstance(output, list | tuple) else [output]
        flops = 0
        if formula := self._formulas.get(handle):
            attrs = dict(zip(keys, map(str, values), strict=True))
            flops = 2 * formula([array.shape for array in inputs], outputs[0].shape, attrs)
        self.flops += flops
        self._settle()
        self._tracker.note(inputs, outputs, flops)
        return output

    def _run_graph(self, graph: nd.CachedOp, *arrays: nd.NDArray) -> nd.NDArray | list[nd.NDArray]:
        symbol = self._symbols[-1]() if self._symbols else None
        outputs = [] if symbol is None else read_symbol(symbol)
        nodes = nodes_of(outputs)
        if symbol is None or any(node.subgraphs for node in nodes):
            self.opaque = True
            return _call_graph(graph, *arrays)
        given = dict(zip(symbol.list_inputs(), arrays, strict=True))
        self._tracker.note_variables(given)
        # An RNN's first state is made with a batch size of 0, which only the whole graph fills in.
        sources = [Wire(n) for n in nodes if not n.inputs and n.op != "null" and "shape" in n.attrs]
        if sources:
            known = {name: array.shape for name, array in given.items()}
            for wire, shape in zip(sources, shapes_of([*sources, *outputs], known), strict=False):
                wire.node.attrs["shape"] = str(shape)
        uses = Counter(wire.node for wire in (*outputs, *(w for n in nodes for w in n.inputs)))
        results = {node: [given[node.name]] for node in nodes if node.op == "null"}
        for node in [node for node in nodes if node.op != "null"]:
            attrs = {key: text for key, text in node.attrs.items() if not key.startswith("__")}
            if not node.inputs:
                attrs["ctx"] = str(self._context)
            inputs = [results[wire.node][wire.output] for wire in node.inputs]
            if node.op != "_copy":  # for which a compiled graph makes no array
                keys, values = list(attrs), list(attrs.values())
                rest = (None, graph.is_np_sym, True)  # `out`, `is_np_op` and `output_is_list`
                inputs = self._run_operator(_handle(node.op), inputs, keys, values, *rest)
            results[node] = inputs
            for wire in node.inputs:
                uses[wire.node] -= 1
                if not uses[wire.node]:
                    del results[wire.node]
        made = [results[wire.node][wire.output] for wire in outputs]
        return made[0] if len(made) == 1 else made


@cache
def _handle(operator: str) -> int:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(c_str(operator), ctypes.byref(handle)))
    assert handle.value is not None
    return handle.value
