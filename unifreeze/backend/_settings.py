"""A `Module`'s settings are fixed once it is built, since some engines read them only once."""

from unifreeze._errors import UnifreezeError


def refuse_setting(native: object, name: str) -> None:
    """Raises if an attribute that is about to be set on a built layer is one of its settings."""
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
