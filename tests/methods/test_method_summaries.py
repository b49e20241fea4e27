"""The summary shows at a glance what trains under each method, and the audit agrees."""

import numpy as np
import pytest

import unifreeze as uf
from support.methods import classifier, need_torch, tiny_bert, tokens
from unifreeze import nn, recipes


def adapters(block):
    for index in range(3):
        path = f"base.encoder.layer.{index}.output.dense"
        narrow = nn.Sequential(down=nn.Linear(8, 2), act=nn.GELU(), up=nn.Linear(2, 8))
        block.replace(path, nn.Sequential(dense=block[path], adapter=nn.Residual(narrow)))
    return block


def line_of(summary, name):
    return next(line for line in str(summary).splitlines() if name in line)


# With the count by hand, for three layers of width 8 and 12, and the lines that must stand out.
METHODS = {
    "bitfit": (recipes.bitfit, 8 + 3 * (7 * 8 + 12), {"intermediate": "(bias)"}),
    "norm_tuning": (recipes.norm_tuning, 7 * 16, {"LayerNorm": "trainable", "intermed": "frozen"}),
    "lora": (
        lambda block: recipes.lora(block, "*.query", rank=2),
        3 * 2 * 16,
        {"lora_A": "trainable", "base_layer": "frozen"},
    ),
    "adapter": (adapters, 3 * (18 + 24), {"adapter": "trainable", "attention": "frozen"}),
}


@pytest.mark.parametrize("name", METHODS)
def test_the_summary_fits_a_screen_and_names_what_trains(uf_engine, name, tmp_path):
    method, count, lines = METHODS[name]
    base = uf.load(tiny_bert(tmp_path, num_hidden_layers=3), engine=uf_engine)
    summary = method(classifier(base, 8)).summary()
    assert summary.to_dict()["trainable"] == count + 18  # and the head
    assert len(str(summary).splitlines()) < 40
    for layer, state in lines.items():
        assert state in line_of(summary, layer)


def test_a_bottleneck_adapter_trains_alone(uf_engine, tmp_path):
    base = uf.load(tiny_bert(tmp_path, num_hidden_layers=3), engine=uf_engine)
    block = adapters(classifier(base, 8))
    trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(0.01))
    with uf.audit(block, fail_on=("moved", "stuck")):
        losses = [float(trainer.step(*tokens())) for _ in range(4)]
    assert losses[-1] < losses[0]


def test_pefts_prompt_tuning_wraps_shows_and_audits():
    need_torch()
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=10, **sizes))
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    block, ids = uf.wrap(peft.get_peft_model(model, config)), np.array([[1, 2, 3]])
    summary = block.summary()
    assert summary.to_dict()["trainable"] == 4 * 8
    assert "trainable" in line_of(summary, "prompt_encoder")
    assert "frozen" in line_of(summary, "base_model")
    with uf.audit(block, fail_on=("moved", "stuck")):
        uf.Trainer(block, loss="model").step({"input_ids": ids, "labels": ids})
