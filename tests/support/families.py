"""Tiny random checkpoints that transformers makes, and what it computes with them."""

import numpy as np
import pytest

from support.methods import need_torch

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 20, "intermediate_size": 24, "max_position_embeddings": 32}
IMAGE = SIZES | {"image_size": 12, "patch_size": 4}
CONFIGS = {
    "bert": TEXT,
    "roberta": TEXT,
    "xlm-roberta": TEXT,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24, "vocab_size": 20},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 4, "vocab_size": 20, "pad_token_id": 1}
    | {"bos_token_id": 0, "eos_token_id": 0},
    **dict.fromkeys(("llama", "qwen2"), TEXT | {"num_key_value_heads": 2, "pad_token_id": 1}),
    "qwen3": TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 1},
    "vit": IMAGE | {"intermediate_size": 24},
    "dinov2": IMAGE,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]},
}
# Other names of the same computations, which need not be in every sweep.
KIN = {
    **dict.fromkeys(("camembert", "data2vec-text"), TEXT),
    "mistral": CONFIGS["llama"] | {"sliding_window": None},
}
AUTO = {
    "sequence": "AutoModelForSequenceClassification",
    "token": "AutoModelForTokenClassification",
    "image": "AutoModelForImageClassification",
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "bare": "AutoModel",
}


def library():
    need_torch()
    return pytest.importorskip("transformers")


def auto(head):
    return getattr(library(), AUTO[head])


def stock(folder, family, head, **options):
    """Saved in the folder. No value keeps a start, such as zero, that would hide a fault."""
    torch = need_torch()
    config = library().AutoConfig.for_model(family, **(CONFIGS | KIN)[family] | options)
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float) and name not in options:
            setattr(config, name, 0.0)
    config.classifier_dropout = 0.0
    torch.manual_seed(0)
    model = auto(head).from_config(config).eval()
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.add_(0.2 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    return model


def tiny_text_model(folder, family="bert", head="bare", **options):
    """With a tokenizer of its family's kind, which knows a few words."""
    stock(folder, family, head, **options)
    if "roberta" in family:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"\u0120abdgloyu", "ba", "go"]
        vocab, merges = {piece: at for at, piece in enumerate(pieces)}, [("b", "a"), ("g", "o")]
        tokenizer = library().RobertaTokenizer(vocab=vocab, merges=merges)
    else:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "dull", "a", "day"]
        tokenizer = library().BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    return folder


def inputs(family, side="right", size=(12, 12), tokens=20):
    rng = np.random.default_rng(0)
    if family in ("vit", "dinov2", "resnet"):
        return {"pixel_values": rng.normal(size=(3, 3, *size)).astype("float32")}
    mask = (np.arange(7) < [[7], [4], [5]]).astype(int)
    mask = mask[:, ::-1].copy() if side == "left" else mask
    ids = np.where(mask, rng.integers(2, tokens, mask.shape), 1)
    return {"input_ids": ids, "attention_mask": mask}


def run(model, x, **options):
    output = model(**{name: need_torch().tensor(each) for name, each in x.items()}, **options)
    return output["logits"] if "logits" in output else output["last_hidden_state"]


def assert_same(ours, theirs, x, atol=2e-5):
    """On the tokens that are no padding."""
    theirs = theirs.detach().numpy() if hasattr(theirs, "detach") else theirs
    real = x["attention_mask"] > 0 if ours.ndim == 3 and "attention_mask" in x else ...
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours[real], theirs[real], atol=atol, rtol=0)


def predict(block, x):
    return block.predict(*x.values())
