"""Putting low-rank adapters on layers."""

import math
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unifreeze import nn
from unifreeze._block import Block
from unifreeze._dtypes import is_half
from unifreeze._edit._replace import assemble, is_table, low_rank_of, seeded
from unifreeze._engines import builder_of
from unifreeze._errors import PolicyError, require_whole
from unifreeze._state import choose
from unifreeze._tree._commit import commit
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, join, scan
from unifreeze._tree._types import main_type
from unifreeze.backend import Layer, LinearForm, LowRank
from unifreeze.nn._containers import Container
from unifreeze.nn._spec import Leaf, Slot
from unifreeze.recipes._base import base_of, cause_of, fixed, scope_of, swap
from unifreeze.recipes._targets import Target, linear_maps

_ANY_LAYER = 1024  # a rank that is allowed however narrow the layers are


class _Options(NamedTuple):
    rank: int
    scale: float
    dropout: float
    seed: int


def lora(
    block: Block,
    targets: object,
    *,
    rank: int = 8,
    alpha: float = 16,
    dropout: float = 0.0,
    rslora: bool = False,
    seed: int = 0,
) -> Block:
    """Add a trainable update of low rank to some layers. Returns the block.

    Each target becomes `base_layer(x) + alpha / rank * lora_B(lora_A(x))`. The update starts at
    zero, so outputs stay as they were. What was loaded is frozen, and a new head goes on training.

    Args:
        block: The model.
        targets: Selectors, such as `["*.query", "*.value"]`. Every linear layer in them is adapted,
            and in one that holds no linear layer, every convolution and embedding.
        rank: The width between `lora_A` and `lora_B`.
        alpha: Scales the update by `alpha / rank`.
        dropout: The share of `lora_A`'s input that training drops. An embedding's is never dropped.
        rslora: Scale by `alpha / sqrt(rank)` instead, which suits high ranks better.
        seed: With the path, decides the initial values.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> net = uf.recipes.lora(net, "body", rank=2)
        >>> [value.path for value in net.parameters() if value.trainable]
        ['body.lora_A.weight', 'body.lora_B.weight']
    """
    require_whole("seed", seed, 0, PolicyError)
    require_whole("rank", rank, 1, PolicyError)
    if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
        raise PolicyError(f"alpha must be a number above 0, such as 2 * rank, not {alpha!r}.")
    if not isinstance(dropout, Real) or not 0 <= float(dropout) < 1:
        raise PolicyError(f"dropout must be from 0 to below 1, such as 0.05, not {dropout!r}.")
    scale = float(alpha) / (math.sqrt(rank) if rslora else int(rank))
    options = _Options(rank, scale, float(dropout), seed)
    scope = scope_of(block)
    place = block._place
    changes = fixed(base_of(scope), "lora")
    if not any(map(low_rank_of, scope.root.walk())):
        # The model as it is now is the base for `adapters_off`, however it has trained so far.
        for entry in {use.entry for use in scope.root.all_uses()}:
            record = changes.get(entry) or entry.record
            if record.released:
                changes[entry] = replace(record, released=False)
    groups: dict[Hashable, Layer] = {}
    before = {node.layer.identity for node in scope.root.walk()}
    usual = main_type(scope.root.all_uses()) or "float32"
    picked_rows: dict[Hashable, frozenset[int] | None] = {}
    maps = linear_maps(targets, place, scope, bool(dropout))
    full = max((min(target.form.inputs, target.form.outputs) for target in maps), default=0)
    if rank > max(full, _ANY_LAYER):
        raise PolicyError(
            f"A rank of {rank:,} is more than these layers can use: the widest has {full:,}. "
            "Give LoRA a lower rank, such as 8."
        )
    with ExitStack() as undo:
        for target in maps:
            node = target.node
            form = target.form
            dtype = main_type([target.weight]) or usual
            group = _adapted(target, place, options, dtype)
            if target.name:
                builder_of(place.backend).attach(node.layer, target.name, group)
                undo.callback(builder_of(place.backend).attach, node.layer, target.name, None)
                continue
            groups[node.layer.identity] = group
            picked_rows[node.layer.identity] = target.rows
            if form.activation:
                blank = assemble(nn.Identity(), place.backend, seeded(seed))
                node.layer.replace(form.activation, blank)
                undo.callback(node.layer.replace, form.activation, _child(node, form.activation))
        swap(scope.root, groups, undo)
        undo.pop_all()
    # Read back from the model, since an immutable one takes a copy of each new layer.
    for node in filter(low_rank_of, scan(place.root).walk()):
        if node.layer.identity not in before:
            rows = picked_rows.get(_child(node, "base_layer").identity)
            for use in node.children["lora_A"].uses + node.children["lora_B"].uses:
                frozen = choose(use.entry.record, False, cause_of("lora"))
                changes[use.entry] = choose(frozen, True, cause_of("lora"), rows)
    commit(changes)
    return block


def factors_of(form: LinearForm, rank: int) -> dict[str, Leaf]:
    """The specs of `lora_A` and `lora_B` for a layer of this form."""
    if isinstance(form.like, nn.Conv2d):
        first = replace(form.like, out_channels=rank, bias=False)
        return {"lora_A": first, "lora_B": nn.Conv2d(rank, form.outputs, 1, bias=False)}
    last = nn.Linear(rank, form.outputs, bias=False)
    if is_table(form):
        return {"lora_A": replace(form.like, embedding_dim=rank), "lora_B": last}
    return {"lora_A": nn.Linear(form.inputs, rank, bias=False), "lora_B": last}


def _start(seed: int, table: bool, path: str, slot: Slot) -> NDArray[np.generic]:
    """A factor's initial values, as in PEFT.

    `lora_B` is zero. For an embedding `lora_A` is instead, so that unseen tokens never move.
    """
    if path.endswith("lora_A.weight" if table else "lora_B.weight"):
        return np.zeros(slot.shape, slot.dtype)
    return seeded(seed)(path, replace(slot, start="normal", scale=1) if table else slot)


def _stacked_start(seed: int, layers: int, path: str, slot: Slot) -> NDArray[np.generic]:
    """A factor's initial values for each layer of a stack."""
    return np.stack([_start(seed, False, f"{row}.{path}", slot) for row in range(layers)])


def _adapted(target: Target, place: Place, options: _Options, dtype: str) -> Layer:
    """A LoRA group around the target, for a model that computes in `dtype`."""
    node = target.node
    form = target.form
    builder = builder_of(place.backend)
    parts: dict[str, object] = {
        "base_layer": nn.Identity() if target.name else Block(place.at(node.path, node.layer)),
        **factors_of(form, options.rank),
    }
    if options.dropout and not is_table(form):
        parts["lora_dropout"] = nn.Dropout(options.dropout)
    if form.activation:  # the update belongs before it
        parts["activation"] = _child(node, form.activation).native
    spec = Container(LowRank(options.scale, form.flatten_from), parts)
    start = partial(_start, options.seed, is_table(form))
    if form.layers:
        start = partial(_stacked_start, options.seed, form.layers)
    group = assemble(spec, place.backend, start, join(node.path, target.name))
    for name in ("lora_A", "lora_B"):
        if is_half(dtype):  # and between the two, nothing is rounded
            builder.bridge(group.children()[name], dtype, back=name == "lora_B")
        elif dtype != "float32":
            builder.cast(group.children()[name], dtype)
    return group


def _child(node: Node, name: str) -> Layer:
    return node.children[name].layer
