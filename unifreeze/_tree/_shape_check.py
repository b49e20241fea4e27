"""Running a built model on shapes alone, to say in words why an input does not fit it."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from unifreeze import nn
from unifreeze._errors import DataError, UnifreezeError
from unifreeze._models._prompt import unprompted
from unifreeze._tree._place import Place
from unifreeze._tree._scan import join, scan
from unifreeze.backend import Arrays, Batch, Children, Layer, Ops, Wiring
from unifreeze.backend._arrays import array_owners
from unifreeze.nn._containers import Container, advice_on_unknown
from unifreeze.nn._module import Code
from unifreeze.nn._spec import Leaf

_DLPACK_CPU = 1
_Indices = NDArray[np.integer[Any]]
Shape = tuple[int, ...]


@contextmanager
def shape_check(place: Place, batch: Batch) -> Iterator[None]:
    """Explains a batch's shapes if the engine refuses them."""
    try:
        yield
    except Exception as error:
        # Targets that do not fit the output may be only a sign of a layer that does not fit.
        if isinstance(error, UnifreezeError) and not isinstance(error, DataError):
            raise
        if "no padding token is defined" in str(error):  # in transformers' causal classifiers
            raise DataError(
                "This model classifies a text by its last token that is no padding, and its "
                "config names no pad_token_id. Set block.native.config.pad_token_id to the id "
                "that your tokenizer pads with, or to one that ends no text."
            ) from error
        try:
            if isinstance(error, TypeError):
                _refuse_unknown_input(place, batch, error)
            _refuse_half_grown(place)
            _run(place, batch, whole=True)
        except DataError as explained:
            raise explained from error
        raise


def _refuse_half_grown(place: Place) -> None:
    """`grow` changes one value, so a linear layer's weight and bias may no longer fit."""
    for node in scan(place.layer()).walk():
        shapes = {use.role: use.value.shape or () for use in node.uses}
        weight, bias = shapes.get("weight", ()), shapes.get("bias", ())
        if node.kind != "linear" or len(weight) != 2 or len(bias) != 1 or bias[0] in weight:
            continue
        if any(use.entry.state.rows for use in node.uses):  # as after `grow`, and not if quantised
            raise DataError(
                f'"{node.path}" has a weight of shape {weight} and a bias of shape {bias}. '
                'Grow both alike, with grow(n, axis="out").'
            )


def _refuse_unknown_input(place: Place, batch: Batch, error: TypeError) -> None:
    """A `Module` leaves it to Python to refuse an input that its forward does not have."""
    wiring = getattr(place.runnable().notes.spec, "_wiring", None)
    if not isinstance(wiring, Code):
        mask = "attention_mask"
        if mask in batch.named and f"unexpected keyword argument '{mask}'" in str(error):
            raise DataError(f'The model takes no input named "{mask}". {advice_on_unknown(mask)}')
        return
    for name in batch.named:
        if f"unexpected keyword argument '{name}'" in str(error):
            raise DataError(
                f'{wiring.label} takes no input named "{name}", only {", ".join(wiring.names)}. '
                + advice_on_unknown(name)
            )


class IndexCheck:
    """Refuses an id that is out of range or not whole, for which engines give NaN or another row.

    It also refuses an additive attention mask, which would be read as its opposite.
    And it refuses images that lack an axis, which torch's convolution alone would take for one.
    It skips batches like earlier ones, so it is valid while the model keeps its layers and sizes.
    """

    def __init__(self, place: Place) -> None:
        self._place = place
        self._passed: dict[Hashable, list[tuple[int, int]]] = {}  # ranges, by the shapes of a batch
        self._fitting: set[Hashable] = set()  # the shapes of batches that the convolutions take
        self._last: Callable[[], Batch | None] = lambda: None

    def __call__(self, batch: Batch) -> None:
        if batch is self._last():  # a data set is checked whole, and only once
            return
        on_host = self._on_host(batch)
        self._refuse_additive_mask(on_host)
        given = (*on_host.inputs, *on_host.named.values())
        shapes = tuple(getattr(x, "shape", ()) for x in given)
        if 3 in map(len, shapes) and self._convolves and shapes not in self._fitting:
            _run(self._place, on_host, whole=True)
            self._fitting.add(shapes)
        ranges = [(x.min(), x.max()) for x in map(_indices, given) if x is not None]
        if not (ranges or (any(map(_may_be_float_ids, given)) and self._embeds)):
            return
        layout = *on_host.named, *((getattr(x, "shape", 0), _indices(x) is None) for x in given)
        old = self._passed.get(layout, ranges)
        wide = [(min(a, c), max(b, d)) for (a, b), (c, d) in zip(old, ranges, strict=True)]
        if wide != self._passed.get(layout):
            _run(self._place, on_host, whole=False)
            self._passed[layout] = wide
        self._last = weakref.ref(batch)

    @cached_property
    def _embeds(self) -> bool:
        return _holds(self._place.runnable(), nn.Embedding)

    @cached_property
    def _convolves(self) -> bool:
        return _holds(self._place.runnable(), nn.Conv2d)

    @cached_property
    def _mask_place(self) -> int | None:
        """Where among its inputs the model takes a mask that the library's own attention reads."""
        layer = self._place.runnable()
        spec = layer.notes.spec
        if not (isinstance(spec, Container) and _attends(layer)):
            return None
        try:
            return spec._wiring.inputs(_Members(layer, "", False)).index("attention_mask")
        except (_Unknown, ValueError):
            return None

    def _refuse_additive_mask(self, batch: Batch) -> None:
        mask = batch.named.get("attention_mask")
        if (mask is None and len(batch.inputs) < 2) or self._mask_place is None:
            return
        if self._mask_place < len(batch.inputs):
            mask = batch.inputs[self._mask_place]
        if isinstance(mask, np.ndarray) and (mask < 0).any():
            raise DataError(
                f"The attention_mask holds {mask.min()}, so it seems to be one that is added to "
                "the scores. Give 1 for each token and 0 for padding, as in mask == 0."
            )

    def _on_host(self, batch: Batch) -> Batch:
        """The batch with whatever may be indices as NumPy's integers."""
        inputs = tuple(map(self._as_indices, batch.inputs))
        return Batch(inputs, {name: self._as_indices(x) for name, x in batch.named.items()})

    def _as_indices(self, x: object) -> object:
        if _indices(x) is not None or len(getattr(x, "shape", ())) not in (1, 2):
            return x
        if not self._embeds or not _is_in_host_memory(x):
            return x
        array: Any = self._place.backend.to_numpy(x)
        if array.dtype.kind == "f" and np.all((np.abs(array) < 2**31) & (array == array.round())):
            return array.astype(np.int64)  # MXNet holds indices as floats
        return array


def _holds(layer: Layer, sort: type[Leaf]) -> bool:
    spec = layer.notes.spec
    if isinstance(spec, Container):
        return any(_holds(child, sort) for child in layer.children().values())
    return isinstance(spec, sort)


def _attends(layer: Layer) -> bool:
    """Whether it holds the library's own attention, with no code of the user's around that."""
    spec = layer.notes.spec
    if not isinstance(spec, Container) or spec._wiring.custom:
        return False
    return spec._wiring.kind == "attention" or any(map(_attends, layer.children().values()))


def _is_in_host_memory(array: object) -> bool:
    """Whether reading it stalls no accelerator."""
    if not hasattr(array, "__dlpack_device__"):
        return hasattr(array, "dtype")
    try:
        return array.__dlpack_device__()[0] == _DLPACK_CPU
    except (BufferError, ValueError, TypeError):  # it lies on several devices, or on none
        return False


class _Unknown(Exception):
    """The run has reached a layer that it cannot, or need not, see through."""


class _Misfit(Exception):
    """An operation's shapes do not fit. The text follows the name of the group that ran it."""


@dataclass(frozen=True, eq=False)
class _Array:
    """Stands in for an array, with the few operators that the library's own wirings use."""

    shape: Shape = ()  # on the class too, which is how a walk over inputs knows an array
    indices: _Indices | None = None
    positions: bool = False
    fraction: float | None = None  # one of its numbers that is not whole

    def __add__(self, other: object) -> "_Array":
        if not isinstance(other, _Array):
            raise _Unknown
        try:
            return _Array(np.broadcast_shapes(self.shape, other.shape))
        except ValueError:
            raise _Misfit(
                f"cannot add arrays of shapes {self.shape} and {other.shape}. "
                "The layers on a residual path must keep their input's shape."
            ) from None

    def __mul__(self, factor: object) -> "_Array":
        if not isinstance(factor, int | float | np.number):
            raise _Unknown
        return _Array(self.shape)

    __rmul__ = __mul__

    def __getitem__(self, key: object) -> "_Array":
        if key == (slice(None), slice(None), 0):
            return _Array(self.shape[:2])
        if key != (slice(None), 0):
            raise _Unknown
        return self.without_tokens()

    def without_tokens(self) -> "_Array":
        return _Array((*self.shape[:1], *self.shape[2:]))


class _ShapeArrays(Arrays):
    """The operations of `uf.ops` that BERT and `Pool` use. Any other one ends the run."""

    def owns(self, array: object) -> bool:
        return isinstance(array, _Array)

    def convert(self, array: NDArray[np.generic], like: _Array) -> _Array:
        raise _Unknown

    def astype(self, x: _Array, dtype: str) -> _Array:
        return x

    def full_like(self, x: _Array, number: float) -> _Array:
        return _Array(x.shape)

    def mean(self, x: _Array, axes: Shape | None, keepdims: bool) -> _Array:
        if axes != (1,) or keepdims:
            raise _Unknown
        return x.without_tokens()

    def masked_mean(self, x: _Array, mask: object) -> _Array:
        _check_mask(x, mask)
        return x.without_tokens()

    def positions(self, ids: _Array) -> _Array:
        if len(ids.shape) != 2:
            raise _Misfit(
                f"takes token ids of shape (batch, tokens), not {ids.shape}. "
                "For one sequence, pass ids[None]."
            )
        return _Array(ids.shape, positions=True)

    def attention(
        self, parts: Sequence[_Array], heads: int | None, padding: object, *others: object
    ) -> _Array:
        mask, causal, scale, dropout = others
        if not heads or causal or dropout is None or mask is not None or scale is not None:
            raise _Unknown
        _check_mask(parts[0], padding)
        return parts[0]


class _ShapeOps(Ops):
    plain = True

    def flatten(self, x: _Array, start: int) -> _Array:
        return _Array((*x.shape[:start], math.prod(x.shape[start:])))


array_owners[_Array] = "shape check's", _ShapeArrays()


def _check_mask(x: _Array, mask: object) -> None:
    if isinstance(mask, _Array) and mask.shape != x.shape[:2]:
        raise _Misfit(
            f"takes an attention_mask of shape {x.shape[:2]}, not {mask.shape}. "
            "Give one number for each token."
        )


def _indices(x: object) -> _Indices | None:
    return x if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.size else None


def _may_be_float_ids(x: object) -> TypeGuard[NDArray[np.floating[Any]]]:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.ndim in (1, 2)


def _fraction(x: object) -> float | None:
    return next(iter(x[x != x.round()]), None) if _may_be_float_ids(x) else None


def _run(place: Place, batch: Batch, whole: bool) -> None:
    """Raises a `DataError` for a misfit. Without `whole`, it stops after the embeddings."""

    def seen(x: object) -> object:
        if not hasattr(x, "shape"):
            return x
        return _Array(tuple(x.shape), _indices(x), fraction=_fraction(x))

    named = {name: seen(x) for name, x in batch.named.items()}
    # Inputs that a wiring does not take fail in the real run too, which says more about them.
    # And a Module's own code may do anything that shapes alone cannot follow.
    try:
        _call(place.runnable(), place.path, whole, tuple(map(seen, batch.inputs)), named)
    except DataError:
        raise
    except Exception:
        return


def _call(
    layer: Layer, path: str, whole: bool, inputs: tuple[object, ...], named: dict[str, object]
) -> object:
    spec = layer.notes.spec
    if isinstance(spec, Container):
        wiring = unprompted(spec._wiring)
        try:
            return wiring.forward(_ShapeOps(), _Members(layer, path, whole), *inputs, **named)
        except _Misfit as reason:
            group = f'"{path}"' if path else "The model"
            raise DataError(f"{group} {reason}") from None
    x = next(iter((*inputs, *named.values())), None)
    if not (isinstance(spec, Leaf) and isinstance(x, _Array)):
        raise _Unknown
    if not (whole or isinstance(spec, nn.Embedding)):
        raise _Unknown
    spec = spec._resized({name: value.shape or () for name, value in layer.values().items()})
    title = f'"{path}" ({type(spec).__name__})' if path else type(spec).__name__
    fault = _misfit(spec, x.shape) or _out_of_range(spec, x)
    if fault:
        raise DataError(f"{title} {fault}")
    return _Array(_output_shape(spec, x.shape))


def _out_of_range(spec: Leaf, x: _Array) -> str | None:
    if not isinstance(spec, nn.Embedding):
        return None
    rows = spec.num_embeddings
    if x.positions and x.shape[1] > rows:
        return (
            f"has {rows} positions, but the sequences have {x.shape[1]} tokens. "
            f"Cut them, as with tokenizer(..., truncation=True, max_length={rows})."
        )
    if x.fraction is not None:
        return f"takes whole numbers as ids, not {x.fraction}. Pass the tokenizer's ids."
    if x.indices is None:
        return None
    for index in (x.indices.max(), x.indices.min()):
        if not 0 <= index < rows:
            return (
                f"has {rows} rows, so the index {index} is out of range. Use the model's own "
                "tokenizer, or add rows for new tokens with parameter.grow(n)."
            )
    return None


class _Members(Children):
    def __init__(self, layer: Layer, path: str, whole: bool) -> None:
        self._layer = layer
        self._layers = layer.children()
        self._path = path
        self._whole = whole

    def names(self) -> tuple[str, ...]:
        return tuple(self._layers)

    def inputs(self, name: str) -> tuple[str, ...]:
        layer = self._layers[name]
        spec = layer.notes.spec
        if spec is None:
            raise _Unknown
        if isinstance(spec, Container):
            return spec._wiring.inputs(_Members(layer, "", self._whole))
        return ("input",)

    def training(self) -> bool:
        return False

    def values(self) -> Mapping[str, _Array]:
        return {name: _Array(value.shape or ()) for name, value in self._layer.values().items()}

    def inside(self, name: str) -> tuple[Wiring | None, Children]:
        layer = self._layers[name]
        members = _Members(layer, join(self._path, name), self._whole)
        return getattr(layer.notes.spec, "_wiring", None), members

    def call(self, name: str, /, *inputs: object, **named: object) -> object:
        return _call(self._layers[name], join(self._path, name), self._whole, inputs, named)


def _misfit(spec: Leaf, shape: Shape) -> str | None:
    """Why a layer cannot take this shape, in words that follow its name. None if it can."""
    match spec:
        case nn.Linear() if shape[-1:] != (spec.in_features,):
            fix = f"Use uf.nn.Linear({shape[-1] if shape else 1}, {spec.out_features}) there"
            other = "put uf.nn.Flatten() before it" if len(shape) == 4 else "change the input"
            wanted = f"{spec.in_features} features on the last axis"
            return f"takes {wanted}, but gets shape {shape}. {fix}, or {other}."
        case nn.LayerNorm() | nn.RMSNorm() if (
            shape[-len(spec.normalized_shape) :] != spec.normalized_shape
        ):
            return (
                f"takes last axes of {spec.normalized_shape}, but gets shape {shape}. Match them."
            )
        case nn.BatchNorm1d() if len(shape) not in (2, 3) or shape[1] != spec.num_features:
            wanted = f"(batch, {spec.num_features}) or (batch, {spec.num_features}, length)"
            return f"takes {wanted}, but gets shape {shape}. Put the features on axis 1."
        case nn.GroupNorm() if shape[1:2] != (spec.num_channels,):
            wanted = f"(batch, {spec.num_channels}, ...)"
            return f"takes {wanted}, but gets shape {shape}. Put the channels on axis 1."
        case nn.Conv1d() if len(shape) != 3 or shape[1] != spec.in_channels:
            wanted = f"(batch, {spec.in_channels}, length)"
            return f"takes {wanted}, but gets shape {shape}. Put the channels on axis 1."
        case nn.Conv1d() if _output_shape(spec, shape)[2] < 1:
            return f"gets a length of {shape[2]}, shorter than its window. Use longer inputs."
        case nn.BatchNorm2d():
            return _image_misfit(spec.num_features, shape)
        case nn.Conv2d():
            return _image_misfit(spec.in_channels, shape) or _too_small(spec, shape)
        case nn.MaxPool2d() | nn.AdaptiveAvgPool2d():
            return _image_misfit(None, shape) or _too_small(spec, shape)
    return None


def _output_shape(spec: Leaf, shape: Shape) -> Shape:
    match spec:
        case nn.Linear():
            return (*shape[:-1], spec.out_features)
        case nn.Embedding():
            return (*shape, spec.embedding_dim)
        case nn.Conv1d() | nn.Conv2d():
            return (shape[0], spec.out_channels, *_windows(spec, shape, spec.dilation))
        case nn.MaxPool2d():
            return (*shape[:2], *_windows(spec, shape, (1, 1)))
        case nn.AdaptiveAvgPool2d():
            return (*shape[:2], *spec.output_size)
        case nn.Flatten():
            start = spec.start_dim
            end = len(shape) if spec.end_dim == -1 else spec.end_dim + 1
            return (*shape[:start], math.prod(shape[start:end]), *shape[end:])
    return shape


def _image_misfit(channels: int | None, shape: Shape) -> str | None:
    if len(shape) == 4 and channels in (None, shape[1]):
        return None
    if len(shape) != 4:
        fix = "Add the missing axis, as in x[None] for one image or x[:, None] for grey ones."
    elif shape[3] == channels:
        fix = "Its channels seem to come last: pass x.transpose(0, 3, 1, 2)."
    else:
        fix = f"Give it {channels} channels, or replace it with a layer for {shape[1]}."
    wanted = f"(batch, {channels or 'channels'}, height, width)"
    return f"takes images of shape {wanted}, but gets {shape}. {fix}"


def _too_small(spec: Leaf, shape: Shape) -> str | None:
    if min(_output_shape(spec, shape)[2:]) > 0:
        return None
    return f"gets images of {shape[2]} x {shape[3]}, smaller than its window. Use larger images."


def _windows(spec: nn.Conv1d | nn.Conv2d | nn.MaxPool2d, shape: Shape, dilation: Shape) -> Shape:
    sides = zip(shape[2:], spec.kernel_size, spec.stride, spec.padding, dilation, strict=True)
    return tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides)
