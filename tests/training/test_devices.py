"""Where torch's state and copies go on a device other than the CPU, shown on the meta device."""

from types import SimpleNamespace

import numpy as np
import pytest

import unifreeze as uf
from unifreeze import nn

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from unifreeze_torch._step._stepper import seeded  # noqa: E402

X, Y = np.ones((2, 3), "float32"), np.arange(2)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "RMSprop"])
def test_restored_state_lies_where_load_state_dict_puts_it(tmp_path, name):
    made = []

    def make(tensors):
        made.append(getattr(torch.optim, name)(tensors))
        made[-1].step = made[-1].step if tensors[0].is_cpu else lambda: None  # it reads numbers
        return made[-1]

    block = uf.build(nn.Linear(3, 2), engine="torch")
    (first := uf.Trainer(block, optimizer=make)).step(X, Y)
    first.save(tmp_path)
    (trainer := uf.Trainer(block, optimizer=make)).restore(tmp_path)
    for tensor in block.native.parameters():  # `to` would make new ones
        torch.utils.swap_tensors(tensor, moved := torch.nn.Parameter(tensor.to("meta")))
        vars(tensor).update(vars(moved))
    trainer.step(X, Y)
    theirs = getattr(torch.optim, name)(block.native.parameters())
    theirs.load_state_dict(made[0].state_dict())

    def places(optimizer):
        state = optimizer.state_dict()["state"]
        return {(at, n): part.device.type for at in state for n, part in state[at].items()}

    assert places(made[-1]) == places(theirs) and len(set(places(theirs).values())) == 2


def test_any_devices_generator_is_seeded_and_put_back(monkeypatch):
    own = torch.Generator().manual_seed(1)
    module = SimpleNamespace(
        manual_seed=own.manual_seed,
        get_rng_state=lambda device: own.get_state(),
        set_rng_state=lambda state, device: own.set_state(state),
    )
    monkeypatch.setattr(torch, "mps", module)
    with seeded(torch.device("mps"), 7):
        assert own.initial_seed() == 7
    assert own.initial_seed() == 1


def test_rows_train_without_sparse_gradients_where_there_may_be_none():
    model, seen = torch.nn.Embedding(4, 2, device="meta"), []
    model.register_forward_pre_hook(lambda layer, _: seen.append(layer.sparse))
    block = uf.wrap(model).freeze().unfreeze("weight", rows=[1])
    uf.Trainer(block, optimizer=uf.optim.SGD(0.1)).step(Y, Y)
    assert seen == [False]


def test_a_fit_waits_for_the_device_once_in_many_steps(monkeypatch):
    model, steps, reads = torch.nn.Linear(3, 2, device="meta"), [], set()
    model.register_forward_hook(lambda *_: steps.append(None))

    def read(tensor):
        if not tensor.is_meta:  # the self-check, which runs in a process's first fit
            return tensor.item()
        reads.add(len(steps))
        return 1.0

    monkeypatch.setattr(torch.Tensor, "__float__", read)
    uf.Trainer(uf.wrap(model), optimizer=uf.optim.SGD(0.1)).fit([(X, Y)] * 100)
    assert len(steps) == 100 and len(reads) <= 4


def test_a_users_step_copies_a_table_once_and_reads_no_mask():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            moves = "index" in func.__name__ or "clone" in func.__name__
            moved = args[-1] if "index_copy_" in func.__name__ else result
            copied.append(moved.numel() if moves else 0)
            return result

    model, copied = torch.nn.Embedding(1000, 8), []
    uf.wrap(model).freeze().unfreeze("weight", rows=[1])
    optimizer, before = torch.optim.AdamW(model.parameters()), model.weight.detach().clone()
    model(torch.arange(3)).sum().backward()
    address = model.weight.data_ptr()
    with Sizes():
        optimizer.step()
    assert sum(copied) == 8000 + 2 * 8 and model.weight.data_ptr() == address
    assert (model.weight != before).any(1).nonzero().tolist() == [[1]]
