"""The groups for texts of different lengths: ten shuffled epochs, padded by transformers' collator.

Every side gives the seconds of one of those epochs, collating included. Where the cache makes the
epochs differ, a sample of ours is all ten, or the first two if they are long. Any other sample is
the next few steps through the same batches, scaled up by their padded tokens.
"""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader

import unifreeze as uf
from perf import language, workloads
from perf.contenders import EPOCHS, FIT_LR, Contender, Group
from unifreeze._prefix._fast import OpenRun, opened
from unifreeze._prefix._options import Caching
from unifreeze_torch.transformers import FreezeCallback

TEXTS, SIZE = 640, 32
MEAN_LENGTH = 16  # of Banking77's texts
BERT = "google-bert/bert-base-uncased"
_TOP = "bert.encoder.layer.10", "bert.encoder.layer.11"
_TOP_LR = 2e-5

Example = Mapping[str, object]
Batch = Mapping[str, Tensor]
Rows = list[int]  # the examples of one batch
Collator = Callable[[list[Example]], Batch]
# Trains on some batches, and gives each one's loss and the seconds that count.
Train = Callable[[Sequence[Rows]], tuple[list[float], float]]


def group_named(name: str) -> Group:
    groups: dict[str, Callable[[], Group]] = {
        "text-minilm": partial(_head, workloads.MINILM),
        "text-bert": partial(_head, BERT),
        "text-trainer": _top_layers,
        "text-lora": _lora,
        "text-chats": partial(_chats, 0.0),
        "text-chats-dropout": partial(_chats, 0.05),
        "text-unpadded": _unpadded,
        "text-read": _read,
    }
    return groups[name]()


class _Data:
    """Examples, their collator, and the batches of all epochs."""

    def __init__(self, examples: list[Example], lengths: Sequence[int], collator: Collator) -> None:
        self._examples: Any = examples  # a DataLoader takes a list, though its types do not say so
        self._lengths, self._collator = lengths, collator
        orders = (np.random.default_rng([0, n]).permutation(TEXTS) for n in range(EPOCHS))
        self.batches = [rows for order in orders for rows in order.reshape(-1, SIZE).tolist()]

    def loader(self, batches: Iterable[Rows]) -> Iterable[Batch]:
        return DataLoader(self._examples, batch_sampler=batches, collate_fn=self._collator)

    def share(self, batches: Sequence[Rows]) -> float:
        """What part of all epochs' padded tokens these batches hold."""
        return sum(map(self._width, batches)) / sum(map(self._width, self.batches))

    def _width(self, rows: Rows) -> int:
        return max(self._lengths[row] for row in rows)


def _texts(source: str, padded: bool = True) -> _Data:
    """Random texts with a class each, as BERT's tokenizer gives them."""
    rng, tokenizer = np.random.default_rng(0), transformers.AutoTokenizer.from_pretrained(source)
    lengths = workloads.text_lengths(rng, TEXTS).tolist() if padded else [MEAN_LENGTH] * TEXTS
    examples: list[Example] = []
    for length in lengths:
        words = rng.integers(1000, 30000, length - 2).tolist()
        examples.append(
            {
                "input_ids": [tokenizer.cls_token_id, *words, tokenizer.sep_token_id],
                "token_type_ids": [0] * length,
                "labels": int(rng.integers(workloads.CLASSES)),
            }
        )
    return _Data(examples, lengths, transformers.DataCollatorWithPadding(tokenizer))


def _chat_texts() -> _Data:
    """A system prompt of the mean length, and then a text whose second half is the answer."""
    rng = np.random.default_rng(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(language.SOURCE, padding_side="right")
    system = rng.integers(1000, 30000, MEAN_LENGTH).tolist()
    lengths = workloads.text_lengths(rng, TEXTS)
    examples: list[Example] = []
    for length in lengths:
        ids = system + rng.integers(1000, 30000, length).tolist()
        prompt = MEAN_LENGTH + length // 2
        examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return _Data(examples, (lengths + MEAN_LENGTH).tolist(), collator)


class _AllEpochs(Contender):
    """A sample is the whole run, on an empty cache."""

    def __init__(self, data: _Data, train: Train) -> None:
        self.losses, self._data, self._train = [], data, train

    def sample(self, repeats: int) -> float:
        return self._timed(self._run, repeats) / EPOCHS

    def _run(self) -> None:
        self.losses += self._train(self._data.batches)[0]


class _TwoEpochs(Contender):
    """A sample is the first two epochs of a run on an empty cache. The second stands for the rest.

    That errs against us, since the second epoch also checks the first hits. `train` gives the
    seconds of its last epoch.
    """

    def __init__(self, data: _Data, train: Train) -> None:
        self.losses, self._data, self._train = [], data, train

    def sample(self, repeats: int) -> float:
        return sum(self._whole_run() for _ in range(repeats)) / repeats / EPOCHS

    def _whole_run(self) -> float:
        batches, steps = self._data.batches, TEXTS // SIZE
        start = time.perf_counter()
        losses, second_epoch = self._train(batches[: 2 * steps])
        both = time.perf_counter() - start
        self.losses += losses
        rest = self._data.share(batches[2 * steps :]) / self._data.share(batches[steps : 2 * steps])
        return both + second_epoch * rest


class _NextSteps(Contender):
    """A sample is the run's next few steps.

    With `counts_start`, the first sample stays in every later one at its part of the run, since it
    holds what is done only once.
    """

    def __init__(self, data: _Data, train: Train, steps: int, counts_start: bool = False) -> None:
        self.losses, self._data, self._train = [], data, train
        self._steps, self._counts_start = steps, counts_start
        self._batches = itertools.cycle(data.batches)
        self._start_seconds = self._start_share = 0.0

    def sample(self, repeats: int) -> float:
        batches = list(itertools.islice(self._batches, repeats * self._steps))
        losses, seconds = self._train(batches)
        share = self._data.share(batches)
        if self._counts_start and not self.losses:
            self._start_seconds, self._start_share = seconds, share
        self.losses += losses
        return (self._start_seconds + seconds / share * (1 - self._start_share)) / EPOCHS


def _loop(
    data: _Data,
    step: Callable[[Batch], float],
    within: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Train:
    """The user's own loop."""

    def train(batches: Sequence[Rows]) -> tuple[list[float], float]:
        start = time.perf_counter()
        with within():
            losses = [step(batch) for batch in data.loader(batches)]
        return losses, time.perf_counter() - start

    return train


def _step_of(model: nn.Module, lr: float) -> Callable[[Batch], float]:
    optimizer, seeds = _optimizer(model, lr), itertools.count()

    def step(batch: Batch) -> float:
        _seed(seeds)
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _optimizer(model: nn.Module, lr: float) -> torch.optim.AdamW:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)


def _seed(seeds: Iterator[int]) -> None:
    """The sides take turns in one process, and each step must draw the same dropout in all."""
    torch.default_generator.manual_seed(next(seeds))


def _fast_steps(
    data: _Data,
    model: nn.Module,
    lr: float,
    steps: int,
    *,
    frozen_dropout: bool = True,
    skip_padding: bool | None = None,
) -> Contender:
    """Steps within one `uf.fast`, which is left while another side runs."""
    run = OpenRun(uf.wrap(model)._place, Caching.of("auto", frozen_dropout, skip_padding))
    train = _loop(data, _step_of(model, lr), partial(opened, run))
    return _NextSteps(data, train, steps, counts_start=True)


def _classifier(source: str, trained: Sequence[str] = ()) -> nn.Module:
    """A stock classifier, of which the new head and these layers train."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=workloads.CLASSES, dtype=torch.float32
    )
    model.requires_grad_(False)
    for path in ("classifier", *trained):
        model.get_submodule(path).requires_grad_(True)
    return model.train()


def _setting(what: str) -> str:
    return f"{what}, {EPOCHS} epochs of {TEXTS} texts in batches of {SIZE}"


def _head(source: str) -> Group:
    data = _texts(source)

    def make(who: str, what: str) -> Contender:
        model = _classifier(source)
        step = _step_of(model, FIT_LR)
        if who == "expert":
            model.eval()
            return _NextSteps(data, _loop(data, step), 3)
        fast = partial(uf.fast, uf.wrap(model), frozen_dropout=False)
        return _AllEpochs(data, _loop(data, step, fast))

    return Group(_setting(source), make, 0, warm_runs=1)


class _Stepping(transformers.TrainerCallback):
    """Seeds a Trainer's steps, and adds up those of an epoch, without its start or its loading."""

    def __init__(self, seeds: Iterator[int]) -> None:
        self._seeds = seeds
        self.seconds = 0.0

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.seconds = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        _seed(self._seeds)
        self.seconds -= time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds += time.perf_counter()


def _under_trainer(data: _Data, model: nn.Module, block: uf.Block | None) -> Train:
    """transformers' `Trainer`, with our callback if there is a block."""
    optimizer, seeds = _optimizer(model, _TOP_LR), itertools.count()

    def train(batches: Sequence[Rows]) -> tuple[list[float], float]:
        per_epoch = min(len(batches), TEXTS // SIZE)
        stepping = _Stepping(seeds)
        ours = [] if block is None else [FreezeCallback(block, frozen_dropout=False)]
        with tempfile.TemporaryDirectory() as folder:
            options = transformers.TrainingArguments(
                folder,
                num_train_epochs=len(batches) // per_epoch,
                lr_scheduler_type="constant",
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                use_cpu=True,
            )
            trainer = transformers.Trainer(
                model, options, callbacks=[stepping, *ours], optimizers=(optimizer, None)
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.get_train_dataloader = partial(data.loader, _ByEpoch(batches, per_epoch))
            trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return losses, stepping.seconds

    return train


class _ByEpoch:
    """A sampler whose every pass gives the next epoch's batches."""

    def __init__(self, batches: Sequence[Rows], per_epoch: int) -> None:
        self._batches, self._per_epoch = iter(batches), per_epoch

    def __len__(self) -> int:
        return self._per_epoch

    def __iter__(self) -> Iterator[Rows]:
        yield from itertools.islice(self._batches, self._per_epoch)


def _top_layers() -> Group:
    data = _texts(BERT)

    def make(who: str, what: str) -> Contender:
        model = _classifier(BERT, _TOP)
        if who != "expert":
            return _TwoEpochs(data, _under_trainer(data, model, uf.wrap(model)))
        # The Trainer would undo eval() at every step.
        for path, layer in model.get_submodule("bert").named_modules(prefix="bert"):
            if isinstance(layer, nn.Dropout) and not path.startswith(_TOP):
                layer.p = 0.0
        return _NextSteps(data, _under_trainer(data, model, None), 3)

    return Group(_setting(f"the top two layers of {BERT}"), make, 0, warm_runs=1)


def _adapted_minilm() -> nn.Module:
    config = peft.LoraConfig(
        task_type="SEQ_CLS", r=8, lora_alpha=16, lora_dropout=0.1, target_modules=["query", "value"]
    )
    return peft.get_peft_model(_classifier(workloads.MINILM), config).train()


def _lora() -> Group:
    data = _texts(workloads.MINILM)

    def make(who: str, what: str) -> Contender:
        model = _adapted_minilm()
        if who == "peft":
            return _NextSteps(data, _loop(data, _step_of(model, FIT_LR)), 2)
        return _fast_steps(data, model, FIT_LR, 2)

    return Group(_setting("MiniLM with LoRA and dropout"), make, 60, warm_runs=1)


def _chats(dropout: float) -> Group:
    data, rank, lr = _chat_texts(), language.RANK, language.LR

    def starts(count: int, width: int) -> NDArray[np.float32]:
        """Each `lora_A`, in the order of the layers."""
        return np.random.default_rng(0).normal(0, 0.02, (count, rank, width)).astype("float32")

    def ours() -> Contender:
        block = uf.load(language.SOURCE, engine="torch")
        uf.recipes.lora(block, ["*.q_proj", "*.v_proj"], rank=rank, alpha=16, dropout=dropout)
        downs = [value for value in block.parameters() if "lora_A" in value.path]
        for value, start in zip(downs, starts(len(downs), downs[0].numpy().shape[1]), strict=True):
            value.assign(start)
        trainer = uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.AdamW(lr))
        train = _loop(data, lambda batch: float(trainer.step(dict(batch))))
        return _NextSteps(data, train, 1, counts_start=True)

    def make(who: str, what: str) -> Contender:
        if who == "trainer":
            return ours()
        base = transformers.AutoModelForCausalLM.from_pretrained(
            language.SOURCE, dtype=torch.float32, use_cache=False
        )
        config = peft.LoraConfig(
            r=rank, lora_alpha=16, lora_dropout=dropout, target_modules=["q_proj", "v_proj"]
        )
        model = peft.get_peft_model(base, config).train()
        downs = [value for path, value in model.named_parameters() if "lora_A" in path]
        for value, start in zip(downs, starts(len(downs), downs[0].shape[1]), strict=True):
            value.data = torch.tensor(start)
        if who == "peft":
            return _NextSteps(data, _loop(data, _step_of(model, lr)), 1)
        return _fast_steps(data, model, lr, 1, skip_padding=True)

    return Group(_setting(f"SmolLM2-135M, a LoRA dropout of {dropout}"), make, 0, warm_runs=1)


# The value of `skip_padding` for each side of the groups in which nothing can be skipped.
_SKIP_PADDING = {"default": None, "never": False}


def _unpadded() -> Group:
    """LoRA's steps, and a head's on cached features, where any overhead shows most."""
    data = _texts(workloads.MINILM, padded=False)

    def make(who: str, what: str) -> Contender:
        skip = _SKIP_PADDING[who]
        if what == "lora":
            return _fast_steps(data, _adapted_minilm(), FIT_LR, 1, skip_padding=skip)
        model, epoch = _classifier(workloads.MINILM), TEXTS // SIZE
        return _fast_steps(data, model, FIT_LR, epoch, frozen_dropout=False, skip_padding=skip)

    return Group(_setting(f"MiniLM on {MEAN_LENGTH} tokens"), make, 90, warm_runs=2)


class _PlainMean(nn.Module):
    """Classifies by the mean of all positions, and so reads the padding."""

    def __init__(self, classifier: peft.PeftModel) -> None:
        super().__init__()
        self.bert = classifier.bert
        self.head = nn.Linear(classifier.config.hidden_size, workloads.CLASSES)

    def forward(self, labels: Tensor, attention_mask: Tensor, **inputs: Tensor) -> Batch:
        hidden = self.bert(attention_mask=attention_mask, **inputs).last_hidden_state
        return {"loss": nn.functional.cross_entropy(self.head(hidden.mean(1)), labels)}


def _read() -> Group:
    data = _texts(workloads.MINILM)

    def make(who: str, what: str) -> Contender:
        model = _PlainMean(_adapted_minilm())
        return _fast_steps(data, model, FIT_LR, 1, skip_padding=_SKIP_PADDING[who])

    return Group(_setting("MiniLM with LoRA under a plain mean"), make, 90, warm_runs=2)
