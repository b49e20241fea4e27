"""Other code rebuilds or resets a frozen layer, or sets its flags."""

import copy
import warnings

import numpy as np
import pytest

import unifreeze as uf
from support import changed, values, vectors
from support.natives import PLAIN, on

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402

from support.natives.on_torch import make  # noqa: E402

X, Y = map(torch.tensor, vectors())


def train(model):
    """A loop that never calls the library."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(X), Y).backward()
        optimizer.step()


def tensors(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def frozen_model():
    model = make()[0]
    model(X)  # so that its statistics are no longer those of a fresh norm
    return model, uf.wrap(model, was_loaded=True, new="head")


@pytest.mark.parametrize("copied", [False, True])
def test_sync_batch_norms_stay_pinned(copied):
    model = frozen_model()[0]
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model) if copied else model)
    before = tensors(model.bn)
    train(model)
    torch.testing.assert_close(tensors(model.bn), before, rtol=0, atol=0)
    block = uf.wrap(model)
    assert block["bn"].was_loaded and "loaded" in block["bn.running_mean"].reason
    assert not model.bn.training and block.unfreeze("bn").native.bn.training


def test_update_bn_leaves_frozen_statistics_and_rows_and_renews_the_others():
    model = nn.Sequential(*(nn.BatchNorm1d(5) for _ in range(3)))
    model(X + 1)
    block = uf.wrap(model).freeze("1").freeze("0", rows=[0])
    before = values(block)
    with uf.audit(block):
        torch.optim.swa_utils.update_bn([X], model)
    assert {path[0] for path in changed(block, before)} == {"0", "2"}
    torch.testing.assert_close(model[0].running_var[1:], X.var(0)[1:])
    block.unfreeze().native[1].reset_running_stats()
    assert not model[1].running_mean.any()


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(layer)


def removed(layer):
    parametrize.remove_parametrizations(layer, "weight")


REPARAMETRISATIONS = {
    "prune": (
        lambda layer: prune.l1_unstructured(layer, "weight", 0.2),
        lambda layer: prune.remove(layer, "weight"),
    ),
    "weight_norm": (old_weight_norm, nn.utils.remove_weight_norm),
    "new_weight_norm": (parametrizations.weight_norm, removed),
    "spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "parametrize": (
        lambda x: parametrize.register_parametrization(x, "weight", nn.Tanh()),
        removed,
    ),
}


@pytest.mark.parametrize("name", REPARAMETRISATIONS)
@pytest.mark.parametrize("rows", [None, [1, 4]])
@pytest.mark.parametrize("how", ["own", "trainer"])
def test_a_reparametrised_weight_keeps_its_state(name, rows, how):
    model, block = frozen_model()
    if rows:
        block.unfreeze("layer10.weight", rows=rows)
    state = block["layer10.weight"].trainable_rows, block["layer10.weight"].reason
    for change in REPARAMETRISATIONS[name]:
        change(model.layer10)
        before = {path: tensor.clone() for path, tensor in model.layer10.named_parameters()}
        train(model) if how == "own" else uf.Trainer(block).fit((X, Y), epochs=2)
        for path, tensor in model.layer10.named_parameters():
            moved = (tensor != before[path]).reshape(6, -1).any(1).nonzero().flatten().tolist()
            assert moved == (rows if rows and path != "bias" else []), path
    assert (block["layer10.weight"].trainable_rows, block["layer10.weight"].reason) == state
    assert block["layer10"].was_loaded


@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_a_choice_made_meanwhile_outlives_the_reparametrisation(name):
    (model, block), (add, remove) = frozen_model(), REPARAMETRISATIONS[name]
    add(model.layer10)
    block.unfreeze("layer10", rows=[3])
    remove(model.layer10)
    assert block["layer10.weight"].trainable_rows == [3]


def test_what_a_parametrisation_adds_is_new():
    model, block = frozen_model()
    weight = block["layer1.weight"]
    parametrize.register_parametrization(model.layer1, "weight", nn.Linear(5, 5, bias=False))
    flags = block["layer1.parametrizations.weight"].get_trainable()
    assert flags == {"original": False, "0.weight": True}
    with pytest.raises(uf.SelectionError, match='"weight" has left "layer1"'):
        weight.unfreeze()


def test_a_resized_untied_head_keeps_its_one_trainable_row():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    block = uf.wrap(model, was_loaded=True).unfreeze("lm_head", rows=[30])
    ids = torch.tensor([[1, 30, 34, 30]])
    with uf.audit(block):
        model.resize_token_embeddings(36, mean_resizing=False)
        before, optimizer = values(block), torch.optim.AdamW(model.parameters(), 0.1)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    differs = block["lm_head.weight"].numpy() != before["lm_head.weight"]
    assert np.flatnonzero(differs.any(1)).tolist() == block["lm_head.weight"].trainable_rows == [30]
    assert changed(block, before) == {"lm_head.weight"}


def test_a_parameter_made_from_the_old_rows_stays_frozen_and_a_fresh_one_trains():
    model, block = frozen_model()
    model.layer1.weight = nn.Parameter(torch.cat([model.layer1.weight, torch.ones(1, 5)]))
    model.layer10.weight = nn.Parameter(torch.randn(6, 6))
    assert block["layer1.weight"].frozen and block["layer10.weight"].trainable


def wider_head(flavour, block, copied):
    """Puts a head with a fourth class in the model, as that engine's users would."""
    model, old = block.native, [p.numpy() for p in block.parameters("head")]
    if flavour.engine == "torch":
        new = nn.Linear(6, 4)
    elif flavour.engine == "jax":
        new = flavour.home.nnx.Linear(6, 4, rngs=flavour.home.nnx.Rngs(1))
    else:
        (new := flavour.home.gluon.nn.Dense(4, in_units=6)).initialize()
    for value, array in zip(uf.wrap(copy.deepcopy(new)).parameters(), old, strict=True):
        whole = value.numpy()
        whole[tuple(map(slice, array.shape))] = array
        held = getattr(new, value.path)
        if copied and flavour.engine == "mxnet":
            held.set_data(flavour.home.mx.nd.array(whole))
        elif copied and flavour.engine == "jax":
            held[...] = whole
        elif copied:
            held.data = torch.tensor(whole)
    model.head = new


@on(PLAIN)
@pytest.mark.parametrize("copied", [True, False])
def test_old_rows_in_a_larger_layer_inherit_and_fresh_values_are_new(flavour, copied):
    block = flavour.wrap(was_loaded=True).unfreeze("head", rows=[1], axis="out")
    wider_head(flavour, block, copied)
    before = block.predict(X.numpy())
    uf.Trainer(block).step(*vectors())
    moved = np.flatnonzero((block.predict(X.numpy()) != before).any(0)).tolist()
    assert moved == ([1] if copied else [0, 1, 2, 3]) and block["head"].was_loaded == copied


@on(["jax-nnx", "mxnet-hybrid"])
def test_a_norm_over_the_same_values_stays_pinned(flavour):
    block = flavour.wrap(was_loaded=True, new="head")
    block.parameters(uf.role("statistic"))[0].assign(np.arange(6))
    model, before = block.native, values(block)
    if flavour.engine == "jax":
        new = flavour.home.nnx.BatchNorm(6, rngs=flavour.home.nnx.Rngs(0))
        for name in ("mean", "var", "scale", "bias"):
            setattr(new, name, getattr(model.bn, name))
    else:
        (new := flavour.home.gluon.nn.BatchNorm(in_channels=6)).initialize()
        for name, parameter in model.bn._reg_params.items():
            getattr(new, name).set_data(parameter.data())
    model.bn = new
    flavour.stepper(block, "trainer")(2)
    assert changed(block, before) == flavour.paths(block, "head")


@on(["jax-nnx", "mxnet-block"])
def test_the_audit_judges_a_rebuilt_layer_by_its_path(flavour):
    block = flavour.wrap(was_loaded=True, new="layer1")
    with uf.audit(block, fail_on=()) as report:
        wider_head(flavour, block, copied=True)
        head = block.native.head  # and now a step, with no call of the library in between
        if flavour.engine == "jax":
            head.bias[...] += 1
        else:
            head.bias.data()[:] += 1
    assert report.moved == ["head.bias"]


def test_the_audit_sees_what_is_done_behind_torchs_hooks_but_lets_replace_pass():
    model, block = frozen_model()
    with uf.audit(block, fail_on=()) as report:
        model._modules["layer1"] = nn.Linear(5, 6)
        block.replace("layer10", uf.nn.Linear(6, 6))
        model.bn.running_mean = model.bn.running_var = None
        train(model)
    expected = {"layer1.weight", "layer1.bias", "bn.running_mean", "bn.running_var"}
    assert set(report.moved) == expected


@pytest.mark.parametrize("call", ["set_adapter", "disable_adapter"])
def test_peft_lifting_an_explicit_freeze_is_reported(call):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(make()[0], peft.LoraConfig(target_modules=["layer1", "head"]))
    block = uf.wrap(model).freeze("*.layer1.lora_*")
    paths = [p.path for p in block.parameters("*.layer1.lora_*")]
    with (
        pytest.raises(uf.FreezeViolation, match="released by other code"),
        uf.audit(block, fail_on="overridden") as report,
    ):
        if call == "set_adapter":
            model.set_adapter("default")
        else:
            with model.disable_adapter():
                pass
        with pytest.warns(UserWarning, match=r"lora_A.*so lifted freeze\(") as caught:
            uf.Trainer(block).fit((X, Y), epochs=2)
        block.freeze(paths)
    assert (report.overridden, report.moved, len(caught)) == (paths, [], 1)


@on(["torch-module", "mxnet-hybrid"])
def test_a_flag_overrides_any_freeze_in_an_audit_but_only_an_explicit_one_after_it(flavour):
    block = flavour.wrap(was_loaded=True).freeze("head")
    with uf.audit(block, fail_on=()) as report, pytest.warns(UserWarning, match="head.bias"):
        for value in block.parameters("head.bias", "layer1.bias"):
            value.native.requires_grad, value.native.grad_req = True, "write"
        flavour.stepper(block, "trainer")(1)
    assert sorted(report.overridden) == ["head.bias", "layer1.bias"]
    assert "lifted freeze" in block["head.bias"].reason
    with uf.audit(block.unfreeze("head.bias")):
        flavour.stepper(block, "trainer")(1)  # which no longer warns


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = map(nn.Parameter, torch.randn(5, 6).chunk(2, 1))

    def forward(self, x):
        return x @ self.left + x @ self.right


@pytest.mark.parametrize("how", ["trainer", "built", "fused"])
def test_a_fused_kernel_does_not_write_between_the_columns_of_a_view(how):
    model, plain = Halves(), Halves()
    plain.left, plain.right = (nn.Parameter(p.detach().contiguous()) for p in model.parameters())
    block, ours = uf.wrap(model).freeze("right"), uf.optim.AdamW(0.1)
    optimizers = {plain: torch.optim.AdamW([plain.left], 0.1)}
    if how == "trainer":
        uf.Trainer(block, optimizer=ours).step(X, Y)
    else:
        native = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        optimizers[model] = ours.build(block) if how == "built" else native
    for net, optimizer in optimizers.items():
        nn.functional.cross_entropy(net(X), Y).backward()
        with warnings.catch_warnings(record=True, action="always") as caught:
            optimizer.step()
    assert len(caught) == (how == "fused") and torch.equal(model.right, plain.right)
    torch.testing.assert_close(model.left, plain.left)


def test_a_keras_model_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch"), monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    norm = pytest.importorskip("keras").layers.BatchNormalization()
    for model, name in ((norm, "BatchNormalization"), (nn.Sequential(norm), "0")):
        with pytest.raises(uf.EngineError, match=f'"{name}" is a Keras layer'):
            uf.wrap(model)


@pytest.mark.filterwarnings("ignore:.*(quantiz|quant_min)")
def test_preparing_for_quantisation_keeps_a_pin_and_the_audit_leaves_observers_working():
    tools = torch.ao.quantization
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
    model = tools.fuse_modules_qat(model, [["0", "1"]])
    model.qconfig = tools.get_default_qat_qconfig()
    uf.wrap(model, was_loaded=True)
    prepared = tools.prepare_qat(model)  # a copy, whose layers torch swaps behind its own hooks
    before = tensors(prepared[0].bn)
    assert not prepared.train()[0].bn.training
    with uf.audit(uf.wrap(prepared)):
        prepared.train()(torch.randn(4, 1, 2, 2))
    torch.testing.assert_close(tensors(prepared[0].bn), before, rtol=0, atol=0)
