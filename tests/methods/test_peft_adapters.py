"""Every array and option of an adapter of PEFT's is followed, or refused by name."""

import copy
import json

import pytest
from safetensors.numpy import load_file, save_file

import unifreeze as uf
from support import changed, values
from support.families import assert_same, inputs, predict, run, stock
from support.methods import need_torch
from unifreeze.recipes import load_adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
BOTH_TABLES = {"embed_tokens": [3, 7], "lm_head": [4, 5]}


def adapted(folder, family="llama", head="causal", **options):
    """The base, and PEFT's model over a copy of it."""
    torch, peft = need_torch(), pytest.importorskip("peft")
    model = stock(folder / "base", family, head, tie_word_embeddings=True)
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, **options)).eval()
    for tensor in tuned.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model, tuned


def assert_refused(folder, message):
    block = uf.load(folder / "base", engine="torch")
    before, flags = values(block), block.get_trainable()
    with pytest.raises(uf.CheckpointError, match=message):
        load_adapter(block, folder / "adapter")
    assert block.get_trainable() == flags and not changed(block, before)


@pytest.mark.parametrize(
    "family, head, options",
    [
        ("llama", "causal", {"layers_to_transform": [1]}),
        ("llama", "causal", {"layers_to_transform": 0, "layers_pattern": "layers"}),
        ("llama", "causal", {"target_modules": r".*\.1\.mlp\..*_proj"}),
        ("llama", "causal", {"exclude_modules": ["layers.0.self_attn.q_proj"]}),
        ("llama", "causal", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", "causal", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", "causal", {"trainable_token_indices": {"embed_tokens": [7, 3]}}),
        ("llama", "causal", {"trainable_token_indices": [3], "target_modules": ["lm_head"]}),
        ("gpt2", "causal", {"bias": "lora_only", "fan_in_fan_out": True}),
        ("roberta", "sequence", {"task_type": "SEQ_CLS", "target_modules": ["dense"]}),
    ],
)
def test_an_option_gives_pefts_outputs(tmp_path, family, head, options):
    (model, tuned), x = adapted(tmp_path, family, head, **options), inputs(family)
    block = load_adapter(uf.load(tmp_path / "base", engine="torch"), tmp_path / "adapter")
    assert_same(predict(block, x), run(tuned, x), x, 1e-4)
    load_adapter(uf.wrap(model, was_loaded=True), tmp_path / "adapter")
    assert_same(run(model, x).detach().numpy(), run(tuned, x), x, 1e-4)


def test_an_adapter_of_the_bare_model_asks_nothing_of_a_head(tmp_path):
    (_, tuned), x = (
        adapted(tmp_path, "roberta", "bare", target_modules=["dense"]),
        inputs("roberta"),
    )
    block = uf.load(tmp_path / "base", engine="torch", task="sequence", classes=2)
    load_adapter(block, tmp_path / "adapter")
    assert block["classifier.dense.weight"].trainable
    assert_same(predict(block["roberta"], x), run(tuned, x), x)


@pytest.mark.parametrize(
    "family, head, options, lost, message",
    [
        ("llama", "causal", {}, "layers.1.self_attn.v_proj", r"LoRA of .*1\.self_attn\.v_proj"),
        ("llama", "causal", {}, "q_proj", r"LoRA of .*q_proj"),
        ("llama", "causal", {"modules_to_save": ["norm"]}, "lora_", "holds no LoRA"),
        ("llama", "causal", {}, "1.self_attn.v_proj.lora_A", r"v_proj\.lora_A"),
        ("llama", "causal", {"trainable_token_indices": [3]}, "token_adapter", "its tokens"),
        ("llama", "causal", {"modules_to_save": ["norm"]}, "model.norm", r"model\.norm\.weight"),
        ("bert", "sequence", {"task_type": "SEQ_CLS"}, "classifier", r"classifier\.weight"),
        ("bert", "bare", {"bias": "all"}, "embeddings.LayerNorm", 'bias="all"'),
        ("vit", "image", {"target_modules": ["q_proj", "query"]}, ".1.", r"LoRA of .*\.1\."),
    ],
)
def test_a_file_that_lacks_a_part_is_refused(tmp_path, family, head, options, lost, message):
    adapted(tmp_path, family, head, **options)
    file = tmp_path / "adapter/adapter_model.safetensors"
    kept = {name: array.copy() for name, array in load_file(file).items() if lost not in name}
    file.unlink()
    save_file(kept, file)
    assert_refused(tmp_path, message)


def test_a_config_that_says_something_else_than_its_file_is_refused(tmp_path):
    adapted(tmp_path, trainable_token_indices=[3, 7])
    file = tmp_path / "adapter/adapter_config.json"
    config = json.loads(file.read_text())
    for change, message in (
        ({"target_modules": ["q_proj"]}, "v_proj.*leave out"),
        ({"layers_to_transform": [0]}, r"layers\.1.*leave out"),
        ({"r": 4}, "check the ranks"),
        ({"r": 0}, "r=0"),
        ({"rank_pattern": {"v_proj": 1}}, "v_proj.*check the ranks"),
        ({"trainable_token_indices": None}, "which its config lacks"),
        ({"trainable_token_indices": [-1, 3]}, "trainable_token_indices"),
        ({"target_modules": "("}, "adapter_config.json"),
        ({"bias": "some"}, "bias='some'"),
        ({"kasa_config": {}}, "kasa_config"),
        ({"a_later_option": 3}, "a_later_option=3"),
    ):
        file.write_text(json.dumps(config | change))
        assert_refused(tmp_path, message)


@pytest.mark.parametrize("tokens", [BOTH_TABLES, {"lm_head": [4]}])
def test_tokens_that_part_a_tied_table_are_refused(tmp_path, tokens):
    adapted(tmp_path, trainable_token_indices=tokens)
    assert_refused(tmp_path, "is tied in the model")


def test_the_names_of_classes_come_with_a_head(tmp_path):
    adapted(tmp_path, "bert", "sequence", task_type="SEQ_CLS")
    file, labels = tmp_path / "adapter/adapter_config.json", {"0": "no", "1": "yes"}
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"auto_mapping": {"id2label": labels}})
    )
    block = load_adapter(uf.load(tmp_path / "base", engine="torch"), tmp_path / "adapter")
    block.export(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["id2label"] == labels
