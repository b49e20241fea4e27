"""Which stored axis of a value `axis=` means."""

from collections.abc import Mapping

from unifreeze._errors import SelectionError, warn
from unifreeze._policy._rules import Axis
from unifreeze._tree._scan import Use
from unifreeze.nn._module import module_of


def axis_of(use: Use, axis: Axis, strict: bool = True) -> int | None:
    """The number of the stored axis that `axis` means, or None for the "in" of a bias.

    No axis means the first. If the layer's outputs lie along another, that raises with `strict`,
    and warns without.
    """
    shape = use.value.shape
    path = use.path
    if shape is None:
        raise SelectionError(f'"{path}" has no rows yet. Run the model once, then choose rows.')
    if not shape:
        raise SelectionError(f'"{path}" is a scalar, so it has no rows. Leave rows= out.')
    if axis is None:
        if _first_axis_misleads(use):
            text = (
                f'The first axis of "{path}", of shape {shape}, does not hold the layer\'s '
                'outputs. Say which axis you mean: axis="out", axis="in", or axis=0 for the first.'
            )
            if strict:
                raise SelectionError(text)
            warn(f"{text} A stored rule that names none goes on meaning the first.")
        return 0
    if isinstance(axis, int):
        if not -len(shape) <= axis < len(shape):
            raise SelectionError(
                f'"{path}" has the shape {shape}, so it has no axis {axis}. Select only values '
                'that have it, or pass axis="out" or axis="in".'
            )
        return axis % len(shape)
    units = _units(use)
    if axis in units:
        return units[axis] % len(shape)
    if axis == "in" and (use.role == "bias" or len(shape) == 1):
        return None
    raise SelectionError(
        f'No one axis of "{path}", of shape {shape}, is known to hold the {axis}put units of a '
        f"{use.node.layer.type_name}. Select that value alone, and give the axis by its number."
    )


def _first_axis_misleads(use: Use) -> bool:
    """Whether the first axis is known not to hold the outputs. An embedding's tokens count."""
    ndim = len(use.value.shape or ())
    if ndim == 1 or any(other.role == "embedding" for other in use.entry.uses):
        return False
    units = _units(use)
    if "out" in units:
        return units["out"] % ndim != 0
    return "in" in units and units["in"] % ndim == 0


def _units(use: Use) -> Mapping[str, int]:
    """The axes of the "in" and "out" units, where the backend or the shapes tell them."""
    if module_of(use.node.layer)._transposed and use.name == "weight":
        return {"in": 0, "out": 1}
    if (known := use.value.units) is not None:
        return known
    shape = use.value.shape or ()
    if len(shape) == 1:
        return {"out": 0, "in": 0} if use.kind == "norm" else {"out": 0}
    if len(shape) == 2 and use.role == "embedding":
        return {"in": 0, "out": 1}
    bias = _bias_of(use)
    fitting = [at for at, size in enumerate(shape) if bias and bias.value.shape == (size,)]
    if len(fitting) != 1:
        return {}
    return {"out": fitting[0], "in": 1 - fitting[0]} if len(shape) == 2 else {"out": fitting[0]}


def _bias_of(use: Use) -> Use | None:
    """The one bias of the value's own layer or operation."""
    biases = [
        other
        for other in use.node.uses
        if (other.role == "bias" or other.name in ("bias", "b")) and other is not use
        if other.operation_name == use.operation_name
    ]
    return biases[0] if len(biases) == 1 else None
