"""The three backends pass the suite that any other must."""

from support import vectors
from support.natives import Flavour
from unifreeze.testing import BuildConformance, StepConformance, ViewConformance


class Sample:
    def make_model(self):
        return Flavour(f"{self.engine}-{self.sort}").home.make(self.sort)[0]

    def make_inputs(self):
        return vectors()[0]


class TestTorch(Sample, ViewConformance, BuildConformance, StepConformance):
    engine, sort = "torch", "module"


class TestJax(Sample, ViewConformance, BuildConformance, StepConformance):
    engine, sort = "jax", "nnx"


class TestMxnet(Sample, ViewConformance, BuildConformance, StepConformance):
    engine, sort = "mxnet", "block"


class TestJaxEquinox(Sample, ViewConformance):
    engine, sort = "jax", "equinox"
