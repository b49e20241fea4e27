"""Every engine trains like plain torch code, which shares only the initial values with it."""

from collections import OrderedDict

import pytest

import unifreeze as uf
from support import assert_close, changed, conv_spec, images, values

torch = pytest.importorskip("torch")

# Each policy, and which of the plain model's values and statistics it leaves free.
POLICIES = {
    "all": (uf.Policy(), lambda path: True),
    "head": (uf.Policy().freeze().unfreeze("fc"), lambda path: path.startswith("fc.")),
    "biases": (uf.Policy().freeze().unfreeze("*.bias"), lambda path: path.endswith(".bias")),
    "middle": (uf.Policy().freeze("middle"), lambda path: not path.startswith("middle.")),
}
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 0.01, "weight_decay": 0.01},
    "AdamW": {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-4},
}


def plain_model(start):
    nn = torch.nn

    def block(channels, out):
        conv = nn.Conv2d(channels, out, 3, padding=1, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(out), act=nn.Tanh()))

    body = {"stem": block(3, 4), "middle": block(4, 6), "pool": nn.AdaptiveAvgPool2d(2)}
    head = {
        "flat": nn.Flatten(),
        "hidden": nn.Linear(24, 8),
        "act": nn.Tanh(),
        "fc": nn.Linear(8, 3),
    }
    model = nn.Sequential(OrderedDict(body | head))
    model.load_state_dict({path: torch.tensor(array) for path, array in start.items()})
    return model


def plain_step(model, optimizer, free, seed):
    for path, parameter in model.named_parameters():
        parameter.requires_grad = free(path)
    for name in ("stem", "middle"):
        getattr(model, name).bn.train(free(f"{name}.bn.running_mean"))
    x, y = images(seed=seed)
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_values(net, model):
    assert_close(values(net), {k: v.numpy() for k, v in model.state_dict().items()}, 1e-4)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_ten_steps_agree_with_plain_torch(uf_engine, optimizer, policy):
    rules, free = POLICIES[policy]
    net = uf.build(conv_spec(), engine=uf_engine, seed=3).apply_policy(rules)
    start = values(uf.build(conv_spec(), engine="torch", seed=3))
    assert not changed(net, start)
    model = plain_model(start)
    plain = getattr(torch.optim, optimizer)(model.parameters(), **OPTIMIZERS[optimizer])
    trainer = uf.Trainer(net, optimizer=getattr(uf.optim, optimizer)(**OPTIMIZERS[optimizer]))
    for step in range(10):
        loss = float(trainer.step(*images(seed=step)))
        assert loss == pytest.approx(plain_step(model, plain, free, step), abs=1e-4)
    assert_same_values(net, model)
    assert changed(net, start) == set(filter(free, start))


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_follows_a_rate_that_changes_and_is_zero_at_times(uf_engine, nesterov):
    rates = [0.0, 0.1, 0.02, 0.0, 0.05, 0.05]
    net = uf.build(conv_spec(), engine=uf_engine)
    model = plain_model(values(net))
    options = {"momentum": 0.9, "nesterov": nesterov, "weight_decay": 0.1}
    plain = torch.optim.SGD(model.parameters(), **options)
    trainer = uf.Trainer(net, optimizer=uf.optim.SGD(rates.__getitem__, **options))
    for step, rate in enumerate(rates):
        plain.param_groups[0]["lr"] = rate
        plain_step(model, plain, lambda path: True, step)
        trainer.step(*images(seed=step))
    assert_same_values(net, model)


def test_state_stays_with_what_trains_and_is_given_up_with_a_freeze(uf_engine):
    net = uf.build(conv_spec(), engine=uf_engine)
    model = plain_model(values(net))
    plain = torch.optim.AdamW(model.parameters(), lr=0.01)
    trainer = uf.Trainer(net, optimizer=uf.optim.AdamW(0.01))
    for step, name in enumerate(["all"] * 2 + ["head"] * 2 + ["all"] * 2):
        rules, free = POLICIES[name]
        net.unfreeze().apply_policy(rules)
        for path, parameter in model.named_parameters():
            if not free(path):
                plain.state.pop(parameter, None)
        plain_step(model, plain, free, step)
        trainer.step(*images(seed=step))
    assert_same_values(net, model)
