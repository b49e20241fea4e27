"""On stock text models, skipping padding gives the plain loop's losses and gradients."""

import re
from functools import partial

import pytest
import torch

import unifreeze as uf
from support.architectures import BART, DECODER, EXPERTS, GPT, IDS, OPT, T5, VIT, WHISPER
from support.families import CONFIGS, TEXT, library
from support.fast import FLAGS
from support.padding import SHARED, SKIPPED, batches, like_plain, no_thresholds, padded  # noqa: F401
from unifreeze_torch._prefix._verdicts import taking_loss_of

TEXT = TEXT | IDS
TWO_LAYERS = {"encoder_layers": 2, "decoder_layers": 2}
EAGER = {"attn_implementation": "eager"}
ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 7.0]}
LONG = {"original_max_position_embeddings": 8, "rope_scaling": ROPE, "sliding_window": None}
DYNAMIC = {"max_position_embeddings": 8, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}
SEQUENCES, TOKENS = "ForSequenceClassification", "ForTokenClassification"

UNREAD = {
    "bert": ("Bert" + SEQUENCES, TEXT),
    "bert-eager": ("Bert" + SEQUENCES, TEXT | EAGER),
    "bert-tokens": ("Bert" + TOKENS, TEXT),
    "bert-masked": ("BertForMaskedLM", TEXT),
    "roberta": ("Roberta" + SEQUENCES, TEXT),
    "xlm-roberta": ("XLMRoberta" + TOKENS, TEXT),
    "distilbert": ("DistilBert" + SEQUENCES, CONFIGS["distilbert"]),
    "albert": ("Albert" + SEQUENCES, TEXT | {"embedding_size": 8}),
    "electra": ("Electra" + SEQUENCES, TEXT | {"embedding_size": 8}),
    "mpnet": ("MPNet" + SEQUENCES, TEXT),
    "modernbert": (
        "ModernBert" + SEQUENCES,
        TEXT | {"cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    ),
    "gpt2": ("GPT2LMHeadModel", GPT | {"n_layer": 2}),
    "gpt2-classes": ("GPT2" + SEQUENCES, GPT | {"n_layer": 2}),
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-eager": ("LlamaForCausalLM", DECODER | EAGER),
    "llama-classes": ("Llama" + SEQUENCES, DECODER),
    "llama-dynamic": ("LlamaForCausalLM", DECODER | DYNAMIC),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 3}),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER),
    "phi3-longrope": ("Phi3ForCausalLM", DECODER | LONG),
    "opt": ("OPTForCausalLM", OPT),
    "gpt-neox": ("GPTNeoXForCausalLM", TEXT | {"rotary_pct": 0.5}),
    "starcoder2": ("Starcoder2ForCausalLM", DECODER),
    "t5": ("T5ForConditionalGeneration", T5 | {"num_layers": 2}),
    "bart": ("BartForConditionalGeneration", BART | TWO_LAYERS),
    "marian": ("MarianMTModel", BART | TWO_LAYERS),
}
# These read masked positions, or do what no rule knows.
READ = {
    "bert-answers": ("BertForQuestionAnswering", TEXT),
    "convbert": ("ConvBert" + SEQUENCES, TEXT | {"embedding_size": 16, "conv_kernel_size": 3}),
    "fnet": ("FNet" + SEQUENCES, TEXT),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 3}),
    "bloom": ("BloomForCausalLM", TEXT),
}


def stock(name, options, trains="top", dropout=False):
    cls = getattr(library(), name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**options)).train(dropout)
    for path, value in model.named_parameters():
        with torch.no_grad():
            value.add_(0.15 * torch.randn_like(value))
        in_body = path.startswith(f"{model.base_model_prefix}.") or "coder." in path
        on_top = re.search(r"(layers?|h|block)\.1\.", path) or not in_body
        chosen = {"all": True, "top": on_top, "head": not in_body, "maps": value.ndim == 2}[trains]
        value.requires_grad_(
            bool(chosen) and (trains == "all" or not re.search("embed|wte|wpe|shared", path))
        )
    return model


def own_loss(model, inputs, order):
    """The model's loss on labels that ignore padding. A decoder's also ignore the first token."""
    name, ids, mask = type(model).__name__, inputs["input_ids"], inputs["attention_mask"]
    if name.endswith("Answering"):
        return model(**inputs, start_positions=order % 2, end_positions=order % 2).loss
    if name.endswith(SEQUENCES):
        labels = order % 2
    elif model.config.is_encoder_decoder:
        labels = padded([[3 + place] * (2 + place % 3) for place in order.tolist()], fill=-100)
    else:
        labels = (ids % 2 if name.endswith(TOKENS) else ids).masked_fill(
            mask.cumsum(1) * mask < 2, -100
        )
    return model(**inputs, labels=labels).loss


@pytest.mark.parametrize("family", UNREAD)
def test_padding_is_skipped_in_frozen_and_trainable_layers(family):
    model = stock(*UNREAD[family])
    assert SKIPPED in like_plain(model, own_loss, batches(), skip_padding=True)


@pytest.mark.parametrize("family", UNREAD)
def test_with_padding_on_the_left_and_dropout_the_results_are_the_plain_loops(family):
    model = stock(*UNREAD[family], trains="maps", dropout=True)
    plan = like_plain(model, own_loss, list(batches("left"))[:3], skip_padding=True)
    # These classify by the first position, which is then padding.
    by_first = type(model).__name__.endswith(SEQUENCES) and not re.match("modern|gpt|llama", family)
    assert (SKIPPED in plan) != by_first, plan


@pytest.mark.parametrize("family", ["bert", "bert-eager", "distilbert", "gpt2", "llama", "bart"])
def test_where_only_the_loss_is_read_whole_layers_work_on_real_tokens_with_dropout(family):
    model = stock(*UNREAD[family], trains="maps", dropout=True)
    only_loss = partial(taking_loss_of, model)
    assert SKIPPED in like_plain(model, own_loss, list(batches())[:3], only_loss)


@pytest.mark.parametrize("family", READ)
def test_a_model_that_may_read_padding_runs_plain_and_the_plan_says_why(family):
    plan = like_plain(stock(*READ[family]), own_loss, list(batches())[:3], skip_padding=True)
    assert SKIPPED not in plan and "Padding is computed, because" in plan


@pytest.mark.parametrize(
    "family", ["bert", "bert-eager", "roberta", "mpnet", "modernbert", "llama-classes"]
)
@pytest.mark.parametrize("trains", ["head", "top"])
def test_a_text_hits_at_any_width(family, trains):
    cache = uf.Cache()
    like_plain(stock(*UNREAD[family], trains), own_loss, batches(), cache=cache, skip_padding=True)
    assert (cache.hits, cache.misses) == (12, 12)


def test_rotary_angles_that_follow_the_width_make_a_text_miss():
    cache = uf.Cache()
    model = stock(*UNREAD["phi3-longrope"])
    like_plain(model, own_loss, batches(), cache=cache, skip_padding=True)
    # The widths are 9, 16, 6, and then 4, 16, 7. The angles change beyond 8.
    assert (cache.hits, cache.misses) == (4, 20)


def test_a_decoder_that_finds_its_last_token_by_another_pad_id_runs_plain():
    data = list(batches())
    data[3][0]["input_ids"].masked_fill_(data[3][0]["attention_mask"] == 0, 2)
    plan = like_plain(stock(*UNREAD["llama-classes"]), own_loss, data, skip_padding=True)
    assert SKIPPED in plan and "__getitem__ may read masked positions" in plan


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_reference_made_at_inference_gives_the_logits_that_predict_each_real_token(side):
    with torch.inference_mode():
        model = stock(*UNREAD["llama"])

    def scored():
        for inputs, _ in batches(side):
            yield model(**inputs).logits[:, :-1][inputs["attention_mask"][:, 1:] > 0]

    with torch.no_grad():
        expected = list(scored())
        with uf.fast(uf.wrap(model).freeze(), skip_padding=True) as run:
            torch.testing.assert_close(list(scored()), expected)
    assert (SKIPPED in run.plan) == (side == "right")


def test_pairs_of_texts_are_told_apart_by_their_types():
    def loss(model, inputs, order):
        loss.calls += 1
        second = torch.arange(inputs["input_ids"].shape[1]) > (1 if loss.calls % 9 < 7 else 0)
        types = inputs["attention_mask"] * second
        return model(**inputs, token_type_ids=types, labels=order % 2).loss

    loss.calls, cache = -1, uf.Cache()
    data = [*batches(), *list(batches())[:3]]
    assert SKIPPED in like_plain(stock(*UNREAD["bert"], "head"), loss, data, cache=cache)
    assert (cache.hits, cache.misses) == (16, 20)


@FLAGS
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_skips_the_same_rows_again(family, reentrant):
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    name, options = UNREAD[family]
    model = stock(name, options | (quiet if family == "bert" else {}), dropout=True)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    if not reentrant:
        model.disable_input_require_grads()
    plan = like_plain(model, own_loss, list(batches())[:4], skip_padding=True)
    assert SKIPPED in plan, plan


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_under_autocast(family):
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    model = stock(*UNREAD[family])
    assert SKIPPED in like_plain(model, own_loss, batches(), autocast, 5e-2, skip_padding=True)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "opt"])
@pytest.mark.parametrize("trains", ["top", "maps"])
def test_a_shared_beginning_is_computed_once(family, trains):
    data = batches(beginning=[5, 9, 4, 11, 7])
    assert SHARED in like_plain(stock(*UNREAD[family], trains), own_loss, data, skip_padding=True)


def test_a_plan_says_how_little_is_shared_and_where_that_ends():
    data = list(batches(beginning=[5, 9, 4, 11, 7]))[:2]
    plan = like_plain(stock(*UNREAD["llama-eager"], "maps"), own_loss, data, skip_padding=True)
    assert f"{SKIPPED}, in 100% of their work" in plan
    model = stock(*UNREAD["llama-eager"])
    maps = {
        path: m.weight.numel() for path, m in model.named_modules() if hasattr(m, "in_features")
    }
    first = sum(maps[f"model.layers.0.self_attn.{each}_proj"] for each in "qkv")
    assert f"{SHARED}, in {first / sum(maps.values()):.0%} of" in plan
    assert 'ends at matmul in "model.layers.0.self_attn"' in plan


def test_equal_tokens_with_other_images_are_not_shared():
    vision = VIT | {"model_type": "clip_vision_model", "image_size": 8}
    options = {"text_config": DECODER | {"model_type": "llama"}, "vision_config": vision}
    model = stock("LlavaForConditionalGeneration", options | {"image_token_index": 19}, "maps")

    def loss(model, inputs, order):
        pixels = order.view(-1, 1, 1, 1) * torch.arange(192.0).view(3, 8, 8).sin()
        return own_loss(model, inputs | {"pixel_values": pixels}, order)

    data = list(batches(beginning=[5, 19, 19, 19, 19, 7]))[:3]
    assert SHARED not in like_plain(model, loss, data, skip_padding=True)


def test_equal_tokens_with_other_speech_are_not_shared():
    model = stock("WhisperForConditionalGeneration", WHISPER | {"max_target_positions": 32}, "maps")

    def loss(model, inputs, order):
        spectra = order.view(-1, 1, 1) * torch.arange(96.0).view(8, 12).sin()
        with torch.no_grad():
            heard = model.model.encoder(spectra).last_hidden_state
        states = model.model.decoder(**inputs, encoder_hidden_states=heard).last_hidden_state
        return (states * inputs["attention_mask"][..., None]).sin().mean()

    data = list(batches(beginning=[5, 9, 4, 11, 7]))[:3]
    assert SKIPPED in like_plain(model, loss, data, skip_padding=True)
