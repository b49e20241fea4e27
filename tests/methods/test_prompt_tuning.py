"""Prompt tuning computes and trains what PEFT's does, and is saved and handed on."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, values
from support.families import assert_same, auto, inputs, run, stock, tiny_text_model
from support.methods import need_torch
from unifreeze import nn

EXAMPLE = Path(__file__).parents[2] / "examples" / "prompt_tuning.py"
TOKENS = [3, 9, 4]


def in_peft(base, folder, **options):
    return pytest.importorskip("peft").PeftModel.from_pretrained(base, folder, **options)


def prompted(folder, engine="torch", **options):
    return uf.recipes.prompt_tuning(uf.load(folder, engine=engine, **options), TOKENS)


def test_the_example_takes_the_same_steps_on_every_engine_and_opens_in_peft(tmp_path, monkeypatch):
    base = tiny_text_model(tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    logs, prompts = {}, {}
    for engine in uf.engines():
        monkeypatch.setattr("sys.argv", ["example", "--engine", engine, "--model", str(base)])
        net = runpy.run_path(str(EXAMPLE))["net"]
        rows = csv.DictReader(Path("prompt-log/metrics.csv").read_text().splitlines())
        logs[engine] = [[float(r[n]) for n in ("loss", "fit", "size")] for r in rows if r["loss"]]
        prompts[engine] = net["prompt"].numpy()
        x = inputs("bert", tokens=10)
        theirs = in_peft(auto("sequence").from_pretrained(base), "prompt-adapter")
        assert_same(net.predict(**x), run(theirs, x), x)
    start = uf.recipes.prompt_tuning(uf.load(base, engine="torch"), 8)["prompt"].numpy()
    assert len(logs["torch"]) == 20 and np.abs(prompts["torch"] - start).max() > 0.05
    for results in logs, prompts:
        assert_close(results, dict.fromkeys(results, results["torch"]), 1e-4)


@pytest.mark.parametrize(
    "family, head, task",
    [
        *(("bert", "masked", "sequence"), ("roberta", "masked", "sequence")),
        *(("distilbert", "bare", "sequence"), ("bert", "bare", "token"), ("bert", "bare", None)),
        *(("gpt2", "causal", "sequence"), ("qwen3", "causal", None), ("gpt2", "causal", None)),
    ],
)
def test_a_reopened_delta_exports_what_peft_computes_alike(tmp_path, family, head, task):
    stock(tmp_path / "base", family, head)
    net = prompted(tmp_path / "base", **({"task": task, "classes": 2} if task else {}))
    net.unfreeze(net.parameters(uf.role("norm_weight"))[-1].path)  # a layer beside the head
    rng = np.random.default_rng(0)
    for value in (value for value in net.parameters() if value.trainable):
        value.assign(value.numpy() + rng.normal(0, 0.3, value.shape))
    net.save(tmp_path / "delta", delta=True)
    uf.load(tmp_path / "delta", engine="torch").export(tmp_path / "adapter", format="peft")
    theirs = in_peft(auto(task or head).from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    # Given vectors, transformers classifies a causal model's last position, even if it is padding.
    x = inputs(family, "left" if (family, task) == ("gpt2", "sequence") else "right")
    if family == "bert" and task:
        x["token_type_ids"] = x["input_ids"] % 2
    expected = run(theirs, x)
    assert_same(net.predict(**x), expected[:, 3:] if expected.ndim == 3 else expected, x)
    with pytest.raises(uf.CheckpointError, match=r"is a prompt \(PROMPT_TUNING\).*block.save"):
        uf.recipes.load_adapter(net, tmp_path / "adapter")


def test_a_language_model_trains_on_sequences_as_in_peft_and_resumes(uf_engine, tmp_path):
    torch = need_torch()
    model = stock(tmp_path / "base", "llama", "causal")
    x = inputs("llama")
    labels = np.where(x["attention_mask"], x["input_ids"], -100)
    labels[:, 0] = -100  # PEFT would predict it from the prompt
    texts = uf.data.Sequences(**x, labels=labels)

    def start():
        net = prompted(tmp_path / "base", uf_engine)
        return net, uf.Trainer(net, loss="causal_lm", optimizer=uf.optim.SGD(0.5, momentum=0.9))

    net, trainer = start()
    before = values(net)
    assert np.array_equal(before["prompt"], before["model.embed_tokens.weight"][TOKENS])
    net.export(tmp_path / "adapter", format="peft")
    trainer.fit(texts)
    trainer.save(tmp_path / "run", delta=True)
    net, trainer = start()
    trainer.restore(tmp_path / "run")
    trainer.fit(texts)
    theirs = in_peft(model, tmp_path / "adapter")
    prompt = theirs.prompt_encoder["default"].embedding.weight.requires_grad_()
    theirs.peft_config["default"].inference_mode = False
    optimizer = torch.optim.SGD([prompt], 0.5, momentum=0.9)
    for epoch in trainer.history:
        optimizer.zero_grad()
        loss = theirs(**{k: torch.tensor(v) for k, v in (x | {"labels": labels}).items()}).loss
        loss.backward()
        optimizer.step()
        assert epoch["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert len(trainer.history) == 2 and changed(net, before) == {"prompt"}
    np.testing.assert_allclose(net["prompt"].numpy(), prompt.detach(), atol=1e-5)


def test_a_causal_classifier_reads_the_last_real_token_of_a_saved_model(uf_engine, tmp_path):
    stock(tmp_path / "base", "gpt2", "sequence")
    prompted(tmp_path / "base").save(tmp_path / "whole")
    x = inputs("gpt2")
    alone = prompted(tmp_path / "base").predict(x["input_ids"][1:2, :4])
    net = uf.load(tmp_path / "whole", engine=uf_engine)
    for given in x, {"input_ids": x["input_ids"]}:
        np.testing.assert_allclose(net.predict(**given)[1:2], alone, atol=1e-5)


def test_a_model_inside_another_gets_the_prompt_and_keeps_its_shapes(tmp_path):
    stock(tmp_path, "bert", "bare")
    parts = {"body": uf.load(tmp_path, engine="torch"), "pool": nn.Pool(), "head": nn.Linear(16, 2)}
    net = uf.recipes.prompt_tuning(uf.build(nn.Sequential(**parts)), 2)
    before = values(net)
    uf.Trainer(net).fit(uf.data.Sequences(**inputs("bert"), labels=[0, 1, 1]))
    assert changed(net, before) == {"body.prompt", "head.weight", "head.bias"}


def test_what_does_not_fit_a_prompt_is_refused_by_name(tmp_path):
    model = stock(tmp_path / "base", "gpt2", "token", n_positions=9)
    net, x = uf.load(tmp_path / "base", engine="torch"), inputs("gpt2")
    for tokens in 0, 2.0, True, [], [20], [[1], [2, 3]], "Classify:":
        with pytest.raises(uf.PolicyError, match="tokens takes"):
            uf.recipes.prompt_tuning(net, tokens)
    for other in uf.wrap(model), net["transformer"]:
        with pytest.raises(uf.SelectionError, match="PromptTuningConfig"):
            uf.recipes.prompt_tuning(other, 2)
    uf.recipes.prompt_tuning(net, TOKENS)
    with pytest.raises(uf.PolicyError, match="has a prompt already"):
        uf.recipes.prompt_tuning(net, 2)
    with pytest.raises(uf.DataError, match="Cut 1 from the longest"):
        net.predict(**x)
    for name in "position_ids", "head_mask":
        with pytest.raises(uf.DataError, match=f'"{name}"'):
            net.predict(x["input_ids"][:, :4], **{name: np.zeros((3, 4), int)})
    with pytest.raises(uf.EngineError, match="slice"):
        net[:1].predict(x["input_ids"][:, :4])
    with pytest.raises(uf.CheckpointError, match='format="peft"'):
        net.export(tmp_path / "out")
    with pytest.raises(uf.CheckpointError, match="c_attn"):
        uf.recipes.lora(net, "*.c_attn").export(tmp_path / "out", format="peft")
    with pytest.raises(uf.PolicyError, match="has a prompt"), uf.recipes.adapters_off(net):
        pass
