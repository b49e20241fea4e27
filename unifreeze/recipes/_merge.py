"""Folding adapters into their layers."""

from contextlib import ExitStack

from unifreeze._block import Block
from unifreeze._dtypes import is_half
from unifreeze._edit._lora import merged_weight, require_linear, rounds_update_away
from unifreeze._edit._replace import linear_form, low_rank_of, require_adapters_on, require_loaded
from unifreeze._engines import builder_of
from unifreeze._errors import PolicyError, SelectionError, listing
from unifreeze._tree._commit import commit
from unifreeze._tree._scan import Entry, Node, join
from unifreeze._tree._types import computed_type, make_room
from unifreeze.backend import Builder
from unifreeze.recipes._base import scope_of, swap
from unifreeze.recipes._targets import Target, fusing_layers


def merge(block: Block) -> Block:
    """Fold every LoRA update into its weight, and put the plain layers back. Returns the block.

    A 16-bit layer that would round its update away becomes float32.
    """
    scope = scope_of(block)
    builder = builder_of(block._place.backend)
    require_adapters_on(scope.root.layer, "merge")
    nodes = {node.layer.identity: node for node in scope.nodes if low_rank_of(node)}
    if not nodes:
        raise SelectionError(f"{scope.title} holds no LoRA layer. Add some with uf.recipes.lora.")
    if scope.root.layer.identity in nodes:
        raise SelectionError("This model is one LoRA layer. Put it in a uf.nn.Sequential first.")
    fused = {
        parent.children[name].layer.identity: Target(parent, form, name)
        for parent in scope.root.walk()
        for name, form in builder.fused(parent.layer).items()
        if name in parent.children
    }
    targets = {key: _mergeable(node, builder, fused.get(key)) for key, node in nodes.items()}
    require_linear(block._place, [(t.node, t.form) for t in targets.values() if not t.name])
    fusing = fusing_layers(builder, scope.root)
    too_coarse = {
        fusing.get(key, target.node): target.weight.value.dtype
        for key, target in targets.items()
        if _loses_update(nodes[key], target)
    }
    with ExitStack() as undo:
        swap(scope.root, {k: t.node.layer for k, t in targets.items() if not t.name}, undo)
        undo.pop_all()
    changed = [entry for node in too_coarse for entry in _widen(builder, node, too_coarse[node])]
    for key, target in targets.items():
        base = target.node
        form = target.form
        weight = target.weight
        make_room(weight.entry)
        weight.value.write(merged_weight(nodes[key], form, weight.value.read()))
        changed.append(weight.entry)
        if target.name:
            builder.attach(base.layer, target.name, None)
        if form.activation:
            base.layer.replace(form.activation, nodes[key].children["activation"].layer)
    # The commit stops a running fit from using what it computed from the old values.
    commit({entry: entry.record for entry in changed})
    return block


def _mergeable(node: Node, builder: Builder, fused: Target | None) -> Target:
    """The linear map that a LoRA group merges into. Raises if it cannot be merged."""
    base, *factors = (node.children[name] for name in ("base_layer", "lora_A", "lora_B"))
    form = fused.form if fused else linear_form(builder, base.layer)
    if form is None or any(not linear_form(builder, f.layer) or len(f.uses) > 1 for f in factors):
        raise PolicyError(
            f'A part of "{node.path}" was replaced, so its update is no longer a matrix that can '
            "be merged. Keep the model as it is."
        )
    target = fused or Target(base, form)
    weight = target.weight
    require_loaded([weight, *node.all_uses()], "be merged")
    own = weight.node.layer.identity
    if others := [use.path for use in weight.entry.uses if use.node.layer.identity != own]:
        raise PolicyError(
            f'"{join(node.path, weight.name)}" is tied to {listing(others)}, which a merge would '
            "change too. Keep this adapter, and call merge on the sub-blocks that hold the others."
        )
    return target


def _loses_update(adapter: Node, target: Target) -> bool:
    if not is_half(computed_type(target.weight)):
        return False
    old = target.weight.value.read()
    return rounds_update_away(old, merged_weight(adapter, target.form, old.astype("float32")))


def _widen(builder: Builder, node: Node, dtype: str) -> list[Entry]:
    """Makes a layer float32 in its model of the type `dtype`. Returns the values that were cast."""
    halves = [use for use in node.all_uses() if is_half(use.value.dtype)]
    builder.cast(node.layer, "float32")
    for use in halves:
        if is_half(use.value.dtype):  # an engine that promotes types casts no values itself
            use.value.widen()
    builder.bridge(node.layer, dtype)
    return [use.entry for use in halves]
