"""The errors that our three backends raise in the same words."""

from unifreeze._errors import DataError, EngineError, NothingToTrainError, UnifreezeError


def lone_example() -> DataError:
    """The error for a batch of one example at a batch norm that moves."""
    return DataError(
        "A batch norm whose statistics move needs more than one number for each channel, and "
        "this batch gives it one. Use a batch_size that leaves no example alone, or pin the norms: "
        'block.freeze(uf.role("statistic")).'
    )


def require_trained(reached: bool) -> None:
    """Raises unless the gradient of the loss has reached a trainable value."""
    if not reached:
        raise NothingToTrainError(
            "The loss depends on no trainable value. Unfreeze a layer that it uses."
        )


def require_factory(make: object, example: str) -> None:
    if not callable(make):
        raise EngineError(
            f"A {type(make).__name__} cannot follow a change of policy. Pass one of uf.optim, "
            f"or a function such as lambda params: {example}."
        )


def require_made(made: object, cls: type, name: str) -> None:
    if not isinstance(made, cls):
        raise EngineError(
            f"The optimizer function gave a {type(made).__name__}. It must give a {name}."
        )


def refuse_forward(forward: object, model: str) -> None:
    if forward is not None:
        raise EngineError(f"forward= is for JAX pytrees; {model} has its own. Leave it out.")


def refuse_grads(grads: object, engine: str) -> None:
    if grads is not None:
        raise EngineError(f"{engine} keeps gradients on the model. Call grad_norms(block) alone.")


def refuse_taken(group: object, name: str, model: str) -> None:
    if hasattr(group, name):
        raise EngineError(f'{model} has its own "{name}". Rename that layer.')


def refuse_setting(native: object, name: str) -> None:
    """Raises if an attribute that is about to be set on a built layer is one of its settings.

    A `Module`'s settings are fixed once it is built, since some engines read them only once.
    """
    held = getattr(native, "__dict__", {})
    wiring = held.get("_wiring")
    if wiring is None:
        return
    # The engine's own attributes, such as torch's `training`, may have a setting's name.
    if name not in held and name in getattr(wiring, "settings", ()) and wiring.custom:
        raise setting_refused(wiring.label, name)


def setting_refused(module: str, name: str) -> UnifreezeError:
    return UnifreezeError(
        f'{module} has already been built, or put into another spec, so a new "{name}" would be '
        "ignored. Set it before that, or on a new one. Keep a number that changes during "
        "training in a uf.nn.Weight(shape, array, constant=True), and assign to that."
    )
