"""What is known of a model's padding: its token, and whether any layer may read it.

A trial at a second width would prove nothing, so the answer comes from the specs that built the
model. A layer that is not listed here may read padding.
"""

import json
from dataclasses import dataclass
from enum import Enum, auto

from unifreeze import nn
from unifreeze._models import _bert, _distilbert, _gpt2, _llama, _published, _roberta
from unifreeze._models._mean_pooling import MeanPool
from unifreeze._models._prompt import unprompted
from unifreeze._tree._scan import join, scan
from unifreeze.backend import Layer, LowRank
from unifreeze.nn._containers import Chain, Container, Pooling, Skip
from unifreeze.nn._module import Code, module_of
from unifreeze.nn._spec import Leaf

_ELEMENTWISE = nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Identity, nn.Dropout
# These work by position, or by attention under the mask, as long as all their layers do.
_EMBEDDING_MODULES = (
    *(_bert.BertEmbeddings, _roberta.RobertaEmbeddings, _distilbert.DistilBertEmbeddings),
    *(_distilbert.DistilBert, _gpt2.GPT2, _llama.Llama),
    *(_published.LanguageModel, _published.LastToken),
)
_INNER_MODULES = (
    *(_bert.BertLayer, _bert.BertAttention, _bert.BertSelfAttention, _bert.BertOutput),
    *(_distilbert.DistilBertLayer, _distilbert.DistilBertAttention),
    *(_gpt2.GPT2Layer, _gpt2.GPT2Attention, _gpt2.Conv1D),
    *(_llama.LlamaLayer, _llama.LlamaAttention, _llama.GatedMLP, _llama.Rotary),
)
# The children of those modules that get ids or positions, beside the first of a model with a head.
_TAKE_IDS = (
    *("word_embeddings", "position_embeddings", "token_type_embeddings", "embeddings"),
    *("wte", "wpe", "embed_tokens"),
)


class Holds(Enum):
    """What an array has for each example."""

    IDS = auto()  # a number for each token
    VECTORS = auto()  # an array for each token
    POOLED = auto()  # nothing by token


@dataclass(frozen=True)
class Reader:
    """The first layer that may read padding, or whose results may depend on the batch's width."""

    path: str
    hooked: bool = False

    def __str__(self) -> str:
        name = f'"{self.path}"' if self.path else "the model"
        return f"{name} has a hook" if self.hooked else f"{name} is not known to ignore it"


def follow_tokens(layer: Layer, given: Holds, path: str = "") -> Holds | Reader:
    """What a layer gives, if padding on the right changes nothing of it but its masked positions.

    The layer must get an `attention_mask` in which each example's first token is real.
    """
    if layer.hooked:
        return Reader(path, hooked=True)
    spec = layer.notes.spec
    if isinstance(spec, Leaf):
        return _through_leaf(spec, given) or Reader(path)
    if not isinstance(spec, Container):
        return Reader(path)
    wiring = unprompted(spec._wiring)
    children = {name: (child, join(path, name)) for name, child in layer.children().items()}
    if type(wiring) in (Chain, _bert.Bert):
        return _through_chain(list(children.values()), given)
    if isinstance(wiring, Skip):
        found = _through_chain(list(children.values()), given)
        return found if isinstance(found, Reader) or found is given else Reader(path)
    if isinstance(wiring, Pooling) and given is Holds.VECTORS:
        return Holds.POOLED
    if isinstance(wiring, LowRank) and (wiring.flatten_from == -1 or given is Holds.POOLED):
        return _through_adapter(children, given)
    if isinstance(wiring, Code):
        padding = wiring.settings.get("padding")
        if isinstance(padding, int) and padding < 0:  # it finds padding by an id that no token has
            return Reader(path)
        return _through_module(wiring.module, children, given) or Reader(path)
    return Reader(path)


def padding_id(model: Layer) -> int:
    """The token that pads for a model, or 0 where it names none."""
    said = (token for node in scan(model).walk() for token in _padding_ids(node.layer))
    return next((token for token in said if isinstance(token, int) and token >= 0), 0)


_Child = tuple[Layer, str]  # with its path


def _through_leaf(spec: Leaf, given: Holds) -> Holds | None:
    if given is Holds.POOLED or isinstance(spec, _ELEMENTWISE):
        return given
    if given is Holds.IDS:
        return Holds.VECTORS if isinstance(spec, nn.Embedding) else None
    is_norm = isinstance(spec, nn.LayerNorm | nn.RMSNorm) and len(spec.normalized_shape) == 1
    return given if is_norm or isinstance(spec, nn.Linear) else None


def _through_chain(children: list[_Child], given: Holds) -> Holds | Reader:
    found: Holds | Reader = given
    for child, path in children:
        if isinstance(found, Holds):
            found = follow_tokens(child, found, path)
    return found


def _through_adapter(children: dict[str, _Child], given: Holds) -> Holds | Reader:
    order = "lora_dropout", "lora_A", "lora_B", "activation"
    update = _through_chain([children[name] for name in order if name in children], given)
    return update if isinstance(update, Reader) else _through_chain([children["base_layer"]], given)


def _through_module(
    module: type[nn.Module], children: dict[str, _Child], given: Holds
) -> Holds | Reader | None:
    if module is MeanPool and given is Holds.VECTORS:
        hooked = (Reader(path, hooked=True) for child, path in children.values() if child.hooked)
        return next(hooked, Holds.POOLED)
    known = {Holds.IDS: _EMBEDDING_MODULES, Holds.VECTORS: _INNER_MODULES}
    if module not in known.get(given, ()):
        return None
    has_head = module in (_published.LanguageModel, _published.LastToken)
    for place, (name, (child, path)) in enumerate(children.items()):
        takes_ids = place == 0 if has_head else name in _TAKE_IDS
        found = follow_tokens(child, Holds.IDS if takes_ids else Holds.VECTORS, path)
        if found is not Holds.VECTORS:  # a pool in here would get no mask
            return found if isinstance(found, Reader) else Reader(path)
    return Holds.POOLED if module is _published.LastToken else Holds.VECTORS


def _padding_ids(layer: Layer) -> list[object]:
    """All that one layer says of the padding's id."""
    spec = layer.notes.spec
    config = getattr(layer.inner, "config", None)  # as transformers' models have it
    configs = config, getattr(config, "text_config", None)
    said = [getattr(each, "pad_token_id", None) for each in configs]
    if module_of(layer) in (_published.LastToken, _roberta.RobertaEmbeddings):
        said.append(spec._wiring.settings["padding"])
    said.append(json.loads(layer.notes.origin or "{}").get("config", {}).get("pad_token_id"))
    said.append(getattr(spec or layer.inner, "padding_idx", None))
    return said
