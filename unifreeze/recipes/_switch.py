"""Running a model without its adapters for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from unifreeze._block import Block
from unifreeze._checkpoint._digests import QuickBaseline, digests_of, quick_digests_of
from unifreeze._edit._replace import low_rank_of, switched_off
from unifreeze._errors import PolicyError, SelectionError, listing
from unifreeze._models._prompt import has_prompt
from unifreeze._state import frees_loaded_rows
from unifreeze._tree._scan import Entry, Scope
from unifreeze.recipes._base import factors_in, scope_of


@contextmanager
def adapters_off(block: Block) -> Iterator[None]:
    """Within the `with`, layers with LoRA compute as their base layers, as a reference model needs.

    A new head and new tokens stay as they are. A block in which other loaded values train, or have
    trained beside the adapters, is refused, since its base is no longer there. So are training,
    saving and copying inside.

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
    if any(has_prompt(node.layer) for node in scope.nodes):
        raise PolicyError(
            f"{scope.title} has a prompt, which adapters_off does not switch. Load a second copy "
            "as the reference."
        )
    if not any(map(low_rank_of, scope.nodes)):
        raise SelectionError(f"{scope.title} holds no LoRA layer. Add some with uf.recipes.lora.")
    factors = factors_in(scope)
    base = {
        scope.relative(use.path): entry
        for entry, use in scope.entries.items()
        if entry not in factors and entry.value.nature != "buffer"
    }
    if moving := [path for path, entry in base.items() if _may_change(entry)]:
        raise PolicyError(
            f"{listing(moving)} came with the base and may change too, so the model without its "
            "adapters is not the base. Load a second copy as the reference, or freeze them before "
            "they change."
        )
    if moved := [path for path, entry in base.items() if _has_changed(entry)]:
        raise PolicyError(
            f"{listing(moved)} came with the base and changed beside the adapters, so the model "
            "without them is not the base. Load a second copy as the reference."
        )


def _may_change(entry: Entry) -> bool:
    record = entry.record
    return frees_loaded_rows(record, entry.resolve(record), entry.value.shape or ())


def _has_changed(entry: Entry) -> bool:
    """Whether a value that was free for a time differs from what was loaded.

    No other value is read, since a training loop comes here at each step.
    """
    record = entry.record
    if not record.released:
        return False
    loaded = record.baseline
    if loaded is None or not loaded.digests:
        return True
    digests = quick_digests_of if isinstance(loaded, QuickBaseline) else digests_of
    try:
        return not digests(entry.value.read()).startswith(loaded.digests)  # new rows come last
    except TypeError:  # a traced array has no numbers to compare
        return True
