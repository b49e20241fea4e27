"""The shapes that each leaf takes and gives."""

import math

from unifreeze.nn._plain import AdaptiveAvgPool2d, Flatten, MaxPool2d
from unifreeze.nn._spec import Leaf
from unifreeze.nn._weighted import (
    BatchNorm1d,
    BatchNorm2d,
    Conv2d,
    Embedding,
    LayerNorm,
    Linear,
    RMSNorm,
)

Shape = tuple[int, ...]


def misfit(spec: Leaf, shape: Shape) -> str | None:
    """Why a layer cannot take this shape, in words that follow its name. None if it can."""
    match spec:
        case Linear() if shape[-1:] != (spec.in_features,):
            fix = f"Use uf.nn.Linear({shape[-1] if shape else 1}, {spec.out_features}) there"
            other = "put uf.nn.Flatten() before it" if len(shape) == 4 else "change the input"
            wanted = f"{spec.in_features} features on the last axis"
            return f"takes {wanted}, but gets shape {shape}. {fix}, or {other}."
        case LayerNorm() | RMSNorm() if (
            shape[-len(spec.normalized_shape) :] != spec.normalized_shape
        ):
            return (
                f"takes last axes of {spec.normalized_shape}, but gets shape {shape}. Match them."
            )
        case BatchNorm1d() if len(shape) not in (2, 3) or shape[1] != spec.num_features:
            wanted = f"(batch, {spec.num_features}) or (batch, {spec.num_features}, length)"
            return f"takes {wanted}, but gets shape {shape}. Put the features on axis 1."
        case BatchNorm2d():
            return _image_misfit(spec.num_features, shape)
        case Conv2d():
            return _image_misfit(spec.in_channels, shape) or _too_small(spec, shape)
        case MaxPool2d() | AdaptiveAvgPool2d():
            return _image_misfit(None, shape) or _too_small(spec, shape)
    return None


def output_shape(spec: Leaf, shape: Shape) -> Shape:
    match spec:
        case Linear():
            return (*shape[:-1], spec.out_features)
        case Embedding():
            return (*shape, spec.embedding_dim)
        case Conv2d():
            return (shape[0], spec.out_channels, *_windows(spec, shape, spec.dilation))
        case MaxPool2d():
            return (*shape[:2], *_windows(spec, shape, (1, 1)))
        case AdaptiveAvgPool2d():
            return (*shape[:2], *spec.output_size)
        case Flatten():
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
    if min(output_shape(spec, shape)[2:]) > 0:
        return None
    return f"gets images of {shape[2]} x {shape[3]}, smaller than its window. Use larger images."


def _windows(spec: Conv2d | MaxPool2d, shape: Shape, dilation: Shape) -> Shape:
    sides = zip(shape[2:], spec.kernel_size, spec.stride, spec.padding, dilation, strict=True)
    return tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides)
