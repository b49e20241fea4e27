import copy
import pickle

import numpy as np
import pytest
from unifreeze_numpy import Module

import unifreeze as uf


def trainable(block):
    return {p.path for p in block.parameters() if p.trainable}


def test_wrapping_alone_adopts_the_engines_flags(model):
    model.parts["head"].parts["bias"].flags.writeable = False
    block = uf.wrap(model)
    assert [path for path, on in block.get_trainable().items() if not on] == ["head.bias"]
    assert "before it was wrapped" in block["head.bias"].reason
    assert not block.was_loaded


def test_loaded_values_are_frozen_but_for_the_new_ones(model):
    block = uf.wrap(model, was_loaded=True, new=["attend"])
    assert trainable(block) == {"attend.query.weight", "attend.query.bias"}
    assert not model.parts["head"].parts["bias"].flags.writeable
    assert (block.was_loaded, block["layer1"].was_loaded) == (False, True)
    assert block["head.bias"].reason == "Frozen by default because it was loaded."


def test_new_may_be_empty_but_needs_was_loaded(model):
    with pytest.raises(uf.PolicyError, match="was_loaded=True"):
        uf.wrap(model, new="head")
    assert uf.wrap(model, was_loaded=True, new=set()).was_loaded


def test_the_last_rule_wins_and_is_the_reason(block):
    block.apply_policy(uf.Policy().freeze().unfreeze("*.bias").freeze("layer10"))
    assert trainable(block) == {"layer1.bn.bias", "attend.query.bias", "head.bias"}
    assert block["head.bias"].reason == 'Trainable by unfreeze("*.bias") in a policy.'


def test_a_policy_with_one_wrong_rule_changes_nothing(block):
    with pytest.raises(uf.SelectionError):
        block.apply_policy(uf.Policy().freeze().unfreeze("typo"))
    assert all(block.get_trainable().values())


def test_a_policy_is_immutable():
    base = uf.Policy().freeze()
    assert base.unfreeze("a") != base
    assert base == uf.Policy().freeze()


def test_wrapping_again_erases_no_choice(model):
    uf.wrap(model).unfreeze("attend").freeze("attend.query.bias")
    assert trainable(uf.wrap(model, was_loaded=True)) == {"attend.query.weight"}


def test_tied_values_have_one_state(block):
    block.freeze("head")
    assert block["embed.weight"].frozen
    assert block["embed.weight"].aliases == ("head.weight",)
    assert 'through "head.weight"' in block["embed.weight"].reason
    assert "head.weight" not in block.get_trainable()
    assert block.unfreeze("embed")["head.weight"].trainable


def test_a_layers_statistics_share_one_state_and_never_train(block):
    block.freeze("layer1.bn.running_mean")
    assert block["layer1.bn.running_var"].frozen
    assert block["layer1.bn.weight"].trainable
    free = block["layer10.bn.running_var"]
    assert (free.frozen, free.trainable) == (False, False)


def test_a_flag_that_other_code_changed_is_kept(block, model):
    block.freeze()
    model.parts["head"].parts["bias"].flags.writeable = True
    block.unfreeze("attend.query.bias")
    assert trainable(block) == {"head.bias", "attend.query.bias"}
    assert "other code" in block["head.bias"].reason


def test_setting_what_was_got_changes_nothing(model):
    block = uf.wrap(model, was_loaded=True).unfreeze("embed.weight", rows=[1, 3])
    reasons, flags = [p.reason for p in block.parameters()], block.get_trainable()
    assert flags["embed.weight"] == [1, 3]
    block.set_trainable(flags)
    assert [p.reason for p in block.parameters()] == reasons
    wanted = flags | {"head.bias": True, "embed.weight": [0]}
    assert block.set_trainable(wanted).get_trainable() == wanted


def test_flags_must_name_exactly_the_learnable_values(block):
    flags = dict.fromkeys(block.get_trainable(), False) | {"extra": True}
    del flags["head.bias"]
    with pytest.raises(uf.PolicyError, match=r"Missing: head\.bias\. Unknown: extra"):
        block.set_trainable(flags)
    assert all(block.get_trainable().values())


def test_temporarily_restores_the_state_after_an_error_too(model):
    block = uf.wrap(model, was_loaded=True, new="attend")
    before = [(p.trainable, p.reason) for p in block.parameters()]
    with pytest.raises(KeyError), block.temporarily(uf.Policy().freeze().unfreeze("head.bias")):
        assert trainable(block) == {"head.bias"}
        raise KeyError
    assert [(p.trainable, p.reason) for p in block.parameters()] == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_the_state_and_are_independent(block, clone):
    twin = clone(block.freeze("layer1"))
    assert twin["layer1.bn.bias"].reason == 'Frozen by freeze("layer1").'
    twin.unfreeze()
    assert block["layer1.bn.bias"].frozen


def test_replace_makes_new_values_trainable_and_old_views_raise(model):
    block = uf.wrap(model, was_loaded=True)
    old, old_bias = block["head"], block["head.bias"]
    with pytest.warns(UserWarning, match=r"tied to embed\.weight"):
        block.replace("head", Module("linear", weight=np.ones((3, 2))))
    assert trainable(block) == {"head.weight"}
    for use in (old.freeze, old_bias.numpy):
        with pytest.raises(uf.SelectionError, match="replaced"):
            use()


def test_replacing_a_layer_without_values_clears_was_loaded_above_it_only(model):
    block = uf.wrap(model, was_loaded=True).replace("layer1.act", Module())
    assert [b.was_loaded for b in (block, block["layer1"], block["layer10"])] == [
        False,
        False,
        True,
    ]


def test_assign_checks_the_shape_and_numpy_is_a_copy(block):
    bias = block["head.bias"].freeze()
    bias.assign([1, 2, 3, 4])
    bias.numpy()[:] = 0
    with pytest.raises(uf.DataError, match=r"\(4,\)"):
        bias.assign([1])
    assert bias.numpy().tolist() == [1, 2, 3, 4]
    assert bias.frozen


def test_a_view_alone_says_what_it_cannot_do(block):
    with pytest.raises(uf.EngineError, match="cannot run"):
        uf.Trainer(block)
    with pytest.raises(uf.EngineError, match="cannot build"):
        uf.build(uf.nn.ReLU(), engine="numpy")
    with pytest.raises(uf.EngineError, match="Nearest: numpy"):
        uf.build(uf.nn.ReLU(), engine="nunpy")
