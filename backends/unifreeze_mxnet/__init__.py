"""unifreeze on MXNet, through `grad_req`.

Import this before `mxnet` itself, which does not import unaided beside NumPy 1.26.
"""

from unifreeze._pickles import alias_for_pickles as _alias_for_pickles
from unifreeze_mxnet._importing import import_mxnet as _import_mxnet

_import_mxnet()

from unifreeze_mxnet._backend import MxnetBackend as _MxnetBackend  # noqa: E402
from unifreeze_mxnet._own_loop._optimizer import guard_gluon_trainers as _guard_trainers  # noqa: E402

backend = _MxnetBackend()
_guard_trainers()  # on import, which unpickling a model with frozen rows also brings about

# Where release 0.1 had the modules that its pickles name, and where they are now.
_MOVED = {
    "_view": "_view._view",
    "_biases": "_view._biases",
    "_symbols": "_view._symbols",
    "_group": "_build._group",
    "_layers": "_build._layers",
    "_own_loop": "_own_loop._optimizer",
    "_step._own_loop": "_own_loop._optimizer",
}
_alias_for_pickles(__name__, _MOVED)

__all__ = ["backend"]
