"""What release 0.2 pickled opens whole, whichever private modules have moved since."""

import pickle
import shutil
from importlib import import_module

import numpy as np
import pytest

import forked
import unifreeze as uf
from support import assert_close, changed, mlp_spec, own_optimizers, values, vectors
from support.files import FIXTURES, some_engine
from unifreeze.testing._fixtures import need_engine

PICKLES = FIXTURES / "pickles-v2"
# "narrow" was loaded in 16 bits, and "half" was cast to them by its engine.
SORTS = ["built", "loaded", "lora", "module", "wrapped", "half"]
MODELS = [f"{sort}-{engine}" for sort in SORTS for engine in ("torch", "jax", "mxnet")]
MODELS += ["narrow-torch", "narrow-jax", "linen-jax", "equinox-jax"]
# Each family has classes of its own, which are the same on every engine. "loaded" is a Llama.
MODELS += ["bert-torch", "gpt2-torch", "vit-torch", "resnet-torch"]


def opened(name):
    folder = PICKLES
    if name.endswith("-jax") and hasattr(pytest.importorskip("flax.nnx").Variable, "get_raw_value"):
        folder /= "flax-0.12.8"  # which cannot open the variables that Flax 0.12.0 pickled
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.fixture(params=MODELS)
def name(request):
    need_engine(request.param.partition("-")[2], request.config)
    return request.param


def test_a_model_opens_with_its_values_state_and_outputs(name):
    saved = opened(name)
    block = saved["block"]
    assert values(block).keys() == saved["values"].keys()
    assert not changed(block, saved["values"])
    assert block.get_trainable() == saved["flags"]
    assert [p.reason for p in block.parameters()] == saved["reasons"]
    assert [p.path for p in block.parameters() if p.was_loaded] == saved["loaded"]
    assert saved["parameter"].path == block.parameters()[0].path
    output = block.predict(saved["x"]).astype("float32")
    tolerance = 2**-7 if name.startswith("half") else 1e-5  # one step of bfloat16 near 1
    np.testing.assert_allclose(output, saved["output"].astype("float32"), atol=tolerance)
    assert pickle.loads(pickle.dumps(block)).get_trainable() == saved["flags"]


def test_a_model_goes_on_training_and_stays_frozen(name):
    saved = opened(name)
    block, before = saved["block"], saved["values"]
    trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(0.01, weight_decay=0.1))
    trainer.fit((saved["x"], saved["y"]), epochs=2)
    assert changed(block, before) == set(before) - set(saved["frozen"])
    for path, flag in saved["flags"].items():
        if isinstance(flag, bool):
            continue
        free = flag if isinstance(flag, dict) else {"rows": flag, "axis": 0}
        moved = np.nonzero(block[path].numpy() != before[path])[free["axis"]]
        assert sorted(set(moved)) == free["rows"]


@pytest.mark.parametrize("sort", ["built", "loaded", "lora"])
def test_a_model_still_saves_with_its_layers(sort, uf_engine, tmp_path):
    saved = opened(f"{sort}-{uf_engine}")
    saved["block"].save(tmp_path / "model.safetensors")
    again = uf.load(tmp_path / "model.safetensors", engine=uf_engine, trainable="saved")
    assert again.get_trainable() == saved["flags"]
    np.testing.assert_allclose(again.predict(saved["x"]), saved["output"], atol=1e-5)


OWN_LOOP = """
import pickle, sys, torch
model = pickle.load(open(sys.argv[1], "rb"))["block"].native.train()
before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
model(torch.arange(8)).square().sum().backward()
optimizer.step()
print(*(name for name, now in model.state_dict().items() if not now.equal(before[name])))
print((model[1].weight != before["1.weight"]).any(1).nonzero().flatten().tolist())
"""


@pytest.mark.parametrize("folder", ["pickles-v1", "pickles-v2"])
def test_a_torch_model_stays_frozen_in_a_process_that_never_imported_unifreeze(folder, tmp_path):
    pytest.importorskip("torch")
    file = PICKLES.with_name(folder) / "wrapped-torch.pickle"
    output = forked.output_of(OWN_LOOP, file, folder=tmp_path)
    assert output.splitlines() == ["1.weight 3.weight 3.bias", "[1, 2]"]


quietly = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::transformers", "ignore:::torch"
)


@quietly
@pytest.mark.parametrize("host", ["lightning", "transformers"])
def test_a_callback_runs_its_schedule_as_plain_torch_does(host, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip(host)
    from support import hosts

    saved = opened(f"callback-{host}")
    model, callback = saved["block"].native, saved["callback"]
    getattr(hosts, host)(tmp_path, model, callback)
    torch.testing.assert_close(model.state_dict(), hosts.by_hand(), atol=2e-5, rtol=0)
    assert callback.report.moved == []
    assert "frozen prefix" in callback.plan


@quietly
def test_a_callback_that_has_run_keeps_its_report_and_repeats_no_stage(tmp_path):
    pytest.importorskip("transformers")
    from support import hosts

    saved = opened("used-callback-transformers")
    block, callback = saved["block"], saved["callback"]
    assert callback.report.moved == []
    before = values(block)
    hosts.transformers(tmp_path, block.native, callback)
    assert changed(block, before) == {"lower.weight", "lower.bias", "head.weight", "head.bias"}


@quietly
@pytest.mark.parametrize("host, steps_left", [("lightning", 8), ("transformers", 9)])
def test_a_run_under_a_callback_resumes_and_ends_as_plain_torch_does(host, steps_left, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip(host)
    from support import hosts

    model, steps = hosts.Net(), []
    model.register_forward_pre_hook(lambda *_: steps.append(1))
    block = uf.wrap(model, was_loaded=True, new="head")
    callback = import_module(f"unifreeze_torch.{host}").FreezeCallback(block, hosts.schedule())
    folder = shutil.copytree(FIXTURES / "callback-runs-v1", tmp_path / "run")
    getattr(hosts, host)(folder, model, callback, resume=True)
    assert len(steps) == steps_left
    torch.testing.assert_close(model.state_dict(), hosts.by_hand(), atol=2e-5, rtol=0)


def test_an_optimizer_of_ones_own_loop_goes_on_from_its_state(uf_engine):
    def trained(steps, saved=None):
        block, _ = own_optimizers.LOOPS[uf_engine](steps, saved)
        return {path: array.astype("float32") for path, array in values(block).items()}

    saved = pickle.loads((PICKLES / f"optimizer-state-{uf_engine}.pickle").read_bytes())
    assert_close(trained(2, saved), trained(4), 1e-6)


def test_a_policy_opens():
    expected = uf.Policy().freeze().unfreeze(uf.last_blocks(1) | uf.kind("norm"))
    expected = expected.unfreeze("a", rows=[1, 2], axis="out")
    assert opened("policy") == expected.freeze(uf.through("a") & uf.role("bias"))


def test_a_schedule_an_optimizer_and_a_cache_train_as_new_ones_do():
    def trained(schedule, optimizer, cache):
        net = uf.build(mlp_spec(), engine=some_engine())
        trainer = uf.Trainer(net, optimizer=optimizer, schedule=schedule, cache=cache)
        trainer.fit(vectors(), epochs=5)
        return values(net)

    schedule = uf.Schedule.unfreezing(["fc", "b"], start=1, every=2, unit="step")
    expected = trained(schedule, uf.optim.SGD(0.5, momentum=0.5), "off")
    np.testing.assert_equal(trained(*map(opened, ["schedule", "optimizer", "cache"])), expected)


def test_a_cache_keeps_its_limit():
    cache = opened("cache")
    net = uf.build(mlp_spec(), engine=some_engine()).freeze("a", "b")
    uf.Trainer(net, cache=cache).fit(vectors(100), epochs=2, batch_size=4)
    assert cache.hits > 0
    assert cache.nbytes <= 2000
