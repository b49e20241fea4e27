"""The tables of figures in the docs: which cases they show, and in what words.

A page holds a table between `<!-- figures: its name -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from perf.measured import Measured
from unifreeze.bench._result import Row
from unifreeze.bench._statistics import Ratio

PAGES = "README.md", "docs/performance.md"
_MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_ENGINES = {"torch": "torch", "jax": "JAX", "mxnet": "MXNet"}
_VERDICTS = {"pass": "met", "inconclusive": "undecided", "regression": "**failed**"}

HEADLINES = {
    "torch/text-minilm/head": "Padded texts: a new head on MiniLM",
    "torch/text-trainer/top": "Padded texts: BERT's top two layers, in transformers' Trainer",
    "torch/text-lora/vs-peft": "Padded texts: PEFT's LoRA on MiniLM",
    "torch/text-chats/fast": "Chats with a system prompt: PEFT's LoRA on SmolLM2",
    "torch/language/vs-peft": "Long texts without padding: LoRA on SmolLM2",
    "torch/fit/10-epochs": "Fixed images: a new head on ResNet-18",
    "torch/views/24-epochs": "Augmented images, four views of each",
    "torch/crops/fresh": "Augmented images, new in every epoch",
    "torch/distil/10-epochs": "A frozen teacher: distilling BERT into MiniLM",
    "jax/nnx/own-step": "Your own JAX step: a new head on an encoder",
    "torch/resnet/all": "Nothing frozen: all of ResNet-18",
}


@dataclass(frozen=True)
class Cell:
    """One figure, by the name of its case or number, and how it is put into words."""

    name: str
    words: Callable[[Measured, str], str]

    def text(self, measured: Measured) -> str:
        return self.words(measured, self.name) if measured.has(self.name) else "not measured"


Line = Sequence[str | Cell]
Words = Callable[[Row, Ratio], str]  # for a timed case


def _case(name: str, words: Words) -> Cell:
    def text(measured: Measured, name: str) -> str:
        row = measured.rows[name]
        return words(row, row.ratio) if row.ratio else _VERDICTS[row.verdict]

    return Cell(name, text)


def _number(name: str, form: str, scale: float = 1) -> Cell:
    return Cell(name, lambda measured, name: form.format(measured.numbers[name] * scale))


def _rounded(number: float) -> str:
    return f"{number:.2f}" if number < 2 else f"{number:.1f}"


def _bounded(median: float, low: float, high: float) -> str:
    return f"{_rounded(median)} ({_rounded(low)} to {_rounded(high)})"


def _gain(row: Row, ratio: Ratio) -> str:
    return _bounded(1 / ratio.median, 1 / ratio.high, 1 / ratio.low)


def _time(row: Row, ratio: Ratio) -> str:
    return _bounded(ratio.median, ratio.low, ratio.high)


def _headline(row: Row, ratio: Ratio) -> str:
    """A gain is claimed only where its bounds exclude none."""
    if row.faults:
        return _VERDICTS[row.verdict]
    gain = _rounded(1 / ratio.median)
    return gain if ratio.high < 1 else f"no gain ({gain})"


def _bar(row: Row, ratio: Ratio, *, as_gain: bool = False) -> str:
    if row.limit is None:
        return _VERDICTS[row.verdict] if row.faults else "none"
    return f"{1 / row.limit if as_gain else row.limit:.3g}: {_VERDICTS[row.verdict]}"


def _noise(row: Row, ratio: Ratio) -> str:
    return f"{row.control.low:.2f} to {row.control.high:.2f}" if row.control else ""


def _judged_time(row: Row, ratio: Ratio) -> str:
    """For a table without a column for the bar."""
    marks = {"pass": "", "inconclusive": " ?", "regression": f" **failed** {row.limit}"}
    return _time(row, ratio) + marks[row.verdict]


def _peaks(row: Row, ratio: Ratio) -> str:
    peaks = row.reference.peak_bytes, row.subject.peak_bytes
    return " / ".join("unknown" if peak is None else f"{peak / 1e6:.0f}" for peak in peaks)


def _lines(labels: dict[str, str], columns: Sequence[Words]) -> list[Line]:
    """A line for each case."""
    return [[label, *(_case(name, each) for each in columns)] for name, label in labels.items()]


def _gains(labels: dict[str, str]) -> list[Line]:
    columns = _gain, partial(_bar, as_gain=True), _noise
    return [("Loop", "Times faster", "Bar", "Noise"), *_lines(labels, columns)]


def _times(labels: dict[str, str]) -> list[Line]:
    return [("Case", "Time", "Bar", "Noise"), *_lines(labels, [_time, _bar, _noise])]


def _on_each_engine(name: str, label: str) -> dict[str, str]:
    return {f"{engine}/{name}": f"{label}, on {shown}" for engine, shown in _ENGINES.items()}


def _steps(models: dict[str, str], cells: Callable[[str], Line]) -> list[Line]:
    """A line for each model on each engine."""
    return [
        [f"{label}, {shown}", *cells(f"{engine}/{model}")]
        for model, label in models.items()
        for engine, shown in _ENGINES.items()
    ]


def _overhead(group: str) -> Line:
    times = [_case(f"{group}/{policy}", _judged_time) for policy in ("all", "prefix", "head")]
    return [*times, _case(f"{group}/all", _noise)]


def _savings(group: str) -> Line:
    times = [_case(f"{group}/{policy}-vs-all", _judged_time) for policy in ("prefix", "head")]
    return [*times, _case(f"{group}/head-vs-all", _peaks)]


def _loading(engine: str, dtype: str) -> Line:
    name = f"load/{engine}/{dtype}"
    weights = _number(f"{name}/weights", "{:.0f} MB", 1e-6)
    return [_ENGINES[engine], f'`"{dtype}"`', weights, _number(f"{name}/peak", "{:.2f}")]


def _accuracy_with_views(way: str, label: str) -> Line:
    spread = _number(f"views/{way}-spread", "{:.1f} points", 100)
    return [label, _number(f"views/{way}", "{:.1%}"), spread]


def _accuracy_of_heads(row: str, label: str) -> Line:
    each = [_number(f"heads/{row}/{who}", "{:.1%}") for who in ("baseline", "finetune", "search")]
    times = [_number(f"heads/{row}/{who}-time", "{:.1f}") for who in ("finetune", "search")]
    return [label, *each, *times]


_REAL_MODELS = {"resnet": "ResNet-18", "transformer": "MiniLM"}

TABLES: dict[str, list[Line]] = {
    "headlines": [("Loop", "Times faster"), *_lines(HEADLINES, [_headline])],
    "texts": _gains(
        {
            "torch/text-minilm/head": "A new head on MiniLM, in `uf.fast`",
            "torch/text-bert/head": "A new head on BERT-Base, in `uf.fast`",
            "torch/text-trainer/top": "BERT-Base's top two layers, in transformers' `Trainer`",
            "torch/text-lora/vs-peft": "PEFT's LoRA on MiniLM, in `uf.fast`",
        }
    ),
    "language": _gains(
        {
            "torch/text-chats/fast": "Chats: PEFT's model in `uf.fast`",
            "torch/text-chats/trainer": "Chats: our model in a `Trainer`",
            "torch/text-chats-dropout/fast": "With a dropout of 0.05: PEFT's model",
            "torch/text-chats-dropout/trainer": "With a dropout of 0.05: our model",
            "torch/language/vs-peft": "One long text: our model on torch",
            "jax/language/vs-peft": "One long text: our model on JAX",
        }
    ),
    "images": _gains(
        {
            **_on_each_engine("fit/10-epochs", "Ten epochs of `fit`"),
            "torch/views/24-epochs": "24 epochs on four views of each image, in `uf.fast`",
            "torch/crops/fresh": "Crops and flips that never repeat, in `uf.fast`",
            "torch/first/resnet-fast": "A first epoch on a new machine, in `uf.fast`",
        }
    ),
    "views": [
        ("Augmentation", "Accuracy", "Spread of the seeds"),
        _accuracy_with_views("none", "None"),
        _accuracy_with_views("views", "Four views"),
        _accuracy_with_views("fresh", "New in every epoch"),
    ],
    "frozen": _gains(
        {
            "torch/distil/10-epochs": "Ten epochs of distilling BERT-Base into MiniLM",
            "torch/dpo/3-epochs": "Three epochs of DPO on SmolLM2's top layer",
        }
    ),
    "jax": _gains(
        {
            "jax/nnx/own-step": "NNX",
            "jax/linen/own-step": "Linen",
            "jax/equinox/own-step": "Equinox",
        }
    ),
    "stacked": _times(
        {"jax/stacked/step": "A step", "jax/stacked/10-epochs": "Ten epochs of `fit`"}
    ),
    "rows": _gains(
        {
            **_on_each_engine("rows/vs-mask", "Against a gradient mask"),
            "torch/rows/vs-peft": "Against PEFT's trainable tokens",
        }
    ),
    "savings": [
        ("Model", "The top layers", "The head", "Peak MB, all / head"),
        *_steps(_REAL_MODELS, _savings),
    ],
    "overhead": [
        ("Model", "Everything", "The top layers", "The head", "Noise"),
        *_steps(_REAL_MODELS | {"mlp": "Small MLP"}, _overhead),
    ],
    "loading": [
        ("Engine", "`dtype`", "Weights", "Peak over the weights"),
        *(_loading(engine, "float32") for engine in _ENGINES),
        *(_loading(engine, "auto") for engine in ("torch", "jax")),
    ],
    "heads": [
        (
            "Data",
            "scikit-learn",
            "`finetune`",
            "After `search`",
            "Time of `finetune`",
            "Of `search`",
        ),
        _accuracy_of_heads("banking77/400", "Banking77, 400 texts"),
        _accuracy_of_heads("banking77/1500", "Banking77, 1,500 texts"),
        _accuracy_of_heads("fashion/250", "Fashion-MNIST, 250 images"),
        _accuracy_of_heads("fashion/1000", "Fashion-MNIST, 1,000 images"),
    ],
}


def names() -> list[str]:
    """Those of all figures, in the order of the tables."""
    cells = (cell for lines in TABLES.values() for line in lines for cell in line)
    return list(dict.fromkeys(cell.name for cell in cells if isinstance(cell, Cell)))


def filled(page: str, measured: Measured) -> str:
    """A page's text, with each of its marked tables written anew."""
    tables = TABLES | {"setting": [list(measured.setting), list(measured.setting.values())]}

    def table(match: re.Match[str]) -> str:
        heads, *lines = [_markdown(line, measured) for line in tables[match[2]]]
        rule = "|---" * len(tables[match[2]][0]) + "|\n"
        return "".join([match[1], heads, rule, *lines, match[3]])

    return _MARKED.sub(table, page)


def _markdown(line: Line, measured: Measured) -> str:
    texts = [cell if isinstance(cell, str) else cell.text(measured) for cell in line]
    return f"| {' | '.join(texts)} |\n"
