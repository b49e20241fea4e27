"""`wrap`, `freeze` and `summary` do work in proportion to the tensors, and move no data."""

import ctypes
import gc
import sys

import pytest

import unifreeze as uf
from support.many_tensors import MODELS
from unifreeze.backend import Value


@pytest.fixture(params=MODELS)
def make(request):
    engine, make = MODELS[request.param]
    pytest.importorskip(f"unifreeze_{engine}", exc_type=ImportError)
    return make


def stages(model, was_loaded=True):
    """Runs one stage each time it is advanced."""
    block = uf.wrap(model, was_loaded=was_loaded)
    yield "wrap"
    block.unfreeze().freeze("*.bias")
    yield "freeze"
    summary = block.summary()
    assert str(summary) and summary._repr_html_() and summary.to_dict()["frozen"]
    yield "summary"


def calls_by_stage(model):
    counts, calls = {}, 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    earlier = sys.getprofile()
    sys.setprofile(count)
    try:
        for name in stages(model):
            counts[name], calls = calls, 0
    finally:
        sys.setprofile(earlier)
    return counts


def test_ten_times_the_tensors_take_ten_times_the_calls(make):
    list(stages(make(10)))  # imports and caches
    small, large = calls_by_stage(make(100)), calls_by_stage(make(1000))
    for name in small:
        assert 5 * small[name] < large[name] < 10.5 * small[name], name


def subclasses(cls):
    return [cls, *(below for child in cls.__subclasses__() for below in subclasses(child))]


def mxnet_address(array):
    from mxnet.base import _LIB, check_call

    address = ctypes.c_void_p()
    array.wait_to_read()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value


def addresses(model):
    """Where the data of each tensor lies."""
    if hasattr(model, "collect_params"):
        return [mxnet_address(value.data()) for value in model.collect_params().values()]
    if hasattr(model, "state_dict"):
        return [tensor.data_ptr() for tensor in model.parameters()]
    import jax

    return [array.unsafe_buffer_pointer() for array in jax.tree.leaves(model)]


def test_no_value_is_read_or_copied(make, monkeypatch):
    model = make(20)
    before = addresses(model)
    uf.wrap(model, was_loaded=True)  # the one call that reads, for the digests that deltas need
    for cls in subclasses(Value):
        for name in {"read", "write"} & vars(cls).keys():
            monkeypatch.setattr(cls, name, lambda *_: pytest.fail("It touched the data."))
    list(stages(model, was_loaded=False))
    assert addresses(uf.wrap(model).freeze().native) == before
    assert len(before) == 20


@pytest.mark.parametrize("running", [True, False])
def test_the_cycle_collector_is_left_as_it_was(make, running):
    model = make(4)
    (gc.enable if running else gc.disable)()
    try:
        list(stages(model))
        with pytest.raises(uf.UnifreezeError):
            uf.wrap(model).summary(depth=-1)
        assert gc.isenabled() == running
    finally:
        gc.enable()
