"""Trains on a torch that has changed: it lacks one private name, or one patch of it never fires.

    python other_torch.py FAULT...

A fault is "missing:NAME", "missing:NAME|NAME..." or "idle:NAME".
Each gets a forked process, in which unifreeze's backend is imported anew. One line of JSON
says how each way of training came out: "same", "other", or the error that it raised.
"""

import ast
import copy
import gc
import importlib.util
import json
import os
import re
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import unifreeze as uf
from unifreeze import _engines
from unifreeze.backend import _kernels

FILE = Path(importlib.util.find_spec("unifreeze_torch").origin).with_name("_internals.py")
PRIVATE = re.compile(r"(?<![\w])_[A-Za-z]\w*")
X = torch.randn(4, 2, 4, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(4) % 3
BATCHES = [(X[rows], Y[rows]) for rows in ([0, 1], [2, 3], [3, 0], [1, 2])]


def _mentions(tree):
    """The nodes that name something private of torch."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node, "attr"
        elif isinstance(node, ast.Constant) and " " not in str(node.value):
            yield node, "value"


def _private_names_in(tree):
    return {n for node, at in _mentions(tree) for n in PRIVATE.findall(str(getattr(node, at)))}


def private_names():
    return sorted(_private_names_in(ast.parse(FILE.read_text())))


def names_beside_training():
    """The names that serve only files, processes and counts. The file has a part for each."""
    feature, aside, others = "", set(), set()
    for statement in ast.parse(FILE.read_text()).body:
        feature = next(iter(re.findall(r"Feature\.(\w+)", ast.unparse(statement))), feature)
        names = aside if feature in ("FILES", "PROCESSES", "COUNTS") else others
        names.update(_private_names_in(statement))
    return sorted(aside - others)


def patched_names():
    from unifreeze_torch import _internals

    held = [each for value in vars(_internals).values() for each in _listed(value)]
    targets = [each for each in held if isinstance(each, _internals.Target)]
    return [target.name for target in targets] + ["_maybe_set_eval_frame"]


def _listed(value):
    return value if isinstance(value, list) else [value]


def _import_with(fault):
    """To our code, a name that is spelled otherwise there is one that torch has dropped."""
    kind, _, name = fault.partition(":")
    tree = ast.parse(FILE.read_text())
    for node, at in _mentions(tree) if kind == "missing" else ():
        if isinstance(text := getattr(node, at), str):
            setattr(node, at, re.sub(rf"(?<!\w)({name})\b", r"\1_gone", text))
    module = sys.modules["unifreeze_torch._internals"] = types.ModuleType("internals")
    exec(compile(tree, FILE, "exec"), vars(module))
    if kind == "idle":
        enter, leave = module.Patch.__enter__, module.Patch.__exit__
        module.Patch.__enter__ = lambda patch: None if patch._name == name else enter(patch)
        module.Patch.__exit__ = lambda patch, *_: None if patch._name == name else leave(patch)


class Net(nn.Module):
    """It reaches every fast path. Only `shift` and `head` train."""

    def __init__(self, compiled, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU())
        self.wide = nn.Sequential(nn.Linear(32, 4096), nn.Dropout(0.5), nn.Linear(4096, 32))
        layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.crossed = copy.deepcopy(self.stem)
        self.gate, self.up = nn.Linear(4, 4096), nn.Linear(4, 4096)
        self.requires_grad_(False)
        self.shift, self.head = nn.Parameter(torch.zeros(4)), nn.Linear(32, 3)
        self.compiled, self.reentrant = compiled, reentrant

    def train(self, mode=True):
        super().train(mode)
        self.encoder.eval(), self.stem.eval(), self.crossed.eval()
        return self

    def segment(self, x):
        x = self.crossed(x + self.shift)
        return x + (F.silu(self.gate(x)) * self.up(x)).mean(-1, keepdim=True)

    def forward(self, x):
        h = self.wide(self.compiled(self.stem(x)).flatten(1))
        h = h + nn.Parameter(self.stem(x).flatten(1), requires_grad=False)
        padding = (torch.arange(8) > 5).expand(len(x), -1)
        h = self.encoder.forward(h.view(-1, 8, 4), src_key_padding_mask=padding)
        h = F.pad(h, (0, 0, 0, 8 - h.shape[1])).view_as(x)
        h = checkpoint(self.segment, h, use_reentrant=self.reentrant)
        h = checkpoint(self.segment, h, use_reentrant=False)
        return self.head(self.segment(h).flatten(1))


def _own_loop(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in BATCHES:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def _train(way, compiled):
    model = Net(compiled, reentrant="reentrant" in way).train()
    quiet = "quiet" in way
    model.wide[1].p = 0.5 if quiet else 0.0
    block = uf.wrap(model).freeze("stem")
    if "fast" in way:
        with uf.fast(block, frozen_dropout=not quiet) as run:
            _own_loop(model)
    else:
        run = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), frozen_dropout=not quiet)
        run.fit(BATCHES)
    return model, run.plan


def _outcomes(fault, expected):
    _import_with(fault)
    compiles = re.search("eval_frame|dynamo|compiled|_orig_mod|none", fault)
    compiled = torch.compile(torch.tanh, backend="eager") if compiles else torch.tanh
    outcomes, plans = {}, {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        for way in ("fast", "fit", "fast quiet", "fit quiet", "fast reentrant"):
            try:
                model, plans[way] = _train(way, compiled)
            except Exception as error:
                outcomes[way] = f"{type(error).__name__}: {error}"
                continue
            pairs = zip(model.parameters(), expected.parameters(), strict=True)
            same = all(torch.allclose(*pair, rtol=1e-4, atol=1e-5) for pair in pairs)
            outcomes[way] = "same" if same else "other"
    ours = [str(each.message) for each in caught if "unifreeze" in str(each.message)]
    return {"fault": fault, "outcomes": outcomes, "plans": plans, "warnings": ours}


def main(faults):
    warnings.simplefilter("ignore")
    plain = Net(torch.tanh, reentrant=False).train()
    plain.wide[1].p = 0.0
    _own_loop(plain)
    _kernels._recall = lambda file, names: {
        name: _kernels.Seconds(0.5**place, 0) for place, name in enumerate(names)
    }
    importlib.import_module("unifreeze._prefix._options")._FEWEST_BATCHES = 1
    # All this is done once, and not in each process.
    _ = uf.wrap, uf.fast, uf.Trainer
    torch.compile(torch.tanh, backend="eager")(X)  # imports the compiler
    torch.compiler.reset()
    _kernels.fingerprint(), _engines.registered(), gc.freeze()
    for fault in faults:
        with tempfile.TemporaryDirectory() as home:
            if os.fork():
                os.wait()
                continue
            try:
                os.environ["UNIFREEZE_HOME"] = home
                print(json.dumps(_outcomes(fault, plain)), flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
