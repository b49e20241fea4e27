"""Keeping frozen rows fixed under any Gluon trainer, which knows only whole parameters."""

from collections.abc import Callable
from functools import wraps

from mxnet import gluon

from unifreeze import EngineError
from unifreeze_mxnet._own_loop._optimizer import FollowingTrainer
from unifreeze_mxnet._step._rows import SideTable
from unifreeze_mxnet._step._statistics import split_statistics
from unifreeze_mxnet._view._gradients import FreeRows, free_rows
from unifreeze_mxnet._view._values import is_split


def guard_gluon_trainers() -> None:
    """From now on a trainer puts frozen rows back after its update. Gluon has no hook for that."""
    gluon.Trainer.step = _guarded(gluon.Trainer.step)
    gluon.Trainer.update = _guarded(gluon.Trainer.update)


def _guarded(plain: Callable[..., None]) -> Callable[..., None]:
    @wraps(plain)
    def update(trainer: gluon.Trainer, *args: object, **kwargs: object) -> None:
        for parameter in trainer._params:
            if is_split(parameter):
                raise split_statistics(parameter.name, "this is a loop of your own")
        saved: list[SideTable] = []
        if not isinstance(trainer, FollowingTrainer):  # which updates the free rows alone
            for parameter in trainer._params:
                free = free_rows(parameter)
                if free and parameter.grad_req != "null":
                    _require_local_update(trainer, parameter)
                    saved += _frozen_rows(parameter, free)
        try:
            plain(trainer, *args, **kwargs)
        finally:
            for rows in saved:
                rows.push()

    return update


def _require_local_update(trainer: gluon.Trainer, parameter: gluon.Parameter) -> None:
    if not trainer._kv_initialized:
        trainer._init_kvstore()
    if trainer._update_on_kvstore:
        raise EngineError(
            f'"{parameter.name}" has frozen rows, which an update on the kvstore would move. Make '
            "the trainer with update_on_kvstore=False, or with uf.optim's build(block)."
        )


def _frozen_rows(parameter: gluon.Parameter, free: FreeRows) -> list[SideTable]:
    """Copies a parameter's frozen rows on each device. A zeroed gradient gives them no momentum."""
    rows = sorted(set(range(parameter.shape[free.axis])) - set(free.rows))
    for grad in parameter.list_grad():
        if grad.stype == "default":
            zeros = SideTable(grad, rows, free.axis)
            zeros.table[:] = 0
            zeros.push()
    return [SideTable(array, rows, free.axis) for array in parameter.list_data()]
