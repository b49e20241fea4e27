"""What the steppers of our three backends share: optimizer state, accumulation and the loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unifreeze._errors import UnifreezeError
from unifreeze.backend._step import Setup, Share, Stepper
from unifreeze.backend._structure import logits_of, own_loss, scored_logits
from unifreeze.backend._work import Options, Work

T = TypeVar("T")

Check = Callable[[tuple[int, ...]], None]  # raises unless the target fits an output of this shape

# The slots of optimizer state have PyTorch's names, so that a run can move between engines.
STEP = "step"
MOMENTUM = "momentum_buffer"
MOMENTS = "exp_avg", "exp_avg_sq"

Parts = dict[str, Any]  # what a loss gives beside "loss", by name: arrays or numbers

MASTER = "master"  # a 16-bit value in float32, where updates too small for it add up

ACCUMULATED = "accumulated"  # the mean gradient of the batches that await their update


class BaseStepper(Stepper):
    """Accumulates gradients, and keeps them with the optimizer state that `update` holds."""

    _work: Work

    def __init__(self, setup: Setup, update: Any) -> None:
        self._setup, self._update = setup, update
        self._share: Share | None = None
        self._next_weight: tuple[float, bool] | None = None  # and whether that step is final
        self._accumulated: dict[str, Any] = {}

    def accumulate(self, share: float, final: bool) -> None:
        self._next_weight = share, final

    def share(self, share: Share) -> None:
        self._share = share

    def read_state(self, key: str) -> dict[str, Any]:
        state = self._update.read(key)
        if key not in self._accumulated:
            return state
        return state | {ACCUMULATED: self._to_host(key, self._accumulated[key])}

    def write_state(self, key: str, state: Mapping[str, Any]) -> None:
        if ACCUMULATED in state and any(unit.key == key for unit in self._work.units):
            self._accumulated[key] = self._from_host(key, state[ACCUMULATED])
        self._update.write(key, {name: part for name, part in state.items() if name != ACCUMULATED})

    def _drop_stale_gradients(self) -> None:
        """Drops the accumulated gradients of values that have stopped training."""
        keys = (unit.key for unit in self._work.units if unit.key in self._accumulated)
        self._accumulated = {key: self._accumulated[key] for key in keys}

    def _accumulate_gradients(self, grads: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The gradients of all batches since the last update, and whether the next one is due."""
        if self._next_weight is None:
            return grads, True
        weight, final = self._next_weight
        grads = running_mean(self._accumulated, grads, weight)
        self._accumulated = {} if final else grads
        self._next_weight = None
        return grads, final

    @abstractmethod
    def _to_host(self, key: str, array: Any) -> NDArray[np.generic]:
        """A unit's accumulated gradient as a NumPy array."""

    @abstractmethod
    def _from_host(self, key: str, array: NDArray[np.generic]) -> object:
        """The inverse of `_to_host`."""

    def notes(self) -> list[str]:
        notes = []
        if peers := self._setup.peers:
            notes.append(f"{peers.size} processes exchange the trainable gradients only.")
        for item in self._work.items:
            if not item.state.free and item.path.rpartition(".")[2] in item.layer.undone_writes():
                notes.append(undone_write(item.path))
        if any(unit.rows for unit in self._work.units):
            notes.append("Trainable rows are updated in side tables.")
        return notes


def undone_write(path: str) -> str:
    """The line of a `plan` for a frozen buffer that the model has written to."""
    return f'"{path}" is frozen, so what the model wrote to it was undone.'


def running_mean(earlier: Mapping[T, Any], grads: Mapping[T, Any], share: Any) -> dict[T, Any]:
    """A running mean, in which a value that one batch did not use has a gradient of zero."""
    means = {key: grad * share for key, grad in grads.items()}
    for key, old in earlier.items():
        means[key] = old * (1 - share) + means[key] if key in means else old * (1 - share)
    return means


class ProjectingLoss(ABC):
    """A loss that makes the logits from hidden states itself, and only those that it needs."""

    @abstractmethod
    def select(self, y: Any, on_host: object, few_sizes: bool) -> object:
        """What the loss takes in place of `y`: the targets, with the places of those that count.

        Args:
            y: The targets.
            on_host: The same in NumPy. Nothing is selected if it is anything else.
            few_sizes: Whether to round the number of places up, since each is compiled.
        """

    @abstractmethod
    def score(self, outputs: object, y: Any) -> tuple[Any, Any]:
        """The loss at inference. With it, the model's logits, or else a 1 for each target hit."""


def loss_of(
    setup: Setup,
    output: object,
    target: object,
    check: Check,
    named: Callable[..., object],
    mean: Callable[..., object] = methodcaller("mean"),
) -> tuple[Any, Parts]:
    """The trainer's loss and its parts. `named(name, logits, target)` computes a named loss."""
    if setup.named:
        check(tuple(logits_of(output).shape))
        return named(setup.named, logits_of(output), target), {}
    if setup.logits_shape is not None:
        check(setup.logits_shape(output))
    loss = setup.loss(output, target) if callable(setup.loss) else own_loss(output)
    if not isinstance(loss, Mapping):
        return mean(loss), {}
    parts = _parts_of(loss)
    return mean(loss["loss"]), parts


def _parts_of(given: Mapping[str, object]) -> Parts:
    """The rest of a loss's dict, by name, in an order that every engine and process keeps."""
    if not hasattr(given.get("loss"), "shape"):
        raise UnifreezeError(
            f'The loss gave a dict of {list(given)}, with no array under "loss". Put there what '
            'is to be minimised, as in {"loss": a + b, "a": a, "b": b}.'
        )
    for name, part in given.items():
        if not (isinstance(name, str) and (hasattr(part, "shape") or isinstance(part, Real))):
            raise UnifreezeError(
                f"The loss gave a {type(part).__name__} under {name!r}. Each part must be an "
                "array or a number, with a string as its name."
            )
        if name in ("step", "epoch", "lr") or name.startswith(("val_", "epoch_")):
            raise UnifreezeError(f'The log has its own use for "{name}". Rename that part.')
    return {name: given[name] for name in sorted(given) if name != "loss"}


def scores_of(
    setup: Setup,
    output: object,
    target: object,
    check: Check,
    named: Callable[..., object],
    mean: Callable[..., object] = methodcaller("mean"),
) -> tuple[Any, Parts, Any]:
    """What `loss_of` gives, for an evaluation, and then what the accuracy is read from."""
    if not isinstance(setup.loss, ProjectingLoss):
        return *loss_of(setup, output, target, check, named, mean), scored_logits(output)
    assert setup.logits_shape is not None
    check(setup.logits_shape(output))
    loss, scored = setup.loss.score(output, target)
    return loss, {}, scored


class TargetChecks:
    """Checks a target before the forward pass, which moves statistics, where that can be done."""

    def __init__(self) -> None:
        self._outputs: dict[Hashable, tuple[int, ...]] = {}

    def begin(self, sizes: Hashable, check: Check) -> Check:
        """Checks now if inputs of these sizes have run before, and gives the check for after."""
        known = self._outputs.get(sizes)
        if known is not None:
            check(known)

        def after(shape: tuple[int, ...]) -> None:
            if shape != known:
                check(shape)
                self._outputs[sizes] = shape

        return after


def moment_names(options: Options) -> tuple[str, ...]:
    """The slots of optimizer state that have the shape of their value."""
    if options.algorithm != "sgd":
        return MOMENTS
    return (MOMENTUM,) if options.momentum else ()


def living_on(states: Mapping[str, T], work: Work) -> dict[str, T]:
    """The optimizer states, by key, that a new policy keeps."""
    kept = {unit.key for unit in work.units} | work.paused
    return {key: state for key, state in states.items() if key in kept}


def norm(array: ArrayLike, order: float) -> float:
    """The norm of all elements of an array, in float64."""
    return float(np.linalg.norm(np.abs(array).astype(np.float64).ravel(), order))
