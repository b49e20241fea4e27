"""Finding backends through their entry points, importing each only when it is asked for."""

import sys
from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING

from unifreeze._errors import EngineError, nearest
from unifreeze.backend import PROTOCOL_VERSION, Backend, Builder, Layer, Runner

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@cache
def registered() -> "dict[str, EntryPoint]":
    """Every backend that is installed, whether or not its engine is."""
    from importlib.metadata import entry_points  # slow to import

    points = entry_points(group="unifreeze.backends")
    return {point.name: point for point in sorted(points, key=lambda point: point.name)}


@cache
def probe(name: str) -> Backend | str:
    """The backend, or why it does not work here."""
    try:
        backend = registered()[name].load()
    except Exception as error:  # a broken engine fails in any way, and must not stop the others
        return str(error) or type(error).__name__
    if backend.protocol > PROTOCOL_VERSION:
        return f"It needs version {backend.protocol} of the backend protocol. Upgrade unifreeze."
    return backend


def engines() -> list[str]:
    """The names of the engines that work here. Finding out imports them."""
    return [name for name in registered() if isinstance(probe(name), Backend)]


def first_working(preferred: Collection[str] = ()) -> str:
    """An engine that works here, found with few imports: a preferred one, else torch, else any."""
    for name in sorted(registered(), key=lambda name: (name not in preferred, name != "torch")):
        if isinstance(probe(name), Backend):
            return name
    faults = "".join(f"\n  {name}: {probe(name)}" for name in registered())
    raise EngineError(f"No engine works here. Get one of these:{faults}")


def is_main_process(backend: Backend) -> bool:
    """Whether this is the one process of its run that prints and saves."""
    peers = backend.runner.peers(start=False) if backend.runner else None
    return not peers or peers.rank == 0


def backend_named(name: str) -> Backend:
    if not isinstance(name, str) or name not in registered():
        raise EngineError(
            f"There is no engine {name!r}.{nearest(str(name), registered())} "
            f"Choose one of: {', '.join(registered())}."
        )
    backend = probe(name)
    if isinstance(backend, str):
        raise EngineError(f"The {name} engine does not work here. {backend}")
    return backend


def view_of(native: object, forward: object = None) -> tuple[Backend, Layer]:
    """The backend that takes a model, trying first those that cost no import."""
    packages = {cls.__module__.partition(".")[0] for cls in type(native).__mro__}
    for name in sorted(registered(), key=lambda n: (n not in packages, n not in sys.modules)):
        backend = probe(name)
        if isinstance(backend, str):
            continue
        layer = backend.view(native, forward)
        if layer is not None:
            return backend, layer
    raise EngineError(
        f"No engine here takes a {type(native).__name__} as a model. Pass a torch Module, an NNX "
        "or Equinox module, a pytree of JAX arrays or a Gluon Block; for a uf.nn spec, call "
        "uf.build. `unifreeze engines` shows which engines work."
    )


def builder_of(backend: Backend) -> Builder:
    if backend.builder is None:
        raise EngineError(
            f"The {backend.name} backend cannot build layers. Make the model and uf.wrap it."
        )
    return backend.builder


def runner_of(backend: Backend) -> Runner:
    if backend.runner is None:
        raise EngineError(
            f"The {backend.name} backend cannot run models. Call block.native in your own loop."
        )
    return backend.runner
