"""Importing MXNet 1.9.1, its last release, beside a NumPy that is newer than it."""

import importlib
import platform
import sys
import warnings

import numpy as np


def import_mxnet() -> None:
    """Imports MXNet, or raises an ImportError that says what to do. NumPy is left as it was."""
    if "mxnet" in sys.modules:
        return
    # The import reads np.bool, which NumPy 1.24 removed.
    missing = "bool" not in vars(np)
    if missing:
        vars(np)["bool"] = bool
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it touches other deprecated names as well
            importlib.import_module("mxnet")
    except (ImportError, OSError, AttributeError) as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == "mxnet"]:
            del sys.modules[name]
        raise ImportError(f"{str(error).splitlines()[0]}. {_advice()}") from error
    finally:
        if missing:
            del vars(np)["bool"]


def _advice() -> str:
    if platform.machine() != "x86_64":
        return "MXNet 1.9.1, its last release, runs from pip only on x86-64 Linux and macOS."
    if sys.version_info >= (3, 13):
        return "MXNet needs NumPy 1, which ends at Python 3.12. Use Python 3.11 or 3.12."
    return 'Install unifreeze with its "mxnet" extra, or run: pip install mxnet==1.9.1 "numpy<2"'
