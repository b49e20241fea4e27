"""Torch loops with a frozen model beside the one that trains: a teacher, and a DPO reference.

Their texts are shuffled in every epoch and padded to each batch's longest, as collators pad them.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import unifreeze as uf
from perf import language, workloads
from perf.contenders import EPOCHS, Contender, Group
from unifreeze.backend._kernels import plain_kernels
from unifreeze_torch._devices import wait_for

Batch = dict[str, Tensor]

BERT = "google-bert/bert-base-uncased"
_CHECKED = 2  # of a run's first hits, which are computed again
_SPARE = 1.01  # for the rotary angles, which some releases of transformers make by a product


@dataclass(frozen=True)
class Task:
    """A loop as its user would write it.

    Attributes:
        served: What goes into `uf.fast`. Its `requires_grad` flags say what is frozen.
        trained: What the optimizer gets.
        batches: Gives those of an epoch, by its number, on the host.
        repeated: How many examples come again in each epoch.
    """

    served: nn.Module
    trained: nn.Module
    batches: Callable[[int], Iterator[Batch]]
    loss: Callable[[Batch], Tensor]
    repeated: int
    skip_padding: bool | None = None


class Loop(Contender):
    """A task's epochs. Plain ones all cost the same, so a sample is one. Ours fill a new cache."""

    def __init__(self, task: Task, fast: bool, epochs: int = EPOCHS) -> None:
        self.losses = []
        self._task = task
        self._block = uf.wrap(task.served) if fast else None
        self._epochs = epochs if fast else 1
        self._numbers = count()
        self._plan = ""
        trainable = [value for value in task.trained.parameters() if value.requires_grad]
        self._device = trainable[0].device
        self._optimizer = torch.optim.AdamW(trainable, 2e-5, fused=True)

    def sample(self, repeats: int) -> float:
        return self._timed(self._run, repeats) / self._epochs

    def faults(self) -> list[str]:
        found = re.findall(r"([\d,]+) examples hit", self._plan)
        hits = sum(int(number.replace(",", "")) for number in found)
        due = self._task.repeated * (self._epochs - 1)
        return [f"only {hits} of {due} repeated examples hit"] if hits < 0.9 * due else []

    def _run(self) -> None:
        block, task = self._block, self._task
        fast = nullcontext() if block is None else uf.fast(block, skip_padding=task.skip_padding)
        with fast as run:
            for _ in range(self._epochs):
                self._epoch(next(self._numbers))
        self._plan = run.plan if run else ""
        wait_for(self._device)

    def _epoch(self, number: int) -> None:
        torch.manual_seed(number)  # so that both sides draw the same dropout
        losses = []
        for batch in self._task.batches(number):
            loss = self._task.loss(moved(batch, self._device))
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            losses.append(loss.detach())
        self.losses.append(torch.stack(losses).mean().item())


def moved(batch: Batch, device: torch.device) -> Batch:
    return {name: part.to(device) for name, part in batch.items()}


def shuffled(examples: int, size: int, epoch: int) -> Sequence[Tensor]:
    """The rows of each batch of an epoch."""
    return torch.randperm(examples, generator=torch.Generator().manual_seed(epoch)).split(size)


def _texts(examples: int, longest: int, model: nn.Module) -> list[Tensor]:
    rng = np.random.default_rng(0)
    words = model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    lengths = rng.integers(longest // 4, longest + 1, examples)
    return [torch.from_numpy(rng.integers(1, words, length)) for length in lengths]


def _collated(texts: Sequence[Tensor], rows: Tensor) -> Batch:
    ids = pad_sequence([texts[row] for row in rows.tolist()], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def distilling(teacher: nn.Module, student: nn.Module, steps: int, size: int, longest: int) -> Task:
    """A classifier learns another's soft labels, in epochs of so many steps."""
    texts = _texts(steps * size, longest, teacher)
    models = {"teacher": teacher.eval().requires_grad_(False), "student": student.train()}

    def batches(epoch: int) -> Iterator[Batch]:
        return (_collated(texts, rows) for rows in shuffled(len(texts), size, epoch))

    def loss(batch: Batch) -> Tensor:
        with torch.no_grad():
            wanted = teacher(**batch).logits.softmax(-1)
        return F.cross_entropy(student(**batch).logits, wanted)

    return Task(nn.ModuleDict(models), student, batches, loss, len(texts))


def preferring(reference: nn.Module, steps: int, pairs: int, longest: int) -> Task:
    """DPO of a copy's top layer. A batch holds the chosen texts, and then the rejected ones."""
    texts = _texts(2 * steps * pairs, longest, reference)
    policy = copy.deepcopy(reference.eval().requires_grad_(False))
    list(policy.get_submodule("model.layers").children())[-1].requires_grad_(True)

    def batches(epoch: int) -> Iterator[Batch]:
        for rows in shuffled(steps * pairs, pairs, epoch):
            yield _collated(texts, torch.cat([2 * rows, 2 * rows + 1]))

    def loss(batch: Batch) -> Tensor:
        with torch.no_grad():
            before = log_likelihoods(reference, batch)
        chosen, rejected = (log_likelihoods(policy, batch) - before).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    return Task(reference, policy, batches, loss, len(texts), skip_padding=True)


def log_likelihoods(model: nn.Module, batch: Batch) -> Tensor:
    logits = model(**batch, use_cache=False).logits[:, :-1]
    each = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    return (each * batch["attention_mask"][:, 1:]).sum(1)


class _Flops(TorchDispatchMode):
    """torch's `FlopCounterMode` without its hooks on all layers, which would keep the padding."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


@dataclass(frozen=True)
class ReferenceCost:
    """What a DPO reference took under `uf.fast`, beside what its parts would."""

    flops: list[int]  # in each epoch
    output_layer: list[int]  # its FLOPs on each epoch's padded batches
    checked: int  # at most the FLOPs of computing the first hits again
    stored: int  # bytes
    hidden_states: int  # the bytes of the real tokens'
    first_batch: int  # those of the first batch, which is stored with its padding too

    @staticmethod
    def of(task: Task, epochs: int = 3) -> "ReferenceCost":
        """Counts all that reaches torch's kernels, and so our trials and checks too."""
        reference, cache = task.served, uf.Cache()
        head = reference.get_parameter("lm_head.weight")
        words, width = head.shape
        masks = [[batch["attention_mask"] for batch in task.batches(n)] for n in range(epochs)]
        flops = []
        fast = uf.fast(uf.wrap(reference), cache=cache, skip_padding=task.skip_padding)
        with plain_kernels("FLOPs are counted"), torch.no_grad(), fast:
            for epoch in range(epochs):
                with _Flops() as counter:
                    for batch in task.batches(epoch):
                        log_likelihoods(reference, moved(batch, head.device))
                flops.append(counter.total)
        longest = max(mask.shape[1] for mask in masks[0])
        return ReferenceCost(
            flops,
            [2 * words * width * sum(mask.numel() for mask in epoch) for epoch in masks],
            2 * _CHECKED * longest * sum(value.numel() for value in reference.parameters()),
            cache.nbytes,
            4 * width * sum(int(mask.sum()) for mask in masks[0]),
            4 * width * masks[0][0].numel(),
        )

    def faults(self) -> list[str]:
        faults = []
        for epoch in range(1, len(self.flops)):
            allowed = self.output_layer[epoch] * _SPARE + (self.checked if epoch == 1 else 0)
            if self.flops[epoch] > allowed:
                faults.append(
                    f"the reference took {self.flops[epoch]:,} FLOPs in epoch {epoch + 1}, "
                    f"where its output layer needs {self.output_layer[epoch]:,}"
                )
        if self.stored > self.hidden_states + self.first_batch:
            faults.append(f"{self.stored:,} bytes for hidden states of {self.hidden_states:,}")
        return faults


class _CountedLoop(Loop):
    def faults(self) -> list[str]:
        return super().faults() + ReferenceCost.of(self._task).faults()


def group_named(name: str) -> Group:
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    def classifier(source: str) -> nn.Module:
        torch.manual_seed(0)
        options = {"num_labels": workloads.CLASSES, "dtype": torch.float32}
        return AutoModelForSequenceClassification.from_pretrained(source, **options)

    def distil(who: str, what: str) -> Contender:
        task = distilling(classifier(BERT), classifier(workloads.MINILM), 2, 16, 40)
        return Loop(task, fast=who == "fast")

    def dpo(who: str, what: str) -> Contender:
        reference = AutoModelForCausalLM.from_pretrained(language.SOURCE, dtype=torch.float32)
        return _CountedLoop(preferring(reference, 2, 2, 48), fast=who == "fast", epochs=3)

    if name == "distil":
        setting = "BERT-Base into MiniLM, 2 batches of 16 texts of 10 to 40 tokens"
        return Group(setting, distil, 0, warm_runs=1)
    return Group("SmolLM2-135M, 2 batches of 2 pairs of 12 to 48 tokens", dpo, 0, warm_runs=1)
