"""Saving a wrapped model of transformers, so that `from_pretrained` gives it back."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from unifreeze import CheckpointError, UnifreezeError
from unifreeze_torch._arrays import copy_of, to_tensor
from unifreeze_torch._build._linears import LowRankGroup
from unifreeze_torch._internals import own_modules, post_hooks, pre_hooks
from unifreeze_torch._view._view import unwrap

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Arrays = Mapping[str, NDArray[np.generic]]

_KEEP = "Change the config to match, or keep the model with block.save."
# Whatever the base lacks is drawn at random, and must not repeat the user's own draw by chance.
_SEED = 0x5EED_BA5E
_BUILDS = re.compile(r"init|reset|resize|tie_|^[gs]et_\w+_embeddings")  # methods that no call runs
# Attributes that serve only in training, that follow the sizes, or that a call may set.
_MAY_DIFFER = re.compile(
    r"^_|^p$|drop|momentum|loss|jitter|checkpointing|vocab_size|label|_id$|^output_|_type$|cache"
)
_HOOKS_OF = "unifreeze", "torch", "transformers", "accelerate", "peft"  # which leave results alone
_REMAKE = "Make the change in from_pretrained's options, or keep the model with block.save."
_NO_ADAPTER = 'An adapter cannot hold a change to its base. Use format="transformers".'


def is_stock(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


class TorchStock:
    """A model of transformers, for export.

    A skeleton without memory, built from the config, gives the names and is checked against.
    What is written comes from the live tensors.
    """

    def __init__(self, model: PreTrainedModel, changes: Mapping[str, object]) -> None:
        self._model = model
        self._skeleton = _skeleton_of(model, changes)
        _require_same_layers(model, self._skeleton, "")
        _require_same_settings(model, self._skeleton)
        self.config = self._skeleton.config.to_dict() | {"architectures": [type(model).__name__]}
        self.name_or_path: str = model.name_or_path
        self.commit: str | None = getattr(model.config, "_commit_hash", None)

    def save(self, folder: Path, arrays: Arrays, dtype: str) -> None:
        skeleton = _tied_like(arrays, self._skeleton).to(getattr(torch, dtype))
        for config in _configs_in(skeleton):
            config.dtype = getattr(torch, dtype)
        skeleton._keys_to_ignore_on_save = None  # such a value may have trained
        with in_transformers("save this model"):
            if skeleton.can_generate():
                skeleton.generation_config = type(skeleton.generation_config)()
            skeleton.save_pretrained(folder, state_dict=_tensors_to_store(arrays, skeleton))
            if skeleton.can_generate():
                # `save_pretrained` refuses settings that many published models come with.
                settings = copy.copy(self._model.generation_config)
                settings.compile_config = None
                settings.to_json_file(folder / "generation_config.json")
        with in_transformers("open the export again"):
            reopened = type(self._model).from_pretrained(folder, use_kernels=False)
        _require_values(reopened.state_dict(), arrays)
        _require_same_buffers(self._model, reopened, _REMAKE)

    def base(
        self, source: str, commit: str | None
    ) -> tuple[dict[str, object], Callable[[str], NDArray[np.generic] | None]]:
        task = f'open the base "{source}", which an adapter is compared with'
        with in_transformers(task, "Set model.name_or_path to the base's folder or id."):
            base = type(self._model).from_pretrained(
                source, revision=commit or "main", dtype=self._model.dtype, use_kernels=False
            )
            tokens = _token_count(self._model)
            if tokens and tokens != _token_count(base):
                base.resize_token_embeddings(tokens, mean_resizing=False)
        _require_same_buffers(self._model, base, _NO_ADAPTER)
        tensors = base.state_dict()
        return base.config.to_dict(), lambda p: copy_of(tensors[p]) if p in tensors else None

    def is_called(self, path: str) -> bool:
        # Judged by the code of the layers above it, since no input is at hand to try.
        names = path.split(".")
        for depth in range(len(names)):
            above = self._skeleton.get_submodule(".".join(names[:depth]))
            layer = re.escape(".".join(["self", *names[depth:]]))
            code = _code_of(above.__class__)
            if isinstance(above, nn.MultiheadAttention):
                return False
            if re.search(rf"{layer}\.weight\b(?!\.(dtype|device|shape|size))", code):
                return bool(re.search(rf"{layer}\(", code))
        return True


@contextmanager
def in_transformers(task: str, fix: str = _KEEP, seed: int = _SEED) -> Iterator[None]:
    """Runs transformers' code quietly, keeps the random state, and words what that code raises."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    except UnifreezeError:
        raise
    except Exception as error:
        raise CheckpointError(f"transformers cannot {task} ({error!s:.300}). {fix}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _built(cls: type, config: PreTrainedConfig) -> PreTrainedModel:
    with in_transformers(f"build a {cls.__name__} from its config"), torch.device("meta"):
        return cls(config)


def _skeleton_of(model: PreTrainedModel, changes: Mapping[str, object]) -> PreTrainedModel:
    """What `from_pretrained` would build, without memory, and with the tokens that `grow` added."""
    changed = copy.deepcopy(model.config)
    changed.update(changes)
    skeleton = _built(type(model), changed)
    tokens, described = _token_count(model), _token_count(skeleton)
    if not (tokens and described) or tokens == described:
        return skeleton
    for config in _configs_in(skeleton):
        if getattr(config, "vocab_size", None) == described:
            config.vocab_size = tokens
    return _built(type(model), skeleton.config)


def _token_count(model: PreTrainedModel) -> int | None:
    with suppress(NotImplementedError, AttributeError):  # it has no embedding of tokens
        table = plain_layer(model.get_input_embeddings())
        if isinstance(table, nn.Embedding):
            return len(table.weight)
    return None


def _configs_in(skeleton: PreTrainedModel) -> list[PreTrainedConfig]:
    return [module.config for module in skeleton.modules() if is_stock(module)]


def plain_layer(module: nn.Module) -> nn.Module:
    """The layer inside the wrappers of torch and of LoRA."""
    module = unwrap(module)
    return unwrap(module.base_layer) if isinstance(module, LowRankGroup) else module


def _require_same_layers(module: nn.Module, stock: nn.Module, path: str) -> None:
    module = plain_layer(module)
    ours: type[nn.Module] = type_before_parametrizations(module)
    theirs: type[nn.Module] = type_before_parametrizations(stock)
    children, wanted = _children(module), _children(stock)
    odd = sorted(children.keys() ^ wanted.keys())
    fits = issubclass(ours, theirs) and ours.forward is theirs.forward
    if odd or not fits or _shapes(module) != _shapes(stock):
        place = f"{path}.{odd[0]}".lstrip(".") if odd and fits else path
        raise CheckpointError(
            f'"{place or ours.__name__}" is not the layer that the config describes, so the export '
            f"would not open as this model. {_KEEP}"
        )
    for name, child in wanted.items():
        _require_same_layers(children[name], child, f"{path}.{name}".lstrip("."))


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """A layer's children, but for the adapters of the maps that `MultiheadAttention` fuses."""
    children = {name: child for name, child in own_modules(module).items() if child is not None}
    if isinstance(module, nn.MultiheadAttention):
        return {n: x for n, x in children.items() if not isinstance(plain_layer(x), nn.Identity)}
    return children


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: tensor.shape for name, tensor in own}


def _paired(
    module: nn.Module, other: nn.Module, prefix: str = ""
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """The layers that two models have in the same place, each with the prefix of its paths."""
    module = plain_layer(module)
    yield prefix, module, other
    children = _children(module)
    for name, child in _children(other).items():
        if name in children:
            yield from _paired(children[name], child, f"{prefix}{name}.")


def _require_same_settings(model: nn.Module, skeleton: nn.Module) -> None:
    """Refuses a user's hooks, and settings of layers that are not what the config now gives."""
    for path, module in model.named_modules():
        for hook in (*pre_hooks(module).values(), *post_hooks(module).values()):
            home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if home.partition(".")[0].removesuffix("_torch") not in _HOOKS_OF:
                raise CheckpointError(
                    f'"{path or type(model).__name__}" has a forward hook, which an export cannot '
                    "hold. Remove the hook first, or keep the model with block.save."
                )
    options = {"is_causal", *(name for config in _configs_in(skeleton) for name in vars(config))}
    for prefix, module, described in _paired(model, skeleton):
        for name, wanted in vars(described).items():
            is_option = name in options and isinstance(wanted, int | str)
            if not (is_option or isinstance(wanted, float)) or _MAY_DIFFER.search(name):
                continue
            own = getattr(module, name, wanted)
            if own != wanted:
                raise CheckpointError(
                    f'"{prefix}{name}" is {own!r:.40}, and the config gives {wanted!r:.40}, so the '
                    f"export would compute something else. {_REMAKE}"
                )


def _require_same_buffers(model: nn.Module, reopened: nn.Module, fix: str) -> None:
    """Refuses buffers that no file holds, if transformers would compute them otherwise."""
    stored = reopened.state_dict().keys()
    for prefix, module, other in _paired(model, reopened):
        if re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
            continue  # its frequencies follow the length of the last input
        for name, wanted in other.named_buffers(recurse=False):
            own = getattr(module, name, None)
            if prefix + name in stored or not isinstance(own, Tensor) or own.shape != wanted.shape:
                continue  # a table of positions may grow as it is used
            # The model may have been cast to 16 bits, which rounds its buffers too.
            ours, theirs = (x.detach().to("cpu", torch.float64) for x in (own, wanted))
            if not torch.allclose(ours, theirs, rtol=2**-7, atol=1e-7, equal_nan=True):
                raise CheckpointError(
                    f'"{prefix}{name}" is in no file, and transformers would open the export with '
                    f"other numbers there. {fix}"
                )


def _tied_like(arrays: Arrays, skeleton: PreTrainedModel) -> PreTrainedModel:
    """The skeleton, with `tie_word_embeddings` turned over if that gives the model's ties."""
    ties = _ties(arrays)
    described = _ties(skeleton.state_dict(keep_vars=True))
    if described == ties:
        return skeleton
    other = _built(type(skeleton), copy.deepcopy(skeleton.config))
    for config in _configs_in(other):
        config.tie_word_embeddings = not described
    other = _built(type(skeleton), other.config)
    # Where no flag fits, as in Flan-T5, transformers leaves apart what the file holds twice.
    return other if _ties(other.state_dict(keep_vars=True)) == ties else skeleton


def _ties(values: Mapping[str, object]) -> set[frozenset[str]]:
    paths: dict[int, set[str]] = {}
    for path, value in values.items():
        paths.setdefault(id(value), set()).add(path)
    return {frozenset(group) for group in paths.values() if len(group) > 1}


def _tensors_to_store(arrays: Arrays, skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """All values but those that both the model and `from_pretrained` tie to another."""
    tensors = {}
    seen = set()
    for path, array in arrays.items():
        if arrays.get(skeleton.all_tied_weights_keys.get(path)) is array:
            continue
        tensors[path] = to_tensor(array.copy() if id(array) in seen else array)
        seen.add(id(array))
    return tensors


def _require_values(reopened: Mapping[str, Tensor], arrays: Arrays) -> None:
    for path in [*arrays, *(path for path in reopened if path not in arrays)]:
        if not (path in arrays and path in reopened and _equal(reopened[path], arrays[path])):
            raise CheckpointError(
                f'transformers would not open the export with this model\'s "{path}". {_KEEP}'
            )


def _equal(tensor: Tensor, array: NDArray[np.generic]) -> bool:
    wanted = to_tensor(array)
    if tensor.shape != wanted.shape:
        return False
    common = torch.promote_types(tensor.dtype, wanted.dtype)
    ours, theirs = wanted.to(common), tensor.to("cpu", common)
    return torch.equal(ours, theirs) or torch.allclose(ours, theirs, 0, 0, equal_nan=True)


@cache
def _code_of(cls: type[nn.Module]) -> str:
    """The source of those methods of a layer that may run when it is called."""
    owners = (each for each in cls.__mro__ if "forward" in vars(each) and each is not nn.Module)
    code = []
    for name, method in (member for owner in owners for member in vars(owner).items()):
        if inspect.isfunction(method) and not _BUILDS.search(name):
            with suppress(OSError):  # it has no source
                code.append(inspect.getsource(method))
    return "\n".join(code)
