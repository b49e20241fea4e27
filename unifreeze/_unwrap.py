"""`unwrap`: a model as its engine alone knows it."""

from typing import Any

from unifreeze._block import Block
from unifreeze._edit._replace import low_rank_of
from unifreeze._errors import EngineError
from unifreeze._tree._commit import commit
from unifreeze._tree._scan import Node, Scope


def unwrap(block: Block) -> Any:
    """Take the library's notes, pins and guards off a model, and return the native model.

    Its pickle then opens without unifreeze. The engine's own flags stay as they are, but nothing
    holds frozen rows, statistics or buffers any more. A model with unmerged adapters, or with
    other layers that need the library to run, is refused and stays as it is.

    Example:
        >>> import pickle, torch
        >>> model = uf.unwrap(uf.wrap(torch.nn.BatchNorm1d(2)).freeze())
        >>> model.weight.requires_grad, b"unifreeze" in pickle.dumps(model)
        (False, False)
    """
    if not isinstance(block, Block):
        raise EngineError(
            f"unwrap takes a Block, not a {type(block).__name__}. Call uf.unwrap(uf.wrap(model))."
        )
    scope = block._place.scope()
    if not scope.whole:
        raise EngineError("A slice is no model of its own. Unwrap the block that it was cut from.")
    _refuse_adapters(scope)
    for node in scope.nodes:
        _refuse_our_code(node, scope)
    native = block.native  # an immutable model gets the flags of its pins as it is read
    for node in scope.nodes:
        node.layer._unwrap()
    commit({})  # so that trainers and optimizers look at the model again
    return native


def _refuse_adapters(scope: Scope) -> None:
    if adapted := next((node for node in scope.nodes if low_rank_of(node)), None):
        raise EngineError(
            f'"{adapted.path}" has an adapter, which needs unifreeze to run. '
            "Call uf.recipes.merge(block) first."
        )


def _refuse_our_code(node: Node, scope: Scope) -> None:
    name = f'"{node.path}"' if node.path else node.layer.type_name
    if node.layer.layer_class.__module__.startswith(("unifreeze.", "unifreeze_")):
        raise EngineError(
            f"{name} is one of unifreeze's own layers, and cannot run without it. Replace it with "
            "a layer of the engine, or hand the model on with block.save or block.export."
        )
    if node.layer._needs_casts(scope.node.layer):
        raise EngineError(
            f"{name} has another floating-point type than its model, and runs only through "
            "unifreeze's casts. Cast the whole model to one type first."
        )
