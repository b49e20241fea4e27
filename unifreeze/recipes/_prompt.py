"""Prompt tuning: learned vectors before each text."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unifreeze._block import Block
from unifreeze._checkpoint._origins import origin_of
from unifreeze._engines import builder_of
from unifreeze._errors import PolicyError, SelectionError, listing, require_whole
from unifreeze._models._prompt import PROMPT, TABLES, Prompted, has_prompt
from unifreeze._state import Record
from unifreeze._tree._commit import annotate, commit
from unifreeze._tree._scan import Node, Scope, scan
from unifreeze.nn._containers import Container
from unifreeze.recipes._base import base_of, fixed, scope_of


def prompt_tuning(block: Block, tokens: int | Sequence[int], *, seed: int = 0) -> Block:
    """Put trainable vectors, the value "prompt", before each text. Returns the block.

    What was loaded is frozen, and a new head goes on training. Inputs, labels and outputs keep
    their shapes, since the prompt's own positions are cut from an output by token.

    Args:
        block: A text model of one of `uf.load`'s own families, or a model that holds one.
        tokens: How many vectors, which start as the embeddings of random tokens. Or the ids of
            the tokens to start from.
        seed: Decides the random tokens, which are the same on every engine.

    Example:
        >>> net = uf.load("sentence-transformers/all-MiniLM-L6-v2", engine="torch")
        >>> net = uf.recipes.prompt_tuning(net, 8)
        >>> [(value.path, value.shape) for value in net.parameters() if value.trainable]
        [('prompt', (8, 384))]
    """
    require_whole("seed", seed, 0, PolicyError)
    scope = scope_of(block)
    model, table = _text_model_in(scope)
    layer = model.layer
    if has_prompt(layer):
        raise PolicyError(f"{scope.title} has a prompt already. Train that, or load the base anew.")
    rows = table.all_uses()[0].value.read()
    start = rows[_ids_of(tokens, len(rows), seed)].astype("float32")
    changes = fixed(base_of(scope), "prompt_tuning")
    assert isinstance(layer.notes.spec, Container)
    wiring = Prompted(layer.notes.spec._wiring)
    builder = builder_of(block._place.backend)
    builder.rewire(layer, wiring)
    builder.hold(layer, PROMPT, start, constant=False)
    layer.sequential = False  # a slice of it would run without the prompt
    annotate(layer, loaded=False, spec=Container(wiring, {}))
    commit(changes | {use.entry: Record(True) for use in scan(layer).uses})
    return block


def _text_model_in(scope: Scope) -> tuple[Node, Node]:
    """The one loaded text model in a scope, and its token embedding."""
    loaded = (n for n in scope.nodes if n.layer.notes.spec and "config" in origin_of(n))
    found = {node.layer.identity: (node, table) for node in loaded if (table := _table_of(node))}
    if not found or not scope.whole:
        raise SelectionError(
            f"prompt_tuning takes a whole text model of uf.load's own families, and {scope.title} "
            "holds none. For a model of transformers' own class, use PEFT's PromptTuningConfig "
            "and call uf.wrap on the result."
        )
    if len(found) > 1:
        paths = [scope.relative(node.path) for node, _ in found.values()]
        raise SelectionError(f"{listing(paths)} are text models. Pass one, as block[path].")
    return next(iter(found.values()))


def _table_of(node: Node) -> Node | None:
    first = next(iter(node.children.values()), None)
    return first if first is None or first.name in TABLES else _table_of(first)


def _ids_of(tokens: int | Sequence[int], known: int, seed: int) -> NDArray[np.int64]:
    """The tokens whose embeddings the prompt starts as, in a table of `known` rows."""
    try:
        ids = np.asarray(tokens)
    except ValueError:  # lists of several lengths
        ids = np.empty(0)
    if ids.dtype.kind in "iu" and ids.ndim == 0 and ids > 0:
        return np.random.default_rng(seed).integers(known, size=int(ids))
    if (
        ids.dtype.kind in "iu"
        and ids.ndim == 1
        and ids.size
        and 0 <= ids.min() <= ids.max() < known
    ):
        return ids
    raise PolicyError(
        f"tokens takes a number above 0, or a list of ids from 0 to {known - 1}, not "
        f'{tokens!r:.60}. For a text, pass tokenizer(text, add_special_tokens=False)["input_ids"].'
    )
