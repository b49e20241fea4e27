"""Every operation in the table gives what plain torch gives, and its usual use is put off.

Each entry has one usual call here, from which the other ways to make that call are generated.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, cycle

import pytest
import torch
from torch import Tensor, nn

import unifreeze as uf
from unifreeze_torch._prefix._op_table import KNOWN, LIKE, MAKERS, METADATA

torch.manual_seed(0)
# On a coarse grid the first layer is exact in any batch, so no rounding can flip a `floor` or `>`.
EXAMPLES = (torch.randn(8, 4, 4, 4) * 1024).round() / 1024
EXAMPLES[6, 1, 2, 3] = torch.nan
FIRST = nn.Linear(4, 4, bias=False).requires_grad_(False)
FIRST.weight.copy_((torch.randn(4, 4) * 8).round() / 16)
# Batches overlap, in other orders. At four examples no axis can be told from theirs by its size.
BATCHES = [0, 1, 2, 3], [5, 4, 3, 2], [5, 6, 7], [7, 0], [3, 0, 6, 2]
SMALL_BATCHES = [0], [1], [0], [1, 0], [0, 2], [6], [2, 1, 0]
# The generated calls are thousands, so each gets only the few batches that it needs.
SHUFFLED = [0, 1, 2, 3], [2, 6, 3, 0]
SHIFTS = 0, 1, -1  # of a number that is given as a tensor, in batches of one shape
COPIES = 7  # more than any operation has operands

W = torch.randn(4, 4)
NAMES = {
    "torch": torch,
    "F": nn.functional,
    "pack_sequence": nn.utils.rnn.pack_sequence,
    "W": W,
    "V": W[0],
    "TABLE": torch.randn(12, 4),
    "KERNEL": torch.randn(4, 4, 2, 2),
    "ATTENTION": nn.MultiheadAttention(4, 2).requires_grad_(False),
    "LSTM": nn.LSTM(4, 4, batch_first=True).requires_grad_(False),
    "GRU": nn.GRU(4, 4, bidirectional=True).requires_grad_(False),
    "RNN": nn.RNN(4, 4).requires_grad_(False),
}

# The usual call of each operation, by torch's keywords and in their order. `h` is the output of a
# frozen layer, (batch, 4, 4, 4). A full name, as in "torch.split", goes before a short one.
RECURRENT = """has_biases=True, num_layers=1, dropout=0.0, train=False, bidirectional=False,
    batch_first=True"""
POOLING = "kernel_size=2, stride=1, padding=0"
CONVOLVING = "bias=V, stride=1, padding=1"
USUAL = {
    """neg abs sqrt rsqrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan atan erf
    sign floor ceil trunc isnan isinf isfinite sigmoid tanh relu relu6 silu mish selu softsign
    hardswish hardsigmoid logsigmoid clone detach double half bfloat16 bool cpu cuda mT
    """: "input=h",
    "float": "input=h.double()",
    "long int byte": "input=h.nan_to_num().abs()",
    "to type": "input=h, dtype=torch.float64",
    "contiguous": "input=h.mT, memory_format=torch.contiguous_format",
    "round": "input=h, decimals=1",
    "nan_to_num": "input=h, nan=2.0",
    "gelu": "input=h, approximate='tanh'",
    "elu celu": "input=h, alpha=0.5",
    "F.relu F.silu": "input=h, inplace=True",
    "leaky_relu": "input=h, negative_slope=0.25",
    "softplus": "input=h, beta=2.0, threshold=1.0",
    "hardtanh": "input=h, min_val=-0.5, max_val=0.5",
    "threshold": "input=h, threshold=0.5, value=2.0",
    "add sub subtract": "input=h, other=h.cos(), alpha=2",
    "div divide": "input=h, other=h.exp(), rounding_mode='floor'",
    """mul multiply true_divide floor_divide remainder fmod maximum minimum atan2 eq ne lt le gt ge
    """: "input=h, other=h.flip(-1) + 0.25",
    "pow": "input=h.abs(), exponent=h.cos()",
    "__add__ __sub__ __mul__ __div__ __truediv__ __floordiv__ __mod__ __pow__": "input=h, other=2",
    "__eq__ __ne__ __lt__ __le__ __gt__ __ge__": "input=h.round(), other=0",
    """logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor __and__ __or__
    __xor__""": "input=h > 0, other=h.cos() > 0.5",
    "logical_not bitwise_not __invert__": "input=h > 0",
    "clamp clip": "input=h, min=-h.cos().abs(), max=W.abs()",
    "clamp_min": "input=h, min=0.5",
    "clamp_max": "input=h, max=0.5",
    "torch.where": "condition=h > 0, input=h, other=W",
    "Tensor.where": "input=h, condition=h > 0, other=2.0",
    "masked_fill": "input=h, mask=h > 0, value=2.0",
    "lerp": "input=h, end=h.cos(), weight=0.25",
    "addcmul addcdiv": "input=h, tensor1=W, tensor2=h.exp(), value=2",
    "dropout alpha_dropout feature_dropout feature_alpha_dropout": "input=h, p=0.5, train=False",
    """F.dropout F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout
    """: "input=h, p=0.0, training=True",
    "dropout1d": "input=h[..., 0], p=0.5, training=False",
    "sum mean amax amin logsumexp": "input=h, dim=(1, 3), keepdim=False",
    "prod argmax argmin max min": "input=h, dim=2, keepdim=False",
    "any all": "input=h > 0, dim=2, keepdim=True",
    "var std": "input=h, dim=2, unbiased=False, keepdim=False",
    "norm": "input=h, p=1, dim=2, keepdim=False",
    "softmax log_softmax cumsum cumprod glu unsqueeze unbind": "input=h, dim=2",
    "index_select": "input=h, dim=2, index=torch.tensor([1, 0, 1])",
    "argsort": "input=h.round(), stable=True, dim=2, descending=True",
    "normalize": "input=h, p=1, dim=2",
    "roll": "input=h, shifts=(1, 2), dims=(1, 3)",
    "repeat_interleave": "input=h, repeats=2, dim=2",
    "flip": "input=h, dims=(1, 3)",
    "gather": "input=h, dim=2, index=(h > 0).long()",
    "repeat": "input=h, repeats=(2, 1, 2, 1, 1)",
    "cat concat concatenate stack": "tensors=[h, h.cos()], dim=2",
    "matmul __matmul__": "input=h, other=h.cos()",
    "mm": "input=h[..., 0, 0], mat2=W",
    "bmm": "input=h[..., 0], mat2=h[..., 1]",
    "addmm": "input=h[..., 1, 1], mat1=h[..., 0, 0], mat2=W, beta=2",
    "baddbmm": "input=W, batch1=h[..., 0], batch2=h[..., 1], alpha=2",
    "einsum": "equation='bhij,bhjk->ikb', one=h, other=h.cos()",
    "scaled_dot_product_attention": """query=h, key=h.cos(), value=h.sin(), attn_mask=h.tanh(),
        dropout_p=0.0, is_causal=False, scale=0.25""",
    "multi_head_attention_forward": """query=(s := h[..., 0].transpose(0, 1)), key=s.cos(), value=s,
        embed_dim_to_check=4, num_heads=2, in_proj_weight=TABLE / 4, in_proj_bias=TABLE[:, 0],
        bias_k=None, bias_v=None, add_zero_attn=False, dropout_p=0.0, out_proj_weight=W,
        out_proj_bias=V, training=False, key_padding_mask=h[..., 1, 1], need_weights=True,
        attn_mask=h[..., 2].repeat_interleave(2, 1).reshape(-1, 4, 4)""",
    "lstm": f"""input=h[..., 0], hx=[h[None, ..., 1, 1], h[None, ..., 2, 2]],
        params=LSTM.all_weights[0], {RECURRENT}""",
    "gru": f"input=h[..., 0], hx=h[None, ..., 1, 1], params=GRU.all_weights[0], {RECURRENT}",
    "rnn_tanh rnn_relu": f"""input=h[..., 0], hx=h[None, ..., 1, 1], params=RNN.all_weights[0],
        {RECURRENT}""",
    "linear": "input=h, weight=W, bias=V",
    "widened_linear": "x=h, weight=W.bfloat16(), bias=V.bfloat16()",
    "max_pool1d avg_pool1d": f"input=h[..., 0], {POOLING}",
    "max_pool2d avg_pool2d max_pool3d avg_pool3d": f"input=h, {POOLING}",
    "adaptive_avg_pool1d adaptive_max_pool1d": "input=h[..., 0], output_size=2",
    "adaptive_avg_pool2d adaptive_max_pool2d": "input=h, output_size=(2, 3)",
    "adaptive_avg_pool3d": "input=h, output_size=(2, 3, 1)",
    "tril triu": "input=h, diagonal=1",
    "pixel_shuffle": "input=h, upscale_factor=2",
    "pixel_unshuffle": "input=h, downscale_factor=2",
    "conv1d conv_transpose1d": f"input=h[..., 0], weight=KERNEL[..., 0], {CONVOLVING}",
    "conv2d conv_transpose2d": f"input=h, weight=KERNEL, {CONVOLVING}",
    "conv3d conv_transpose3d": "input=h[..., None], weight=KERNEL[..., None], bias=V, stride=2",
    "unfold": "input=h, kernel_size=2, dilation=1, padding=0, stride=1",
    "prelu": "input=h, weight=V",
    "interpolate": "input=h, size=None, scale_factor=2.0",
    "local_response_norm": "input=h, size=2, alpha=0.5",
    "batch_norm": "input=h, running_mean=V, running_var=V.abs(), weight=V, bias=V, training=False",
    "instance_norm": "input=h, running_mean=None, running_var=None, weight=V, bias=V",
    "group_norm": "input=h, num_groups=2, weight=V, bias=V, eps=0.25",
    "layer_norm": "input=h, normalized_shape=(4, 4), weight=W, bias=W, eps=0.25",
    "rms_norm": "input=h, normalized_shape=(4, 4), weight=W, eps=0.25",
    "embedding": "input=(h > 0).long(), weight=TABLE, padding_idx=1",
    "one_hot": "input=(h > 0).long(), num_classes=3",
    "pad": "input=h, pad=(0, 1, 1, 2), mode='constant', value=2.0",
    "__getitem__": "input=h, index=(..., 1, None, slice(1, 3))",
    "permute": "input=h, dims=(2, 0, 3, 1)",
    "transpose swapdims": "input=h, dim0=0, dim1=2",
    "swapaxes": "input=h, axis0=0, axis1=2",
    "t T": "input=h[..., 0, 0]",
    "movedim moveaxis": "input=h, source=0, destination=2",
    "expand broadcast_to": "input=h[..., :1], size=(2, *h.shape[:3], 3)",
    "chunk": "input=h, chunks=2, dim=2",
    "split": "input=h, split_size=3, dim=2",
    "torch.split": "tensor=h, split_size_or_sections=[1, 3], dim=2",
    "narrow": "input=h, dim=2, start=1, length=1",
    "select": "input=h, dim=2, index=1",
    "view": "input=h, size=(*h.shape[:2], 2, -1)",
    "reshape": "input=h, shape=(-1, 2, 8)",
    "flatten": "input=h, start_dim=1, end_dim=2",
    "unflatten": "input=h, dim=2, sizes=(2, -1)",
    "squeeze": "input=h[None, ..., None], dim=0",
    # Those that only read.
    "item __bool__ __nonzero__ __float__": "input=h.sum()",
    "__int__ __index__": "input=(h > 0).sum()",
    "tolist __repr__": "input=h[..., 0, 0] > 0",
    "__format__": "input=h.sum(), format_spec='.2f'",
    "data": "input=h",
    "equal allclose": "input=h, other=h.nan_to_num()",
    "isin": "elements=h.round(), test_elements=torch.tensor([0.0, 1.0])",
    "nonzero unique": "input=h > 1",
    "sort median": "input=h, dim=2",
    "topk": "input=h, k=2, dim=2",
    "cosine_similarity": "x1=h, x2=W, dim=2",
    "cdist": "x1=h, x2=W, p=1.0",
    "cross_entropy nll_loss": "input=h, target=(h[:, 0] > 0).long()",
    "torch.kl_div": "input=h, target=h.sigmoid()",
    "F.kl_div": "input=h, target=h.sigmoid(), size_average=None, reduce=None, reduction='sum'",
    "mse_loss l1_loss binary_cross_entropy_with_logits": "input=h, target=h.sigmoid()",
    "binary_cross_entropy": "input=h.nan_to_num().sigmoid(), target=(h > 0).float()",
    # MAKERS, LIKE and METADATA
    "new_empty new_zeros new_ones": "input=h, size=(len(h), 2)",
    "new_full": "input=h, size=(len(h), 2), fill_value=2.0",
    "new_tensor": "input=h, data=[1, 2]",
    "empty_like zeros_like ones_like rand_like randn_like": "input=h.mT",
    "full_like": "input=h, fill_value=2.0",
    "view_as reshape_as": "input=h, other=h.flatten(1)",
    "expand_as": "input=h[..., :1], other=h",
    "type_as": "input=h, other=h.double()",
    "size stride": "input=h.mT[..., 1:], dim=2",
    """dim ndimension numel nelement is_contiguous is_floating_point is_complex element_size
    get_device __len__ __hash__ shape ndim dtype device layout requires_grad grad_fn grad is_leaf
    is_cpu is_cuda is_meta is_mps is_xpu is_nested is_sparse is_quantized is_mkldnn itemsize nbytes
    """: "input=h.mT[..., 1:]",
    "set_grad_enabled": "mode=True",
}
CALLS = {name: text for names, text in USUAL.items() for name in names.split()}
BY_POSITION = {"einsum", "__getitem__", "__format__"}
ALIASES = {"dim": ["axis"], "keepdim": ["keepdims"], "input": ["x", "a", "x1"], "other": ["x2"]}

RULED = {func for func, known in KNOWN.items() if known.rule}
READERS = {func for func, known in KNOWN.items() if not (known.rule or known.views)}
NEED_A_GPU = set() if torch.cuda.is_available() else {Tensor.cuda}  # and so can only raise


def name_of(func):
    """As in "torch.add", "F.relu", "Tensor.__radd__" or, outside `KNOWN`, "shape"."""
    if func in KNOWN:
        return KNOWN[func].name.replace("torch.nn.functional", "F")
    if func.__name__ == "__get__":
        return func.__self__.__name__
    return func.__name__


@cache
def short_name(func):
    """What all the spellings of an operation have in common."""
    name = name_of(func).rpartition(".")[2]
    if not name.startswith("__"):
        return name.strip("_")
    if name[2] in "ri" and f"__{name[3:]}" in CALLS:  # reflected, or in place
        return f"__{name[3:]}"
    return name


def usual_call(func):
    return CALLS.get(name_of(func)) or CALLS[short_name(func)]


def by_short_name(funcs):
    groups = defaultdict(list)
    for func in funcs:
        groups[short_name(func)].append(func)
    return [pytest.param(groups[name], id=name) for name in sorted(groups)]


@cache
def compiled(text):
    return compile(text, "<case>", "eval")


def evaluate(text, h, step=0):
    return eval(compiled(text), NAMES | {"h": h, "step": step})


class Model(nn.Module):
    """Runs `code(h, step)` on a frozen layer's output, where `step` counts the batches."""

    def __init__(self):
        super().__init__()
        self.first = FIRST

    def forward(self, x, code, step):
        torch.default_generator.manual_seed(step)
        try:
            return observe(code(self.first(x), step))
        except Exception as error:
            return Failure(error)


class Failure:
    """An error as an output. It equals any other of its class."""

    def __init__(self, error):
        self.kind, self.words = type(error), str(error)

    def __eq__(self, other):
        return isinstance(other, Failure) and self.kind is other.kind

    def __repr__(self):
        return f"{self.kind.__name__}: {self.words}"


def observe(result):
    """A list of what a model can see of a result. Tensors in it have gone through one more step.

    That step makes the cache hold the result by the axis that its rule gave, even if it is a view.
    """
    if isinstance(result, tuple | list):
        return [seen for part in result for seen in observe(part)]
    if not isinstance(result, Tensor):
        return [result]
    strides = [result.stride(axis) for axis, size in enumerate(result.shape) if size > 1]
    copies = result.repeat(COPIES, *[1] * result.ndim)
    return [tuple(result.shape), strides, result.dtype, copies]


def same(got, wanted):
    if isinstance(got, list) and isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(same, got, wanted))
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
        return type(got) is type(wanted) and (got == wanted or repr(got) == repr(wanted) == "nan")
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    return got.equal(wanted) or got.allclose(wanted, rtol=1e-5, atol=1e-5, equal_nan=True)


MODEL = Model()
BLOCK = uf.wrap(MODEL)


def outputs(code, batches):
    return [MODEL(EXAMPLES[batch], code, step) for step, batch in enumerate(batches)]


def compare(code, batches, cache="auto"):
    """Gives plain torch's outputs, after requiring the same, or the same errors, in `uf.fast`."""
    expected = outputs(code, batches)
    with uf.fast(BLOCK, cache=cache):
        results = outputs(code, batches)
    for batch, got, wanted in zip(batches, results, expected, strict=True):
        assert same(got, wanted), f"{code} on examples {batch}: {got!r:.300} for {wanted!r:.300}"
    return expected


def stored_share(code, batches=([0, 1, 2, 3], [2, 6, 0])):
    """The bytes cached, over those of the results of `code`. It is 1 if all of it was put off.

    Otherwise the cache holds operands in place of the results, and never `COPIES` of them.
    """
    cache = uf.Cache()
    expected = compare(code, batches, cache)
    assert not any(isinstance(output, Failure) for output in expected), f"{code}: {expected}"
    met = [example for batch in batches for example in batch]
    assert (cache.hits + cache.misses, cache.misses) == (len(met), len(set(met))), code
    first_bytes = sum(seen.nbytes for seen in expected[0] if isinstance(seen, Tensor))
    return cache.nbytes / (first_bytes / len(batches[0]) * cache.misses)


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """Warnings are errors here, so one that torch gives only once would set two runs apart."""
    monkeypatch.setenv("UNIFREEZE_CACHE_MB", "100")  # thousands of runs would each ask the machine
    # An operation that widens would run again at each hit, and its own results go untested.
    monkeypatch.setattr("unifreeze.backend._narrowing._WIDE", torch.inf)
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(before)


@dataclass(frozen=True)
class Call:
    """One way to make the usual call of an operation."""

    func: Callable
    positional: int  # how many arguments go by position
    axis: int = 0  # of `h`, on which the batch lies
    alias: tuple[str, str] | None = None  # a keyword, and the name that it goes by
    backwards: bool = False  # the keywords come in reverse order
    tensor: tuple[str, int] | None = None  # an argument, and which number in it becomes a tensor
    single: bool = False  # it meets a batch of one too
    written: bool = False  # the result is then overwritten, which shows what shares its memory

    def __call__(self, h, step):
        h = h.movedim(0, self.axis) if self.axis else h
        arguments = evaluate(f"dict({usual_call(self.func)})", h)
        if self.tensor:
            name, place = self.tensor
            arguments[name] = with_tensor(arguments[name], place, step)
        args = list(arguments.values())[: self.positional]
        keywords = list(arguments.items())[self.positional :]
        if self.backwards:
            keywords.reverse()
        renamed = dict([self.alias]) if self.alias else {}
        result = self.func(*args, **{renamed.get(key, key): value for key, value in keywords})
        if short_name(self.func) in ("empty_like", "new_empty"):
            result.zero_()  # its elements are arbitrary
        if short_name(self.func) == "__hash__":
            result = result == id(args[0])
        if self.written:
            seen = observe(result)
            for part in result if isinstance(result, tuple | list) else [result]:
                if isinstance(part, Tensor):
                    part.zero_()
            return seen, [value for value in arguments.values() if isinstance(value, Tensor)]
        return result

    def __str__(self):
        return f"{self!r}, {name_of(self.func)}({usual_call(self.func)})"

    def batches(self):
        if self.tensor:
            return *SHUFFLED, [3, 0, 1, 6]
        if self.single:
            return [3], *SHUFFLED
        return SHUFFLED

    def error(self):
        """What plain torch raises at this call on the first batch, if anything."""
        (output,) = outputs(self, BATCHES[:1])
        return output if isinstance(output, Failure) else None


def numbers_in(argument):
    if isinstance(argument, slice):
        argument = argument.start, argument.stop
    if isinstance(argument, tuple | list):
        return [number for part in argument for number in numbers_in(part)]
    return [argument] if isinstance(argument, int | float) else []


def with_tensor(argument, place, step):
    """The argument with one of its numbers as a tensor, whose value changes with the step."""
    places = count()

    def change(part):
        if isinstance(part, slice):
            return slice(change(part.start), change(part.stop))
        if isinstance(part, tuple | list):
            return type(part)(map(change, part))
        if not isinstance(part, int | float) or next(places) != place:
            return part
        shift = SHIFTS[step]
        return torch.tensor(part != bool(shift) if isinstance(part, bool) else part + shift)

    return change(argument)


@cache
def usual(func):
    """The call with as many arguments by position as torch takes so."""
    for positional in range(len(arguments_of(func)), -1, -1):
        call = Call(func, positional)
        error = call.error()
        if error is None or error.kind is not TypeError:
            return call
    pytest.fail(f"torch does not take {call}: {error}")


@cache
def arguments_of(func):
    return evaluate(f"dict({usual_call(func)})", EXAMPLES[:4].clone())


def by_keywords(call):
    """The call with keywords in both orders, and with an alias for each that has any."""
    names = list(arguments_of(call.func))
    spellings = []
    for positional in range(min(call.positional, 2)):
        spellings.append(replace(call, positional=positional))
    if len(names) > 1:
        spellings.append(replace(call, positional=0, backwards=True))
    if name_of(call.func).startswith(Tensor.__base__.__name__):
        return spellings  # under any mode, torch hands these to overrides that take no alias
    for place, name in enumerate(names):
        positional = min(place, call.positional)
        if aliases := ALIASES.get(name):
            alias = aliases[len(name_of(call.func)) % len(aliases)]  # the operations share them out
            spellings.append(replace(call, positional=positional, alias=(name, alias)))
    return spellings


def with_tensors(call):
    """The call with each of its numbers as a tensor in turn, by position and by keyword."""
    spellings = []
    for place, (name, argument) in enumerate(arguments_of(call.func).items()):
        for number in range(len(numbers_in(argument))):
            for positional in {call.positional, min(place, call.positional)}:
                spellings.append(replace(call, positional=positional, tensor=(name, number)))
    return spellings


def variants(func):
    """All the ways to make an operation's usual call that plain torch takes."""
    call = usual(func)
    calls = [replace(call, single=True), replace(call, axis=3, written=True)]
    if func in RULED:
        calls += [replace(call, axis=1, single=True), replace(call, axis=2)]
    axes = cycle([1, 2, 3, 0])
    for spelling in by_keywords(call):
        # Keywords that name an axis meet the batch on every axis. The others take turns.
        if "dim" in usual_call(func) and spelling.positional:
            calls += [replace(spelling, axis=axis) for axis in range(4)]
        else:
            moved = replace(spelling, axis=next(axes), written=spelling.backwards)
            calls.append(spelling if moved.error() else moved)
    calls += with_tensors(call)
    return [each for each in calls if each.error() is None]


def then_h(func):
    """Makes an operation's usual call for nothing, and gives the frozen layer's output."""
    call = usual(func)

    def code(h, step):
        call(h, step)
        return h

    return code


@pytest.mark.parametrize("funcs", by_short_name({*KNOWN, *MAKERS, *LIKE, *METADATA}))
def test_every_way_to_call_it_gives_what_plain_torch_gives(funcs):
    calls = []
    for func in funcs:
        if func in NEED_A_GPU:
            assert isinstance(compare(usual(func), SHUFFLED)[0], Failure)
            return
        assert usual(func).error() is None, usual(func)
        calls += variants(func)
    for place, call in enumerate(calls):
        compare(call, call.batches(), uf.Cache() if place % 2 else "auto")
    # A misspelled keyword in `USUAL` would leave only the calls by position.
    assert any(call.positional <= 1 for call in calls) or short_name(funcs[0]) in BY_POSITION


@pytest.mark.parametrize("funcs", by_short_name({*LIKE, *RULED} - NEED_A_GPU))
def test_its_usual_call_is_put_off(funcs):
    for func in funcs:
        assert stored_share(usual(func)) == 1, name_of(func)


@pytest.mark.parametrize("funcs", by_short_name({*MAKERS, *METADATA}))
def test_it_computes_nothing(funcs):
    for func in funcs:
        assert stored_share(then_h(func)) == 1, name_of(func)


@pytest.mark.parametrize("funcs", by_short_name(READERS))
def test_later_work_on_what_it_has_read_is_still_put_off(funcs):
    for func in funcs:
        assert stored_share(then_h(func)) > 1, name_of(func)


# Other uses than the usual, and several operations in a row.
APART = """h * 2 - h / 3 + 1; 2 - h ** 2; 1 / (h.abs() + 1); -h % 2; h // 0.5; (h > 0) & ~(h > 1)
h + W; W * h[:, :1]; torch.where(h > 0, h, W); h.masked_fill(W > 0, 1); h.clamp(-1, 1).exp()
h.clone().relu_().mul_(2); F.relu(h * 1, inplace=True); F.gelu(h); F.silu(h); h.to(torch.float64)
h.type_as(W.half()); W.type_as(h) * h; h.long().float(); h.detach(); torch.zeros_like(h) + h
h.sum(1); h.mean((2, 3), True); h.amax(dim=-1); h.max(1).indices; torch.max(h, h * 2); h.var(2)
h.norm(2, 1); h.softmax(1); F.log_softmax(h, dim=-1); h.cumsum(2); F.normalize(h); F.glu(h)
h.flip(1, 2); h.roll(1, 3); h.roll((1, 2), dims=(1, 2)); h.gather(1, h.argmax(1, True))
h.index_select(2, torch.tensor([3, 0])); h.repeat(1, 2, 1, 1); h.repeat_interleave(2, 1); h.triu()
torch.cat([h, W.expand(len(h), 1, 4, 4)], 1); torch.stack([h, -h]).sum(0); torch.stack([h, h], -1)
h @ W; W @ h; h @ h.mT; torch.bmm(h[:, 0], h[:, 1]); torch.addmm(W[0], h.view(-1, 4), W).view_as(h)
torch.einsum("bhij,jk->ikb", h, W).movedim(2, 0); h.transpose(0, 2).sin().swapaxes(2, 0)
h.permute(1, 2, 0, 3).reshape(16, -1, 4).sum(0); h.flatten(0, 1).cos().unflatten(0, (-1, 4))
h.unsqueeze(0).squeeze(0); h.view(h.shape[0], -1); h[:, None].expand(len(h), 2, -1, -1, -1) + 1
h[..., 1, None, 1:3]; h.narrow(1, 1, 2); h.select(2, 0); h.unbind(1)[2]; h.split([1, 3], -1)[1]
h[:, 0, 0].T.softmax(0).t(); F.linear(h, W, W[0]); F.conv2d(h, KERNEL, padding="valid")
F.conv_transpose2d(h, KERNEL); F.conv1d(h[:, 0], KERNEL[..., 0]); F.max_pool2d(h, 2)
F.avg_pool2d(h, 2); F.adaptive_avg_pool2d(h, 1); F.interpolate(h, 6); F.pad(h, (1, 1), value=2)
F.batch_norm(h, W[0], W[1].abs()); F.group_norm(h, 2); F.instance_norm(h); F.layer_norm(h, (4, 4))
F.rms_norm(h, (4,)); F.pixel_shuffle(h, 2); F.unfold(h, 2); F.prelu(h, W[0]); F.dropout(h, 0.0)
F.embedding(h.argmax(1), TABLE); F.one_hot(h.argmax(1), 4)
F.scaled_dot_product_attention(h, h, h, h > -1e9); F.scaled_dot_product_attention(h, h, h, W)
ATTENTION(s := h[:, 0].transpose(0, 1), s, s, h[:, 1, 0])[0].transpose(0, 1)
LSTM(h[:, 0])[0]; LSTM(h[:, 0])[1][1].squeeze(0); GRU(h[:, 0].transpose(0, 1))[1].sum(0)
h * torch.tensor(2.0); h.masked_fill(h > 0, torch.tensor(2.0)); torch.max(h, other=W)
torch.cat([h, h], axis=1); h.sum(axis=1, keepdims=True); torch.mul(x1=h, x2=W)
h.permute(1, 0, 2, 3); h.transpose(0, 1).unbind(axis=2); torch.cat([torch.empty(0), h], 2)
F.scaled_dot_product_attention(h, s := h[:, :2], s, enable_gqa=True)"""
# These mix the examples, or depend on their places in the batch.
MIXING = """h - h.mean(0); h / h.max(); h - h.sum((0, 1)); h.softmax(0); h.cumsum(-4); h.flip(0)
h.roll(1); h.roll(1, 0); h - h[0]; h[:1] * h; torch.cat([h[1:], h[:1]]); h.var(False) * h
h[:, 0, 0] @ h[:, 0, 0].T @ h[:, 0, 0]; h.transpose(0, 1).reshape(h.shape); h * len(h)
h[:, 0, 0].triu(); F.layer_norm(h, h.shape); F.normalize(h, dim=0); h + h[:, 0, 0, 0].sum()
F.batch_norm(h, None, None, training=True); torch.einsum("bhij,chij->bhij", h, h); h.sort(0)[0]
h * torch.arange(len(h)).view(-1, 1, 1, 1); F.pad(h[:, 0, 0], (0, 0, 1, -1))
h.repeat(2, 1, 1, 1)[1::2]; h.view(4, -1).sum(0).view(-1, 16)
h.gather(0, h.argsort(dim=0, stable=True)); h.index_select(0, torch.arange(len(h)).flip(0))
F.scaled_dot_product_attention(s := h[:, 0].transpose(0, 1), s, s).transpose(0, 1)
ATTENTION(s := h[:, 0], s, s)[0]; GRU(h[:, 0])[0]; (h[:, 0, 0, :1] + h[:, 0, 0, 0]).sum(1)
F.avg_pool2d(h[:, 0, 0][None], 3, 1, 1)[0]; torch.einsum("bij,bjk->ik", s := h[:, 0], s) + h
h.var(True); h.sum([]); F.conv2d(h[:, 0], KERNEL); h[:, 0, 0].T @ V; h.movedim(0, 2) @ V
h.flatten(0, 1).gather(1, torch.zeros(len(h), 4, 4).long()); h[:, [0, 1], :, [1, 2]]; h[True]
torch.einsum("bbij->bij", h); torch.einsum("jhib", h); ATTENTION(s := h[:, 0, 0], s, s)[0]
torch.einsum("bi,bi->bi", h[:, 0, 0], V[None]); torch.einsum("b...,bi->...b", h, h[:, 0, 0])"""
# Here a value decides a shape or an axis, or the outcome depends on the size of the batch.
TREACHEROUS = """F.pad(h, (0, torch.tensor(1 + 3 * step))); h[:, torch.tensor(step % 4)]
h.max(torch.tensor(step % 2), True); h.min(torch.tensor(step % 2), keepdim=True)
F.interpolate(h, torch.tensor(2 + step)); F.interpolate(h, [torch.tensor(2 + step), 3])
F.interpolate(h, scale_factor=torch.tensor(1.0 + step), recompute_scale_factor=True)
F.relu(s := h * 2, torch.tensor(step % 2 == 1)) + s; h[:, : torch.tensor(1 + step)]
h.repeat_interleave(torch.tensor([1, 0, 2, step]), 1); torch.where(h > 0); torch.where(h < 1)
h.split(torch.tensor(1 + step), 1); F.one_hot((h > 0).long() * len(h))
F.linear(h[:, 0, 0], W, TABLE[: len(h)]); F.linear(h[:, 0, 0], W, TABLE[:2])
F.linear(h[:, 0].transpose(0, 1), V, TABLE[: len(h), 0]); h.max(torch.tensor(step % 2))
F.group_norm(h[:, 0, 0], 4); (torch.clamp_(min=h.cos(), input=h), h)[1]; h.view(torch.int32)
F.scaled_dot_product_attention(s := h.transpose(0, 1), s[:, :1], s[:, :1], enable_gqa=True)
h.expand(3, -1, -1, -1); h.squeeze(); h[0]; h.view(4, 16) @ h.view(16, 4)
(F.dropout1d(s := h[:, 0, 0] * 2, torch.tensor(0.0)).zero_(), s)[1]
(torch.dropout(input=h, p=torch.tensor(0.0), train=False).zero_(), h)[1]
(F.dropout(h, torch.tensor(0.0)).zero_(), h)[1]
F.dropout(h, 0.5); h.type(); GRU(pack_sequence(list(h[:, 0])))[1]
F.embedding((h > 0).long(), s := TABLE.clone(), max_norm=1.0).sum() + s
F.instance_norm(h, s := V.clone(), V.abs()).sum() + s"""


@dataclass(frozen=True)
class Expression:
    text: str

    def __call__(self, h, step):
        return evaluate(self.text, h, step)


def expressions(*texts):
    each = [part.strip() for text in texts for part in text.replace("\n", ";").split(";")]
    return [pytest.param(Expression(text), id=text) for text in each]


@pytest.mark.parametrize("code", expressions(APART))
def test_it_is_put_off_whatever_the_size_of_the_batch(code):
    assert stored_share(code, BATCHES) == 1
    compare(code, SMALL_BATCHES)


@pytest.mark.parametrize("code", expressions(MIXING, TREACHEROUS))
def test_no_example_gets_the_result_that_it_had_in_another_batch(code):
    expected = compare(code, BATCHES) + compare(code, SMALL_BATCHES, uf.Cache())
    assert not all(isinstance(output, Failure) for output in expected)
