"""The cache and the folded prefix change no result, and `plan` says what is on."""

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, conv_spec, images, mlp_spec, values, vectors
from unifreeze import nn

HEAD_ONLY = uf.Policy().freeze().unfreeze("hidden", "fc")


def conv_net(engine, policy=HEAD_ONLY):
    net = uf.build(conv_spec(), engine=engine)
    rng = np.random.default_rng(0)
    for p in net.parameters("*.running_*", uf.role("norm_weight", "norm_bias")):
        p.assign(rng.uniform(0.5, 1.5, p.shape))
    return net.apply_policy(policy)


def trainer_for(net, **options):
    return uf.Trainer(net, optimizer=uf.optim.SGD(0.1, momentum=0.9), **options)


def by_steps(trainer, data, epochs, after_epoch=lambda metrics: None, size=4):
    """What `fit` must equal: plain steps, which always compute from the present values."""
    for epoch in range(1, epochs + 1):
        for at in range(0, len(data[1]), size):
            trainer.step(data[0][at : at + size], data[1][at : at + size])
        after_epoch({"epoch": epoch})


@pytest.mark.parametrize("cache", ["auto", "off"])
def test_fit_gives_the_values_of_plain_steps(uf_engine, cache):
    data, fitted, stepped = images(9), conv_net(uf_engine), conv_net(uf_engine)
    before = values(fitted)
    trainer = trainer_for(fitted, cache=cache)
    trainer.fit(data, epochs=3, batch_size=4, shuffle=False)
    by_steps(trainer_for(stepped), data, 3)
    assert_close(values(fitted), values(stepped), 1e-5)
    assert changed(fitted, before) == {"hidden.weight", "hidden.bias", "fc.weight", "fc.bias"}
    assert ("cached" in trainer.plan) == (cache == "auto")
    assert ("into their convolutions" in trainer.plan) == (uf_engine == "torch")


def test_shuffled_epochs_and_validation_compute_each_example_once(uf_engine):
    cache, options = uf.Cache(), {"epochs": 4, "batch_size": 4, "validation": images(8, seed=1)}
    history = trainer_for(conv_net(uf_engine), cache=cache).fit(images(14), **options)
    assert (cache.hits, cache.misses) == (3 * 22, 22)
    expected = trainer_for(conv_net(uf_engine), cache="off").fit(images(14), **options)
    for got, wanted in zip(history, expected, strict=True):
        assert got == pytest.approx(wanted, abs=1e-5)


def assign_prefix_value(net, x):
    net["stem.conv.weight"].assign(net["stem.conv.weight"].numpy() * 2)


def write_prefix_value_natively(net, x):
    native = net["middle.bn.weight"].native
    if net.engine == "torch":
        native.data *= 3
    elif net.engine == "jax":
        native[...] = native[...] * 3
    else:
        native.data()[:] *= 3


def overwrite_an_example(net, x):
    x[7] = 5


CHANGES = [
    assign_prefix_value,
    write_prefix_value_natively,
    overwrite_an_example,
    lambda net, x: net.unfreeze("middle"),
    lambda net, x: net.freeze("hidden"),
    lambda net, x: net.replace("stem.act", nn.ReLU()),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_callback_may_change_the_prefix_the_policy_or_the_data(uf_engine, change):
    results = []
    for fitting in (True, False):
        net, data = conv_net(uf_engine), images(8)

        def callback(metrics, net=net, data=data):
            if metrics["epoch"] == 1:
                change(net, data[0])

        if fitting:
            trainer_for(net).fit(data, epochs=3, batch_size=4, shuffle=False, callbacks=[callback])
        else:
            by_steps(trainer_for(net), data, 3, callback)
        results.append(values(net))
    assert_close(*results, 1e-5)


def test_a_callback_that_changes_nothing_frozen_keeps_the_cache(uf_engine):
    net, cache = conv_net(uf_engine), uf.Cache()
    callback = lambda metrics: metrics["epoch"] == 2 and net["fc.bias"].assign(np.zeros(3))  # noqa: E731
    trainer_for(net, cache=cache).fit(images(12), epochs=4, batch_size=4, callbacks=[callback])
    assert cache.misses == 12


def test_a_schedule_may_move_the_edge_within_an_epoch(uf_engine):
    stages = {3: uf.Policy().unfreeze("middle"), 5: uf.Policy().freeze("middle")}
    fitted, stepped, data = conv_net(uf_engine), conv_net(uf_engine), images(8)
    schedule = uf.Schedule(stages, unit="step")
    trainer_for(fitted, schedule=schedule).fit(data, epochs=4, batch_size=4, shuffle=False)
    by_steps(trainer_for(stepped, schedule=schedule), data, 4)
    assert_close(values(fitted), values(stepped), 1e-5)


def test_values_and_data_may_change_between_calls(uf_engine):
    results = []
    for train in (
        lambda t, d: t.fit(d, epochs=2, batch_size=4, shuffle=False),
        lambda t, d: by_steps(t, d, 2),
    ):
        net, data = conv_net(uf_engine), images(8)
        trainer = trainer_for(net)
        train(trainer, data)
        write_prefix_value_natively(net, None)
        overwrite_an_example(net, data[0])
        train(trainer, data)
        results.append(values(net))
    assert_close(*results, 1e-5)


def dropout_net(engine, early, late):
    layers = {"a": nn.Linear(5, 8), "early": nn.Dropout(early), "b": nn.Linear(8, 8)}
    layers |= {"c": nn.Linear(8, 8), "late": nn.Dropout(late), "fc": nn.Linear(8, 3)}
    return uf.build(nn.Sequential(**layers), engine=engine).freeze("a", "b")


def fitted_values(net, cache):
    trainer_for(net, cache=cache).fit(vectors(8), epochs=3, batch_size=4)
    return values(net)


def test_auto_keeps_dropout_active_in_the_prefix(uf_engine):
    cached = fitted_values(dropout_net(uf_engine, 0.5, 0), "auto")
    assert_close(cached, fitted_values(dropout_net(uf_engine, 0.5, 0), "off"), 1e-5)
    quiet = fitted_values(dropout_net(uf_engine, 0, 0), "off")
    assert abs(cached["fc.weight"] - quiet["fc.weight"]).max() > 1e-3


def test_inference_switches_dropout_off_in_the_prefix_only(uf_engine):
    quiet = fitted_values(dropout_net(uf_engine, 0, 0), "off")
    assert_close(fitted_values(dropout_net(uf_engine, 0.5, 0), "inference"), quiet, 1e-5)
    late = fitted_values(dropout_net(uf_engine, 0.5, 0.5), "inference")
    assert abs(late["fc.weight"] - quiet["fc.weight"]).max() > 1e-3


def test_statistics_that_move_end_the_prefix(uf_engine):
    policy = HEAD_ONLY.unfreeze("middle.bn.running_mean")
    fitted, stepped, data = conv_net(uf_engine, policy), conv_net(uf_engine, policy), images(8)
    trainer_for(fitted).fit(data, epochs=3, batch_size=4, shuffle=False)
    by_steps(trainer_for(stepped), data, 3)
    assert_close(values(fitted), values(stepped), 1e-5)
    assert fitted["middle.bn.num_batches_tracked"].numpy() == 6


def test_the_edge_may_be_several_tensors(uf_engine):
    spec = nn.Sequential(
        embed=nn.Embedding(9, 4),
        mix=nn.Residual(nn.Sequential(a=nn.Linear(4, 4), b=nn.Linear(4, 4))),
        pool=nn.Pool("mean"),
        fc=nn.Linear(4, 3),
    )
    rng = np.random.default_rng(0)
    x = {"input_ids": rng.integers(0, 9, (8, 5)), "attention_mask": rng.integers(0, 2, (8, 5))}
    results = []
    for cache in ("off", "auto"):
        net = uf.build(spec, engine=uf_engine).freeze("embed", "mix.layer.a")
        trainer = trainer_for(net, cache=cache)
        trainer.fit((x, np.arange(8) % 3), epochs=3, batch_size=4)
        results.append(values(net))
    assert "cached" in trainer.plan
    assert_close(*results, 1e-5)


def test_a_table_whose_rows_train_is_no_part_of_the_prefix(uf_engine):
    spec = nn.Sequential(embed=nn.Embedding(9, 4), pool=nn.Pool("mean"), fc=nn.Linear(4, 3))
    data = np.random.default_rng(0).integers(0, 9, (8, 5)), np.arange(8) % 3
    fitted, stepped = (
        uf.build(spec, engine=uf_engine).freeze("embed").unfreeze("embed", rows=[1, 7])
        for _ in range(2)
    )
    trainer_for(fitted).fit(data, epochs=3, batch_size=4, shuffle=False)
    by_steps(trainer_for(stepped), data, 3)
    assert_close(values(fitted), values(stepped), 1e-6)


def test_the_cache_keeps_to_the_limit_in_the_environment(uf_engine, monkeypatch):
    monkeypatch.setenv("UNIFREEZE_CACHE_MB", "0.0001")
    trainer = trainer_for(uf.build(mlp_spec(), engine=uf_engine).freeze("a"))
    trainer.fit(vectors(8), epochs=3, batch_size=4)
    assert "0 examples hit" in trainer.plan and "UNIFREEZE_CACHE_MB" in trainer.plan


def test_bfloat16_trains_and_keeps_frozen_values_and_stored_types(uf_engine):
    net, exact, data = conv_net(uf_engine), conv_net(uf_engine), images(8)
    before = values(net)
    trainer = trainer_for(net, precision="bfloat16")
    trainer.fit(data, epochs=2, batch_size=4)
    trainer_for(exact).fit(data, epochs=2, batch_size=4)
    assert changed(net, before) == {"hidden.weight", "hidden.bias", "fc.weight", "fc.bias"}
    assert net["fc.weight"].dtype == np.float32
    gap = abs(net["fc.weight"].numpy() - exact["fc.weight"].numpy()).max()
    if uf_engine == "mxnet":
        assert gap == 0
        assert "cannot train in bfloat16" in trainer.plan
    else:
        assert 1e-6 < gap < 2e-2
