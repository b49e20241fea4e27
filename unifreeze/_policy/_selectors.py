"""Selectors as values. `_matching` resolves them against a model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from unifreeze._errors import SelectionError, nearest, require_whole
from unifreeze._state import KINDS, ROLES

Form = Literal[
    "path", "regex", "role", "kind", "through", "last_blocks", "object", "any", "all", "not"
]


class Selectable:
    """A Block or a Parameter. As a selector, it picks the values that it stands for."""

    _place: Any  # a `Place`, which stands on a higher floor

    @property
    def path(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Selector:
    """A choice of values, made by `select`, `role`, `kind` or `through`.

    Combine selectors with `|` (union), `&` (intersection) and `~` (complement).
    """

    _form: Form
    _parts: tuple[Any, ...]

    def __or__(self, other: object) -> Selector:
        return select(self, other)

    def __ror__(self, other: object) -> Selector:
        return select(other, self)

    def __and__(self, other: object) -> Selector:
        return Selector("all", (self, select(other)))

    def __rand__(self, other: object) -> Selector:
        return Selector("all", (select(other), self))

    def __invert__(self) -> Selector:
        return Selector("not", (self,))

    def __repr__(self) -> str:
        texts = [_text(part) for part in self._parts]
        if self._form in ("role", "kind", "through", "last_blocks"):
            return f"{self._form}({', '.join(texts)})"
        if self._form == "any":
            more = f", and {len(texts) - 4} more" if len(texts) > 4 else ""
            return f"[{', '.join(texts[:4])}{more}]"
        if self._form == "all":
            return f"({' & '.join(texts)})"
        return f"~{texts[0]}" if self._form == "not" else texts[0]


def select(*selectors: object) -> Selector:
    """The union of any selectors, as one that takes `|`, `&` and `~`."""
    parts = tuple(_parse(selector) for selector in selectors)
    return parts[0] if len(parts) == 1 else Selector("any", parts)


def role(*roles: str) -> Selector:
    """The values with any of these roles, such as "bias" or "norm_weight"."""
    return _named("role", roles, ROLES)


def kind(*kinds: str) -> Selector:
    """All values in layers of these kinds: linear, conv, norm, embedding or attention."""
    return _named("kind", kinds, KINDS)


def through(selector: object) -> Selector:
    """Everything from the start of the model to the end of the selected block."""
    return Selector("through", (select(selector),))


def last_blocks(n: int) -> Selector:
    """The last `n` repeated blocks and all after them, less what is tied to an earlier value.

    The blocks are the most numerous type among the numbered layers that hold the bulk of the model.
    A layer that all depths share, as in ALBERT, is one block. Layers of transformers that are known
    to run out of the order of their definition, such as OPT's final norm, count where they run.
    """
    require_whole("The number of blocks", n, 1, SelectionError)
    return Selector("last_blocks", (int(n),))


def _named(form: Form, names: tuple[str, ...], known: tuple[str, ...]) -> Selector:
    for name in names or ("",):
        if name not in known:
            raise SelectionError(
                f"There is no {form} {name!r}.{nearest(str(name), known)} "
                f"Choose from: {', '.join(known)}."
            )
    return Selector(form, names)


def _parse(selector: object) -> Selector:
    if isinstance(selector, Selector):
        return selector
    if isinstance(selector, str):
        return Selector("path", (selector,))
    if isinstance(selector, re.Pattern):
        return Selector("regex", (selector,))
    if callable(selector) or isinstance(selector, Selectable):
        return Selector("object", (selector,))
    is_array = getattr(selector, "dtype", None) is not None
    if isinstance(selector, Iterable) and not (is_array or isinstance(selector, Mapping | bytes)):
        return Selector("any", tuple(_parse(part) for part in selector))
    hint = {
        bool: "To release values, call unfreeze().",
        int: "To choose a child by position, use block[i].",
    }.get(type(selector), 'Use a path such as "layer1", a glob, uf.role(...) or a Block.')
    raise SelectionError(f"A {type(selector).__name__} is not a selector. {hint}")


def _text(part: object) -> str:
    if isinstance(part, str):
        return f'"{part}"'
    if isinstance(part, Selectable):
        return f'{type(part).__name__}("{part.path}")'
    return getattr(part, "__name__", None) or repr(part)
