"""Every patch of torch and every private name of it, each under the behaviour that it serves.

Users install releases of torch that this code has never seen. A name that is gone fails no import:
it is noted in `missing`, and raises by name if it is used. A fast path asks its self-check first,
which reads `missing`, and so is turned off in time.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, graph
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from unifreeze import EngineError


class Feature(Enum):
    """A behaviour that leans on torch's internals, in the words that a message has for it."""

    MODULES = "reading and freezing a model"
    GUARDS = "keeping frozen values fixed, and trainable ones training, in your own loop"
    FILES = "saving and restoring what a layer holds beside its tensors"
    PROCESSES = "following a policy under DDP and FSDP"
    COUNTS = "counting the work of a step"
    LAYER_CALLS = "seeing a model's layers being called"
    WATCHING = "watching the operations of a call"
    LAZY = "caching the frozen prefix"
    COMPILED = "caching the frozen prefix beside compiled code"
    PADDING = "skipping padding"
    LEAN = "saving memory in frozen layers that gradients cross"
    FOLDED = "folding frozen norms into convolutions"
    PACKED = "packing frozen convolutions for oneDNN"
    LINEAR = "running frozen linear layers on oneDNN"


missing: dict[Feature, str] = {}  # for each, a name that this torch lacks


def refusal(feature: Feature, why: str) -> EngineError:
    """The error for a behaviour that is needed and does not work on this torch."""
    return EngineError(
        f"On torch {torch.__version__}, {feature.value} does not work: {why}. "
        "Upgrade unifreeze, or install an earlier torch."
    )


def _absent(name: str, feature: Feature) -> Callable[..., NoReturn]:
    missing.setdefault(feature, f"it has no {name}")

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(feature, f"it has no {name}")

    return refuse


def _find(owner: object, path: str, feature: Feature) -> Any:
    """A private member of a module or a class."""
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        return _absent(path, feature)


def _reader(sample: object, name: str, feature: Feature) -> Callable[[object], Any]:
    """A function that reads a private attribute of objects like the sample."""
    if not hasattr(sample, name):
        return _absent(name, feature)
    return lambda owner: getattr(owner, name)  # torch.compile cannot follow an attrgetter


@contextmanager
def _serving(feature: Feature) -> Iterator[None]:
    """Turns an `AttributeError` into a refusal, for names that only an object in use has."""
    try:
        yield
    except AttributeError as error:
        raise refusal(feature, f"it has no {error.name}") from error


class Target:
    """A function of torch that is wrapped, where torch offers no hook."""

    def __init__(self, owner: object, name: str, feature: Feature) -> None:
        self.owner = owner
        self.name = name
        self.feature = feature
        _find(owner, name, feature)


class Patch:
    """`wrap(original)` stands in for a target as long as any thread is within the `with`."""

    _lock = threading.Lock()

    def __init__(self, target: Target, wrap: Callable[[Any], object]) -> None:
        self._owner = target.owner
        self._name = target.name
        self._feature = target.feature
        self._wrap = wrap
        self._users = 0
        self._wrapper: object = None
        self._own: object = None  # what the owner had, or None if it inherits the name

    def __enter__(self) -> None:
        with self._lock:
            if self._wrapper is None:
                if not hasattr(self._owner, self._name):
                    raise refusal(self._feature, f"it has no {self._name}")
                self._own = vars(self._owner).get(self._name)
                self._wrapper = self._wrap(getattr(self._owner, self._name))
                setattr(self._owner, self._name, self._wrapper)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            # If other code has wrapped the wrapper meanwhile, it stays, and does nothing.
            if not self._users and vars(self._owner).get(self._name) is self._wrapper:
                self._wrapper = None
                if self._own is None:
                    delattr(self._owner, self._name)
                else:
                    setattr(self._owner, self._name, self._own)

    def install(self) -> None:
        """Leaves it in place for the life of the process."""
        self.__enter__()


_module = nn.Module()

# Reading and freezing a model. The public iterators hide empty slots and ties, and cannot write.

own_parameters = _reader(_module, "_parameters", Feature.MODULES)
own_buffers = _reader(_module, "_buffers", Feature.MODULES)
own_modules = _reader(_module, "_modules", Feature.MODULES)
unsaved_buffers = _reader(_module, "_non_persistent_buffers_set", Feature.MODULES)
pre_hooks = _reader(_module, "_forward_pre_hooks", Feature.MODULES)
post_hooks = _reader(_module, "_forward_hooks", Feature.MODULES)
backward_hooks = _reader(_module, "_backward_hooks", Feature.MODULES)
backward_pre_hooks = _reader(_module, "_backward_pre_hooks", Feature.MODULES)
sparse_indices = _find(Tensor, "_indices", Feature.MODULES)  # the public ones need a sort first
sparse_values = _find(Tensor, "_values", Feature.MODULES)
# The children that torch.compile's and activation checkpointing's wrappers hold a model under.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = COMPILED_CHILD, "_checkpoint_wrapped_module"


def own_buffer(module: nn.Module, name: str) -> Tensor | None:
    """A module's own buffer, or None. A scripted layer's table of buffers has no `get`."""
    buffers = own_buffers(module)
    return buffers[name] if name in buffers else None  # noqa: SIM401


def _common_base(one: type, other: type) -> Any:
    return next(base for base in one.__mro__ if issubclass(other, base))


NormBase = _common_base(nn.BatchNorm2d, nn.InstanceNorm2d)
ConvBase = _common_base(nn.Conv2d, nn.ConvTranspose2d)


def has_hooks(module: nn.Module) -> bool:
    forward = pre_hooks(module) or post_hooks(module)
    return bool(forward or backward_hooks(module) or backward_pre_hooks(module))


@_serving(Feature.MODULES)
def remove_hooks(module: nn.Module, unwanted: Callable[[object], bool]) -> None:
    """Removes forward hooks, whose handles no copy or pickle of the module has."""
    for hooks in (pre_hooks(module), post_hooks(module)):
        for key in [key for key, hook in hooks.items() if unwanted(hook)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


@_serving(Feature.MODULES)
def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    home = nn.modules.module
    forward = home._global_forward_hooks or home._global_forward_pre_hooks
    return bool(forward or home._global_backward_hooks or home._global_backward_pre_hooks)


def is_spectral_norm(module: nn.Module) -> bool:
    """Whether it is the parametrisation whose vectors move in training mode."""
    return type(module).__name__ == "_SpectralNorm"


@_serving(Feature.MODULES)
def padding_of(convolution: nn.Conv2d) -> Sequence[int]:
    """The padding at the left, right, top and bottom, also where it was given by name."""
    return convolution._reversed_padding_repeated_twice


# Reentrant checkpointing drops the gradients of a segment whose inputs are frozen. If that cannot
# be mended, the check of its inputs is where it must raise.

REENTRANT_SEGMENT = Target(checkpoint.CheckpointFunction, "apply", Feature.GUARDS)
REENTRANT_INPUTS = Target(checkpoint, "check_backward_validity", Feature.GUARDS)

# An optimizer's state arrives here from a pickle or from `load_state_dict`. One that is
# schedule-free may then move values before its first step, in `train` or `eval`.

OPTIMIZER_STATE = Target(torch.optim.Optimizer, "__setstate__", Feature.GUARDS)

# What a layer saves beside its tensors, such as packed weights.

state_hooks = _reader(_module, "_state_dict_hooks", Feature.FILES)
per_tensor_quantized = _find(torch, "_make_per_tensor_quantized_tensor", Feature.FILES)
per_channel_quantized = _find(torch, "_make_per_channel_quantized_tensor", Feature.FILES)


@_serving(Feature.FILES)
def saves_its_own_way(cls: type[nn.Module]) -> bool:
    return cls._save_to_state_dict is not nn.Module._save_to_state_dict


@_serving(Feature.FILES)
def own_state(module: nn.Module) -> dict[str, Any]:
    """A module's part of `state_dict`, without its children's."""
    state: dict[str, object] = {}
    module._save_to_state_dict(state, "", False)
    return state


@_serving(Feature.FILES)
def load_own_state(module: nn.Module, state: dict[str, Any]) -> None:
    module._load_from_state_dict(state, "", {"version": module._version}, False, [], [], [])


class AdjustsState:
    """A base of modules that look at a `state_dict` before they load it.

    A hook would have to be registered on every module, also on those of old pickles.
    """

    def adjust_state(self, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.adjust_state(state, prefix, rest[-1])
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[misc]


# DDP keeps to the flags that it found, and FSDP2 leaves temporary tensors in a module.

DDP_FORWARD = Target(DistributedDataParallel, "forward", Feature.PROCESSES)
FSDP1_CHILD = "_fsdp_wrapped_module"


def running_ddp() -> DistributedDataParallel | None:
    """The DDP module whose forward pass is running, if any."""
    return _active_ddp(DistributedDataParallel)


_active_ddp = _reader(DistributedDataParallel, "_active_ddp_module", Feature.PROCESSES)


@_serving(Feature.PROCESSES)
def reduced_tensors(ddp: DistributedDataParallel) -> list[Tensor]:
    """The values whose gradients it exchanges."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [tensor for bucket in buckets for tensor in bucket.parameters()]


@_serving(Feature.PROCESSES)
def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Makes it exchange the gradients of the values that are trainable now."""
    hooks = list(ddp._comm_hooks)
    ddp._comm_hooks.clear()
    ddp._remove_autograd_hooks()
    ddp.__setstate__(ddp.__getstate__())
    if ddp._has_rebuilt_buckets:
        ddp._has_rebuilt_buckets = False
    if ddp.static_graph and ddp._static_graph_delay_allreduce_enqueued:
        ddp._static_graph_delay_allreduce_enqueued = False
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def unsynced_ddp(module: nn.Module, **options: Any) -> DistributedDataParallel:
    """DDP that does not begin by copying the first process's values in place."""
    if torch.__version__ >= "2.7":
        return DistributedDataParallel(module, init_sync=False, **options)
    copying = Target(nn.parallel.distributed, "_sync_module_states", Feature.PROCESSES)
    with Patch(copying, lambda _: lambda **_: None):
        return DistributedDataParallel(module, **options)


@_serving(Feature.PROCESSES)
def fsdp_is_idle(module: Any) -> bool:
    return module._get_fsdp_state()._training_state.name == "IDLE"


# Counting the work of a step.

BACKWARD_PASS = Target(torch.autograd, "_engine_run_backward", Feature.COUNTS)
REFUSAL_OF_HOOKS = Target(torch.autograd.graph, "disable_saved_tensors_hooks", Feature.COUNTS)
is_transformed = _find(torch, "_C._functorch.is_functorch_wrapped_tensor", Feature.COUNTS)
# Fused operators for which torch's own counter has no formula.
FUSED_OPERATORS = {
    "attention": "_scaled_dot_product_flash_attention_for_cpu",
    "attention backward": "_scaled_dot_product_flash_attention_for_cpu_backward",
    "encoder layer": "_transformer_encoder_layer_fwd",
    "multi-head attention": "_native_multi_head_attention",
    "bilinear": "_trilinear",
    "recurrent": "_cudnn_rnn",
}


def backward_graph(roots: Iterable[graph.Node | None]) -> list[graph.Node]:
    """Every node of autograd's graph that a backward pass from these would reach."""
    seen: dict[graph.Node, None] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen[node] = None
            waiting.extend(following for following, _ in node.next_functions)
    return list(seen)


@_serving(Feature.COUNTS)
def dispatch_mode() -> Any:
    """The base class of modes that see every operator."""
    return torch.utils._python_dispatch.TorchDispatchMode


def overloads_of(operator: object) -> Any:
    """The family of an operator, or None for one of higher order, such as `cond`."""
    if isinstance(operator, _find(torch, "_ops.HigherOrderOperator", Feature.COUNTS)):
        return None
    return _find(operator, "_overloadpacket", Feature.COUNTS)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def graphs_compiled() -> int:
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities.counters["stats"]["unique_graphs"] if utilities else 0


# `uf.fast` sees a model being called, and `frozen_dropout=False` its layers, with no hook on them.

LAYER_CALL = Target(nn.Module, "_call_impl", Feature.LAYER_CALLS)
backward_task = _find(torch, "_C._current_graph_task_id", Feature.LAYER_CALLS)  # -1 outside one

# Watching the operations of a call, and telling where that must not be done.

unwatched = _find(torch, "_C.DisableTorchFunction", Feature.WATCHING)
forward_grad_enabled = _find(torch, "_C._is_fwd_grad_enabled", Feature.WATCHING)
dispatch_modes = _find(torch, "_C._len_torch_dispatch_stack", Feature.WATCHING)
transforms_active = _find(torch, "_C._are_functorch_transforms_active", Feature.WATCHING)
compiler_callback = _find(torch, "_C._dynamo.eval_frame.get_eval_frame_callback", Feature.WATCHING)
has_storage = _find(torch, "_C._has_storage", Feature.WATCHING)
set_grad_enabled = _find(torch, "_C._set_grad_enabled", Feature.WATCHING)
version_of = _reader(Tensor, "_version", Feature.WATCHING)
base_of = _reader(Tensor, "_base", Feature.WATCHING)
gradient_hooks = _reader(Tensor, "_backward_hooks", Feature.WATCHING)
accumulation_hooks = _reader(Tensor, "_post_accumulate_grad_hooks", Feature.WATCHING)
_dual_level = _reader(forward_ad, "_current_level", Feature.WATCHING)
_compiled_call = _reader(_module, "_compiled_call_impl", Feature.WATCHING)
# It gives padding zeros at inference, but only while it sees nothing that could watch it.
ENCODER_FORWARD = Target(nn.TransformerEncoder, "forward", Feature.WATCHING)
# A checkpointed segment's second run must do what its first did. From torch 2.14 the shorter name
# is still there, but `checkpoint` no longer calls it.
_GENERATOR = "_checkpoint_without_reentrant_generator_impl"
if not hasattr(checkpoint, _GENERATOR):
    _GENERATOR = "_checkpoint_without_reentrant_generator"
SEGMENT = Target(checkpoint, _GENERATOR, Feature.WATCHING)


def differentiates_forward() -> bool:
    """Whether forward-mode differentiation is on, which sets no `requires_grad`."""
    return _dual_level(forward_ad) >= 0


def is_compiled(module: nn.Module) -> bool:
    """Whether this very layer, or its `forward`, went through `torch.compile`."""
    if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
        return True
    return _compiled_call(module) is not None or COMPILED_CHILD in own_modules(module)


# Lazy tensors: making one, giving it its elements, and computing those undisturbed.

wrapper_tensor = _find(Tensor, "_make_wrapper_subclass", Feature.LAZY)
swap_contents = _find(torch, "_C._swap_tensor_impl", Feature.LAZY)
holders_of = _find(Tensor, "_use_count", Feature.LAZY)
revive = _find(Tensor, "_fix_weakref", Feature.LAZY)
without_subclasses = _find(torch, "_C.DisableTorchFunctionSubclass", Feature.LAZY)
without_transforms = _find(torch, "_C._DisableFuncTorch", Feature.LAZY)
without_autocast = _find(torch, "_C._DisableAutocast", Feature.LAZY)
# These take a tensor's elements without any dispatch, so they must be told to compute them.
TAKERS = [Target(Tensor, name, Feature.LAZY) for name in ("numpy", "tolist", "as_subclass")]
NEW_PARAMETER = Target(nn.Parameter, "__new__", Feature.LAZY)

# The compiler cannot take a lazy tensor, so all are computed where compiled code begins.


def compiled_code() -> Target | None:
    """Where every compiled function begins, or None as long as the compiler is not loaded."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return Target(frames, "_maybe_set_eval_frame", Feature.COMPILED) if frames else None


def has_compiled() -> bool:
    """Whether `torch.compile` has been called in this process with a named backend."""
    return "torch._dynamo.backends.debugging" in sys.modules


# oneDNN's kernels for frozen layers. Their fused ReLU turns NaN into 0, so it is not used.


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_pack(weight: Tensor, sizes: Sequence[object], shape: torch.Size) -> Tensor:
    """A convolution's weight in oneDNN's layout for inputs of a shape.

    `sizes` are the padding, the stride, the dilation and the groups.
    """
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *sizes, shape)


def onednn_convolve(
    x: Tensor, packed: Tensor, bias: Tensor | None, sizes: Sequence[object]
) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *sizes, "none", [], "")


@contextmanager
def shadowed(owner: object, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Within the `with`, the method calls `wrapper(plain, ...)`. One that is absent stays so."""
    if not hasattr(owner, name):
        yield
        return
    own = vars(owner).get(name)
    vars(owner)[name] = partial(wrapper, getattr(owner, name))
    try:
        yield
    finally:
        if own is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = own
