"""`wrap`, `build` and `unwrap`: a Block from an engine's model or a spec, and the way back."""

from collections.abc import Mapping
from typing import Any

from unifreeze._block import Block, require_block
from unifreeze._checkpoint._digests import baselined
from unifreeze._checkpoint._origins import note_base_folders
from unifreeze._edit._matching import match, require_whole_values
from unifreeze._edit._replace import assemble, leaves, low_rank_of, seeded
from unifreeze._engines import backend_named, builder_of, view_of
from unifreeze._errors import EngineError, PolicyError, require_whole
from unifreeze._policy._selectors import kind, select
from unifreeze._state import mark_loaded
from unifreeze._tree._commit import annotate, commit
from unifreeze._tree._decide import release_beside_new, sibling_statistics
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, Node, Scope, Use, collector_paused, join, scan
from unifreeze._tree._types import fit_types, main_type
from unifreeze.nn._spec import Spec

_UNLISTED_ADAPTERS = "prompt_encoder", "adaption_prompt", "adaption_gate"


@collector_paused()
def wrap(
    native: object,
    *,
    was_loaded: bool = False,
    new: object = (),
    forward: object = None,
    kinds: Mapping[type, str] | None = None,
) -> Block:
    """View a model of any engine. Alone, this adopts the engine's flags and changes nothing.

    Args:
        native: A torch Module, an NNX or Equinox module, a pytree of JAX arrays or a Gluon Block.
        was_loaded: Mark the values as pretrained, which freezes them. Each is read once for a
            digest, so that a delta can tell what has changed since.
        new: Selects the values that are not pretrained, such as a fresh head. May be empty. It
            also takes the whole `loading_info` of `from_pretrained`. PEFT's adapters count as new.
        forward: What a `Trainer` calls for a pytree: a Linen module or a function
            `(tree, *inputs)`.
        kinds: The kinds of layer classes that are not recognised, such as `{MyNorm: "norm"}`.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> block = uf.wrap(model, was_loaded=True, new="1")
        >>> model[0].weight.requires_grad, model[1].weight.requires_grad
        (False, True)
    """
    if isinstance(native, Block):
        raise EngineError("This is a Block already. Use it as it is, or wrap block.native.")
    selector = select(_fresh_keys(new) if isinstance(new, Mapping) else new)
    if (selector._parts or isinstance(new, Mapping)) and not was_loaded:
        raise PolicyError("new= names the exceptions to was_loaded=True. Pass that too.")
    backend, layer = view_of(native, forward)
    place = Place(backend, layer, "", layer)
    if kinds:
        _teach(place, kinds)
    scope = place.scope()
    fresh: set[Entry] = set()
    picked = match(selector, place, scope) if selector._parts else {}
    require_whole_values(picked.values(), "new=")
    for use in picked.values():
        together = sibling_statistics(use) if use.value.nature == "statistic" else [use]
        fresh.update(other.entry for other in together)
    changes = {entry: entry.record for entry in scope.entries}
    if was_loaded:
        fresh.update(use.entry for node in scope.nodes for use in _added_by_peft(node))
        for entry in changes.keys() - fresh:
            record = mark_loaded(entry.record, entry.record.lifted)
            # One that was loaded before may have trained since, so it gets no new digests.
            changes[entry] = record if entry.record.loaded else baselined(record, entry.value)
        changes = release_beside_new(scope.node, changes)
        for node in scope.nodes:
            annotate(node.layer, loaded=True)
    commit(changes)
    note_base_folders(scope)
    return Block(place)


def _fresh_keys(loading_info: Mapping[str, Any]) -> list[str]:
    """The keys that `from_pretrained` filled at random: missing ones, and those of other shapes."""
    if "missing_keys" not in loading_info:
        raise PolicyError(
            "new= takes selectors, or the dict that from_pretrained(..., output_loading_info=True) "
            'gives. This dict has no "missing_keys".'
        )
    mismatched = loading_info.get("mismatched_keys", ())
    resized = (entry if isinstance(entry, str) else entry[0] for entry in mismatched)
    return sorted({*loading_info["missing_keys"], *resized})


def _added_by_peft(node: Node) -> list[Use]:
    """The values of a layer's adapters. PEFT's layers list the attributes that hold them."""
    if not any(cls.__module__.startswith("peft.") for cls in node.layer.layer_class.__mro__):
        return []
    layer = node.layer.inner
    names = (*getattr(layer, "adapter_layer_names", ()), *_UNLISTED_ADAPTERS)
    starts = tuple(f"{join(node.path, name)}." for name in names)
    return [use for use in node.all_uses() if f"{use.path}.".startswith(starts)]


def _teach(place: Place, kinds: Mapping[type, str]) -> None:
    kind(*kinds.values())  # raises for a kind that does not exist
    if not all(isinstance(cls, type) for cls in kinds):
        raise PolicyError('kinds maps classes to kinds, as in kinds={MyNorm: "norm"}.')
    for node in place.scope().nodes:
        for cls, name in kinds.items():
            if issubclass(node.layer.layer_class, cls):
                annotate(node.layer, kind=name)


def build(
    spec: Spec, *, engine: str | None = None, seed: int = 0, device: str | None = None
) -> Block:
    """Make an engine's own layers from a `uf.nn` spec.

    Args:
        spec: The layers. A Block among them is shared, not copied.
        engine: "torch", "jax" or "mxnet". It may be left out where the spec holds a Block.
        seed: Decides the initial values, which are the same on every engine.
        device: Where to put the model, such as "cuda:0".

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> net["head.weight"].shape
        (2, 8)
    """
    if not isinstance(spec, Spec):
        raise EngineError(
            f"build takes a uf.nn spec, not a {type(spec).__name__}. "
            "For a model of your own, call uf.wrap."
        )
    require_whole("seed", seed, 0)
    held = (part.engine for _, part in leaves(spec) if isinstance(part, Block))
    engine = engine or next(held, None)
    if engine is None:
        raise EngineError('Name the engine, as in uf.build(spec, engine="torch").')
    backend = backend_named(engine)
    layer = assemble(spec, backend, seeded(seed))
    given = tuple(f"{path}." for path, part in leaves(spec) if not isinstance(part, Spec))
    if given:
        tree = scan(layer)
        old = [use for use in tree.all_uses() if use.path.startswith(given)]
        fit_types(backend, tree, main_type(old) or "float32", old)
    if device is not None:
        builder_of(backend).place(layer, str(device))
    return Block(Place(backend, layer, "", layer))


def unwrap(block: Block) -> Any:
    """Take the library's notes, pins and guards off a model, and return the native model.

    Its pickle then opens without unifreeze. The engine's own flags stay as they are, but nothing
    holds frozen rows, statistics or buffers any more. A model with unmerged adapters, or with
    other layers that need the library to run, is refused and stays as it is.

    Example:
        >>> import pickle, torch
        >>> model = uf.unwrap(uf.wrap(torch.nn.BatchNorm1d(2)).freeze())
        >>> model.weight.requires_grad, b"unifreeze" in pickle.dumps(model)
        (False, False)
    """
    require_block(block, "unwrap", EngineError)
    scope = block._place.scope()
    if not scope.whole:
        raise EngineError("A slice is no model of its own. Unwrap the block that it was cut from.")
    _refuse_adapters(scope)
    for node in scope.nodes:
        _refuse_our_code(node, scope)
    native = block.native  # an immutable model gets the flags of its pins as it is read
    for node in scope.nodes:
        node.layer.unwrap()
    commit({})  # so that trainers and optimizers look at the model again
    return native


def _refuse_adapters(scope: Scope) -> None:
    if adapted := next((node for node in scope.nodes if low_rank_of(node)), None):
        raise EngineError(
            f'"{adapted.path}" has an adapter, which needs unifreeze to run. '
            "Call uf.recipes.merge(block) first."
        )


def _refuse_our_code(node: Node, scope: Scope) -> None:
    name = f'"{node.path}"' if node.path else node.layer.type_name
    if node.layer.layer_class.__module__.startswith(("unifreeze.", "unifreeze_")):
        raise EngineError(
            f"{name} is one of unifreeze's own layers, and cannot run without it. Replace it with "
            "a layer of the engine, or hand the model on with block.save or block.export."
        )
    if node.layer.needs_casts(scope.node.layer):
        raise EngineError(
            f"{name} has another floating-point type than its model, and runs only through "
            "unifreeze's casts. Cast the whole model to one type first."
        )
