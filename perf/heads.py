"""`python -m perf heads`: `finetune` and `search` against scikit-learn on frozen features."""

import csv
import fnmatch
import gzip
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

import click
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from perf.workloads import MINILM, PIXELS, RESNET
from unifreeze._atomic import replacing
from unifreeze._errors import UnifreezeError
from unifreeze.bench._statistics import EXIT_CODES, Verdict

# For each data set, two sizes of its training part, and the size of its test part.
_SIZES = {
    "banking20": ((200, 800), 600),
    "banking77": ((400, 1500), 800),
    "fashion": ((250, 1000), 700),
    "digits": ((200, 800), 600),
}
ROWS = [f"{name}/{size}" for name, (sizes, _) in _SIZES.items() for size in sizes]
_FEW_INTENTS = 20
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_UNIFREEZE = ("-m", "unifreeze")
_HEADS = ("Data", "Examples", "Baseline", "CPU s", "`finetune`", "CPU ratio")
_SEARCH_HEADS = ("`search`, then `finetune`", "CPU ratio of `search`", "Its choice")


class Outcome(TypedDict):
    """One contender on one row. `seconds` is CPU time, and of a search without its `finetune`."""

    accuracy: float
    seconds: float
    choice: str


Results = dict[str, dict[str, Outcome]]  # by row, and then by contender


class Examples(NamedTuple):
    inputs: NDArray[np.generic]  # texts, or grey images
    labels: NDArray[np.generic]


@dataclass(frozen=True)
class Files:
    """A row's data as the contenders read it."""

    model: str
    options: tuple[str, ...]
    both: Path  # the training part and the test part
    training: Path


banking77_option = click.option(
    "--banking77", type=Path, help="Banking77's train.csv, with text and category."
)
fashion_option = click.option(
    "--fashion",
    type=Path,
    default="/usr/share/datasets/fashion-mnist",
    show_default=True,
    help="Fashion-MNIST's folder, as Debian's dataset-fashion-mnist installs it.",
)


@click.command()
@click.argument("patterns", nargs=-1)
@banking77_option
@fashion_option
@click.option("--search/--no-search", default=True, help="Without it, only finetune is compared.")
@click.option(
    "--out",
    type=Path,
    default="runs/heads.json",
    show_default=True,
    help="Keeps the results. What it holds is not run again, and several runs may share it.",
)
def heads(
    patterns: Sequence[str], banking77: Path | None, fashion: Path, search: bool, out: Path
) -> None:
    """The accuracy and CPU time of finetune and search, against scikit-learn on the features."""
    if unknown := [each for each in patterns if not fnmatch.filter(ROWS, each)]:
        raise click.UsageError(f'"{unknown[0]}" matches none of the rows: {", ".join(ROWS)}.')
    chosen = [row for row in ROWS if any(fnmatch.fnmatch(row, p) for p in patterns or ["*"])]
    wanted = ["baseline", "finetune", *(["search"] if search else [])]
    out.parent.mkdir(parents=True, exist_ok=True)
    unfinished = [row for row in chosen if set(wanted) - set(_read(out).get(row, ()))]
    parts = {row: split(row, banking77, fashion) for row in unfinished}  # so that it fails early
    for row, data in parts.items():
        due = (who for who in wanted if who not in _read(out).get(row, ()))
        for who, outcome in outcomes(data, due):
            click.echo(f"{row}, {who}: {json.dumps(outcome)}", err=True)
            _keep(out, row, who, outcome)
    results = _read(out)
    click.echo("\n".join(_table(results)) + "\n")
    bars = _bars(results, "finetune") | _bars(results, "search")
    for sentence, is_met in bars.items():
        click.echo(f"- {sentence}: {'met' if is_met else 'MISSED'}")
    verdict: Verdict = "pass" if all(bars.values()) else "regression"
    if any(len(results.get(row, ())) < len(CONTENDERS) for row in ROWS):
        click.echo("\nSome rows have yet to run, or to run with the search.")
        verdict = "inconclusive"
    click.echo(f"\nVerdict: {verdict}")
    sys.exit(EXIT_CODES[verdict])


def outcomes(
    data: tuple[Examples, Examples], contenders: Iterable[str]
) -> Iterator[tuple[str, Outcome]]:
    """Runs some contenders on a row's training part and test part."""
    with tempfile.TemporaryDirectory() as folder:
        files = _write_data(Path(folder), *data)
        for who in contenders:
            yield who, CONTENDERS[who](files)


def split(row: str, banking77: Path | None, fashion: Path) -> tuple[Examples, Examples]:
    """A row's training part and test part. Both sizes of a data set have the same test part."""
    from sklearn.datasets import load_digits  # these are slow to import
    from sklearn.model_selection import train_test_split

    name, size = row.split("/")
    if name == "digits":
        digits = load_digits()
        x, y = (digits.images * 255 / 16).round().astype(np.uint8), digits.target
    elif name == "fashion":
        x, y = _fashion(fashion)
    else:
        x, y = _banking(banking77, few=name == "banking20")
    _, test_size = _SIZES[name]
    rest, test = train_test_split(
        np.arange(len(y)), test_size=test_size, stratify=y, random_state=0
    )
    training, _ = train_test_split(rest, train_size=int(size), stratify=y[rest], random_state=0)
    return Examples(x[training], y[training]), Examples(x[test], y[test])


def _banking(path: Path | None, few: bool) -> Examples:
    if path is None or not path.is_file():
        raise click.UsageError("The rows of Banking77 need its train.csv. Pass --banking77 FILE.")
    with path.open(newline="", encoding="utf-8") as file:
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    texts, intents = np.array(rows).T
    first = list(dict.fromkeys(intents))[: _FEW_INTENTS if few else None]
    kept = np.isin(intents, first)
    return Examples(texts[kept], intents[kept])


def _fashion(folder: Path) -> Examples:
    if not folder.is_dir():
        raise click.UsageError(f'There is no "{folder}". Install dataset-fashion-mnist.')
    pixels = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)
    return Examples(images, np.frombuffer(labels, np.uint8, offset=8))


def _write_data(folder: Path, training: Examples, test: Examples) -> Files:
    if training.inputs.dtype == np.uint8:
        options = "--image-size", str(PIXELS)
        files = Files(RESNET, options, folder / "both.npz", folder / "training.npz")
        x, y = training
        np.savez(files.training, x=x, y=y)
        np.savez(files.both, x_train=x, y_train=y, x_test=test.inputs, y_test=test.labels)
        return files
    files = Files(MINILM, (), folder / "both.csv", folder / "training.csv")
    training_rows = list(zip(*training, strict=True))
    both = [(*row, "train") for row in training_rows]
    both += [(*row, "test") for row in zip(*test, strict=True)]
    tables: dict[Path, list[tuple[str, ...]]] = {
        files.training: [("text", "label"), *training_rows],
        files.both: [("text", "label", "split"), *both],
    }
    for path, rows in tables.items():
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return files


def _baseline(files: Files) -> Outcome:
    done, seconds = _run("-m", "perf.baselines.logistic", files.model, files.both)
    return Outcome(accuracy=float(done.stdout), seconds=seconds, choice="")


def _finetune(files: Files, command: Sequence[str] = ("finetune",)) -> Outcome:
    """The test part is held out. Without --patience it chooses nothing: the last epoch is kept."""
    assert "--patience" not in command
    done, seconds = _run(*_UNIFREEZE, *command, *files.options, "--data", files.both, "--json")
    [result] = json.loads(done.stdout)
    return Outcome(accuracy=result["accuracy"], seconds=seconds, choice="")


def _search(files: Files) -> Outcome:
    """The search gets the training part alone, and holds out some of that."""
    paths = "--data", files.training, "--out", files.training.parent / "search"
    done, seconds = _run(*_UNIFREEZE, "search", *files.options, *paths, "--json")
    best = json.loads(done.stdout)["best"]
    _, *command = shlex.split(done.stderr.splitlines()[-1])
    choice = best["name"] if best["lr"] is None else f"{best['name']}, {best['lr']:g}"
    return Outcome(accuracy=_finetune(files, command)["accuracy"], seconds=seconds, choice=choice)


CONTENDERS = {"baseline": _baseline, "finetune": _finetune, "search": _search}


def _run(*arguments: str | Path) -> tuple[subprocess.CompletedProcess[str], float]:
    """Runs Python on one thread, and gives the CPU seconds that it took from start to end."""
    command = [sys.executable, *map(str, arguments)]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as home:  # so that no run gains from an earlier one
        settings = os.environ | dict.fromkeys(_THREADS, "1") | {"UNIFREEZE_HOME": home}
        root = Path(__file__).parents[1]
        done = subprocess.run(
            command, cwd=root, env=settings, capture_output=True, text=True, check=False
        )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise click.ClickException(f"{shlex.join(command)} failed:\n{done.stderr}")
    return done, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _read(path: Path) -> Results:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _keep(path: Path, row: str, who: str, outcome: Outcome) -> None:
    with FileLock(f"{path}.lock"), replacing(path, UnifreezeError) as draft:
        results = _read(path)
        results.setdefault(row, {})[who] = outcome
        draft.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def _table(results: Results) -> Iterator[str]:
    """The lines of a Markdown table."""
    titles = *_HEADS, *_SEARCH_HEADS
    yield f"| {' | '.join(titles)} |"
    yield "|---" * len(titles) + "|"
    for row in ROWS:
        found = results.get(row, {})
        if "finetune" not in found:
            continue
        baseline = found["baseline"]
        cells = [*row.split("/"), f"{baseline['accuracy']:.1%}", f"{baseline['seconds']:.1f}"]
        for who in ("finetune", "search"):
            if who in found:
                gain, ratio = _against_baseline(found, who)
                cells += [f"{found[who]['accuracy']:.1%} ({gain:+.1f})", f"{ratio:.2f}"]
        cells += [found["search"]["choice"]] if "search" in found else [""] * len(_SEARCH_HEADS)
        yield f"| {' | '.join(cells)} |"


def _bars(results: Results, who: str) -> dict[str, bool]:
    """Each bar of a contender in words, with whether the rows that have run meet it."""
    figures = [_against_baseline(found, who) for found in results.values() if who in found]
    if not figures:
        return {}
    gains, ratios = zip(*figures, strict=True)
    mean, least, most = sum(gains) / len(gains), min(gains), max(ratios)
    if who == "search":
        return {
            f"search and finetune gain {mean:+.2f} points on average (above 0)": mean > 0,
            f"search takes at most {most:.1f} times the baseline's CPU time (30)": most <= 30,
        }
    return {
        f"finetune gains {mean:+.2f} points on average (-0.5 or more)": mean >= -0.5,
        f"finetune gains {least:+.2f} points in its worst row (-1.5 or more)": least >= -1.5,
        f"finetune takes at most {most:.2f} times the baseline's CPU time (1.25)": most <= 1.25,
    }


def _against_baseline(found: Mapping[str, Outcome], who: str) -> tuple[float, float]:
    """A contender's gain in points of accuracy, and its CPU time over the baseline's."""
    ours, baseline = found[who], found["baseline"]
    gain = round(100 * (ours["accuracy"] - baseline["accuracy"]), 6)
    return gain, ours["seconds"] / baseline["seconds"]
