"""`build`: a Block over new native layers."""

from unifreeze._assembling import assemble, leaves, seeded
from unifreeze._block import Block
from unifreeze._engines import backend_named, builder_of
from unifreeze._errors import EngineError, require_whole
from unifreeze._place import Place
from unifreeze.nn._spec import Spec


def build(
    spec: Spec, *, engine: str | None = None, seed: int = 0, device: str | None = None
) -> Block:
    """Make an engine's own layers from a `uf.nn` spec.

    One seed gives the same values on every engine. `engine` may be left out where the spec
    holds a Block, which the result shares.
    """
    if not isinstance(spec, Spec):
        raise EngineError(
            f"build takes a uf.nn spec, not a {type(spec).__name__}. "
            "For a model of your own, call uf.wrap."
        )
    require_whole("seed", seed, 0)
    held = (part.engine for _, part in leaves(spec) if isinstance(part, Block))
    engine = engine or next(held, None)
    if engine is None:
        raise EngineError('Name the engine, as in uf.build(spec, engine="torch").')
    backend = backend_named(engine)
    layer = assemble(spec, backend, seeded(seed))
    if device is not None:
        builder_of(backend).place(layer, str(device))
    return Block(Place(backend, layer, "", layer))
