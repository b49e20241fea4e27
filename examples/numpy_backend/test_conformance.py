"""Install this package beside unifreeze, then run pytest here."""

import numpy as np
from unifreeze_numpy import Module

from unifreeze.testing import ViewConformance


class TestNumpy(ViewConformance):
    engine = "numpy"

    def make_model(self):
        table = np.arange(8.0).reshape(4, 2)
        return Module(
            embed=Module("embedding", weight=table),
            norm=Module("norm", weight=np.ones(2), running_mean=np.zeros(2)),
            head=Module("linear", weight=table, bias=np.zeros(4)),
        )
