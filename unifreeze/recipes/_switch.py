"""Running a model without its adapters for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from unifreeze._block import Block
from unifreeze._checkpoint._digests import row_count
from unifreeze._edit._replace import low_rank_of, switched_off
from unifreeze._errors import PolicyError, SelectionError, listing
from unifreeze._tree._scan import Entry, Scope
from unifreeze.recipes._base import factors_in, scope_of


@contextmanager
def adapters_off(block: Block) -> Iterator[None]:
    """Within the `with`, layers with LoRA compute as their base layers, as a reference model needs.

    A new head and new tokens stay as they are. A block in which other loaded values train is
    refused, since its base is no longer there. So are training, saving and copying inside.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net, x = uf.build(spec, engine="torch"), np.ones((1, 4))
        >>> base = net.predict(x)
        >>> uf.recipes.lora(net, "body", rank=2)["body.lora_B.weight"].assign(np.ones((8, 2)))
        >>> with uf.recipes.adapters_off(net):
        ...     np.array_equal(net.predict(x), base)
        True
    """
    scope = scope_of(block)
    _require_base(scope)
    with ExitStack() as stack:
        for node in filter(low_rank_of, scope.nodes):
            stack.enter_context(switched_off(block._place.backend, node))
        yield


def _require_base(scope: Scope) -> None:
    if foreign := [scope.relative(node.path) for node in scope.nodes if node.layer.adapters()]:
        raise PolicyError(
            f"The adapters of {listing(foreign)} are PEFT's, which adapters_off does not switch. "
            "Use the model's own disable_adapter()."
        )
    if not any(map(low_rank_of, scope.nodes)):
        raise SelectionError(f"{scope.title} holds no LoRA layer. Add some with uf.recipes.lora.")
    factors = factors_in(scope)
    moving = [
        scope.relative(use.path)
        for entry, use in scope.entries.items()
        if entry not in factors and _moves_the_base(entry)
    ]
    if moving:
        raise PolicyError(
            f"{listing(moving)} came with the base and may change too, so the model without its "
            "adapters is not the base. Load a second copy as the reference, or freeze them."
        )


def _moves_the_base(entry: Entry) -> bool:
    record, state = entry.record, entry.state
    if not (record.loaded and state.free) or entry.value.nature == "buffer":
        return False
    if state.rows is None:
        return True
    shape, loaded = entry.value.shape or (), record.baseline
    if loaded and loaded.digests and len(shape) > 1 and not state.axis:
        return state.rows[0] < row_count(loaded.digests)
    # Nothing tells how many rows were loaded. New ones are the last.
    return state.rows[0] + len(state.rows) < shape[state.axis]
