"""Optimizer groups, clipping, gradient norms and schedules, against plain torch."""

import math

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, mlp_spec, values, vectors
from support.methods import OwnLoop, copy_into, need_torch, stepper, torch_loss, torch_values

both_loops = pytest.mark.parametrize("loop", ["trainer", "own"])


def twins(engine):
    """A built model, and the same in plain torch."""
    layers, block = need_torch().nn, uf.build(mlp_spec(), engine=engine)
    plain = layers.Sequential()
    plain.a, plain.act = layers.Linear(5, 8), layers.Tanh()
    plain.b, plain.fc = layers.Linear(8, 8), layers.Linear(8, 3)
    return block, copy_into(plain, block)


def plain_step(plain, optimizer, clip=None):
    plain.zero_grad()
    torch_loss(plain, *vectors()).backward()
    if clip:
        need_torch().nn.utils.clip_grad_norm_(plain.parameters(), clip)
    optimizer.step()


@both_loops
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {"betas": (0.5, 0.9)}),
        ("AdamW", {"eps": 0.01}),
    ],
)
def test_groups_no_decay_and_lr_scale_match_torchs_param_groups(uf_engine, loop, name, own):
    torch, (block, plain) = need_torch(), twins(uf_engine)
    optimizer = getattr(uf.optim, name)(
        0.02,
        weight_decay=0.1,
        groups={("b", "fc"): {"lr": 0.05, **own}, "fc": {"weight_decay": 0.3}},
        no_decay=uf.role("bias"),
        lr_scale=lambda step: 1 / (1 + step),
    )
    groups = [
        {"params": [plain.a.weight], "weight_decay": 0.1},
        {"params": [plain.a.bias]},
        {"params": [plain.b.weight], "lr": 0.05, "weight_decay": 0.1, **own},
        {"params": [plain.fc.weight], "lr": 0.05, "weight_decay": 0.3, **own},
        {"params": [plain.b.bias, plain.fc.bias], "lr": 0.05, **own},
    ]
    reference = getattr(torch.optim, name)(groups, lr=0.02, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(reference, lambda step: 1 / (1 + step))
    training = stepper(loop, block, optimizer)
    for _ in range(4):
        training.step(*vectors())
        plain_step(plain, reference)
        scheduler.step()
    assert_close(values(block), torch_values(plain), 1e-5)


def test_options_resolve_layer_decay_for_the_trainable_values(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine).freeze("b.bias")
    groups = uf.optim.layer_decay(["a", block["b"], "fc"], lr=0.4, factor=0.5)
    options = uf.optim.AdamW(groups=groups, no_decay="*.bias", lr_scale=0.5).options(block)
    assert {path: (o["lr"], o["weight_decay"]) for path, o in options.items()} == {
        "a.weight": (0.05, 0.01),
        "a.bias": (0.05, 0),
        "b.weight": (0.1, 0.01),
        "fc.weight": (0.2, 0.01),
        "fc.bias": (0.2, 0),
    }


def test_a_mistyped_group_fails_before_any_step(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine)
    with pytest.raises(uf.SelectionError, match="Nearest: fc"):
        uf.Trainer(block, optimizer=uf.optim.SGD(groups={"fcc": {"lr": 1}}))
    with pytest.raises(uf.PolicyError, match="Nearest: weight_decay"):
        uf.optim.SGD(groups={"fc": {"weightdecay": 1}})


def partly_frozen(engine):
    block, plain = twins(engine)
    block.freeze("a.weight").freeze("b.weight", rows=range(5))
    plain.a.weight.requires_grad = False
    plain.b.weight.register_hook(lambda grad: grad * (need_torch().arange(8) >= 5)[:, None])
    return block, plain


def plain_norms(plain, order, prefix="grad"):
    plain.zero_grad()
    torch_loss(plain, *vectors()).backward()
    grads = {n: p.grad.numpy().ravel() for n, p in plain.named_parameters() if p.grad is not None}
    grads["total"] = np.concatenate(list(grads.values()))
    return {f"{prefix}/{n.replace('.', '/')}": np.linalg.norm(g, order) for n, g in grads.items()}


@pytest.mark.parametrize("clip", [0.05, 100.0])
def test_clipping_and_norms_count_trainable_values_and_rows_only(uf_engine, clip):
    block, plain = partly_frozen(uf_engine)
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.5), clip_norm=clip)
    reference = need_torch().optim.SGD(plain.parameters(), lr=0.5)
    for order in (2, 1, math.inf):
        expected = plain_norms(plain, order, "g")
        trainer.step(*vectors())
        plain_step(plain, reference, clip)
        assert trainer.grad_norms(prefix="g", norm_type=order) == pytest.approx(expected, rel=1e-4)
    assert_close(values(block), torch_values(plain), 1e-6)


def test_grad_norms_in_the_users_own_loop(uf_engine):
    block, plain = partly_frozen(uf_engine)
    loop = OwnLoop(block, uf.optim.SGD())
    loop.step(*vectors())
    assert loop.norms == pytest.approx(plain_norms(plain, 2), rel=1e-4)


@both_loops
def test_a_layer_unfrozen_late_steps_like_a_parameter_newly_added_to_adam(uf_engine, loop):
    torch, (block, plain) = need_torch(), twins(uf_engine)
    late = 100 if loop == "trainer" else 10  # the hand-written JAX loop is not compiled
    schedule = uf.Schedule.unfreezing(["a"], start=late, unit="step")
    optimizer = uf.optim.Adam(1e-3)
    if loop == "own":
        training = OwnLoop(block.apply_policy(schedule.at(0)), optimizer)
    else:
        training = uf.Trainer(block, optimizer=optimizer, schedule=schedule)
    reference = torch.optim.Adam([*plain.b.parameters(), *plain.fc.parameters()], lr=1e-3)
    start = block["a.weight"].numpy()
    for step in range(late + 2):
        if loop == "own":
            block.apply_policy(schedule.at(step))
        if step == late:
            assert block["a.weight"].numpy().tobytes() == start.tobytes()
            reference.add_param_group({"params": list(plain.a.parameters())})
        training.step(*vectors())
        plain_step(plain, reference)
        if step == late:  # Adam's first step is the learning rate, whatever the gradient
            np.testing.assert_allclose(abs(block["a.weight"].numpy() - start), 1e-3, rtol=1e-3)
    assert_close(values(block), torch_values(plain), 1e-5)


def layers_that_move(trainer, block):
    before = values(block)
    trainer.fit(vectors(), batch_size=4)
    return {path.split(".")[0] for path in changed(block, before)}


def test_gradual_unfreezing_runs_on_across_fit_calls(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine)
    trainer = uf.Trainer(block, schedule=uf.Schedule.unfreezing(["b", "a"], start=1, every=2))
    moved = [layers_that_move(trainer, block) for _ in range(4)]
    assert moved == [{"fc"}, {"fc", "b"}, {"fc", "b"}, {"fc", "b", "a"}]


def test_a_manual_call_stands_until_a_stage_overrides_it(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine)
    stages = {0: uf.Policy().freeze("a"), 2: uf.Policy().freeze("a", "b")}
    trainer = uf.Trainer(block, schedule=uf.Schedule(stages))
    assert layers_that_move(trainer, block) == {"b", "fc"}
    block.unfreeze("a")
    assert layers_that_move(trainer, block) == {"a", "b", "fc"}
    assert layers_that_move(trainer, block) == {"fc"}


def test_a_mistyped_late_stage_fails_at_once_and_changes_nothing(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine)
    with pytest.raises(uf.SelectionError):
        uf.Trainer(block, schedule=uf.Schedule.unfreezing(["b", "typo"], start=50))
    assert all(block.get_trainable().values())


def test_at_joins_the_stages_in_order():
    schedule = uf.Schedule({3: uf.Policy().unfreeze("a"), 1: uf.Policy().freeze()})
    assert schedule.at(0) == uf.Policy()
    assert schedule.at(2) == uf.Policy().freeze()
    assert schedule.at(3) == uf.Policy().freeze().unfreeze("a")
