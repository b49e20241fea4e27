"""A mutable model as a pure function of its arrays."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
from flax import nnx

from unifreeze._digests import array_digest
from unifreeze.backend import Batch, Layer
from unifreeze_jax._arrays import is_array, set_raw
from unifreeze_jax._random import MODEL, drawing_from
from unifreeze_jax._view._pins import flag_stack
from unifreeze_jax._view._pytree._model import TreeModel
from unifreeze_jax._view._values import JaxValue, jax_value
from unifreeze_jax._view._view import arrays_among, module_of, modules_in, settings_in, view_module

Adapt = Callable[[nnx.Module], None]  # changes the copy of a model before it runs
Ran = tuple[object, list[jax.Array]]  # a model's output, and all its arrays afterwards

_MODE_FLAGS = ("deterministic", "use_running_average")


def values_in(layer: Layer) -> dict[str, JaxValue]:
    """Each value once, by its first path, in the order in which the core lists them."""
    found: dict[Hashable, tuple[str, JaxValue]] = {}
    for path, value in _walk(layer, "", frozenset()):
        found.setdefault(value.identity, (path, value))
    return dict(found.values())


def _walk(layer: Layer, prefix: str, above: frozenset[Hashable]) -> Iterator[tuple[str, JaxValue]]:
    for name, value in layer.values().items():
        yield prefix + name, jax_value(value)
    for name, child in layer.children().items():
        if child.identity not in above:
            yield from _walk(child, f"{prefix}{name}.", above | {layer.identity})


def run(
    layer: Layer,
    arrays: Sequence[jax.Array],
    batch: Batch,
    seed: jax.Array | None,
    adapt: Adapt | None = None,
) -> Ran:
    """The output of a copy that holds these arrays, and the arrays that it holds afterwards.

    A seed means training, and None inference. `adapt` may change the copy before it runs.
    """
    model = nnx.clone(module_of(layer))
    copied = dict(_walk(view_module(model), "", frozenset()))  # a copy's dicts are sorted
    values = [copied[path] for path in values_in(layer)]
    for value, array in zip(values, arrays, strict=True):
        value.set(array)
    for module in modules_in(model):
        flag_stack(module)
    if seed is None:
        model.eval()
    else:
        model.train()
        _reseed(model, seed)
    if adapt is not None:
        adapt(model)
    with drawing_from(seed, MODEL):
        try:
            output = model(*batch.inputs, **batch.named)
        except TypeError as error:  # a `lax` convolution takes no whole numbers, as images may be
            if "same dtypes" not in str(error):
                raise
            output = model(*map(_as_floats, batch.inputs), **batch.named)
    after = [value.get() for value in values]
    for path, value, old, new in zip(values_in(layer), values, arrays, after, strict=True):
        if value.nature == "buffer" and new is not old:
            _note_write(layer, path)
    return output, after


def _note_write(layer: Layer, path: str) -> None:
    """Notes for `plan` that a write to a frozen buffer went no further than the copy."""
    *parents, name = path.split(".")
    for parent in parents:
        layer = layer.children()[parent]
    if not layer.noted_state(name, layer.values()[name]).free:
        layer.note_undone_write(name)


def _as_floats(x: object) -> object:
    return x.astype("float32") if is_array(x) and x.ndim > 2 and x.dtype.kind in "iu" else x


def _reseed(model: nnx.Module, seed: jax.Array) -> None:
    streams = [module for module in modules_in(model) if isinstance(module, nnx.RngStream)]
    for number, stream in enumerate(streams):
        key = jax.random.fold_in(jax.random.key(seed), number)
        shape = stream.key[...].shape
        set_raw(stream.key, jax.random.split(key, shape) if shape else key)
        set_raw(stream.count, jax.numpy.zeros(shape, "uint32"))


def structure(layer: Layer) -> Hashable:
    """A key that is equal for as long as a trace stays right: the layers, pins and settings."""
    parts: list[object] = []
    for module in modules_in(module_of(layer)):
        settings = [
            (name, repr(setting) if isinstance(setting, list | tuple) else setting)
            for name, setting in vars(module).items()
            if name not in _MODE_FLAGS and (_is_plain(setting) or _is_function(setting))
        ]
        tables = list(settings_in(vars(module)))
        settings += [("", array_digest(a)) for a in arrays_among(tables)]
        for table in tables:
            pairs = table.items() if isinstance(table, dict) else enumerate(table)
            settings += [(repr(name), repr(each)) for name, each in pairs if _is_plain(each)]
        parts.append(
            (type(module), vars(module).get("spec"), vars(module).get("_wiring"), *settings)
        )
        if isinstance(module, TreeModel):
            store = module.store
            constants = (c for c in store.constants if isinstance(c, bool | int | float | str))
            pins = (node.free_rows or node.pinned for _, node in store.nodes())
            parts.append((store, store.treedef, module.at, *constants, *pins))
    paths = tuple(path for path, _ in _walk(layer, "", frozenset()))
    return tuple(parts), paths, *values_in(layer)


def _is_plain(setting: object) -> bool:
    if isinstance(setting, list | tuple):
        return all(map(_is_plain, setting))
    return isinstance(setting, bool | int | float | str | None)


def _is_function(setting: object) -> bool:
    return callable(setting) and not isinstance(setting, nnx.Pytree | nnx.Variable)
