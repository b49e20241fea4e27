"""`adapters_off` runs the base alone, by every way that a model can be run."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import unifreeze as uf
from support import changed, mlp_spec, pretrained, values, vectors
from support.families import inputs, run, stock
from support.methods import need_mxnet, need_nnx, need_torch
from unifreeze import nn
from unifreeze.recipes import adapters_off, load_adapter, lora, merge

X, Y = vectors()


def tuned(block, targets):
    rng = np.random.default_rng(0)
    for value in lora(block, targets, rank=2).parameters("*lora_?.weight"):
        value.assign(rng.normal(0, 0.3, value.shape))
    return block


def same(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_it_nests_and_ends_after_an_exception(uf_engine, tmp_path):
    block = pretrained(mlp_spec(), uf_engine, tmp_path)
    base, adapted = block.predict(X), tuned(block, ["a", "fc"]).predict(X)
    flags = block.get_trainable()
    with pytest.raises(ZeroDivisionError), adapters_off(block["a"]):
        half = block.predict(X)
        with adapters_off(block):
            np.testing.assert_array_equal(block.predict(X), base)
        np.testing.assert_array_equal(block.predict(X), half)
        raise ZeroDivisionError
    np.testing.assert_array_equal(block.predict(X), adapted)
    assert min(abs(half - other).max() for other in (base, adapted)) > 0.01
    assert block.get_trainable() == flags


@pytest.mark.parametrize("off_first", [False, True])
def test_a_cache_serves_neither_state_with_the_others_results(uf_engine, tmp_path, off_first):
    block = pretrained(mlp_spec(), uf_engine, tmp_path)
    base = uf.Trainer(block).evaluate((X, Y))["loss"]
    tuned(block, ["a", "fc"]).freeze("a")  # so that an adapter lies in the frozen prefix
    twin = copy.deepcopy(block)
    trainer, plain = uf.Trainer(block, cache=uf.Cache()), uf.Trainer(twin, cache="off")
    with uf.fast(block):
        for _ in range(3):
            same(float(trainer.step(X, Y)), float(plain.step(X, Y)))
            for off in (off_first, not off_first):
                if off:
                    with adapters_off(block):
                        same(trainer.evaluate((X, Y))["loss"], base)
                else:
                    same(trainer.evaluate((X, Y))["loss"], plain.evaluate((X, Y))["loss"])


def test_what_would_go_wrong_inside_is_refused(uf_engine, tmp_path):
    block = tuned(pretrained(mlp_spec(), uf_engine, tmp_path), "a")
    (trainer := uf.Trainer(block)).step(X, Y)
    before = values(block)
    calls = [
        lambda: trainer.step(X, Y),
        lambda: trainer.fit((X, Y)),
        lambda: trainer.save(tmp_path / "run"),
        lambda: block.export(tmp_path / "out"),
        lambda: block.save(tmp_path / "out"),
        lambda: pickle.dumps(block.native),
        lambda: copy.deepcopy(block),
        lambda: merge(block),
        lambda: lora(block, "b"),
        lambda: block.replace("a", nn.Linear(5, 8)),
    ]
    with adapters_off(block):
        for call in calls:
            with pytest.raises(uf.PolicyError, match=r"within .*adapters_off"):
                call()
    assert values(block).keys() == before.keys() and not changed(block, before)
    assert not (tmp_path / "out").exists()


class Tied(nn.Module):
    def __init__(self):
        self.mix = nn.Linear(5, 4)

    def forward(self, x):
        return self.mix(x) @ self.mix.weight


def test_a_module_that_reads_a_weight_gets_the_bases_whatever_the_adapter_holds(uf_engine):
    block = uf.build(Tied(), engine=uf_engine)
    base = block.predict(X)
    lora(block, "mix", rank=2)["mix.lora_B.weight"].assign(np.full((4, 2), np.nan))
    with adapters_off(block):
        same(block.predict(X), base)


def test_it_is_refused_where_the_base_itself_trains(tmp_path):
    need_torch()
    spec = nn.Sequential(table=nn.Embedding(7, 5), mix=nn.Linear(5, 5), head=nn.Linear(5, 2))
    block = pretrained(spec, "torch", tmp_path).replace("head", nn.Linear(5, 3))
    with pytest.raises(uf.SelectionError, match="holds no LoRA"), adapters_off(block):
        pass
    block["table.weight"].grow(2)
    ids = np.array([[1, 8]])
    base = block.predict(ids)
    with adapters_off(tuned(block, "mix")):  # the head and the tokens are new
        same(block.predict(ids), base)
    for policy, path in (
        (uf.Policy().unfreeze("table", rows=[6]), "table.weight"),
        (uf.Policy().unfreeze("mix.base_layer.bias"), "mix.base_layer.bias"),
    ):
        refused = pytest.raises(uf.PolicyError, match=f"{path} came with the base")
        with block.temporarily(policy), refused, adapters_off(block):
            pass


@pytest.mark.parametrize("rows", [None, [0]])
def test_it_is_refused_where_the_base_has_trained_and_is_frozen_again(uf_engine, tmp_path, rows):
    block = pretrained(mlp_spec(), uf_engine, tmp_path)
    base = block.predict(X)
    tuned(block, "a").unfreeze("fc").freeze("fc")
    with adapters_off(block):  # it was free, but nothing has changed
        same(block.predict(X), base)
    with block.temporarily(uf.Policy().unfreeze("fc", rows=rows, axis=rows and "out")):
        uf.Trainer(block).step(X, Y)
    with pytest.raises(uf.PolicyError, match=r"fc\.weight.* changed beside"), adapters_off(block):
        pass


def test_what_trained_before_lora_is_the_base(uf_engine, tmp_path):
    block = pretrained(mlp_spec(), uf_engine, tmp_path).unfreeze("fc")
    uf.Trainer(block).step(X, Y)
    base = block.freeze().predict(X)
    with adapters_off(tuned(block, "a")):
        same(block.predict(X), base)


@pytest.mark.filterwarnings("ignore:::peft")
def test_it_gives_what_pefts_disable_adapter_does(tmp_path):
    torch, peft = need_torch(), pytest.importorskip("peft")
    model, x = stock(tmp_path / "base", "llama", "causal"), inputs("llama")
    ours = copy.deepcopy(model)
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    theirs = peft.get_peft_model(model, config).eval()
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    block = load_adapter(uf.wrap(ours, was_loaded=True), tmp_path / "adapter")
    with uf.fast(block) as fast, torch.no_grad():
        for _ in range(3):
            with adapters_off(block), theirs.disable_adapter():
                same(run(ours, x), run(theirs, x))
            np.testing.assert_allclose(run(ours, x), run(theirs, x), atol=1e-4)
    assert "examples hit" in fast.plan
    with adapters_off(block), pytest.raises(uf.PolicyError, match="cannot be saved"):
        ours.save_pretrained(tmp_path / "out")
    with pytest.raises(uf.PolicyError, match="disable_adapter"), adapters_off(uf.wrap(theirs)):
        pass


def test_torchs_attention_and_compiled_code_follow():
    torch = need_torch()
    model = torch.nn.TransformerEncoderLayer(6, 2, 5, dropout=0, batch_first=True)
    x = torch.randn(2, 3, 6)
    base, block = model(x).detach(), tuned(uf.wrap(model), uf.kind("linear"))
    adapted, compiled = model(x).detach(), torch.compile(model, backend="eager", fullgraph=True)
    for _ in range(2):
        same(compiled(x).detach(), adapted)
        with adapters_off(block):
            same(model(x).detach(), base)
            same(compiled(x).detach(), base)


def test_a_checkpointed_segment_is_not_computed_again_without_its_adapters():
    torch = need_torch()
    block = tuned(uf.wrap(torch.nn.Sequential(torch.nn.Linear(5, 2))), "0")
    x = torch.tensor(X, requires_grad=True)
    loss = torch.utils.checkpoint.checkpoint(block.native, x, use_reentrant=True).sum()
    with adapters_off(block), pytest.raises(uf.PolicyError, match="checkpointed segment"):
        loss.backward()


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_segment_that_ran_without_its_adapters_is_computed_again_without_them(reentrant, fast):
    torch = need_torch()
    model = torch.nn.Sequential(torch.nn.Linear(5, 2), torch.nn.Tanh())
    block = tuned(uf.wrap(model), "0")

    def gradients(call):
        model.zero_grad()
        x = torch.tensor(X, requires_grad=True)
        policy = call(x)
        with adapters_off(block):
            reference = call(x)
        (policy - reference).square().sum().backward()
        return x.grad, block["0.lora_A.weight"].native.grad

    segment = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=reentrant)
    expected, adapted = gradients(model), block.predict(X)
    with uf.fast(block) if fast else nullcontext():
        torch.testing.assert_close(gradients(segment), expected)
    same(block.predict(X), adapted)


def test_a_hybridized_gluon_model_follows():
    mx = need_mxnet()
    model, x = mx.gluon.nn.HybridSequential(), mx.nd.array(X)
    model.add(mx.gluon.nn.Dense(4, activation="tanh"), mx.gluon.nn.Dense(2))
    model.initialize(mx.init.Xavier())
    model.hybridize(static_alloc=True)
    base = model(x).asnumpy()
    block = tuned(uf.wrap(model), "0")
    with mx.autograd.record():  # as in DPO, between the policy's forward and backward passes
        adapted = model(x)
    with adapters_off(block):
        same(model(x).asnumpy(), base)
    adapted.backward()
    assert block["0.lora_A.weight"].native.grad().norm() > 0
    same(model(x).asnumpy(), adapted.asnumpy())


def test_jax_an_equinox_model_follows_under_jit():
    need_nnx()
    equinox, jax = pytest.importorskip("equinox"), pytest.importorskip("jax")
    block = uf.wrap(equinox.nn.MLP(5, 2, 4, 1, key=jax.random.key(0)))
    base, adapted = block.predict(X), tuned(block, uf.kind("linear")).predict(X)
    call, tree = equinox.filter_jit(lambda model: jax.vmap(model)(X)), block.native
    same(call(tree), adapted)
    with adapters_off(block):
        same(block.predict(X), base)
        same(call(block.native), base)
    same(block.set_native(tree).predict(X), adapted)


def test_jax_a_jitted_nnx_step_may_hold_the_with():
    nnx = need_nnx()
    block = uf.wrap(nnx.Sequential(nnx.Linear(5, 2, rngs=nnx.Rngs(0))))
    base, adapted = block.predict(X), tuned(block, "layers.0").predict(X)

    @nnx.jit
    def both(model):
        with adapters_off(uf.wrap(model)):
            reference = model(X)
        return reference, model(X)

    same(both(block.native), (base, adapted))


@pytest.mark.parametrize("transform", ["jit", "grad"])
def test_jax_a_block_from_outside_a_transformation_is_refused(transform):
    nnx = need_nnx()
    block = tuned(uf.wrap(nnx.Sequential(nnx.Linear(5, 2, rngs=nnx.Rngs(0)))), "layers.0")
    adapted = block.predict(X)

    def loss(model):
        with adapters_off(block):
            return model(X).sum()

    with pytest.raises(uf.PolicyError, match=r"adapters_off\(uf.wrap\(model\)\)"):
        getattr(nnx, transform)(loss)(block.native)
    same(block.predict(X), adapted)
