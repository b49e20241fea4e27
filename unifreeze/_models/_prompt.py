"""`Prompted`: a loaded text model that reads some learned vectors before each text."""

from collections.abc import Iterable, Mapping
from typing import Any

from unifreeze import nn
from unifreeze import ops as uf_ops
from unifreeze._errors import DataError, nearest
from unifreeze._models._architecture import require_sequences
from unifreeze._models._embedding import embed
from unifreeze._models._published import LastToken
from unifreeze.backend import Children, Layer, Ops, Wiring, map_leaves
from unifreeze.backend._arrays import Tensor
from unifreeze.nn._containers import Container, advice_on_unknown
from unifreeze.nn._module import Code
from unifreeze.nn._spec import register

PROMPT = "prompt"  # the name of the value that holds the vectors
TABLES = "word_embeddings", "wte", "embed_tokens"  # the first layer of each text family


class Prompted(Wiring):
    """Runs a model's own wiring on `inputs_embeds` that begin with the prompt, as PEFT does.

    An output by token is cut back to the text's own positions, so that its labels and mask fit.
    """

    shaped = True

    def __init__(self, inner: Wiring) -> None:
        self.inner: Any = inner
        self.label = inner.label

    module = property(lambda self: self.inner.module)

    @property
    def settings(self) -> dict[str, object]:
        """What a file holds. Its "type" takes the place of the label there."""
        return {"type": "Prompted", "around": self.label, **getattr(self.inner, "settings", {})}

    def inputs(self, children: Children) -> tuple[str, ...]:
        return self.inner.inputs(children)

    def forward(self, ops: Ops, children: Children, /, *inputs: object, **named: object) -> object:
        given = map_leaves(ops.lift, _by_name(self.inputs(children), inputs, named))
        input_ids = given.pop("input_ids", None)
        x, ids = embed(_table_in(ops, children), input_ids, given.get("inputs_embeds"))
        require_sequences(ids, given.get("attention_mask"))
        padding = (
            self.settings.get("padding") if getattr(self, "module", None) is LastToken else None
        )
        if input_ids is not None and padding is not None:  # which vectors no longer show
            given.setdefault("attention_mask", _up_to_last(ids != padding))
        prompt = uf_ops.astype(ops.lift(children.values()[PROMPT]), x.dtype)
        count = prompt.shape[0]
        given["inputs_embeds"] = _before(x, prompt[None], count)
        for name, fill in ("attention_mask", 1), ("token_type_ids", 0):
            if name in given:
                given[name] = _before(
                    given[name], uf_ops.full_like(given[name][:, :1], fill), count
                )

        def of_text(output: object) -> object:
            array = ops.lift(output)
            return ops.lower(array[:, count:]) if len(array.shape) == 3 else output

        return map_leaves(
            of_text, self.inner.forward(ops, children, **map_leaves(ops.lower, given))
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prompted) and self.inner == other.inner

    def __hash__(self) -> int:
        return hash(self.inner)


def has_prompt(layer: Layer) -> bool:
    return isinstance(getattr(layer.notes.spec, "_wiring", None), Prompted)


def unprompted(wiring: Wiring) -> Wiring:
    """A model's wiring as it was without its prompt. Both take and give the same shapes."""
    return wiring.inner if isinstance(wiring, Prompted) else wiring


def _by_name(
    declared: tuple[str, ...], inputs: tuple[object, ...], named: Mapping[str, object]
) -> dict[str, Any]:
    """The inputs that are given, all by name."""
    if len(inputs) > len(declared) or any(name in named for name in declared[: len(inputs)]):
        raise DataError(f"The model takes {', '.join(declared)}. Pass each at most once.")
    given = {declared[place]: x for place, x in enumerate(inputs)} | dict(named)
    given = {name: x for name, x in given.items() if x is not None}
    for name in given:
        if name not in declared:
            raise DataError(
                f'No layer takes an input named "{name}".{nearest(name, declared)} '
                + advice_on_unknown(name)
            )
    if "position_ids" in given:
        raise DataError(
            'A model with a prompt takes no "position_ids", since each row has one prompt and '
            "counts on from it. Leave them out, put each text in a row, and pad on the right."
        )
    return given


def _table_in(ops: Ops, children: Children) -> object:
    """The token embedding, as a `forward` sees a layer."""
    first = children.names()[0]
    if first in TABLES:
        return getattr(Code(nn.Module, {}).bind(ops, children), first)
    return _table_in(ops, children.inside(first)[1])


def _before(x: Tensor, start: Tensor, count: int) -> Tensor:
    """Each sequence of `x` after `count` positions, which `start` is broadcast to."""
    start = uf_ops.broadcast_to(start, (x.shape[0], count, *x.shape[2:]))
    return uf_ops.concat([start, x], axis=1)


def _up_to_last(real: Tensor) -> Tensor:
    """A mask that is 1 up to each sequence's last real token."""
    backwards = uf_ops.flip(uf_ops.astype(real, "int32"), axis=1)
    return uf_ops.greater(uf_ops.flip(uf_ops.cumulative_sum(backwards, axis=1), axis=1), 0)


def _from_file(
    around: str,
    layers: Mapping[str, nn.Spec],
    weights: Iterable[tuple[str, list[int]]],
    **settings: object,
) -> Container:
    inner: Any = nn.Spec.from_dict({"type": around, **settings})
    shapes = dict(weights)
    if list(shapes) != [PROMPT] or len(shapes[PROMPT]) != 2:
        raise ValueError(f'its only weight must be a matrix named "{PROMPT}"')
    return Container(Prompted(inner._wiring), layers, {PROMPT: nn.Weight(shapes[PROMPT])})


register("Prompted", _from_file)
