"""Optimizers as descriptions. A backend carries them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from unifreeze._block import Block
from unifreeze._edit._matching import match, require_whole_values
from unifreeze._engines import runner_of
from unifreeze._errors import PolicyError, nearest, warn
from unifreeze._policy._selectors import select
from unifreeze._tree._commit import watch
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Entry, Scope, Use
from unifreeze.backend import Feed, Item, Layer, Options

Rate = float | Callable[[Any], Any]
Groups = Mapping[Any, Mapping[str, object]]


class Optimizer:
    """What `SGD`, `Adam` and `AdamW` share.

    Each takes `groups={selector: {option: value}}`, in which later rules override earlier ones
    option by option; `no_decay=selector`, which has the last word on weight decay; and
    `lr_scale`, a number or a function of the step that multiplies the rate of every group.
    """

    _names: tuple[str, ...]

    def __init__(
        self, default: Options, groups: Groups | None, no_decay: object, scale: Rate
    ) -> None:
        if not isinstance(groups, Mapping | None):
            raise PolicyError('groups is a dict, as in groups={"fc": {"lr": 1e-2}}.')
        _check_option("lr_scale", scale)
        self._scale = scale
        given = self._checked({name: getattr(default, name) for name in self._names})
        self._default = replace(default, **given)
        self._rules = [(select(key), self._checked(rule)) for key, rule in (groups or {}).items()]
        if no_decay is not None:
            self._rules.append((select(no_decay), {"weight_decay": 0.0}))
        self._scaled(self._default)

    def options(self, block: Block) -> dict[str, dict[str, object]]:
        """The options that each trainable value of a block gets, by path."""
        scope = block._place.scope()
        return {
            scope.relative(scope.entries[entry].path): {n: getattr(options, n) for n in self._names}
            for entry, options in self._assign(block._place, scope).items()
            if entry.state.free
        }

    def build(self, block: Block) -> Any:
        """The engine's own optimizer, set to the groups, for your own loop.

        On torch and MXNet it follows later changes of policy. On JAX it is an Optax
        transformation for the policy as it is now.
        """
        block._place.scope().require_trainable()
        return runner_of(block._place.backend).optimizer(_Feed(self, block._place))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={getattr(self._default, name)!r}" for name in self._names)
        return f"{type(self).__name__}({options})"

    def _assign(self, place: Place, scope: Scope) -> dict[Entry, Options]:
        """The options of every learnable value, frozen or not."""
        assigned = {entry: self._default for entry in scope.entries if entry.learnable}
        for selector, rule in self._rules:
            uses = match(selector, place, scope)
            picked = uses.keys() & assigned.keys()
            parted = (uses[entry] for entry in picked if _trains_other_rows(uses[entry]))
            require_whole_values(parted, "an option of the optimizer, while others of them train,")
            if not picked:
                warn(f"{selector!r} picks nothing learnable, so its options have no effect.")
            for entry in picked:
                assigned[entry] = replace(assigned[entry], **rule)
        scaled = {options: self._scaled(options) for options in set(assigned.values())}
        return {entry: scaled[options] for entry, options in assigned.items()}

    def _scaled(self, options: Options) -> Options:
        """Checks a group's options, and applies `lr_scale` to them."""
        if options.nesterov and not options.momentum:
            raise PolicyError("nesterov=True needs momentum. Add momentum=0.9.")
        if self._scale == 1:
            return options
        if callable(options.lr) or callable(self._scale):
            return replace(options, lr=_Product((options.lr, self._scale)))
        return replace(options, lr=options.lr * self._scale)

    def _checked(self, rule: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(rule, Mapping):
            raise PolicyError(
                f'A group takes a dict of options, as in {{"lr": 0.01}}, not {rule!r}.'
            )
        for name, value in rule.items():
            if name not in self._names:
                raise PolicyError(
                    f"{type(self).__name__} has no option {name!r}."
                    f"{nearest(str(name), self._names)} It takes: {', '.join(self._names)}."
                )
            _check_option(name, value)
        return {name: tuple(value) if name == "betas" else value for name, value in rule.items()}


class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's defaults and arithmetic.

    `lr`, `groups`, `no_decay` and `lr_scale` are as for `AdamW`.
    """

    _names = ("lr", "momentum", "nesterov", "weight_decay")

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        groups: Groups | None = None,
        no_decay: object = None,
        lr_scale: Rate = 1.0,
    ) -> None:
        default = Options("sgd", lr, weight_decay, momentum, nesterov)
        super().__init__(default, groups, no_decay, lr_scale)


class Adam(Optimizer):
    """Adam, with PyTorch's defaults and arithmetic. Weight decay is added to the gradient.

    It takes the arguments of `AdamW`.
    """

    _names = ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        groups: Groups | None = None,
        no_decay: object = None,
        lr_scale: Rate = 1.0,
    ) -> None:
        default = Options("adam", lr, weight_decay, betas=betas, eps=eps)
        super().__init__(default, groups, no_decay, lr_scale)


class AdamW(Optimizer):
    """Adam with decoupled weight decay, with PyTorch's defaults and arithmetic.

    Args:
        lr: A number, or a function of the step such as `cosine_decay` gives.
        betas: How slowly the two moments follow the gradient.
        eps: Added to the divisor.
        weight_decay: The share by which a value shrinks in a step, for a rate of 1.
        groups: Other options for some values, by selector. Later ones override earlier
            ones.
        no_decay: Selects the values that never decay, whatever the groups say.
        lr_scale: A number, or a function of the step, that multiplies every group's rate.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> optimizer = uf.optim.AdamW(1e-4, groups={"head": {"lr": 1e-2}})
        >>> optimizer.options(net)["head.weight"]["lr"]
        0.01
    """

    _names = Adam._names

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        groups: Groups | None = None,
        no_decay: object = None,
        lr_scale: Rate = 1.0,
    ) -> None:
        default = Options("adamw", lr, weight_decay, betas=betas, eps=eps)
        super().__init__(default, groups, no_decay, lr_scale)


@dataclass(frozen=True)
class _Product:
    """A rate that is equal to any other of the same factors, so that groups can merge."""

    factors: tuple[Rate, ...]

    def __call__(self, step: Any) -> Any:
        return math.prod(f(step) if callable(f) else f for f in self.factors)


def scaled_rate(lr: Rate, factor: float) -> Rate:
    return _Product((lr, factor)) if callable(lr) else lr * factor


class _Feed(Feed):
    def __init__(self, optimizer: Optimizer, place: Place) -> None:
        self._optimizer = optimizer
        self._place = place
        self._unchanged: Callable[[], bool] = lambda: False

    @property
    def default(self) -> Options:
        return self._optimizer._scaled(self._optimizer._default)

    def changed(self) -> bool:
        return not self._unchanged()

    def read(self) -> tuple[Layer, list[tuple[Item, Options]]]:
        scope = self._place.scope()
        options = self._optimizer._assign(self._place, scope)
        self._unchanged = watch(self._place.root)
        pairs = zip(scope.entries, scope.items(), strict=True)
        return self._place.layer(), [(item, options[e]) for e, item in pairs if e in options]


def _check_option(name: str, value: object) -> None:
    if name == "nesterov":
        wanted = "True or False"
        fits = isinstance(value, bool)
    elif name == "betas":
        wanted = "two numbers from 0 to below 1"
        betas = value if isinstance(value, tuple | list) else ()
        fits = len(betas) == 2 and all(_is_number(beta, below=1) for beta in betas)
    elif name in ("lr", "lr_scale"):
        wanted = "0 or more, or a function of the step"
        fits = callable(value) or _is_number(value)
    else:
        wanted = "a number, 0 or more"
        fits = _is_number(value)
    if not fits:
        raise PolicyError(f"{name} must be {wanted}, not {value!r:.60}.")


def _is_number(value: object, below: float = math.inf) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < below


def _trains_other_rows(use: Use) -> bool:
    """Whether a use stands for some layers of a stack, and other layers of it train too."""
    state = use.entry.state
    if use.rows is None or not state.free:
        return False
    return state.rows is None or state.axis != use.rows.axis or not use.rows.picked >= {*state.rows}
