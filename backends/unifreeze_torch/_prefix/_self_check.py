"""The self-check: does each fast path fire on this torch, and give what plain torch gives?

Each check runs when its fast path is first needed, on tiny models, with no threshold of size. It
has a thread of its own, which none of the caller's modes reach, and it draws no random number.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import checkpoint as checkpointing

from unifreeze import Cache
from unifreeze._errors import warn
from unifreeze.backend import CacheSession, Choice, Kernels, PrefixOptions
from unifreeze.backend._remembered import remembered_check
from unifreeze_torch._internals import Feature, Patch, compiled_code, missing, onednn_linear
from unifreeze_torch._prefix._folding import CHANNELS_LAST, PACKED
from unifreeze_torch._prefix._graph import Arguments
from unifreeze_torch._prefix._inference import Run
from unifreeze_torch._prefix._runner import Learned, ModelCaller, TorchLoopRunner
from unifreeze_torch._step._allowed import Allowed
from unifreeze_torch._step._kernels import PLAIN
from unifreeze_torch._step._segments import segments, watching_segments
from unifreeze_torch._view._view import TorchLayer

Code = Callable[["_Model", Tensor], Tensor]

# Its decorator would import the compiler, which takes seconds.
_checkpoint = partial(inspect.unwrap(checkpointing.checkpoint), preserve_rng_state=False)


@cache
def failure(feature: Feature) -> str:
    """Why a feature does not work on this torch, or "". It warns of a failure, once."""
    build = f"{feature.name} on torch {torch.__version__} ({torch.version.git_version})"
    why = missing.get(feature) or remembered_check(build, partial(_run_apart, _CHECKS[feature]))
    if why:
        warn(
            f"On torch {torch.__version__}, unifreeze has turned off {feature.value}, since "
            f"{why}. Results stay right. A later release of unifreeze may turn it on again."
        )
    return why


class _Failed(Exception):
    """A check has found something. The message says what."""


def _run_apart(check: Callable[[], None]) -> str:
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(check).exception()
    if error is None:
        return ""
    return str(error) if isinstance(error, _Failed) else f"its check raised {error!r:.300}"


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise _Failed(otherwise)


def _numbers(*shape: int) -> Tensor:
    """A tensor of varied numbers of both signs, the same each time."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float32) * 2.3 + count).sin().view(shape)


class _Noisy(nn.Module):
    """A frozen layer that tells its mode, as dropout does, without drawing a number."""

    def forward(self, x: Tensor) -> Tensor:
        return x * 2 if self.training else x


class _Model(nn.Module):
    """`code(model, x)` comes between an input of (examples, 4, 4, 4) and a scale that trains."""

    def __init__(self, code: Code) -> None:
        super().__init__()
        self.code = code
        self.noisy = _Noisy()
        self.matrix = nn.Parameter(_numbers(4, 4), requires_grad=False)
        self.kernel = nn.Parameter(_numbers(4, 4, 3, 3), requires_grad=False)
        self.shift = nn.Parameter(_numbers(4))
        self.scale = nn.Parameter(_numbers(1))

    def forward(self, x: Tensor) -> Tensor:
        return self.code(self, x) * self.scale

    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix)

    def convolved(self, x: Tensor) -> Tensor:
        """A frozen convolution, norm and ReLU."""
        mean, variance, *affine = self.matrix
        x = functional.conv2d(x, self.kernel, padding=1)
        return functional.relu(functional.batch_norm(x, mean, variance.exp(), *affine))


class _Trusting(CacheSession):
    """A cache whose first hits are not computed again, so that a wrong one shows."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache, automatic=False, finite=True, processes=1)

    def _check_is_due(self, graph_key: bytes, example_keys: Sequence[bytes]) -> bool:
        return False


class _Decided(Kernels):
    """Takes one kernel wherever it is a candidate, whatever the environment says."""

    off = ""

    def __init__(self, kernel: str) -> None:
        super().__init__()
        self._kernel = kernel

    def choice(self, task: str, size: int, names: Sequence[str], **options: object) -> Choice:
        choice = super().choice(task, size, names)
        choice.settle(self._kernel if self._kernel in names else PLAIN)
        return choice


def _allowing(*features: Feature) -> Allowed:
    def why_not(feature: Feature) -> str:
        return "" if feature in (Feature.WATCHING, *features) else "it is not being checked"

    return Allowed(why_not, thresholds=False)


def _outcome(model: _Model, call: Callable[[Tensor], Any], nan: bool) -> list[Tensor | None]:
    """The outputs and gradients of two batches, which share some examples in another order."""
    x = _numbers(4, 4, 4, 4)
    seen = []
    if nan:
        x[1, 0, 0, 0] = torch.nan
    for batch in (x[:3].clone(), x[1:].flip(0)):
        model.zero_grad()
        output = call(batch)
        output.square().sum().backward()
        seen += [output.detach(), model.shift.grad, model.scale.grad]
    return seen


def _compare(
    code: Code,
    *features: Feature,
    session: CacheSession | None = None,
    kernel: str = PLAIN,
    frozen_dropout: bool = True,
    nan: bool = False,
) -> ModelCaller:
    """Runs a model plainly and with some fast paths. Gives the caller of the second run."""
    model = _Model(code)
    plain = copy.deepcopy(model).train(frozen_dropout)
    expected = _outcome(plain, plain, nan)
    options = PrefixOptions(session, frozen_dropout, _Decided(kernel))
    caller = ModelCaller(options, Learned(_allowing(*features)))
    _require_same(_outcome(model, lambda x: caller.forward(model, model, (x,), {}), nan), expected)
    return caller


def _require_same(got: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> None:
    for ours, theirs in zip(got, expected, strict=True):
        same = ours is theirs
        if ours is not None and theirs is not None:
            largest = float(theirs.nan_to_num().abs().max())
            # Wide enough for a user's choice of products in bfloat16.
            same = torch.allclose(ours, theirs, 0, 3e-2 * largest, equal_nan=True)
        _require(same, "it gave other results or gradients than plain torch")


def _check_layer_calls() -> None:
    model = _Model(_Model.linear)
    calls = []

    class Noting(TorchLoopRunner):
        def call(self, run: Run, module: nn.Module, arguments: Arguments) -> object:
            calls.append(module)
            args, kwargs = arguments
            return run(module, *args, **kwargs)

    options = PrefixOptions(None, True, _Decided(PLAIN))
    with Noting(options, TorchLayer(model), _allowing(Feature.LAYER_CALLS)).active():
        model(_numbers(1, 4))
    _require(calls == [model], "the patch of a layer's call did not fire")


def _check_watching() -> None:
    depths = []

    def segment(x: Tensor) -> Tensor:
        depths.append(segments.depth)
        return x.sin()

    for reentrant in (False, True):
        with watching_segments():
            output = _checkpoint(segment, _numbers(2).requires_grad_(), use_reentrant=reentrant)
        output.sum().backward()
    _require(len(depths) == 4 and all(depths), "the patch of gradient checkpointing did not fire")

    def with_dropout(model: _Model, x: Tensor) -> Tensor:
        def inner(x: Tensor) -> Tensor:
            x = functional.dropout(model.linear(x), 1.0, model.training)
            return (x + model.shift).sin()

        return _checkpoint(inner, x, use_reentrant=False)

    if not failure(Feature.LAYER_CALLS):
        _compare(lambda model, x: model.noisy(x), Feature.LAYER_CALLS, frozen_dropout=False)
        _compare(with_dropout, Feature.LAYER_CALLS, frozen_dropout=False)
    _check_encoder()


def _check_encoder() -> None:
    """Checks that an encoder sees no mode. A real layer would draw numbers, so one stands in."""
    watched = []

    class Layer(nn.Module):
        self_attn = SimpleNamespace(batch_first=True)

        def forward(self, x: Tensor, **masks: object) -> Tensor:
            watched.append(torch.overrides.has_torch_function((x,)))
            return x

    stand_in: Any = Layer()
    encoder = nn.TransformerEncoder(stand_in, 1, enable_nested_tensor=False).eval()
    model = _Model(lambda model, x: encoder.forward(x, src_key_padding_mask=x[..., 0] > 2))
    model.encoder = encoder
    caller = ModelCaller(PrefixOptions(None, True, _Decided(PLAIN)), Learned(_allowing()))
    caller.forward(model, model, (_numbers(1, 2, 4),), {})
    _require(watched == [False], "the patch of TransformerEncoder did not fire")


def _check_lazy() -> None:
    def code(model: _Model, x: Tensor) -> Tensor:
        h = model.linear(x).tanh()
        h[:, :2].mul_(2)  # through a view, which the tensor must see
        with torch.autocast("cpu"):
            half = model.linear(h)
        kept = nn.Parameter(model.linear(x), requires_grad=False)
        typed = model.linear(x).as_subclass(nn.Parameter).data
        with ThreadPoolExecutor(1) as pool:
            array = pool.submit(lambda h: h.numpy(), model.linear(x)).result()
            listed = pool.submit(lambda h: h.tolist(), model.linear(x)).result()
        taken = kept + typed + torch.from_numpy(array) + torch.tensor(listed, dtype=x.dtype)
        again = _checkpoint(lambda h: (h * model.shift).sin(), h, use_reentrant=False)
        return again + half + taken

    entries = Cache(limit_mb=1000)
    _compare(code, Feature.LAZY, Feature.COMPILED, session=_Trusting(entries))
    _require(entries.hits == 2, "an example that came again was not found")


class _Text(nn.Module):
    """Gives the masked mean of a frozen and a trainable map, and may keep what lies between."""

    def __init__(self, keeps: bool) -> None:
        super().__init__()
        self.kept: list[Tensor] | None = [] if keeps else None
        self.matrix = nn.Parameter(_numbers(4, 4))

    def forward(self, inputs_embeds: Tensor, attention_mask: Tensor) -> Tensor:
        def segment(x: Tensor) -> Tensor:
            return functional.linear(x, self.matrix).sin()

        hidden = _checkpoint(segment, segment(inputs_embeds), use_reentrant=False).cos()
        if self.kept is not None:
            self.kept.append(hidden.square())
            hidden = self.kept[-1].sin()
        return (hidden * attention_mask[..., None]).sum(1)


def _check_padding() -> None:
    inputs = _numbers(2, 3, 4), torch.tensor([[1, 1, 1], [1, 0, 0]])
    for keeps in (False, True):
        model = _Text(keeps)
        options = PrefixOptions(None, True, _Decided(PLAIN))
        caller = ModelCaller(options, Learned(_allowing(Feature.PADDING, Feature.COMPILED)))
        outputs = [model(*inputs)]
        outputs += [caller.forward(model, model, inputs, {}) for _ in range(2)]
        plain, _, ours = (
            [y.detach(), *torch.autograd.grad(y.sum(), model.matrix)] for y in outputs
        )
        _require_same(ours, plain)
        _require(caller.verdicts.has_skipped != keeps, "it misjudged whether a tensor is kept")


def _check_compiled() -> None:
    begun = []

    def noting(begin: Callable[[object], object]) -> Callable[[object], object]:
        def noted(callback: object) -> object:
            begun.append(callback)
            return begin(callback)

        return noted

    target = compiled_code()
    assert target is not None
    # In this stance compiled code begins as usual, and then runs as it is written.
    with Patch(target, noting), torch.compiler.set_stance("force_eager"):
        torch.compile(lambda: None, backend="eager")()
    _require(begun, "the patch that sees compiled code begin did not fire")


def _check_memory_saving() -> None:
    def crossed(model: _Model, x: Tensor) -> Tensor:
        x = model.convolved(x + model.shift)
        return functional.silu(model.linear(x)) * model.linear(x.flip(1))

    _require(
        _compare(crossed, Feature.LEAN).saved_memory, "no layer took the form that saves memory"
    )

    def checkpointed(reentrant: bool, model: _Model, x: Tensor) -> Tensor:
        return _checkpoint(partial(crossed, model), x * model.scale, use_reentrant=reentrant)

    for reentrant in (False, True):
        _compare(partial(checkpointed, reentrant), Feature.LEAN)


def _check_convolutions(kernel: str) -> None:
    features = Feature.LAZY, Feature.COMPILED, Feature.FOLDED, Feature.PACKED
    for nan in (False, True):
        session = _Trusting(Cache(limit_mb=1000))
        caller = _compare(_Model.convolved, *features, session=session, kernel=kernel, nan=nan)
        _require(caller.executor.convolutions.has_run(kernel), "its kernel did not run")


def _check_linear() -> None:
    x, weight, bias = _numbers(2, 3, 4), _numbers(5, 4), _numbers(5)
    x[0, 0, 0] = torch.nan
    _require_same([onednn_linear(x, weight, bias)], [functional.linear(x, weight, bias)])


_CHECKS: dict[Feature, Callable[[], None]] = {
    Feature.LAYER_CALLS: _check_layer_calls,
    Feature.WATCHING: _check_watching,
    Feature.LAZY: _check_lazy,
    Feature.COMPILED: _check_compiled,
    Feature.PADDING: _check_padding,
    Feature.LEAN: _check_memory_saving,
    Feature.FOLDED: partial(_check_convolutions, CHANNELS_LAST),
    Feature.PACKED: partial(_check_convolutions, PACKED),
    Feature.LINEAR: _check_linear,
}
