"""What `save_pretrained` writes of a model with our layers, and a Trainer that resumes from it."""

import copy
import json
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import unifreeze as uf

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::torch")

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
IDS = torch.arange(24).view(8, 3) % 10
PIXELS = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def llama():
    config = transformers.LlamaConfig(vocab_size=10, tie_word_embeddings=True, **SIZES)
    return transformers.LlamaForCausalLM(config), {"input_ids": IDS, "labels": IDS}


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=10, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": IDS, "labels": IDS}


def bert():
    config = transformers.BertConfig(vocab_size=10, **SIZES)
    return transformers.BertForMaskedLM(config), {"input_ids": IDS, "labels": IDS}


def vit():
    config = transformers.ViTConfig(image_size=4, patch_size=2, **SIZES)
    inputs = {"pixel_values": PIXELS, "labels": torch.arange(8) % 2}
    return transformers.ViTForImageClassification(config), inputs


def adapted(make, targets=None, dtype=torch.float32):
    torch.manual_seed(0)
    model, inputs = make()
    block = uf.wrap(model.to(dtype).eval(), was_loaded=True)
    return uf.recipes.lora(block, targets or uf.kind("linear"), rank=2), inputs


def with_updates(model, size=0.1):
    for name, tensor in model.named_parameters():
        if "lora_" in name:
            nn.init.normal_(tensor, std=size)
    return model


def train(model, inputs, folder, resume=None, callbacks=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    examples = [{name: part[at] for name, part in inputs.items()} for at in range(8)]
    trainer = transformers.Trainer(model, arguments, None, examples, examples, callbacks=callbacks)
    trainer.train(resume and str(folder / resume))
    return model.state_dict()


@pytest.mark.parametrize(
    ("make", "targets"),
    [(llama, None), (llama, "*.embed_tokens"), (t5, None), (bert, None), (vit, None)],
)
def test_a_save_opens_as_the_same_model(tmp_path, make, targets):
    block, inputs = adapted(make, targets)
    model = with_updates(block.native)
    expected = model(**inputs).logits
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(**inputs).logits, expected)
    again, _ = adapted(make, targets)
    again.load_weights(tmp_path)
    torch.testing.assert_close(again.native(**inputs).logits, expected)


def test_a_small_update_over_bfloat16_is_kept(tmp_path):
    block, _ = adapted(llama, "*.q_proj", torch.bfloat16)
    layer = with_updates(block.native, 0.001).model.layers[0].self_attn.q_proj
    block.native.save_pretrained(tmp_path)
    opened = type(block.native).from_pretrained(tmp_path).model.layers[0].self_attn.q_proj
    update = 16 / 2 * layer.lora_B.weight @ layer.lora_A.weight
    torch.testing.assert_close(opened.weight - layer.base_layer.weight, update, atol=1e-8, rtol=0)


@pytest.mark.parametrize("make", [llama, vit])
def test_a_run_resumes_with_its_adapters(tmp_path, make):
    (first, inputs), (second, _) = adapted(make), adapted(make)
    whole = train(first.native, inputs, tmp_path)
    torch.testing.assert_close(train(second.native, inputs, tmp_path, "checkpoint-2"), whole)


def test_the_best_adapters_are_loaded_at_the_end(tmp_path):
    class Worsening(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **given):
            metrics["eval_loss"] = state.global_step

    block, inputs = adapted(vit)
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    train(block.native, inputs, tmp_path, callbacks=[Worsening()], **options)
    best, last = (
        type(block.native).from_pretrained(tmp_path / f"checkpoint-{step}")(**inputs).logits
        for step in (2, 4)
    )
    torch.testing.assert_close(block.native.eval()(**inputs).logits, best)
    assert not torch.allclose(best, last, atol=1e-4)


def renamed(file, old, new):
    state = safetensors.load(file.read_bytes())
    safetensors.save_file({name.replace(old, new): x for name, x in state.items()}, file)


def test_adapters_under_other_names_are_refused(tmp_path):
    (first, inputs), (second, _) = adapted(llama), adapted(llama)
    train(first.native, inputs, tmp_path)
    renamed(tmp_path / "checkpoint-2/model.safetensors", "q_proj", "query")
    with pytest.raises(uf.CheckpointError, match=r"query.*none for.*q_proj"):
        train(second.native, inputs, tmp_path, "checkpoint-2")


def test_under_the_callback_released_layers_resume_or_are_refused(tmp_path):
    from unifreeze_torch.transformers import FreezeCallback

    def run(resume=None):
        torch.manual_seed(0)
        model, inputs = vit()
        block = uf.wrap(model, was_loaded=True).unfreeze("*.weight")
        return train(model, inputs, tmp_path, resume, [FreezeCallback(block)])

    whole = run()
    torch.testing.assert_close(run("checkpoint-2"), whole)
    renamed(tmp_path / "checkpoint-2/model.safetensors", "classifier", "head")
    with pytest.raises(uf.CheckpointError, match=r'not loaded "classifier\.'):
        run("checkpoint-2")


def test_a_bottleneck_resumes_but_never_opens_as_a_plain_model(tmp_path):
    def run(resume=None):
        torch.manual_seed(0)
        model, inputs = llama()
        block = uf.wrap(model, was_loaded=True)
        block.replace("model.norm", uf.nn.Sequential(block["model.norm"], uf.nn.Linear(8, 8)))
        return train(model, inputs, tmp_path, resume)

    whole = run()
    torch.testing.assert_close(run("checkpoint-2"), whole)
    with pytest.raises((ValueError, OSError), match="only-for-resuming"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-2")


def test_a_layer_that_does_more_than_multiply_is_refused(tmp_path):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, _ = llama()
    model.model.layers[0].mlp.up_proj.__class__ = Doubling
    uf.recipes.lora(uf.wrap(model), "*.up_proj")
    with pytest.raises(uf.CheckpointError, match="up_proj"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_of_diffusers_is_saved_merged(tmp_path, monkeypatch):
    class ModelMixin(nn.Sequential):
        """Saves as diffusers' class does, which takes no state_dict."""

        def save_pretrained(self, save_directory, is_main_process=True, **kwargs):
            Path(save_directory, "config.json").write_text(json.dumps({}))
            safetensors.save_file(self.state_dict(), Path(save_directory, "model.safetensors"))

    home = types.SimpleNamespace(ModelMixin=ModelMixin)
    monkeypatch.setitem(sys.modules, "diffusers.models.modeling_utils", home)
    model = ModelMixin(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    plain = copy.deepcopy(model)
    uf.recipes.lora(uf.wrap(model), ["0", "2"])
    with_updates(model).save_pretrained(tmp_path)
    plain.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"), strict=False)
    torch.testing.assert_close(plain(PIXELS), model(PIXELS))
