"""A checkpoint of transformers: which head it has or is to get, and where its body lies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from unifreeze import nn, ops
from unifreeze._errors import CheckpointError, listing
from unifreeze._models._architecture import TOKEN, Architecture, Config, Shapes, refuse
from unifreeze._models._embedding import call_with
from unifreeze._models._renames import modern
from unifreeze.backend._arrays import Tensor
from unifreeze.backend._build import Child, matrix_of
from unifreeze.nn._module import layers_of, register_modules

TASKS = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "image": "ForImageClassification",
}
# The layers of any family's heads, which give way to a new one.
_HEADS = "classifier.", "pre_classifier.", "score.", "lm_head.", "qa_outputs."
# Where a file may hold a tied embedding, under the name of its output layer alone.
_OUTPUT_MATRICES = (
    *("lm_head.weight", "lm_head.decoder.weight"),
    *("cls.predictions.decoder.weight", "vocab_projector.weight"),
)
_UNTIED_BY_DEFAULT = "llama", "mistral", "qwen2", "qwen3"
# Older files hold these constants.
CONSTANTS = ".position_ids", ".token_type_ids", ".attn.bias", ".masked_bias", ".inv_freq"


@dataclass(frozen=True)
class Published:
    """A checkpoint's config and shapes. With `classes`, it is to get a new head for `task`."""

    config: Config
    shapes: Shapes
    task: str | None = None
    classes: int | None = None
    equal: Callable[[str, str], bool] = lambda first, second: True  # compares two stored arrays

    @property
    def may_tie(self) -> bool:
        """Whether the config lets the output layer share the embedding. The arrays may not."""
        usual = self.config.get("model_type") not in _UNTIED_BY_DEFAULT
        return bool(self.config.get("tie_word_embeddings", usual))

    def head(self, **weights: str) -> tuple[str | None, int]:
        """The task and its number of classes, given the weight that ends each task's head."""
        if self.task and self.task not in weights:
            family = self.config.get("model_type", "resnet")
            raise CheckpointError(
                f'A "{family}" model has no head for task="{self.task}". '
                f"Its tasks are {listing(list(weights))}."
            )
        if self.task and self.classes:
            return self.task, self.classes
        task = self.task or self.named_task()
        if task is None:
            task = next((each for each in weights if self.has(weights[each])), None)
        if task in weights and self.has(weights[task]):
            return task, self.shapes[weights[task]][0]
        if self.task:
            raise CheckpointError(f'This file has no head for task="{task}". Pass classes= too.')
        return None, 0

    def named_task(self) -> str | None:
        """The task of the class that the config names."""
        names = self.config.get("architectures") or ()
        return next((t for t, end in TASKS.items() for name in names if name.endswith(end)), None)

    def has(self, start: str) -> bool:
        return any(path.startswith(start) for path in self.shapes)

    def model(
        self,
        name: str,
        prefix: str,
        body: nn.Spec,
        head: Mapping[str, nn.Spec],
        spare: tuple[str, ...] = (),
        table: str = "",
    ) -> Architecture:
        """`body` with its head, if it has one.

        `spare` begins the paths that the output does not pass through, so they cannot train.
        `table` is the path of the token embedding within the body.
        """
        nested = self.has(f"{prefix}.")
        added = f"{prefix}." if head and not nested else ""
        spare += tuple(f"{prefix}.{start}" for start in spare)
        if self.classes:
            spare += _HEADS
        unused = {p for p in self.shapes if p.startswith(spare) or p.endswith(CONSTANTS)}
        own = tuple(f"{layer}." for layer in head)
        stored_as = {
            ("" if path.startswith(own) else added) + modern(path): path
            for path in self.shapes.keys() - unused
        }
        outputs = [path for path in _OUTPUT_MATRICES if path in self.shapes]
        if table and outputs and self.may_tie:
            stored_as.setdefault(f"{prefix}.{table}" if head or nested else table, outputs[0])
        return Architecture(
            nn.Sequential(**{prefix: body}, **head) if head or nested else body,
            stored_as,
            frozenset(unused),
            new=tuple(head) if self.classes else (),
            name=name,
        )

    def token_dropout(self) -> nn.Spec:
        """The dropout before the token classifier of any causal family."""
        rates = self.config.get("classifier_dropout"), self.config.get("hidden_dropout"), 0.1
        return nn.Dropout(next(rate for rate in rates if rate is not None))

    def last_token_model(
        self, name: str, prefix: str, body: nn.Spec, table: str, width: int
    ) -> Architecture:
        """`body` with the sequence classifier that all causal families share."""
        classes = self.head(sequence="score.weight")[1]
        head = {"score": nn.Linear(width, classes, bias=False)}
        spec = LastToken({prefix: body, **head}, self.config.get("pad_token_id"))
        model = self.model(name + TASKS["sequence"], prefix, body, head, table=table)
        return replace(model, spec=spec)

    def language_model(self, name: str, prefix: str, body: nn.Spec, table: str) -> Architecture:
        """`body` with an output layer. `table` is the path of its embedding."""
        if self.has("qa_outputs."):
            refuse("has a head for answering questions")
        output, embedding = "lm_head.weight", f"{prefix}.{table}"
        stored = next((path for path in (embedding, table) if path in self.shapes), output)
        rows, width = self.shapes[stored]
        head = {"lm_head": nn.Linear(width, rows, bias=False)}
        model = self.model(name, prefix, body, head, table=table)
        model = replace(model, spec=LanguageModel({prefix: body, **head}))
        both = stored != output and output in self.shapes
        if not self.may_tie or (both and not self.equal(stored, output)):
            return model
        return replace(
            model,
            stored_as={**model.stored_as, output: stored},
            unused=model.unused | {output},
            ties={output: embedding},
        )


class LanguageModel(nn.Module):
    """Gives each token's logits for the next one.

    With `project=False` it gives their two factors, "hidden" and "matrix", unless the output layer
    is more than a product or a hook watches it.
    """

    def __init__(self, layers: Mapping[str, nn.Spec]) -> None:
        vars(self).update(layers)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        project: bool = True,
    ) -> Tensor | dict[str, Tensor]:
        body, head = layers_of(self).values()
        x = _hidden(body, input_ids, attention_mask, position_ids, token_type_ids, inputs_embeds)
        matrix = None if project else matrix_of(head)
        return head(x) if matrix is None else {"hidden": x, "matrix": matrix}


class LastToken(nn.Module):
    """Classifies a sequence by its last token that is no padding, which has seen all others."""

    _stored: ClassVar = {"padding": TOKEN}

    def __init__(self, layers: Mapping[str, nn.Spec], padding: int | None) -> None:
        self.padding = padding
        vars(self).update(layers)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        body, score = layers_of(self).values()
        x = _hidden(body, input_ids, attention_mask, position_ids, token_type_ids, inputs_embeds)
        by_mask = self.padding is None or input_ids is None
        if by_mask and attention_mask is None:
            return score(x[:, -1])
        real = attention_mask != 0 if by_mask else input_ids != self.padding
        last = ops.argmax(ops.arange(x.shape[1], like=x) * real, axis=1)
        is_last = ops.astype(ops.one_hot(last, x.shape[1]), x.dtype)
        return score(ops.sum(x * is_last[..., None], axis=1))


def _hidden(body: Child, input_ids: Tensor | None, *others: Tensor | None) -> Tensor:
    mask, positions, types, vectors = others
    return call_with(
        body,
        input_ids,
        attention_mask=mask,
        position_ids=positions,
        token_type_ids=types,
        inputs_embeds=vectors,
    )


register_modules(LanguageModel, LastToken)
