"""Running a `scan` over stacked layers as one scan for the frozen rows and one for the free rows.

JAX differentiates a scan as a whole. So one trainable row would send the backward pass through
all the layers, and leave no frozen prefix to cache. Here the model's jaxpr is evaluated with such
values in `Pieces`. Every equation computes what it did, but a scan is divided where they meet.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from unifreeze_jax._step._passes import CALLS, bodies_of
from unifreeze_jax._step._spans import Pieces, Span, wholes

T = TypeVar("T")
Operand: TypeAlias = jax.Array | Pieces
Thunk: TypeAlias = Callable[[], list[jax.Array]]
# Gets a scan and the floating-point results of its leading frozen rows, and gives those to use.
OnLeading: TypeAlias = Callable[[JaxprEqn, list[jax.Array]], list[jax.Array]]

LEADING = "unifreeze_leading_rows"  # the named scope of the scan over those rows
_REMATS = "remat2", "checkpoint"
_MOST_UNROLLED = 4  # free rows
_BY_ELEMENT = "convert_element_type", "copy", "stop_gradient", "name", "sharding_constraint"


def with_divided_scans(
    function: Callable[[], T], values: Sequence[Pieces], on_leading: OnLeading | None = None
) -> T:
    """Calls a function that closes over these values' wholes, and divides its scans over them."""
    if not values:
        return function()
    leaves: list[object] = []
    treedef = jax.tree.structure(None)

    def arrays() -> list[jax.Array]:
        nonlocal leaves, treedef
        leaves, treedef = jax.tree.flatten(function())
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    closed = jax.make_jaxpr(arrays)()
    results = iter(wholes(_Evaluator(values, on_leading).run(closed, [])))
    return treedef.unflatten([next(results) if isinstance(x, jax.Array) else x for x in leaves])


class _Evaluator:
    def __init__(self, values: Sequence[Pieces], on_leading: OnLeading | None) -> None:
        self._values = {id(pieces.whole): pieces for pieces in values}
        self._on_leading = on_leading

    def run(
        self, body: Jaxpr | ClosedJaxpr, operands: Sequence[Operand], remat: JaxprEqn | None = None
    ) -> list[Operand]:
        """A jaxpr's results. `remat` is the checkpoint around it, which its scans take over."""
        jaxpr = getattr(body, "jaxpr", body)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            known[var] = self._values.get(id(constant), constant)

        def read(var: Var | Literal) -> Operand:
            return var.val if isinstance(var, Literal) else known[var]

        for equation in jaxpr.eqns:
            results = self._results(jaxpr, equation, list(map(read, equation.invars)), remat)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(
        self, jaxpr: Jaxpr, equation: JaxprEqn, operands: list[Operand], remat: JaxprEqn | None
    ) -> Sequence[Operand]:
        name = equation.primitive.name
        plain = partial(_evaluated, jaxpr, equation)
        in_pieces = any(isinstance(each, Pieces) for each in operands)
        if name == "scan":
            with _scope_of(equation):
                divided = self._scan(equation, operands, remat)
            return divided or _checkpointed(remat, lambda: plain(*wholes(operands)))
        if name in CALLS and not name.startswith("custom_"):
            body = equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]
            own = equation if name in _REMATS else None
            with _scope_of(equation):
                if in_pieces and _holds(equation, ["scan"]):
                    return self.run(body, operands, own or remat)
                if any(_is_known_flag(each, ndim=0) for each in operands):
                    return _checkpointed(own, lambda: wholes(self.run(body, operands)))
        if name == "select_n" and _is_known_flag(operands[0], ndim=0):
            return [operands[1 + int(wholes(operands)[0])]]
        if len(operands) == 1 and isinstance(value := operands[0], Pieces):
            axis = value.free.axis
            if name == "transpose":
                axis = equation.params["permutation"].index(axis)
            if name in ("transpose", *_BY_ELEMENT):
                return [value.mapped(lambda array: plain(array)[0], axis)]
            if name == "slice" and (span := _sliced_rows(equation, axis)):
                return [value.rows(span.start, span.stop)]
        return plain(*wholes(operands))

    def _scan(
        self, equation: JaxprEqn, operands: list[Operand], remat: JaxprEqn | None
    ) -> list[Operand] | None:
        """The results of a scan over some pieces, or None if it runs over none."""
        params = equation.params
        fixed, count = params["num_consts"], params["num_carry"]
        constants, stacks = wholes(operands[:fixed]), operands[fixed + count :]
        carry = wholes(operands[fixed : fixed + count])
        spans = [each.free for each in stacks if isinstance(each, Pieces) and not each.free.axis]
        if not spans:
            return None
        free = Span(0, min(span.start for span in spans), max(span.stop for span in spans))
        in_turn = free.dividing(params["length"])[:: -1 if params["reverse"] else 1]
        # A loop copies all that its backward pass needs into stacks, and out again. But only in a
        # loop does XLA's CPU compiler honour a checkpoint.
        unrolls = free.stop - free.start <= _MOST_UNROLLED and not _holds(equation, _REMATS)
        stacked = {}
        for span in in_turn:
            rows = [_rows_of(stack, span) for stack in stacks]
            unroll = _MOST_UNROLLED if unrolls and span == free else params["unroll"]
            part = partial(self._scan_part, equation, constants, carry, rows, unroll)
            if span == in_turn[0] != free:
                results = self._leading(equation, partial(_checkpointed, remat, part))
            else:
                results = _checkpointed(remat, part)
            carry, stacked[span] = results[:count], results[count:]
        columns = zip(*stacked.values(), strict=True)
        return [*carry, *(Pieces.joined(free, dict(zip(stacked, c, strict=True))) for c in columns)]

    def _scan_part(
        self,
        equation: JaxprEqn,
        constants: list[jax.Array],
        carry: list[jax.Array],
        rows: list[jax.Array],
        unroll: int,
    ) -> list[jax.Array]:
        """The scan over some rows. A flag that is the same in all of them becomes a constant.

        So a norm that is pinned in these rows does not read the batch's statistics.
        """
        params = equation.params
        flags = {at: np.asarray(each) for at, each in enumerate(rows) if _is_known_flag(each, 1)}
        same = {at: each[0] for at, each in flags.items() if each.all() == each.any()}

        def step(carry: list[jax.Array], row: list[jax.Array]) -> tuple[list[jax.Array], ...]:
            row = [same.get(at, each) for at, each in enumerate(row)]
            results = wholes(self.run(params["jaxpr"], [*constants, *carry, *row]))
            return results[: len(carry)], results[len(carry) :]

        unroll = min(unroll, len(rows[0]))
        last, stacked = lax.scan(step, carry, rows, reverse=params["reverse"], unroll=unroll)
        return [*last, *stacked]

    def _leading(self, equation: JaxprEqn, part: Thunk) -> list[jax.Array]:
        """The results of the frozen rows that run first.

        Keys and counters get a scan of their own, so that a step can have them without the layers.
        """
        closed = jax.make_jaxpr(part)()
        floats = [jax.dtypes.issubdtype(var.aval.dtype, jnp.inexact) for var in equation.outvars]
        apart = [not (is_float or equation.effects) for is_float in floats]
        with jax.named_scope(LEADING):
            numbers = _only(closed, [not each for each in apart])
        if self._on_leading and not equation.effects:
            numbers = self._on_leading(equation, numbers)
        sources = {False: iter(numbers), True: iter(_only(closed, apart) if any(apart) else ())}
        return [next(sources[each]) for each in apart]


def _evaluated(jaxpr: Jaxpr, equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    """The results of one of a jaxpr's equations."""
    pairs = zip(equation.invars, operands, strict=True)
    given = {var: operand for var, operand in pairs if not isinstance(var, Literal)}
    info = jaxpr.debug_info._replace(
        arg_names=("",) * len(given), result_paths=("",) * len(equation.outvars)
    )
    alone = jaxpr.replace(
        constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation], debug_info=info
    )
    return jaxpr_as_fun(ClosedJaxpr(alone, []))(*given.values())


def _only(closed: ClosedJaxpr, wanted: list[bool]) -> list[jax.Array]:
    """Some results of a jaxpr without arguments, with no work for the others."""
    jaxpr, _ = dce_jaxpr(closed.jaxpr, wanted, instantiate=True)
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, closed.consts))()


def _checkpointed(remat: JaxprEqn | None, function: Thunk) -> list[jax.Array]:
    if remat is None:
        return function()
    options = {"policy": remat.params["policy"], "prevent_cse": bool(remat.params["prevent_cse"])}
    return jax.checkpoint(function, **options)()


def _scope_of(equation: JaxprEqn) -> AbstractContextManager[None]:
    """The named scopes around an equation, which tell whose dropout a draw is."""
    names = str(equation.source_info.name_stack)
    return jax.named_scope(names) if names else nullcontext()


def _rows_of(stack: Operand, span: Span) -> jax.Array:
    if isinstance(stack, Pieces):
        return span.of(stack.whole) if stack.free.axis else stack.rows(span.start, span.stop)
    return np.asarray(stack)[span.start : span.stop] if _is_known_flag(stack, 1) else span.of(stack)


def _sliced_rows(equation: JaxprEqn, axis: int) -> Span | None:
    """The rows that a `slice` takes, if there are some and it leaves the other axes whole."""
    shape = list(equation.invars[0].aval.shape)
    params = equation.params
    span = Span(axis, params["start_indices"][axis], params["limit_indices"][axis])
    shape[axis] = span.stop - span.start
    return span if shape[axis] and tuple(shape) == equation.outvars[0].aval.shape else None


def _is_known_flag(operand: Operand, ndim: int) -> bool:
    if isinstance(operand, Pieces | jax.core.Tracer) or not hasattr(operand, "dtype"):
        return False
    return bool(operand.dtype == np.bool_ and operand.ndim == ndim)


def _holds(equation: JaxprEqn, primitives: Sequence[str]) -> bool:
    inner = (each for body in bodies_of(equation) for each in body.eqns)
    return equation.primitive.name in primitives or any(_holds(each, primitives) for each in inner)
