"""An export loses no value, tie or small update, no companion, and no file of the user's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import unifreeze as uf
from support.architectures import BY_NAME, opened_base, output_of, prepared, tokenizer, untie
from support.families import auto, inputs, library, predict, run, stock, tiny_text_model
from support.methods import need_torch

FORMATS = ["transformers", "peft"]
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def with_lora(block, targets="*.q_proj", size=0.1, **options):
    """As if it had trained."""
    rng = np.random.default_rng(0)
    for value in uf.recipes.lora(block, targets, **{"rank": 2} | options).parameters():
        if "lora_" in value.path:
            value.assign(rng.normal(0, size, value.shape))
    return block


def on_base(base, adapter):
    return pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter)


def read(file):
    return json.loads(Path(file).read_text())


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def assert_close(ours, theirs):
    need_torch().testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_an_untouched_flan_t5_keeps_its_output_layer_and_its_ties(tmp_path):
    flan = BY_NAME["T5ForConditionalGeneration-untie"]
    model = opened_base(flan, tmp_path / "base")
    uf.wrap(model).export(tmp_path / "out")
    again, x = type(model).from_pretrained(tmp_path / "out"), prepared(flan, tmp_path / "out")
    assert output_of(again, x).equal(output_of(model, x))
    assert again.lm_head.weight is not again.shared.weight
    assert again.encoder.embed_tokens.weight is again.shared.weight


@pytest.mark.parametrize("tied", [True, False])
def test_the_tensors_decide_the_ties_of_a_model_that_was_changed_by_hand(tmp_path, tied):
    stock(tmp_path / "base", "llama", "causal", tie_word_embeddings=not tied)
    model, x = auto("causal").from_pretrained(tmp_path / "base"), inputs("llama")
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    else:
        untie(model)
    block = with_lora(uf.wrap(model, was_loaded=True))
    block.unfreeze("model.embed_tokens", rows=[3])
    block["model.embed_tokens.weight"].assign(block["model.embed_tokens.weight"].numpy() * 1.5)
    block.export(tmp_path / "whole"), block.export(tmp_path / "adapter", "peft")
    assert read(tmp_path / "whole/config.json")["tie_word_embeddings"] is tied
    assert_close(run(auto("causal").from_pretrained(tmp_path / "whole"), x), run(model, x))
    base = auto("causal").from_pretrained(tmp_path / "base")
    assert_close(run(on_base(base, tmp_path / "adapter"), x), run(model, x))


@pytest.mark.parametrize(
    "name",
    [
        "LlamaForCausalLM",
        "LlamaForCausalLM-untie",
        "Gemma2ForCausalLM",
        "MistralForCausalLM",
        "BartForConditionalGeneration",
        "T5ForConditionalGeneration",
    ],
)
def test_tokens_that_were_added_before_the_wrap_are_kept(tmp_path, name):
    model = opened_base(BY_NAME[name], tmp_path / "base")
    x = prepared(BY_NAME[name], tmp_path / "base")
    x["input_ids"][:, 2] = 21
    model.resize_token_embeddings(22, mean_resizing=False)
    block = with_lora(uf.wrap(model, was_loaded=True), "*.q" if "T5" in name else "*.q_proj")
    block.export(tmp_path / "whole"), block.export(tmp_path / "adapter", "peft")
    base = type(model).from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(22, mean_resizing=False)
    for again in (on_base(base, tmp_path / "adapter"), base.from_pretrained(tmp_path / "whole")):
        assert_close(output_of(again, x), output_of(model, x))


def test_an_adapter_holds_a_head_that_nobody_marked_as_new_and_its_class_names(tmp_path):
    stock(tmp_path / "base", "bert", "masked")
    names, x = {0: "no", 1: "yes", 2: "é"}, inputs("bert")
    model = auto("sequence").from_pretrained(tmp_path / "base", id2label=names)
    block = with_lora(uf.wrap(model, was_loaded=True), "*.query")
    state = need_torch().get_rng_state()
    block.export(tmp_path / "wrapped", "peft")
    assert need_torch().get_rng_state().equal(state)
    loaded = uf.load(tmp_path / "base", engine="torch", task="sequence", classes=[*names.values()])
    with_lora(loaded, "*.query").export(tmp_path / "loaded", "peft")
    for name in ("loaded", "wrapped"):
        config = pytest.importorskip("peft").PeftConfig.from_pretrained(tmp_path / name)
        labels = {int(at): label for at, label in config.auto_mapping["id2label"].items()}
        base = auto("sequence").from_pretrained(tmp_path / "base", id2label=labels)
        assert base.config.id2label == names
    assert_close(run(on_base(base, tmp_path / "wrapped"), x), run(model, x))


def test_what_the_class_would_not_give_back_is_refused_by_path(tmp_path):
    torch, out = need_torch(), tmp_path / "out"

    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = stock(tmp_path / "base", "bert", "sequence")
    model.bert.register_buffer("centre", torch.ones(3))
    with pytest.raises(uf.CheckpointError, match=r'"bert\.centre"'):
        uf.wrap(model).export(out)
    model.classifier = Doubling(16, 2)
    with pytest.raises(uf.CheckpointError, match='"classifier" is not the layer'):
        uf.wrap(model).export(out)
    model = auto("sequence").from_pretrained(tmp_path / "base")
    model.bert.encoder.layer[1].attention.self.query.weight.data += 1
    with pytest.raises(uf.CheckpointError, match=r"layer\.1\.attention\.self\.query.* differ"):
        with_lora(uf.wrap(model, was_loaded=True), "*.query").export(out, "peft")
    assert not out.exists()


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_small_update_over_bfloat16_is_not_rounded_away(tmp_path, wrapped):
    torch = need_torch()
    stock(tmp_path / "base", "llama", "causal").bfloat16().save_pretrained(tmp_path / "base")
    model = auto("causal").from_pretrained(tmp_path / "base")
    before = model.model.layers[0].self_attn.q_proj.weight.detach().float()
    block = uf.wrap(model) if wrapped else uf.load(tmp_path / "base", engine="torch", dtype="auto")
    if wrapped:
        block.export(tmp_path / "same")
        assert auto("causal").from_pretrained(tmp_path / "same").dtype == torch.bfloat16
    with_lora(block, size=0.003, alpha=2).export(tmp_path / "out")
    down, up = (block[f"model.layers.0.self_attn.q_proj.lora_{x}.weight"].numpy() for x in "AB")
    again = auto("causal").from_pretrained(tmp_path / "out")
    update = again.model.layers[0].self_attn.q_proj.weight.detach() - before
    assert np.abs(update.numpy() - up @ down).sum() < 0.01 * np.abs(up @ down).sum()


def test_an_adapter_has_one_rank_and_one_scale(uf_engine, tmp_path):
    base, x = stock(tmp_path / "base", "llama", "causal"), inputs("llama")
    block = with_lora(uf.load(tmp_path / "base", engine=uf_engine), rank=2, alpha=3)
    with_lora(block, ["*.v_proj", "model.embed_tokens"], rank=5, alpha=1)
    with_lora(block, "*.o_proj", rank=3, rslora=True).export(tmp_path / "out", "peft")
    config = read(tmp_path / "out/adapter_config.json")
    assert config["r"] == 5 and not (config.get("rank_pattern") or config.get("alpha_pattern"))
    theirs = run(on_base(base, tmp_path / "out"), x).detach().numpy()
    np.testing.assert_allclose(predict(block, x)[0], theirs[0], atol=1e-4)


def test_no_export_is_made_while_the_adapters_are_off(tmp_path):
    block = with_lora(uf.wrap(stock(tmp_path / "base", "llama", "causal")))
    with uf.recipes.adapters_off(block), pytest.raises(uf.UnifreezeError, match="be exported"):
        block.export(tmp_path / "out")


def test_generation_settings_that_transformers_would_not_save_are_kept(tmp_path):
    model = stock(tmp_path / "base", "llama", "causal")
    model.generation_config.temperature = 0.5  # without do_sample, as many published models have
    uf.wrap(model).export(tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json")["temperature"] == 0.5


COMPANIONS = {
    "modules.json": "[]",
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "dense",
    "additional_chat_templates/tools.jinja": "tools",
    "chat_template.jinja": "chat",
    "preprocessor_config.json": "{}",
    "spiece.model": "pieces",
    "of_a_later_release.json": "{}",
    "LICENSE": "terms",
}
OTHERS = [".env", "README.md", "train.csv", "train.py", "optimizer.pt", "trainer_state.json"]
OTHERS += ["onnx/config.json", "checkpoint-5/vocab.txt", "tf_model.h5", "train.json"]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("wrapped", [True, False])
def test_every_companion_comes_along_and_nothing_else(tmp_path, form, wrapped):
    stock(base := tmp_path / "base", "bert", "bare")
    write(base, COMPANIONS | dict.fromkeys(OTHERS, "private"))
    if wrapped:
        block = uf.wrap(auto("bare").from_pretrained(base), was_loaded=True)
    else:
        block = uf.load(base, engine="torch")
    with_lora(block, "*.query").export(out := tmp_path / "out", form)
    assert {name: (out / name).read_text() for name in COMPANIONS} == COMPANIONS
    assert not [name for name in OTHERS if (out / name).exists()]


@pytest.mark.parametrize("exported_before", [False, True])
def test_the_users_tokenizer_gets_none_of_the_bases_files(tmp_path, exported_before):
    base, out = tiny_text_model(tmp_path / "base"), tmp_path / "out"
    write(base, {"special_tokens_map.json": '{"eos_token": "[SEP]"}', "modules.json": "[]"})
    block = uf.load(base, engine="torch")
    if exported_before:
        block.export(out)
    else:
        write(base, {"chat_template.jinja": "the base's"})
    own = library().AutoTokenizer.from_pretrained(base)
    own.eos_token, own.chat_template = "day", None
    own.save_pretrained(out)
    for _ in range(2):
        block.export(out, overwrite=True)
        again = library().AutoTokenizer.from_pretrained(out)
        assert (again.eos_token, again.chat_template) == ("day", None)
        assert again("a good day") == own("a good day") and (out / "modules.json").exists()


def test_a_bare_vocabulary_gets_the_bases_settings_and_keeps_its_tokens(tmp_path):
    base, own = tiny_text_model(tmp_path / "base"), tokenizer()
    write(base, {"chat_template.jinja": "chat", "vocab.txt": "other"})
    own.add_tokens(["<new>"])
    (out := tmp_path / "out").mkdir()
    own.backend_tokenizer.save(str(out / "tokenizer.json"))
    uf.load(base, engine="torch").export(out)
    again = library().AutoTokenizer.from_pretrained(out)
    assert again("a <new>") == own("a <new>") and again.chat_template == "chat"


def test_the_bases_processor_does_not_overrule_the_users_preprocessor(tmp_path):
    stock(base := tmp_path / "base", "vit", "image")
    settings = {"image_processor_type": "ViTImageProcessor", "image_mean": [0.1] * 3}
    write(base, {"processor_config.json": json.dumps({"image_processor": settings, "patch": 4})})
    own = json.dumps(settings | {"image_mean": [0.9] * 3})
    write(out := tmp_path / "out", {"preprocessor_config.json": own})
    uf.load(base, engine="torch").export(out)
    assert library().ImageProcessingMixin.get_image_processor_dict(out)[0] == json.loads(own)
    assert read(out / "processor_config.json") == {"patch": 4}


def test_weights_are_replaced_only_when_told_and_take_their_companions_along(tmp_path):
    first, second, out = (tmp_path / name for name in ("first", "second", "out"))
    tiny_text_model(first), stock(second, "bert", "bare", vocab_size=30)
    write(second, {"vocab.txt": "second"}), write(out, {"notes.txt": "mine"})
    uf.load(first, engine="torch").export(out)
    before = (out / "model.safetensors").read_bytes()
    with pytest.raises(uf.CheckpointError, match="overwrite=True"):
        uf.load(second, engine="torch").export(out)
    assert (out / "model.safetensors").read_bytes() == before
    uf.load(second, engine="torch").export(out, overwrite=True)
    names = {path.name for path in out.glob("[!.]*")}
    assert names == {"config.json", "model.safetensors", "notes.txt", "vocab.txt"}


def test_a_base_that_is_gone_is_refused_until_the_folder_has_a_tokenizer(tmp_path):
    base, out = tiny_text_model(tmp_path / "base", head="sequence"), tmp_path / "out"
    block = uf.load(base, engine="torch")
    shutil.rmtree(base)
    with pytest.raises(uf.CheckpointError, match=r"no longer there.* save yours"):
        block.export(out)
    assert not out.exists()
    tokenizer().save_pretrained(out)
    block.export(out)


@pytest.mark.parametrize("wrapped", [True, False])
def test_no_file_holds_a_path_made_absolute(tmp_path, monkeypatch, wrapped):
    monkeypatch.chdir(tmp_path)
    tiny_text_model(tmp_path / "local", head="sequence")
    if wrapped:
        block = uf.wrap(auto("sequence").from_pretrained("./local"), was_loaded=True)
    else:
        block = uf.load("./local", engine="torch")
    with_lora(block, "*.query")
    for form in FORMATS:
        block.export(form, form)
        assert not [x for x in Path(form).iterdir() if bytes(tmp_path) in x.read_bytes()]
    assert read("peft/adapter_config.json")["base_model_name_or_path"] == "./local"


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """Two commits of a model, as `hf download` leaves them, and no network."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    home = tmp_path / "hub/models--someone--model"
    folders = {"main": home / "snapshots" / ("a" * 40), "v2": home / "snapshots" / ("b" * 40)}
    for (branch, folder), spread in zip(folders.items(), (0.02, 0.5), strict=True):
        stock(folder, "llama", "causal", initializer_range=spread)
        write(folder, {"tokenizer.json": "{}", "additional_chat_templates/a.jinja": branch})
        write(home, {f"refs/{branch}": folder.name})
    return folders


@pytest.mark.parametrize("wrapped, branch", [(True, "main"), (True, "v2"), (False, "v2")])
def test_offline_the_companions_and_the_adapter_are_of_the_loaded_revision(
    tmp_path, snapshots, wrapped, branch
):
    if wrapped:
        model = auto("causal").from_pretrained("someone/model", revision=branch)
        block = uf.wrap(model, was_loaded=True)
    else:
        block = uf.load("someone/model", engine="torch", revision=branch)
    with_lora(block)
    for form in FORMATS:
        block.export(tmp_path / form, form)
        assert (tmp_path / form / "additional_chat_templates/a.jinja").read_text() == branch
    config = read(tmp_path / "peft/adapter_config.json")
    assert config["base_model_name_or_path"] == "someone/model"
    assert config["revision"] == snapshots[branch].name and not config["modules_to_save"]


def test_revisions_that_the_weights_cannot_tell_apart_must_be_named(tmp_path, snapshots):
    shutil.copy(snapshots["main"] / "model.safetensors", snapshots["v2"])
    model = auto("causal").from_pretrained("someone/model", revision="v2")
    model.config._commit_hash = None  # as newer releases of transformers have it
    with pytest.raises(uf.CheckpointError, match="name_or_path"):
        uf.wrap(model).export(tmp_path / "out")
    model.name_or_path = f"someone/model@{snapshots['v2'].name}"
    uf.wrap(model).export(tmp_path / "out")
    assert (tmp_path / "out/additional_chat_templates/a.jinja").read_text() == "v2"


def test_offline_a_tokenizer_that_was_never_downloaded_is_not_left_out(tmp_path, snapshots):
    shutil.rmtree(snapshots["main"] / "additional_chat_templates")
    (snapshots["main"] / "tokenizer.json").unlink()
    with pytest.raises(uf.CheckpointError, match="would have no tokenizer"):
        uf.load("someone/model", engine="torch").export(tmp_path / "out")


def test_new_tokens_over_a_base_whose_config_wrongly_says_tied(uf_engine, tmp_path):
    model = stock(tmp_path / "base", "llama", "causal", tie_word_embeddings=True)
    untie(model), model.save_pretrained(tmp_path / "base")
    block, x = with_lora(uf.load(tmp_path / "base", engine=uf_engine)), inputs("llama")
    table = block["model.embed_tokens.weight"]
    rows = table.numpy()
    rows[x["input_ids"][0]] += 1
    table.assign(rows)
    block.export(tmp_path / "whole"), block.export(tmp_path / "adapter", "peft")
    whole, base = (auto("causal").from_pretrained(tmp_path / name) for name in ("whole", "base"))
    for again in (whole, on_base(base, tmp_path / "adapter")):
        np.testing.assert_allclose(predict(block, x)[0], run(again, x)[0].detach(), atol=1e-4)


def test_a_16_bit_model_keeps_its_merged_layers_and_its_float32_head(tmp_path):
    model = stock(tmp_path / "base", "bert", "sequence").bfloat16()
    block = uf.wrap(model).replace("classifier", uf.nn.Linear(16, 2))
    uf.recipes.merge(with_lora(block, "*.query", size=0.003)).export(tmp_path / "out")
    again = auto("sequence").from_pretrained(tmp_path / "out").state_dict()
    assert model.classifier.weight.dtype == need_torch().float32
    assert all(again[path].equal(value.float()) for path, value in model.state_dict().items())


def wrapped_llama(folder, **options):
    stock(folder, "llama", "causal")
    model = auto("causal").from_pretrained(folder, **options)
    return model, with_lora(uf.wrap(model, was_loaded=True))


@pytest.mark.parametrize(
    "options, words",
    [
        ({"num_hidden_layers": 1}, "num_hidden_layers"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_an_adapter_over_other_options_than_its_bases_is_refused(tmp_path, options, words):
    model, block = wrapped_llama(tmp_path / "base", **options)
    with pytest.raises(uf.CheckpointError, match=f"{words}.* adapter cannot hold"):
        block.export(tmp_path / "adapter", "peft")
    block.export(tmp_path / "whole")
    x = inputs("llama")
    assert_close(run(auto("causal").from_pretrained(tmp_path / "whole"), x), run(model, x))


def test_what_only_training_or_generation_reads_may_differ_from_the_base(tmp_path):
    model, block = wrapped_llama(tmp_path / "base", attention_dropout=0.2)
    model.config.update({"use_cache": False, "pad_token_id": 2, "attention_dropout": 0.3})
    model.gradient_checkpointing_enable()
    for form in FORMATS:
        block.export(tmp_path / form, form)


LATE_CHANGES = {
    "inv_freq|rope_parameters": lambda m: m.config.rope_parameters.update(rope_theta=50.0),
    "inv_freq": lambda m: m.model.rotary_emb.inv_freq.div_(4),
    "variance_epsilon": lambda m: setattr(m.config, "rms_norm_eps", 0.1),
    "model.norm.variance_epsilon": lambda m: setattr(m.model.norm, "variance_epsilon", 0.1),
    "model.norm.* hook": lambda m: m.model.norm.register_forward_hook(lambda _, x, y: 2 * y),
}


@pytest.mark.parametrize("words", LATE_CHANGES)
def test_a_change_after_loading_that_no_file_holds_is_refused(tmp_path, words):
    model, block = wrapped_llama(tmp_path / "base")
    LATE_CHANGES[words](model)
    for form in FORMATS:
        with pytest.raises(uf.CheckpointError, match=words):
            block.export(tmp_path / form, form)
        assert not (tmp_path / form).exists()


def test_rotary_buffers_that_were_cast_or_that_follow_the_length_are_no_change(tmp_path):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, block = wrapped_llama(tmp_path / "base", rope_parameters=dynamic)
    model.bfloat16().float()(need_torch().ones(1, 200).long())
    block.export(tmp_path / "whole")


def test_an_adapter_from_a_checkpoint_names_no_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock("base", "llama", "causal")
    with_lora(uf.load(tmp_path / "base", engine="torch")).save("delta", delta=True)
    uf.load("delta", engine="torch").export("adapter", "peft")
    assert read("adapter/adapter_config.json")["base_model_name_or_path"] == "base"


def test_load_names_the_lora_in_what_save_pretrained_wrote(tmp_path):
    model, _ = wrapped_llama(tmp_path / "base")
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(uf.CheckpointError, match=r"parts of LoRA.*block\.export"):
        uf.load(tmp_path / "saved", engine="torch")


def test_an_adapter_that_peft_refuses_for_a_mamba_is_refused(tmp_path):
    config = library().MambaConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, state_size=2)
    model = auto("causal").from_config(config)
    block = with_lora(uf.wrap(model, was_loaded=True), "*.out_proj")
    with pytest.raises(uf.CheckpointError, match=r"PEFT refuses LoRA on .*out_proj"):
        block.export(tmp_path / "adapter", "peft")


def test_the_export_of_a_model_of_pefts_says_what_to_call(tmp_path):
    peft = pytest.importorskip("peft")
    model = stock(tmp_path / "base", "llama", "causal")
    block = uf.wrap(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    with pytest.raises(uf.CheckpointError, match="merge_and_unload"):
        block.export(tmp_path / "out")


def test_a_config_with_other_labels_than_its_head_has_is_refused(tmp_path):
    stock(tmp_path, "bert", "sequence")
    config = read(tmp_path / "config.json") | {"id2label": dict(enumerate("abc"))}
    write(tmp_path, {"config.json": json.dumps(config)})
    with pytest.raises(uf.CheckpointError, match="names 3 labels, and its head has 2"):
        uf.load(tmp_path, engine="torch")


@pytest.mark.parametrize("form", FORMATS)
def test_a_wrapped_models_relative_base_outlasts_a_change_of_directory(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    _, block = wrapped_llama("base")
    write(tmp_path, {"base/LICENSE": "ours", "sub/base/LICENSE": "", "sub/base/config.json": "{}"})
    monkeypatch.chdir("sub")
    uf.wrap(block.native).export("out", form)
    assert Path("out/LICENSE").read_text() == "ours"
