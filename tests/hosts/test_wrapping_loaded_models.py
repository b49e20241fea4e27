"""What `wrap(was_loaded=True)` takes for new, in the models of transformers and PEFT."""

import pytest

import unifreeze as uf

transformers = pytest.importorskip("transformers")


def trainable(model):
    return {name for name, tensor in model.named_parameters() if tensor.requires_grad}


def bert(cls):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return cls(transformers.BertConfig(vocab_size=10, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("saved", ["BertForSequenceClassification", "BertModel"])
def test_a_head_of_another_size_trains_like_one_that_was_missing(tmp_path, saved):
    bert(getattr(transformers, saved)).save_pretrained(tmp_path)
    model, loading = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path, num_labels=3, ignore_mismatched_sizes=True, output_loading_info=True
    )
    uf.wrap(model, was_loaded=True, new=loading)
    assert trainable(model) == {"classifier.weight", "classifier.bias"}


def test_a_whole_load_leaves_nothing_new_and_other_dicts_are_refused(tmp_path):
    bert(transformers.BertModel).save_pretrained(tmp_path)
    model, loading = transformers.BertModel.from_pretrained(tmp_path, output_loading_info=True)
    with pytest.raises(uf.PolicyError, match="output_loading_info"):
        uf.wrap(model, was_loaded=True, new={"pooler": True})
    with pytest.raises(uf.PolicyError, match="was_loaded"):
        uf.wrap(model, new=loading)
    assert all(tensor.requires_grad for tensor in model.parameters())
    uf.wrap(model, was_loaded=True, new=loading)
    assert not trainable(model)


@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_the_loading_info_finds_its_values_in_a_peft_model(tmp_path, method):
    peft = pytest.importorskip("peft")
    bert(transformers.BertForMaskedLM).save_pretrained(tmp_path)  # which has no pooler
    base, loading = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path, output_loading_info=True
    )
    missing = {base.get_parameter(key) for key in loading["missing_keys"]}
    loaded = set(base.parameters()) - missing
    config = {
        "lora": peft.LoraConfig(task_type="SEQ_CLS", target_modules=["dense"]),
        "prompt": peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
    }[method]
    model = peft.get_peft_model(base, config)
    by_peft = trainable(model)
    block = uf.wrap(model, was_loaded=True, new=loading)
    assert len(missing) == 4 and trainable(model) == by_peft
    assert {x for path, x in model.named_parameters() if block[path].was_loaded} == loaded


METHODS = {
    "lora": ("LoraConfig", {"modules_to_save": ["lm_head"]}),
    "dora": ("LoraConfig", {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}),
    "tokens": ("LoraConfig", {"trainable_token_indices": [1, 2]}),
    "for inference": ("LoraConfig", {"inference_mode": True}),
    "ia3": ("IA3Config", {}),
    "vera": ("VeraConfig", {"r": 2}),
    "norms": ("LNTuningConfig", {}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 2}),
    "adaption": ("AdaptionPromptConfig", {"adapter_len": 2, "adapter_layers": 1}),
}


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("method", METHODS)
def test_pefts_adapters_keep_their_flags_and_the_base_is_frozen(method):
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=10, num_hidden_layers=1, **sizes)
    )
    loaded = list(base.parameters())
    name, options = METHODS[method]
    model = peft.get_peft_model(base, getattr(peft, name)(task_type="CAUSAL_LM", **options))
    by_peft = trainable(model)
    assert bool(by_peft) == (method != "for inference")
    for tensor in loaded:
        tensor.requires_grad = True
    uf.wrap(model, was_loaded=True)
    assert trainable(model) == by_peft
    assert not any(tensor.requires_grad for tensor in loaded)
