"""`block.summary()`: its figures against hand calculations, and how it reads."""

# ruff: noqa: RUF001  (the summary prints a multiplication sign)

import io
import json
import re
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
from rich.console import Console

import unifreeze as uf
from support import conv_spec, mlp_spec, pretrained
from unifreeze import nn


def line_of(summary, label):
    """The words of the one line of the tree that has this label."""
    pattern = rf"^[│ ]*[├└] {re.escape(label)} (.*)"
    (rest,) = re.findall(pattern, str(summary), re.MULTILINE)
    return " ".join(rest.split())


def flowing(summary):
    return " ".join(str(summary).split())


def on_terminal(summary, file=None, **options):
    console = Console(file=file or io.StringIO(), **{"width": 80, **options})
    console.print(summary)
    return console.file


def stack(engine, count=12):
    layers = [nn.Sequential(fc=nn.Linear(4, 4), norm=nn.LayerNorm(4)) for _ in range(count)]
    spec = nn.Sequential(layers=nn.Sequential(*layers), head=nn.Linear(4, 2))
    return uf.build(spec, engine=engine)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_counts_shares_and_memory_match_a_hand_calculation(uf_engine):
    summary = uf.build(mlp_spec(), engine=uf_engine).freeze("a", "b.weight").summary()
    data = json.loads(json.dumps(summary.to_dict()))
    trainable, total = 8 + 27, 48 + 72 + 27
    assert (data["trainable"], data["frozen"], data["total"]) == (trainable, 112, total)
    assert (data["gradient_bytes"], data["optimizer_bytes"]) == (4 * trainable, 8 * trainable)
    states = [(child["path"], child["state"]) for child in data["children"]]
    assert states == [("a", "frozen"), ("b", "mixed"), ("fc", "trainable")]
    assert "35 of 147 parameters (23.8%)" in str(summary)
    assert "140 B of gradients + 280 B for Adam" in str(summary)
    assert line_of(summary, "b") == "Linear mixed (bias) 8 72 11.1% 1,2"


def test_it_agrees_with_each_parameter_and_gives_its_reason(uf_engine, tmp_path):
    net = pretrained(conv_spec(), uf_engine, tmp_path).replace("fc", nn.Linear(8, 2))
    summary = net.unfreeze("middle").summary()
    listed = [(v["path"], v["role"], v["reason"]) for v in summary.to_dict()["values"]]
    assert listed == [(p.path, p.role, p.reason) for p in net.parameters()]
    for label, path in [("hidden", "hidden.bias"), ("fc", "fc.bias")]:
        mark = line_of(summary, label).split()[-1]
        assert f"\n{mark}  {net[path].reason}" in str(summary)


def test_every_engine_gives_the_same_text():
    def text(engine):
        net = uf.build(conv_spec(), engine=engine).freeze("stem", "*.bias")
        return str(net.summary(depth=3)).replace(f" on {engine}\n", "\n")

    if len(uf.engines()) < 2:
        pytest.skip("needs two engines")
    assert len({text(engine) for engine in uf.engines()}) == 1


def test_repeats_fold_and_split_where_their_state_differs(uf_engine):
    net = stack(uf_engine)
    assert line_of(net.summary(), "layers.0-11").startswith("×12 Sequential trainable 336 336")
    summary = net.freeze("layers").unfreeze("layers.5").summary()
    assert line_of(summary, "0-4").startswith("×5 Sequential frozen 0 140")
    assert line_of(summary, "5").startswith("Sequential trainable 28 28")
    assert line_of(summary, "6-11").startswith("×6 Sequential frozen 0 168")


def test_alternating_layers_fold_and_many_reasons_stay_short(uf_engine):
    net = stack(uf_engine, 40)
    for at in range(0, 40, 2):
        net.freeze(f"layers.{at}")
    summary = net.summary()
    assert line_of(summary, "0, 2 … 38").startswith("×20 Sequential frozen 0 560")
    assert line_of(summary, "1, 3 … 39").startswith("×20 Sequential trainable 560 560")
    assert "12 more" in str(summary)


def test_depth_counts_the_levels_of_a_path(uf_engine):
    net = uf.build(conv_spec(), engine=uf_engine).freeze("stem.conv")
    assert "stem" not in str(net.summary(depth=0)).partition("\n\n1")[0]
    assert "bn" not in str(net.summary(depth=1))
    assert "running_mean" not in str(net.summary(depth=2))
    assert "running_mean" in str(net.summary(depth=3))
    assert net.summary(depth=1).to_dict()["children"][0]["children"] == []
    with pytest.raises(uf.UnifreezeError, match="depth"):
        net.summary(depth=-1)


def test_a_sub_block_or_slice_counts_its_own_values(uf_engine):
    net = uf.build(mlp_spec(), engine=uf_engine)
    assert [part.summary().to_dict()["total"] for part in (net["b"], net[:3])] == [72, 120]
    assert "0 of 0 parameters" in str(net["act"].summary())


def test_it_points_out_frozen_norms_whose_statistics_move(uf_engine):
    net = uf.build(conv_spec(), engine=uf_engine).freeze("stem")
    assert net.summary().to_dict()["notes"] == []
    summary = net.freeze("middle.bn.weight", "middle.bn.bias").summary()
    assert summary.to_dict()["moving_statistics"] == ["middle.bn"]
    assert "statistics still move in: middle.bn." in flowing(summary)
    assert "statistics still move in: middle.bn." in summary._repr_html_()


def test_rows_count_for_their_share(uf_engine):
    net = uf.build(nn.Sequential(embed=nn.Embedding(10, 4)), engine=uf_engine)
    summary = net.freeze().unfreeze("embed", rows=[1, 7, 8, 9]).summary()
    assert line_of(summary, "embed") == "Embedding mixed (4 rows) 16 40 40.0% 1"
    assert "1, 7-9 of the 10 in embed.weight" in flowing(summary)
    assert summary.to_dict()["values"][0]["trainable_rows"] == [1, 7, 8, 9]


def test_states_have_colours_of_their_own_and_need_none(uf_engine):
    summary = uf.build(mlp_spec(), engine=uf_engine).freeze("a", "b.weight").summary()
    coloured = on_terminal(summary, force_terminal=True, color_system="256", no_color=False)
    codes = dict(re.findall(r"\x1b\[([\d;]+)m  (trainable|frozen|mixed)", coloured.getvalue()))
    assert sorted(codes.values()) == ["frozen", "mixed", "trainable"]
    assert on_terminal(summary, color_system=None).getvalue() == f"{summary}\n"
    narrow = on_terminal(summary, io.TextIOWrapper(io.BytesIO(), "ascii"), color_system=None)
    assert b"| a  Linear" in narrow.buffer.getvalue()


def test_html_holds_closed_blocks_too_and_needs_no_script(uf_engine):
    page = Page(uf.build(conv_spec(), engine=uf_engine).summary(depth=1)._repr_html_())
    assert ["open" in attributes for tag, attributes in page.tags if tag == "details"][:2] == [
        True,
        False,
    ]
    assert "running_mean" in page.text
    assert {tag for tag, _ in page.tags} <= {"div", "style", "p", "b", "span", "details", "summary"}


def test_torch_names_stay_text():
    torch = pytest.importorskip("torch")
    name = '<img src="x">[red]&amp;\x1b[2J'
    model = torch.nn.Sequential(OrderedDict([(name, torch.nn.Linear(2, 2))]))
    summary, shown = uf.wrap(model).freeze(name).summary(), name.replace("\x1b", "\\x1b")
    page = Page(summary._repr_html_())
    assert shown in page.text
    assert not [tag for tag, attributes in page.tags if tag == "img" or "src" in attributes]
    assert shown in on_terminal(summary, force_terminal=True).getvalue()
    assert "\x1b" not in str(summary)


def test_torch_ties_count_once_and_lazy_and_half_layers_for_what_they_hold():
    torch = pytest.importorskip("torch")
    layers = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False), torch.nn.LazyLinear(2)
    layers[1].weight = layers[0].bfloat16().weight
    summary = uf.wrap(torch.nn.Sequential(*layers)).summary()
    assert (summary.to_dict()["total"], summary.to_dict()["gradient_bytes"]) == (15, 30)
    assert line_of(summary, "1") == "Linear trainable tied 1"
    assert line_of(summary, "2") == "LazyLinear trainable lazy 1"
    assert "0.weight = 1.weight" in flowing(summary)


def test_jax_trees_come_in_the_order_of_their_numbers():
    jnp = pytest.importorskip("jax.numpy")
    net = uf.wrap({f"layer{at}": {"w": jnp.ones(2)} for at in range(12)}).freeze("layer11")
    assert "layer0-10 ×11" in str(net.summary())


@pytest.fixture
def bert():
    """The twelve layers of BERT base, at a small width."""
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=99, hidden_size=24, intermediate_size=96)
    return transformers.BertForSequenceClassification(config)


def one_screen(block):
    """The summary, which must fit 80 by 40 and count what torch counts."""
    summary = block.summary()
    lines = str(summary).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 80
    trainable = sum(p.numel() for p in block.native.parameters() if p.requires_grad)
    assert f"{trainable:,} of {sum(p.numel() for p in block.native.parameters()):,}" in lines[1]
    return summary


def test_bitfit_reads_on_one_screen(bert):
    block = uf.wrap(bert, was_loaded=True, new="classifier")
    uf.recipes.bitfit(block)
    summary = one_screen(block)
    assert "training all 74 biases, all 25 norm biases, 1 of 74 weights" in str(summary)
    assert line_of(summary, "encoder.layer.0-11").startswith("×12")
    assert "mixed (bias)" in line_of(summary, "self.{query, key, value}")


def test_lora_reads_on_one_screen(bert):
    block = uf.wrap(bert, was_loaded=True, new="classifier")
    uf.recipes.lora(block, ["*.query", "*.value"])
    summary = one_screen(block)
    assert "mixed" in line_of(summary, "query") and "frozen" in line_of(summary, "key")


def test_adapters_read_on_one_screen(bert):
    block = uf.wrap(bert, was_loaded=True, new="classifier")
    adapter = nn.Sequential(down=nn.Linear(24, 4), act=nn.GELU(), up=nn.Linear(4, 24))
    for path in (f"bert.encoder.layer.{at}.output.dense" for at in range(12)):
        block.replace(path, nn.Sequential(base=block[path], adapter=nn.Residual(adapter)))
    summary = one_screen(block)
    assert "frozen" in line_of(summary, "base")
    assert "trainable" in line_of(summary, "adapter.layer")


def test_prompt_tuning_reads_on_one_screen(bert):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=4)
    summary = one_screen(uf.wrap(peft.get_peft_model(bert, config)))
    assert "trainable 96 96" in line_of(summary, "prompt_encoder.default.embedding")
