"""How a model wants its texts: its own tokenizer, and the most tokens that it is to read."""

from __future__ import annotations

import base64
import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, implementations, normalizers, pre_tokenizers, processors

from unifreeze._checkpoint._manifest import typed
from unifreeze._checkpoint._sources import Files
from unifreeze._errors import CheckpointError, DataError
from unifreeze._models._architecture import Config
from unifreeze.data import Sequences

MAX_BYTES = 64 * 2**20  # of a tokenizer's JSON
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_AT_ONCE = 1024  # texts, since the tokenizer also keeps all that it cuts off
# The types of model whose tokenizers are read without transformers, each with its usual class.
_USUAL = {"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_AS_IT_IS = "PreTrained", "TokenizersBackend"  # the classes that change nothing of a tokenizer.json
_VOCABULARIES = {"Bert": "WordPiece", "Roberta": "BPE", "XLMRoberta": "Unigram"}
# The types of model whose positions start after the padding's id.
_AFTER_PADDING = re.compile(r"roberta|camembert|data2vec|mpnet|longformer|ibert|xmod|luke|esm")

Tokens = NDArray[np.int32]
Text = str | tuple[str, str]  # one, or a pair


@dataclass(frozen=True)
class Tokenizing:
    definition: str  # the tokenizer's JSON
    length: int  # longer texts are cut
    side: str  # on which they are cut
    padding: int  # the id of the token that pads
    paired: bool = False  # whether it reads pairs of texts
    types: bool = False  # whether the model gets token_type_ids, which tell a pair's texts apart

    def __post_init__(self) -> None:
        if self.length < self.fewest:
            raise ValueError(f"{self.length} tokens leave no room for a text")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(error) from None
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.length, direction=self.side)
        return tokenizer

    @property
    def fewest(self) -> int:
        """The least length: one token of each text, and those that are put around them."""
        return self._added_around + (2 if self.paired else 1)

    @property
    def _added_around(self) -> int:
        return self._tokenizer.num_special_tokens_to_add(self.paired)

    def reading(self, paired: bool, length: int, model: Config) -> Tokenizing:
        """The same for single texts or for pairs, which are cut to a length, for a model."""
        usual = 2 if model.get("model_type") == "bert" else 0
        types = paired and model.get("type_vocab_size", usual) > 1 and not _is_roberta(model)
        most = most_tokens(model)
        made = replace(self, length=most, paired=paired, types=types)
        if not made.fewest <= length <= most:
            raise DataError(f"This model takes a --max-length from {made.fewest} to {most}.")
        return replace(made, length=length)

    def encode(self, texts: Sequence[Text]) -> Sequences:
        """The texts' tokens. One that has none gets the token that pads."""
        # transformers reads a pair whose second text is empty as a single text.
        texts = [x[0] if isinstance(x, tuple) and not x[1] else x for x in texts]
        ids, types = [], []
        for at in range(0, len(texts), _AT_ONCE):
            for each in self._tokenizer.encode_batch(texts[at : at + _AT_ONCE]):
                ids.append(np.array(each.ids or [self.padding], np.int32))
                if self.types:
                    types.append(np.array(each.type_ids or [0], np.int32))
        return Sequences(input_ids=ids, **({"token_type_ids": types} if types else {}))

    def padded(self, texts: Sequences, length: int) -> tuple[Tokens, Tokens]:
        """The ids and the attention mask, at one length."""
        rows = np.arange(len(texts))
        mask = np.arange(length) < texts._tokens.lengths[:, None]
        return texts._tokens.padded(rows, length, self.padding), mask.astype(np.int32)

    @cached_property
    def _packed(self) -> str:
        return base64.b64encode(zlib.compress(self.definition.encode())).decode()

    def to_dict(self) -> dict[str, object]:
        settings = {"length": self.length, "side": self.side, "padding": self.padding}
        return {**settings, "paired": self.paired, "types": self.types, "tokenizer": self._packed}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Tokenizing:
        text = zlib.decompressobj().decompress(base64.b64decode(data["tokenizer"]), MAX_BYTES)
        return cls(
            text.decode(),
            typed(data["length"], int),
            data["side"],
            typed(data["padding"], int),
            typed(data.get("paired", False), bool),
            typed(data.get("types", False), bool),
        )

    def files(self) -> Mapping[str, str | bytes]:
        """The files for transformers, whose plainest class takes the tokenizer as it is."""
        added = self._tokenizer.get_added_tokens_decoder()
        types = ["token_type_ids"] if self.types else []
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": self.length,
            "truncation_side": self.side,
            "model_input_names": ["input_ids", *types, "attention_mask"],
            **({"pad_token": added[self.padding].content} if self.padding in added else {}),
        }
        return {
            "tokenizer.json": self.definition,
            "tokenizer_config.json": json.dumps(config, indent=2),
        }


def tokenizing_of(source: str, files: Files, model: Config) -> Tokenizing | None:
    """The tokenizer of a model with this config, read from its files as transformers would.

    None if only transformers can tell what it is.
    """
    config = {**files.config("special_tokens_map.json"), **files.config("tokenizer_config.json")}
    kind = _class_of(config, model)
    if kind is None or config.get("auto_map") or config.get("split_special_tokens"):
        return None
    try:
        tokenizer = _tokenizer_in(source, files, config)
        listed = config.get("added_tokens_decoder", {}).values()
        if any(tokenizer.token_to_id(token["content"]) is None for token in listed):
            return None
        if kind in _VOCABULARIES and type(tokenizer.model).__name__ != _VOCABULARIES[kind]:
            return None
        _follow_class(tokenizer, kind, config)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        length = int(min(most_tokens(model), config.get("model_max_length") or math.inf))
        side = config.get("truncation_side", "right")
        return Tokenizing(tokenizer.to_str(), length, side, _padding(model))
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f'Cannot read the tokenizer of "{source}": {error}. Download or save it again.'
        ) from None


def _class_of(config: Config, model: Config) -> str | None:
    """How the name of the tokenizer's class begins, if it is one that is known here."""
    usual = _USUAL.get(model.get("model_type", ""))
    name = str(config.get("tokenizer_class") or model.get("tokenizer_class") or usual)
    kind = name.removeprefix("Distil").removesuffix("Fast").removesuffix("Tokenizer")
    return kind if usual and kind in (usual, *_AS_IT_IS) else None


def _follow_class(tokenizer: Tokenizer, kind: str, config: Config) -> None:
    """Sets the steps that transformers' classes make from the config, whatever the file says."""
    if kind == "Bert":
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "Roberta":
        spaced = bool(config.get("add_prefix_space"))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    elif kind == "XLMRoberta":
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        steps = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))


def most_tokens(model: Config) -> int:
    sizes = model.get("text_config") or model
    positions = sizes.get("max_position_embeddings") or sizes.get("n_positions") or 512
    if _is_roberta(model):
        return positions - _padding(model) - 1
    return positions


def _padding(model: Config) -> int:
    if model.get("pad_token_id") is not None:
        return model["pad_token_id"]
    return 1 if _is_roberta(model) else 0


def _is_roberta(model: Config) -> bool:
    return bool(_AFTER_PADDING.match(model.get("model_type", "").removeprefix("xlm-")))


def _tokenizer_in(source: str, files: Files, config: Config) -> Tokenizer:
    if whole := files.beside("tokenizer.json"):
        if whole.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        return Tokenizer.from_file(str(whole))
    named = {role: config[role] for role in _ROLES if config.get(role)}
    named = {role: x["content"] if isinstance(x, dict) else x for role, x in named.items()}
    if words := files.beside("vocab.txt"):
        made = implementations.BertWordPieceTokenizer(
            str(words),
            **{role: named[role] for role in _ROLES[2:] if role in named},
        )
    elif (pieces := files.beside("vocab.json")) and (merges := files.beside("merges.txt")):
        spaced = config.get("add_prefix_space", False)
        made = implementations.ByteLevelBPETokenizer(str(pieces), str(merges), spaced)
        last, first = ((token, made.token_to_id(token)) for token in ("</s>", "<s>"))
        made.post_processor = processors.RobertaProcessing(last, first, add_prefix_space=spaced)
        made.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>", "<mask>"])
    else:
        raise CheckpointError(
            f'"{source}" has no tokenizer.json, vocab.txt or vocab.json, so it cannot read texts. '
            "Save its tokenizer beside it, with AutoTokenizer's save_pretrained."
        )
    added = files.config("added_tokens.json")
    made.add_tokens(sorted(added, key=added.__getitem__))
    return Tokenizer.from_str(made.to_str())
