"""Refusing a `Pool` after a pretrained model that gives no vector for each token."""

from itertools import pairwise

from unifreeze._checkpoint._origins import origin_of
from unifreeze._errors import DataError
from unifreeze._models._bert import Bert
from unifreeze._tree._scan import Node
from unifreeze.nn._containers import Pooling

# How the classes end whose logits are over the vocabulary, or of a whole example.
_HEADS = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForPreTraining",
    "ForConditionalGeneration",
    "ForSequenceClassification",
    "ForImageClassification",
)
_NATIVE = "Load it with native=True"


def refuse_pooled_logits(tree: Node) -> None:
    """Raises if a `Pool` would take a head's output for the tokens' hidden states."""
    chains = (node for node in tree.walk() if node.layer.sequential)
    for model, after in (pair for node in chains for pair in pairwise(node.children.values())):
        if not isinstance(_wiring_of(after), Pooling):
            continue
        if _ends_in_pooler(model):
            raise DataError(
                f'"{model.path}" ends in BERT\'s pooler, so it gives one vector for each text. '
                f"Leave out the Pool. Or, for the tokens' own vectors: {_NATIVE}."
            )
        if name := _class_with_head(model):
            prefix = getattr(model.layer.inner, "base_model_prefix", "")
            body = model.children.get(prefix) or next(iter(model.children.values()))
            fix = f"{_NATIVE}, and pool" if _ends_in_pooler(body) else "Pool"
            raise DataError(
                f'"{model.path}" is a {name}, so the Pool after it would get logits. {fix} its '
                f'body instead: net["{body.name}"]. To pool logits, put nn.Identity() in between.'
            )


def _wiring_of(node: Node) -> object:
    return getattr(node.layer.notes.spec, "_wiring", None)


def _ends_in_pooler(node: Node) -> bool:
    pooler = node.children.get("pooler")
    return isinstance(_wiring_of(node), Bert) and bool(pooler and pooler.all_uses())


def _class_with_head(model: Node) -> str | None:
    """A model's class in transformers, if that has one of `_HEADS` and the head is still there."""
    config = origin_of(model).get("config")
    name = config["architectures"][0] if config else model.layer.type_name
    if not (name.endswith(_HEADS) and model.children):
        return None
    last = list(model.children.values())[-1]
    return name if last.all_uses() else None
