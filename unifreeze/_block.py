"""`Block`: a live view of a model, or of a part of one."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from unifreeze._checkpoint._key_matching import LoadReport
from unifreeze._checkpoint._loading import load_weights
from unifreeze._checkpoint._saving import save_block
from unifreeze._edit import _freeze
from unifreeze._edit._matching import find, match, require_order
from unifreeze._edit._replace import replace_layer
from unifreeze._errors import SelectionError, UnifreezeError
from unifreeze._export._folders import export
from unifreeze._parameter import Parameter
from unifreeze._policy._policy import Policy, rules_of
from unifreeze._policy._rules import Rule
from unifreeze._policy._selectors import Selectable, select
from unifreeze._predict import predict
from unifreeze._tree._commit import commit
from unifreeze._tree._place import Place
from unifreeze._tree._scan import Node, join
from unifreeze.backend._refusals import refuse_setting

if TYPE_CHECKING:
    from unifreeze._summary import Summary


class Block(Selectable):
    """A live view of an engine's own model, never a copy. Get one from `wrap`, `build` or `load`.

    Sub-blocks share state with the whole, and take paths relative to themselves.

    Example:
        >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
        >>> net = uf.build(spec, engine="torch")
        >>> net["body"].freeze("bias")["bias"].path
        'body.bias'
    """

    __iter__ = None  # or Python would iterate by calling __getitem__ until it fails

    def __init__(self, place: Place) -> None:
        self._place: Place = place

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            refuse_setting(self.native, name)
        super().__setattr__(name, value)

    @property
    def engine(self) -> str:
        """The name of the engine that holds the model."""
        return self._place.backend.name

    @property
    def native(self) -> Any:
        """The engine's own model."""
        return self._place.runnable().native

    @property
    def path(self) -> str:
        """The dotted path from the root of the model; empty for the root."""
        return self._place.path

    @property
    def was_loaded(self) -> bool:
        """Whether all values came from a load, and no layer was added or replaced since."""
        return self._place.scope().was_loaded

    def __getitem__(self, key: str | int | slice) -> Any:
        """A sub-block or `Parameter` by path, a child by position, or a run of children."""
        place = self._place
        if isinstance(key, str):
            scope = place.scope()
            part = find(key, scope)
            if isinstance(part, Node):
                return Block(place.at(part.path, part.layer))
            return Parameter(place, part)
        layer = place.layer()
        children = place.children()
        require_order(layer.ordered, layer.type_name)
        try:
            picked = list(children)[key if isinstance(key, slice) else operator.index(key)]
        except TypeError:
            raise SelectionError(
                f"A block takes a path, a position or a slice of positions, not {key!r}. "
                "For other selectors, call block.parameters(...)."
            ) from None
        except IndexError:
            picked = []
        if isinstance(picked, str):
            return Block(place.at(join(place.path, picked), children[picked]))
        if not picked:
            raise SelectionError(
                f"{key} picks none of the {len(children)} children of {layer.type_name}. "
                "See them with block.children()."
            )
        return Block(replace(place, names=tuple(picked)))

    def children(self) -> dict[str, Block]:
        """The sub-blocks directly inside, by name."""
        place = self._place
        return {
            name: Block(place.at(join(place.path, name), layer))
            for name, layer in place.children().items()
        }

    def parameters(self, *selectors: object) -> list[Parameter]:
        """The selected values, or all, with statistics and buffers. Tied ones are listed once."""
        scope = self._place.scope()
        picked = match(select(*selectors) if selectors else None, self._place, scope)
        return [Parameter(self._place, picked[entry]) for entry in scope.entries if entry in picked]

    def freeze(
        self, *selectors: object, rows: object = None, axis: int | str | None = None
    ) -> Block:
        """Fix the selected values, or all, in the native model at once. Returns the block.

        Args:
            selectors: Paths, globs such as "*.bias", or the likes of `uf.role` and `uf.kind`.
            rows: Only these rows of each value: indices, a range, a slice or a mask.
            axis: Along which they lie: a number, or "out" or "in" for a layer's output or input
                units. By default it is the first stored axis.

        Example:
            >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
            >>> net = uf.build(spec, engine="torch")
            >>> net.freeze("body")["body.weight"].frozen
            True
        """
        return self._apply((Rule.of(False, selectors, rows, axis),))

    def unfreeze(
        self, *selectors: object, rows: object = None, axis: int | str | None = None
    ) -> Block:
        """Release the selected values, or all, in the native model at once. Returns the block.

        It takes the arguments of `freeze`.

        Example:
            >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
            >>> net = uf.build(spec, engine="torch")
            >>> net.freeze().unfreeze("head", rows=[1], axis="out")["head.bias"].trainable_rows
            [1]
        """
        return self._apply((Rule.of(True, selectors, rows, axis),))

    def apply_policy(self, policy: Policy) -> Block:
        """Apply a policy's rules in order. Returns the block."""
        return self._apply(rules_of(policy), "a policy")

    def temporarily(self, policy: Policy) -> AbstractContextManager[None]:
        """Apply a policy inside a `with`, keeping pending gradients and optimizer state."""
        return _freeze.temporarily(policy, self._place)

    def get_trainable(self) -> dict[str, Any]:
        """For each learnable value, whether it trains, or the list of its rows that do.

        Rows along another axis than the first come as `{"rows": [...], "axis": n}`.
        """
        return _freeze.get_flags(self._place.scope())

    def set_trainable(self, flags: Mapping[str, object]) -> Block:
        """Set what `get_trainable` gives. The flags must name exactly the same paths."""
        _freeze.set_flags(flags, self._place.scope())
        return self

    def replace(self, path: str, spec_or_native: object, *, seed: int = 0) -> Block:
        """Swap a layer for a spec, a Block or a native layer. Returns the block.

        Args:
            path: The layer to take out.
            spec_or_native: What takes its place. Its new values are trainable.
            seed: With the path, decides a spec's initial values.

        Example:
            >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
            >>> net = uf.build(spec, engine="torch")
            >>> net.freeze().replace("head", uf.nn.Linear(8, 5))["head.weight"].trainable
            True
        """
        replace_layer(self._place, path, spec_or_native, seed)
        return self

    def predict(self, *inputs: object, **named: object) -> Any:
        """Inference on NumPy or native arrays. Returns NumPy, in the output's own structure.

        With `batch_size=n` it runs so many examples at a time, unless the model declares an input
        of that name. It also takes a data set or a loader, whose targets it leaves out.
        For `uf.data.Sequences`, an output by token is a list with an array for each example.

        Example:
            >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
            >>> net = uf.build(spec, engine="torch")
            >>> net.predict(np.zeros((100, 4)), batch_size=32).shape
            (100, 2)
        """
        return predict(self._place, inputs, named)

    def set_native(self, tree: object) -> Block:
        """Take the new tree of an immutable JAX model, after a step of your own loop."""
        self._place.layer().set_native(tree)
        return self

    def summary(self, depth: int | None = None) -> Summary:
        """What trains and what is frozen, for terminals, notebooks, logs and programs.

        Args:
            depth: How many levels of each path to open. By default, as many as fit on a screen.

        Example:
            >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
            >>> net = uf.build(spec, engine="torch")
            >>> net.freeze("body").summary().to_dict()["trainable"]
            18
        """
        from unifreeze._summary import summarise  # rich is slow to import

        return summarise(self._place, depth)

    def load_weights(
        self,
        source: str | os.PathLike[str],
        *,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
        trainable: bool | Literal["saved"] = False,
    ) -> LoadReport:
        """Load values, which then count as pretrained. A load that fails changes nothing.

        Explicit choices, and values that a `Trainer` has already trained, keep their state.

        Args:
            source: A safetensors, PyTorch, `.npz` or `.params` file, a folder, or a Hugging
                Face id. No file can run code.
            strict: Whether the file and the block must match. If not, what fits is loaded.
            rename: The block's prefix for each of the file's, as in `{"backbone": "encoder"}`.
            trainable: True lifts the default that loaded values are frozen, and "saved"
                restores the state that the file recorded.

        Returns:
            The paths that were `loaded`, `missing`, `unexpected` and `mismatched`.
        """
        return load_weights(self._place.scope(stored=True), source, strict, rename, trainable)

    def save(self, path: str | os.PathLike[str], *, delta: bool = False) -> None:
        """Write the values, their state and the model's spec to one safetensors file.

        Args:
            path: The file. An old one is replaced only once the new one is whole.
            delta: Store only the values and rows that are new, trainable or changed since the
                load. Such a file opens only over the same base.

        Example:
            >>> spec = uf.nn.Sequential(body=uf.nn.Linear(4, 8), head=uf.nn.Linear(8, 2))
            >>> net = uf.build(spec, engine="torch")
            >>> net.save("net.safetensors")
            >>> uf.load("net.safetensors", engine="torch").was_loaded
            True
        """
        save_block(self._place, path, delta=delta)

    def export(
        self,
        folder: str | os.PathLike[str],
        format: str = "transformers",
        *,
        overwrite: bool = False,
    ) -> None:
        """Write a folder for another library, with the base's tokenizer and other files.

        Args:
            folder: Where to write. The block itself stays as it is.
            format: "transformers" gives a whole model, with LoRA merged into the copy. "peft" gives
                an adapter, with new heads and trained tokens.
            overwrite: Replace the weights that the folder holds.
        """
        export(self._place, folder, format, overwrite)

    def __repr__(self) -> str:
        return f"<Block {self._place.scope().title} on {self.engine}>"

    def _apply(self, rules: tuple[Rule, ...], origin: str = "") -> Block:
        commit(_freeze.changes_for(rules, self._place, self._place.scope(), origin))
        return self


def require_block(given: object, taker: str, fault: type[UnifreezeError] = UnifreezeError) -> Block:
    """Checks the user's argument to `taker`, and gives it back."""
    if not isinstance(given, Block):
        raise fault(
            f"{taker} takes a Block, not a {type(given).__name__}. "
            "Call uf.wrap on a model, or uf.build on a spec."
        )
    return given
