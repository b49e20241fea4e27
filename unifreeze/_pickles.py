"""Letting a release's pickles find the classes and functions that have moved since."""

import importlib.util
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType


def alias_for_pickles(package: str, moved: Mapping[str, str], **renamed: str) -> None:
    """Makes each old module of a package answer for its new one, which is imported only then.

    Args:
        package: The package's name.
        moved: The new name of each old module, both without the package.
        renamed: The new name of each class that had another.
    """
    for old, new in moved.items():
        name = f"{package}.{old}"
        if importlib.util.find_spec(name):  # it has become a folder
            alias = importlib.import_module(name)
        else:
            alias = sys.modules[name] = ModuleType(name)
        vars(alias)["__getattr__"] = partial(_find, f"{package}.{new}", renamed)


def _find(module: str, renamed: Mapping[str, str], name: str) -> object:
    if name.startswith("__"):  # which tools ask of every module that is loaded
        raise AttributeError(name)
    found = getattr(importlib.import_module(module), renamed.get(name, name))
    if not callable(found):
        raise AttributeError(name)
    return found
