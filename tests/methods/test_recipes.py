"""What each recipe trains, and what it leaves alone."""

import copy
import pickle

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, conv_spec, images, mlp_spec, pretrained, values, vectors
from support.methods import classifier, stepper, tiny_bert, tokens, trainable
from unifreeze import nn, recipes

HEAD = {"fc.weight", "fc.bias"}
RECIPES = {
    "bitfit": (recipes.bitfit, {"stem.bn.bias", "middle.bn.bias", "hidden.bias"}),
    "norm_tuning": (
        recipes.norm_tuning,
        {"stem.bn.weight", "stem.bn.bias", "middle.bn.weight", "middle.bn.bias"},
    ),
    "lora": (
        lambda block: recipes.lora(block, "hidden", rank=2),
        {"hidden.lora_A.weight", "hidden.lora_B.weight"},
    ),
}
each_recipe = pytest.mark.parametrize("name", RECIPES)


@pytest.fixture
def net(uf_engine, tmp_path):
    return pretrained(conv_spec(), uf_engine, tmp_path).replace("fc", nn.Linear(8, 3))


@each_recipe
@pytest.mark.parametrize("loop", ["trainer", "own"])
def test_a_recipe_moves_its_own_values_and_the_new_head_only(net, name, loop):
    recipe, own = RECIPES[name]
    assert recipe(net.unfreeze()) is net
    before, training = values(net), stepper(loop, net, uf.optim.AdamW(0.01))
    for _ in range(2):
        training.step(*images())
    assert changed(net, before) == own | HEAD
    assert all(f"recipes.{name}" in net[path].reason for path in own)


@each_recipe
def test_a_model_with_nothing_loaded_counts_as_the_base_whole(uf_engine, name):
    recipe, own = RECIPES[name]
    block = recipe(uf.build(conv_spec(), engine=uf_engine))
    assert trainable(block) == own | ({"fc.bias"} if name == "bitfit" else set())


@each_recipe
def test_an_earlier_explicit_freeze_stands(net, name):
    recipe, own = RECIPES[name]
    recipe(net.freeze("stem", "fc.weight"))
    assert trainable(net) == {path for path in own if "stem" not in path} | {"fc.bias"}
    assert "freeze(" in net["stem.bn.bias"].reason


@each_recipe
def test_after_a_freeze_of_everything_a_recipe_still_trains_its_own(net, name):
    recipe, own = RECIPES[name]
    assert trainable(recipe(net.freeze())) == own


def test_bitfit_adds_to_lora(net):
    recipes.bitfit(recipes.lora(net, "hidden"))
    assert trainable(net) >= RECIPES["lora"][1] | {"hidden.base_layer.bias", "stem.bn.bias"}


def test_grown_rows_go_on_training_under_a_recipe(uf_engine, tmp_path):
    block = uf.load(tiny_bert(tmp_path), engine=uf_engine)
    table = block["embeddings.word_embeddings.weight"].grow(2)
    recipes.lora(block, "*.query")
    assert table.trainable_rows == [20, 21]


def test_a_recipe_without_values_of_its_own_is_an_error(uf_engine):
    block = uf.build(mlp_spec(), engine=uf_engine)
    with pytest.raises(uf.SelectionError, match="norm_weight"):
        recipes.norm_tuning(block)
    with pytest.raises(uf.SelectionError, match="no LoRA layer"):
        recipes.merge(block)
    with pytest.raises(uf.UnifreezeError, match=r"uf\.wrap"):
        recipes.bitfit(block.native)
    assert all(block.get_trainable().values())


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (["hidden", "typo"], {}, "matches nothing"),
        (["hidden", "stem.bn"], {}, '"stem.bn" holds no linear layer'),
        ("conv", {}, r'write "\*\.conv"'),
        ([], {}, "matches nothing"),
        ("hidden", {"rank": 0}, "rank"),
        ("hidden", {"alpha": float("nan")}, "alpha"),
    ],
)
def test_bad_lora_arguments_change_nothing(net, targets, options, message):
    before = net.unfreeze().get_trainable()
    with pytest.raises(uf.UnifreezeError, match=message):
        recipes.lora(net, targets, **options)
    assert net.get_trainable() == before


def test_a_layer_takes_one_adapter_but_others_may_follow(uf_engine):
    block = recipes.lora(uf.build(mlp_spec(), engine=uf_engine), "a").freeze("a.lora_A")
    with pytest.raises(uf.PolicyError, match='"a" has LoRA already'):
        recipes.lora(block, uf.kind("linear"))
    recipes.lora(block["b"], uf.kind("linear"), rank=1)
    assert trainable(block) == {"a.lora_B.weight", "b.lora_A.weight", "b.lora_B.weight"}


def test_lora_is_the_identity_then_its_formula_and_merge_keeps_that(uf_engine):
    block, (x, y) = uf.build(mlp_spec(), engine=uf_engine), vectors()
    plain, start = values(block), block.predict(x)
    np.testing.assert_array_equal(
        recipes.lora(block, ["a", "b"], rank=2, alpha=6).predict(x), start
    )
    trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.5))
    trainer.fit((x, y), epochs=3)
    tuned, parts = block.predict(x), values(block)
    assert abs(tuned - start).max() > 0.01
    for name in "ab":
        plain[f"{name}.weight"] += (
            3 * parts[f"{name}.lora_B.weight"] @ parts[f"{name}.lora_A.weight"]
        )
    assert_close(values(recipes.merge(block)), plain, 1e-6)
    np.testing.assert_allclose(block.predict(x), tuned, atol=1e-5)
    block.unfreeze("fc")
    assert float(trainer.step(x, y)) > float(trainer.step(x, y))


def test_a_lora_model_saves_and_opens_on_every_engine(uf_engine, tmp_path):
    block, (x, y) = classifier(uf.load(tiny_bert(tmp_path), engine=uf_engine), 8), tokens()
    recipes.lora(block, ["*.query", "*.dense"], rank=2)
    uf.Trainer(block, optimizer=uf.optim.SGD(0.5)).step(x, y)
    block.save(tmp_path / "lora.safetensors")
    for engine in uf.engines():
        again = uf.load(tmp_path / "lora.safetensors", engine=engine, trainable="saved")
        assert again.get_trainable() == block.get_trainable()
        np.testing.assert_allclose(again.predict(**x), block.predict(**x), atol=1e-5)
    np.testing.assert_allclose(recipes.merge(again).predict(**x), block.predict(**x), atol=1e-5)


@pytest.mark.parametrize("merged", [False, True])
def test_a_delta_holds_the_adapters_or_the_merged_weights(uf_engine, merged, tmp_path):
    block, fresh = (pretrained(mlp_spec(), uf_engine, tmp_path) for _ in range(2))
    uf.Trainer(recipes.lora(block, "a"), optimizer=uf.optim.SGD(1)).step(*vectors())
    recipes.merge(block) if merged else recipes.lora(fresh, "a")
    block.save(tmp_path / "delta.safetensors", delta=True)
    fresh.load_weights(tmp_path / "delta.safetensors")
    assert_close(values(fresh), values(block), 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_copy_of_a_lora_model_merges_alone(uf_engine, clone):
    block = recipes.lora(uf.build(mlp_spec(), engine=uf_engine), "a")
    other = clone(block)
    assert other.get_trainable() == block.get_trainable()
    assert "a.weight" in values(recipes.merge(other)) and "a.lora_A.weight" in values(block)


def test_lora_walks_the_model_equally_often_for_any_number_of_targets(uf_engine, monkeypatch):
    def visits(count):
        layers = (nn.Sequential(nn.Linear(2, 2)) for _ in range(count))
        block, calls = uf.build(nn.Sequential(*layers), engine=uf_engine), []
        view = type(block._place.root)
        with monkeypatch.context() as patch:
            original = view.values
            patch.setattr(view, "values", lambda self: calls.append(1) or original(self))
            recipes.lora(block, "*.0")
        return len(calls)

    assert visits(20) <= 4 * visits(5)
