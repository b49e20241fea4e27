"""Optimizers that need more than `step()`, against the loops that their makers describe."""

import copy

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, cast, changed, values, vectors
from support.methods import need_torch
from unifreeze import nn

X, Y = vectors(12)
BATCHES = [(X[at : at + 4], Y[at : at + 4]) for at in (0, 4, 8)]
SPEC = nn.Sequential(a=nn.Linear(5, 4), act=nn.Tanh(), fc=nn.Linear(4, 3))


def on_torch(name):
    torch, free = need_torch(), pytest.importorskip("schedulefree")
    return {
        "adamw": lambda params: free.AdamWScheduleFree(
            params, 0.1, weight_decay=0.1, warmup_steps=2
        ),
        "sgd": lambda params: free.SGDScheduleFree(params, 0.5),
        "closure": lambda params: free.AdamWScheduleFreeClosure(params, 0.1),
        "wrapper": lambda params: free.ScheduleFreeWrapper(torch.optim.SGD(params, 0.5)),
        "lbfgs": lambda params: torch.optim.LBFGS(params, 0.1, max_iter=2),
    }[name]


def torch_epoch(model, optimizers):
    torch = need_torch()
    for optimizer in optimizers:
        getattr(optimizer, "train", list)()
    for x, y in BATCHES:

        def closure(x=x, y=y):
            model.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))
            loss.backward()
            return loss

        optimizers[0].step(closure)
        for optimizer in optimizers[1:]:
            optimizer.step()
    for optimizer in optimizers:
        getattr(optimizer, "eval", list)()
    return {name: value.detach().numpy().copy() for name, value in model.named_parameters()}


@pytest.mark.parametrize("name", ["adamw", "sgd", "closure", "wrapper", "lbfgs"])
def test_on_torch_everything_sees_the_values_of_eval(name, tmp_path):
    make, net = on_torch(name), uf.build(SPEC, engine="torch")
    model = copy.deepcopy(net.native)
    optimizer, seen = make(list(model.parameters())), []
    expected = [torch_epoch(model, [optimizer]) for _ in range(3)]
    scores = iter([1, 0, 2])
    trainer = uf.Trainer(net, optimizer=make, metrics={"score": lambda outputs, y: next(scores)})

    def look(metrics):
        trainer.save(tmp_path)
        seen.append(values(uf.load(tmp_path, engine="torch")))
        plain = uf.Trainer(net).evaluate((X, Y))["loss"]
        assert metrics["val_loss"] == pytest.approx(plain)

    options = {"monitor": "val_score", "mode": "min", "keep_best": True}
    trainer.fit(BATCHES, epochs=3, validation=(X, Y), callbacks=look, **options)
    for got, want in zip([*seen, values(net)], [*expected, expected[1]], strict=True):
        assert_close(got, want, 1e-5)


def test_on_torch_a_value_released_later_has_its_own_count_of_steps():
    make, net = on_torch("adamw"), uf.build(SPEC, engine="torch")
    model = copy.deepcopy(net.native)
    head, body = (make(list(layer.parameters())) for layer in (model.fc, model.a))
    torch_epoch(model, [head])
    trainer = uf.Trainer(net.freeze("a"), optimizer=make)
    trainer.fit(BATCHES)
    net.unfreeze("a")
    for batch in BATCHES:
        trainer.step(*batch)
    assert_close(values(net), torch_epoch(model, [head, body]), 1e-5)


def test_on_torch_the_norms_are_of_the_gradients_that_the_optimizer_was_given():
    optimizers = on_torch("adamw"), None
    trainers = [uf.Trainer(uf.build(SPEC, engine="torch"), optimizer=o) for o in optimizers]
    for trainer in trainers:
        trainer.step(X, Y)
    assert trainers[0].grad_norms() == trainers[1].grad_norms()


def test_lbfgs_restarts_when_the_policy_changes():
    make, net = on_torch("lbfgs"), uf.build(SPEC, engine="torch")
    (trainer := uf.Trainer(net, optimizer=make)).fit(BATCHES)
    model = copy.deepcopy(net.native)
    net.freeze("fc")
    with pytest.warns(UserWarning, match="restarts"):
        trainer.fit(BATCHES)
    assert_close(values(net), torch_epoch(model, [make(list(model.a.parameters()))]), 1e-5)


def test_a_state_that_no_file_can_hold_is_refused_at_the_save(tmp_path):
    class Projecting(need_torch().optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["projector"] = object()

    (trainer := uf.Trainer(uf.build(SPEC, engine="torch"), optimizer=Projecting)).step(X, Y)
    with pytest.raises(uf.EngineError, match="projector"):
        trainer.save(tmp_path)


def on_jax(name):
    optax = pytest.importorskip("optax")
    free = optax.contrib.schedule_free_adamw(0.1, warmup_steps=2, weight_decay=0.1)
    plateau = optax.contrib.reduce_on_plateau(0.5, patience=1)
    return {
        "free": optax.chain(optax.clip_by_global_norm(1.0), free),
        "plateau": optax.chain(optax.sgd(0.5), plateau),
        "polyak": optax.polyak_sgd(5.0),
        "search": optax.chain(optax.sgd(5.0), optax.scale_by_backtracking_linesearch(5)),
    }[name]


def optax_epochs(tx, params, batches):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")

    @jax.jit
    def step(params, state, x, y):
        def loss(p):
            hidden = jax.numpy.tanh(x @ p["a.weight"].T + p["a.bias"])
            logits = hidden @ p["fc.weight"].T + p["fc.bias"]
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        value, grad = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in batches * 2:
        params, state = step(params, state, *batch)
    if isinstance(state[-1], optax.contrib.ScheduleFreeState):
        return optax.contrib.schedule_free_eval_params(state[-1], params)
    return params


@pytest.mark.parametrize("name", ["free", "plateau", "polyak", "search"])
def test_optax_gives_what_its_own_loop_gives(name):
    tx, net = on_jax(name), uf.build(SPEC, engine="jax")
    expected = optax_epochs(tx, values(net), BATCHES)
    uf.Trainer(net, optimizer=tx).fit(BATCHES, epochs=2)
    assert_close(values(net), expected, 2e-5)


def test_optax_gets_the_loss_of_the_joined_batch_also_through_a_resume(tmp_path):
    tx, net = on_jax("polyak"), uf.build(SPEC, engine="jax")
    expected = optax_epochs(tx, values(net), [(X, Y)])
    trainer = uf.Trainer(net, optimizer=tx, accumulate=3)
    for at, batch in enumerate(BATCHES * 2):
        if at == 4:
            trainer.save(tmp_path)
            (trainer := uf.Trainer(net, optimizer=tx, accumulate=3)).restore(tmp_path)
        trainer.step(*batch)
    assert_close(values(net), expected, 2e-5)


def test_what_optax_needs_and_does_not_get_is_named():
    optax, net = pytest.importorskip("optax"), uf.build(SPEC, engine="jax")
    before = values(net)
    needy = optax.GradientTransformationExtraArgs(lambda p: (), lambda *a, curvature, **k: None)
    with pytest.raises(uf.EngineError, match="curvature"):
        uf.Trainer(net, optimizer=needy).step(X, Y)
    with pytest.raises(uf.EngineError, match="line search needs whole batches"):
        uf.Trainer(net, optimizer=on_jax("search"), accumulate=2).fit(BATCHES)
    assert not changed(net, before)


def optimizer_of(engine, name):
    return on_torch(name) if engine == "torch" else on_jax(name)


@pytest.mark.parametrize(
    "engine, name, dtype",
    [
        ("torch", "adamw", "float32"),
        ("torch", "adamw", "bfloat16"),
        ("torch", "wrapper", "float32"),
        ("torch", "lbfgs", "float32"),
        ("jax", "free", "bfloat16"),
    ],
)
def test_frozen_rows_hold_and_a_resume_is_bit_for_bit(engine, name, dtype, tmp_path):
    def start():
        net = cast(uf.build(SPEC, engine=engine), dtype).freeze("a", rows=[1])
        return net, uf.Trainer(net, optimizer=optimizer, cache="off")

    optimizer = optimizer_of(engine, name)
    (whole, first), (net, second) = start(), start()
    before = values(whole)["a.weight"]
    first.fit(BATCHES), first.save(tmp_path), first.fit(BATCHES)
    for _ in range(2):  # the second time, the trainer goes back
        second.restore(tmp_path), second.fit(BATCHES)
        assert not changed(net, values(whole))
    assert (values(net)["a.weight"] != before).any(1).tolist() == [True, False, True, True]


def test_schedule_free_rows_and_16_bits_agree_between_the_engines():
    optax, ends = pytest.importorskip("optax"), []
    for engine, dtype, optimizer in [
        ("jax", "float32", optax.contrib.schedule_free_sgd(0.5)),
        ("torch", "float32", on_torch("sgd")),
        ("torch", "float16", on_torch("sgd")),
    ]:
        net = cast(uf.build(SPEC, engine=engine), dtype).freeze("a", rows=[1])
        uf.Trainer(net, optimizer=optimizer).fit(BATCHES, epochs=2)
        ends.append({path: value.astype(np.float32) for path, value in values(net).items()})
    assert_close(ends[1], ends[0], 1e-5)
    assert_close(ends[2], ends[0], 2e-3)
