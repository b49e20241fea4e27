"""Wrapped torch modules stay ordinary modules, and torch's own traps do not undo a freeze."""

import copy
import io
import pickle

import pytest

import forked
import unifreeze as uf
from support import changed, values, vectors

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from support.natives.on_torch import Net, loop  # noqa: E402

X, Y = map(torch.tensor, vectors())


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_wrapping_adopts_the_flags_and_changes_nothing():
    model = Net()
    model.layer1.weight.requires_grad = False
    model.bn.eval()
    block = uf.wrap(model)
    assert block.get_trainable() == {n: p.requires_grad for n, p in model.named_parameters()}
    assert not block["layer1.weight"].trainable and not model.bn.training and model.training
    model.head.bias.requires_grad = False
    block.freeze("layer10")
    assert block["head.bias"].frozen and "other code" in block["head.bias"].reason


def test_wrappers_stay_the_users_own_and_out_of_the_paths():
    model = nn.DataParallel(torch.compile(Net(), backend="eager"))
    block = uf.wrap(model)
    assert block.native is model
    assert [p.path for p in block.parameters()] == list(Net().state_dict())


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved_and_loaded, torch.fx.symbolic_trace],
    ids=["deepcopy", "save", "fx"],
)
def test_a_native_copy_holds_its_pins_and_rows_without_being_wrapped(duplicate):
    model = Net()
    uf.wrap(model).freeze("bn").freeze("head", rows=[0])
    twin = duplicate(model).train()
    before = copy.deepcopy(twin.state_dict())
    assert list(before) == list(Net().state_dict())
    optimizer = torch.optim.AdamW(twin.parameters(), weight_decay=0.1)
    nn.functional.cross_entropy(twin(X), Y).backward()
    optimizer.step()
    moved = {name for name, now in twin.state_dict().items() if not now.equal(before[name])}
    assert {name.split(".")[0] for name in moved} == {"layer1", "layer10", "head"}
    assert (twin.head.weight != before["head.weight"]).any(1).tolist() == [False, True, True]


def test_a_frozen_model_scripts_exports_and_compiles_whole():
    model = nn.Sequential(nn.Embedding(5, 5, max_norm=100.0), Net())
    uf.wrap(model).freeze("0", "1.bn").freeze("1.head", rows=[0])
    ids = torch.arange(5)
    expected = model.train()(ids)
    assert torch.jit.script(model)(ids).equal(expected)
    net, x = model[1], model[0](ids)
    assert torch.export.export(net, (x,)).module()(x).allclose(expected)
    assert torch.compile(net, backend="aot_eager", fullgraph=True)(x).allclose(expected)
    assert not net.bn.running_mean.any()


def test_a_scripted_model_can_be_frozen():
    block = uf.wrap(torch.jit.script(Net())).freeze("layer1", "bn")
    assert block["bn.running_mean"].role == "statistic"
    before = values(block)
    loop("module", block, None)(*vectors())
    assert {path.split(".")[0] for path in changed(block, before)} == {"layer10", "head"}


def test_a_pin_holds_when_other_code_sets_the_mode_directly():
    model = Net()
    uf.wrap(model).freeze("bn")
    for module in model.modules():
        module.training = True
    model(X)
    assert not model.bn.running_mean.any()


def test_a_pinned_norm_reports_its_mode_and_returns_to_the_models():
    model = Net().eval()
    block = uf.wrap(model).freeze("bn")
    assert not model.train().bn.training
    block.predict(X)
    block.unfreeze("bn")
    assert model.bn.training and not model.bn._forward_pre_hooks


def test_state_survives_assigning_a_state_dict():
    model = Net()
    uf.wrap(model, was_loaded=True).unfreeze("head").freeze("head.weight", rows=[0])
    model.load_state_dict(Net().state_dict(), assign=True)
    block = uf.wrap(model)
    assert block.was_loaded and block["head.weight"].trainable_rows == [1, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.LBFGS(params, max_iter=3),
        lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1),
        lambda params: torch.optim.AdamW(params, 0.1, fused=True),
    ],
    ids=["LBFGS", "SGD", "fused"],
)
def test_values_and_rows_hold_under_an_optimizer_with_a_history(make):
    model = Net()
    block, optimizer = uf.wrap(model), make(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(X), Y)).backward()
        return loss

    optimizer.step(closure)
    block.freeze("layer1", "bn").freeze("head.weight", rows=[0, 2])
    before = values(block)
    optimizer.step(closure)
    assert {path.split(".")[0] for path in changed(block, before)} == {"layer10", "head"}
    moved = (block["head.weight"].numpy() != before["head.weight"]).any(1)
    assert moved.tolist() == [False, True, False]


@pytest.mark.parametrize("sparse", [False, True])
def test_frozen_rows_have_no_share_in_gradient_norms(sparse):
    table = nn.Embedding(4, 9, sparse=sparse)
    block = uf.wrap(table).freeze(rows=[0, 1, 2])
    table(torch.arange(4)).sum().backward()
    assert table.weight.grad.to_dense().sum(1).tolist() == [0, 0, 0, 9]
    assert uf.grad_norms(block) == pytest.approx({"grad/weight": 3, "grad/total": 3})


@pytest.mark.parametrize("cls", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_rewrites_trainable_rows_only(cls):
    table, ids = cls(3, 4, max_norm=1.0, _weight=torch.full((3, 4), 2.0)), torch.arange(3)[:, None]
    block = uf.wrap(table).freeze()
    assert table(ids).flatten().tolist() == pytest.approx([0.5] * 12)
    assert table.weight[:, 0].tolist() == [2, 2, 2]
    block.unfreeze(rows=[1])
    table(ids)
    assert table.weight[:, 0].tolist() == pytest.approx([2, 0.5, 2])


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_keeps_its_vectors(norm):
    torch.manual_seed(0)
    block = uf.wrap(norm(nn.Linear(5, 30)))
    block.parameters(lambda p: p.shape == (30, 5))[0].assign(torch.randn(30, 5))
    before = values(block.freeze())
    block.native.train()(X)
    assert not changed(block, before)
    block.unfreeze().native(X)
    assert len(changed(block, before)) == 2


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_layers_after_a_frozen_embedding_train_under_reentrant_checkpointing():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    ids = torch.arange(3)
    (expected,) = torch.autograd.grad(model(ids).sum(), model[1].weight)
    uf.wrap(model).freeze("0")
    model[2](checkpoint(model[1], model[0](ids), use_reentrant=True)).sum().backward()
    assert model[1].weight.grad.allclose(expected)


def test_an_unpickled_model_brings_its_guards_to_a_new_process(tmp_path):
    model = nn.Linear(2, 2)
    uf.wrap(model).freeze(rows=[0])
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    script = """
import pickle, sys, torch
model = pickle.load(open(sys.argv[1], "rb"))
old = model.weight.clone()
model(torch.ones(2)).sum().backward()
torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5).step()
print((model.weight != old).any(1).tolist())
"""
    output = forked.output_of(script, tmp_path / "model", folder=tmp_path)
    assert output.strip() == "[False, True]"


def test_a_table_grows_while_a_graph_holds_it():
    table = nn.Embedding(3, 2)
    block, held = uf.wrap(table), table(torch.arange(3)).sum()
    block["weight"].grow(2)
    table(torch.arange(5)).sum().backward()
    assert held.grad_fn and table.weight.grad.shape == (5, 2) and table.num_embeddings == 5


def test_a_built_optimizer_follows_a_scheduler_a_release_and_a_new_layer():
    model = Net()
    block = uf.wrap(model).freeze("layer1")
    ours = uf.optim.SGD(lr=0.1, momentum=0.9, groups={"head": {"lr": 1.0}})
    optimizer = ours.build(block)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for change in (lambda: None, lambda: block.unfreeze().replace("head", nn.Linear(6, 3))):
        change()
        optimizer.zero_grad()
        model.zero_grad()
        nn.functional.cross_entropy(model(X), Y).backward()
        before = copy.deepcopy(model)
        optimizer.step()
        scheduler.step()
    for name, rate in (("layer1", 0.05), ("head", 0.5)):
        new, old = getattr(model, name).weight, getattr(before, name).weight
        assert (old - new).allclose(rate * new.grad, atol=1e-6)
    assert len(optimizer.state) == 8
    block.freeze("layer1")
    optimizer.step()
    assert len(optimizer.state) == 6


@pytest.mark.parametrize("family", ["Bert", "GPT2", "Llama", "ViT", "T5"])
def test_stock_transformers_have_roles_and_train_their_norms_alone(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
    ids = torch.tensor([[1, 2, 3], [4, 5, 6]])
    batch, task = {"input_ids": ids, "labels": ids}, "AutoModelForCausalLM"
    if family == "ViT":
        batch = {"pixel_values": torch.randn(2, 3, 4, 4), "labels": torch.tensor([0, 1])}
        task, text = "AutoModelForImageClassification", {"image_size": 4, "patch_size": 2}
    task = {"Bert": "AutoModelForMaskedLM", "T5": "AutoModelForSeq2SeqLM"}.get(family, task)
    config = getattr(transformers, f"{family}Config")(**sizes, **text, intermediate_size=8)
    model = getattr(transformers, task).from_config(config)
    keys, block = list(model.state_dict()), uf.wrap(model, was_loaded=True)

    marks = ("norm", ".ln_")
    norms = {n for n, _ in model.named_parameters() if any(mark in n.lower() for mark in marks)}
    assert {p.path for p in block.parameters(uf.role("norm_weight", "norm_bias"))} == norms
    assert block.parameters(uf.kind("attention") & uf.role("weight"))
    before = values(block.unfreeze(uf.kind("norm")))
    uf.Trainer(block, loss="model").step(batch)
    assert changed(block, before) == norms
    assert list(model.state_dict()) == keys
    assert block.predict(**batch).logits.shape[0] == 2


def test_kinds_teaches_a_norm_of_ones_own():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(5))
            self.register_buffer("centre", torch.zeros(5))

        def forward(self, x):
            if self.training:
                self.centre += x.mean(0)
            return (x - self.centre) * self.gain

    block = uf.wrap(nn.Sequential(Centre()), kinds={Centre: "norm"}).freeze()
    assert [p.role for p in block.parameters()] == ["norm_weight", "statistic"]
    block.native.train()(X)
    assert not block["0.centre"].numpy().any()


def test_a_built_model_runs_as_its_layers_do_and_calls_every_hook():
    layers = uf.nn.Conv2d(3, 16, 1), uf.nn.BatchNorm2d(16), uf.nn.MaxPool2d(3, 2, 1)
    spec = uf.nn.Sequential(*layers, uf.nn.Residual(uf.nn.Dropout(0.0)))
    model, x = uf.build(spec, engine="torch").freeze().native, torch.randn(2, 3, 7, 7)
    expected = 2 * model[2](model[1](model[0](x)))
    model[1].training = True  # as Lightning does
    assert torch.equal(model(x), expected) and model(x).is_contiguous()
    torch.testing.assert_close(torch.vmap(model)(x[:, None])[:, 0], expected)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    called, inner = [], list(model.modules())[1:]
    for module in inner:
        module.register_forward_pre_hook(lambda module, inputs: called.append(module))
    model(x)
    assert called == inner
