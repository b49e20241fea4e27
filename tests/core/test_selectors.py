import re

import pytest
from unifreeze_numpy import Module

import unifreeze as uf

NORM = ["bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"]
EMBED = ["embed.weight", "embed.ids"]
LAYER1 = [f"layer1.{name}" for name in ("conv.weight", *NORM)]
LAYER10 = [f"layer10.{name}" for name in ("conv.weight", *NORM)]
QUERY = ["attend.query.weight", "attend.query.bias"]


def paths(block, *selectors):
    return [p.path for p in block.parameters(*selectors)]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("layer1", LAYER1),
        ("layer1.conv.weight", LAYER1[:1]),
        ("layer1*", LAYER1 + LAYER10),
        ("layer[12]", LAYER1),
        ("*.bias", ["layer1.bn.bias", "layer10.bn.bias", QUERY[1], "head.bias"]),
        (re.compile(r"0\.bn\.run"), LAYER10[3:]),
        (re.compile(r"^(?!.*(bn|embed|layer|weight))"), [QUERY[1], "head.bias"]),
        (uf.role("bias"), [QUERY[1], "head.bias"]),
        (uf.role("norm_weight", "buffer"), [EMBED[1], LAYER1[1], LAYER10[1]]),
        (uf.kind("attention"), QUERY),
        (uf.kind("norm"), LAYER1[1:] + LAYER10[1:]),
        (uf.through("layer1"), EMBED + LAYER1),
        (uf.through("layer1.act"), EMBED + LAYER1),
        (uf.through("layer1.conv"), EMBED + LAYER1[:1]),
        (lambda p: len(p.shape) == 3, [LAYER1[0], LAYER10[0]]),
        (["attend", "layer1"], LAYER1 + QUERY),
        (uf.select("attend") | "embed", EMBED + QUERY),
        ("layer10" & uf.role("statistic"), LAYER10[3:]),
        (~uf.select("layer1*", "head"), [EMBED[1], *QUERY]),
    ],
)
def test_a_selector_picks_its_values(block, selector, expected):
    assert paths(block, selector) == expected


def test_blocks_parameters_and_native_classes_select_their_values(block):
    assert paths(block, block["attend"]) == QUERY
    assert paths(block, block[1:3]) == LAYER1 + LAYER10
    assert paths(block, block["head.bias"]) == ["head.bias"]
    assert paths(block, Module) == paths(block)


def test_paths_given_to_a_sub_block_are_relative(block):
    assert paths(block["layer10"], "conv") == LAYER10[:1]
    assert paths(block["layer10"], re.compile("^bn.w")) == LAYER10[1:2]
    with pytest.raises(uf.SelectionError):
        block["layer10"].parameters("layer10")


def test_positions_follow_definition_order(block):
    assert [block[0].path, block[-1].path, block[1][1].path] == ["embed", "head", "layer1.bn"]
    assert list(block[:2].children()) == ["embed", "layer1"]
    assert paths(block[1:][:1]) == LAYER1


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("layer2", "Nearest: layer1"),
        ("*.baias", "matches nothing"),
        ("layer.[8-11]", r"\[8:12\]"),
        ("layer1.act", "holds no values"),
        (["layer1", "haed", "embed"], "Nearest: head"),
        (uf.select("layer1") & "head", "matches nothing"),
        (~uf.select("typo"), '"typo" matches nothing'),
        ([], "matches nothing"),
        (False, "unfreeze"),
        (3, r"block\[i\]"),
    ],
)
def test_a_wrong_selector_is_an_error_and_changes_nothing(block, selector, message):
    with pytest.raises(uf.SelectionError, match=message):
        block.freeze("attend", selector)
    assert all(block.get_trainable().values())


@pytest.mark.parametrize("key", [9, slice(3, 3), 1.5, "nope", slice("a", "b")])
def test_a_wrong_key_is_an_error(block, key):
    with pytest.raises(uf.SelectionError):
        block[key]


def test_unknown_roles_and_kinds_name_the_nearest():
    with pytest.raises(uf.SelectionError, match="Nearest: bias"):
        uf.role("biases")
    with pytest.raises(uf.SelectionError, match="Nearest: norm"):
        uf.kind("norms")
