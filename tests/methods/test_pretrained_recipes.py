"""The recipes on MiniLM with dropout off, against transformers and PEFT."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from support.methods import MINILM, NO_DROPOUT, classifier, need_torch, tokens
from unifreeze import recipes

X, Y = tokens(vocabulary=30522)
RECIPES = {
    "bitfit": recipes.bitfit,
    "norm_tuning": recipes.norm_tuning,
    "lora": lambda block: recipes.lora(block, ["*.query", "*.value"], rank=4, alpha=8),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """MiniLM's first two layers. The others are alike, and JAX would compile each."""
    folder = tmp_path_factory.mktemp("minilm")
    config = json.loads(Path(hf_hub_download(MINILM, "config.json")).read_text())
    (folder / "config.json").write_text(json.dumps(config | NO_DROPOUT | {"num_hidden_layers": 2}))
    arrays = load_file(hf_hub_download(MINILM, "model.safetensors"))
    kept = {name: array for name, array in arrays.items() if not re.search(r"layer\.[2-5]", name)}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@cache
def peer_run(folder, name):
    """The trainable count and five losses, from the initial values that torch gets here."""
    torch, transformers, peft = need_torch(), *map(pytest.importorskip, ("transformers", "peft"))
    ours = RECIPES[name](classifier(uf.load(folder, engine="torch"), 384))
    model = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False)
    if name == "lora":
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["query", "value"])
        model = peft.inject_adapter_in_model(config, model)
    for path, value in model.named_parameters():
        if "lora_A" in path:
            value.data = torch.tensor(ours["base." + path.replace(".default", "")].numpy())
        elif name != "lora":
            value.requires_grad = (".bias" if name == "bitfit" else "LayerNorm") in path
    head = [torch.tensor(p.numpy(), requires_grad=True) for p in ours.parameters("head")]
    trained = [*head, *(value for value in model.parameters() if value.requires_grad)]
    optimizer, losses = torch.optim.AdamW(trained, lr=1e-3), []
    ids, mask = (torch.tensor(array) for array in X.values())
    for _ in range(5):
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
        pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        loss = torch.nn.functional.cross_entropy(pooled @ head[0].T + head[1], torch.tensor(Y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(value.numel() for value in trained), losses


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_its_peers_count_and_falling_losses_under_a_clean_audit(
    uf_engine, folder, name
):
    count, expected = peer_run(folder, name)
    block = RECIPES[name](classifier(uf.load(folder, engine=uf_engine), 384))
    assert sum(p.size for p in block.parameters() if p.trainable) == count
    trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(1e-3))
    with uf.audit(block, fail_on=("moved", "stuck")):
        losses = [float(trainer.step(X, Y)) for _ in range(5)]
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
    assert losses[-1] < 0.9 * losses[0]
    if name == "lora":
        tuned = block.predict(**X)
        np.testing.assert_allclose(recipes.merge(block).predict(**X), tuned, atol=1e-5)


def test_a_lora_step_multiplies_no_more_than_pefts(folder):
    torch, transformers, peft = need_torch(), *map(pytest.importorskip, ("transformers", "peft"))
    from torch.utils.flop_counter import FlopCounterMode

    def flops(run):
        with FlopCounterMode(display=False) as counter:
            run(**{name: torch.tensor(array) for name, array in X.items()}).sum().backward()
        return counter.get_total_flops()

    ours = RECIPES["lora"](uf.load(folder, engine="torch")).native
    model = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["query", "value"])
    theirs = peft.inject_adapter_in_model(config, model)
    assert 0 < flops(ours) <= flops(lambda **x: theirs(**x).last_hidden_state)
