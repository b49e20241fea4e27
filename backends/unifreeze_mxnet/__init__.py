"""unifreeze on MXNet, through `grad_req`.

Import this before `mxnet` itself, which does not import unaided beside NumPy 1.26.
"""

from unifreeze_mxnet._importing import import_mxnet as _import_mxnet

_import_mxnet()

from unifreeze_mxnet._backend import MxnetBackend as _MxnetBackend  # noqa: E402

backend = _MxnetBackend()

__all__ = ["backend"]
