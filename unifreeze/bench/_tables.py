"""A result as Markdown, padded so that it reads in a terminal too."""

import re
from collections.abc import Callable, Sequence

from unifreeze.bench._ratios import Ratio
from unifreeze.bench._result import Result, Row, Side


def markdown(result: Result) -> str:
    rows = result.rows
    parts = [
        _table([_verdict_cells(row) for row in rows if row.ratio]),
        _table([_time_cells(row) for row in rows if row.ratio]),
        _table([_count_cells(row) for row in rows if row.counts]),
        _table([_profile_cells(row) for row in rows if row.counts]),
        "\n".join(f"- {_plain(row.name)}: {_plain(f)}" for row in rows for f in row.faults),
        "\n".join(
            f"- Note on {_plain(row.name)}: {_plain(note)}"
            for row in rows
            for note in (row.counts.notes if row.counts else ())
        ),
        _plain(", ".join(f"{key}: {value}" for key, value in result.machine.items())),
        f"Verdict: {result.verdict}",
    ]
    return "\n\n".join(part for part in parts if part)


def _verdict_cells(row: Row) -> dict[str, str]:
    assert row.ratio is not None
    return {
        "Case": row.name,
        "Against": row.reference.label,
        "Time ratio (95%)": _ratio(row.ratio),
        "Bar": _bar(row.limit),
        "Control": str(row.control or ""),
        "Over baseline": str(row.drift or ""),
        "Pairs": str(row.ratio.pairs),
        "Verdict": row.verdict if row.limit or row.faults else "",
    }


def _time_cells(row: Row) -> dict[str, str]:
    def both(read: Callable[[Side], float | None], scale: float, digits: int) -> str:
        numbers = [read(side) for side in (row.subject, row.reference)]
        texts = ["-" if number is None else f"{number * scale:,.{digits}f}" for number in numbers]
        return "" if numbers == [None, None] else " / ".join(texts)

    return {
        "Case / what it is against": row.name,
        "Time (ms)": both(lambda side: side.seconds, 1e3, 2),
        "Compilation (s)": both(lambda side: side.compile_seconds, 1, 2),
        "Choice of kernels (s)": both(lambda side: side.choice_seconds, 1, 2),
        "Peak memory (MB)": both(lambda side: side.peak_bytes, 1e-6, 0),
        "Loss gap": "" if row.loss_gap is None else f"{row.loss_gap:.0e}",
    }


def _count_cells(row: Row) -> dict[str, str]:
    counts, theirs = row.counts, row.reference.work
    assert counts is not None
    compiled = (
        counts.compilations_per_step,
        counts.compilations_per_change,
        counts.compilations_per_return,
    )
    return {
        "Case": row.name,
        "Work": f"{counts.work:,} {counts.unit}",
        "Work ratio": f"{counts.work / theirs:.3f}" if theirs else "",
        "Gradient bytes (frozen)": _with_frozen(
            counts.gradient_bytes, counts.frozen_gradient_bytes
        ),
        "Optimizer bytes (frozen)": _with_frozen(
            counts.optimizer_bytes, counts.frozen_optimizer_bytes
        ),
        "Compilations: step, change, return": ", ".join(map(_number, compiled)),
    }


def _profile_cells(row: Row) -> dict[str, str]:
    assert row.counts is not None
    return {
        "Case": row.name,
        "Forward FLOPs": _number(row.counts.forward_work),
        "Activation bytes": _number(row.counts.activation_bytes),
        "Peak tensor bytes": _number(row.counts.peak_tensor_bytes),
    }


def _number(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _with_frozen(total: int | None, frozen: int | None) -> str:
    return "-" if total is None else f"{total:,} ({_number(frozen)})"


def _ratio(ratio: Ratio) -> str:
    if ratio.median > 0.5:
        return str(ratio)
    return f"1/{1 / ratio.median:.1f} (1/{1 / ratio.low:.1f} to 1/{1 / ratio.high:.1f})"


def _bar(limit: float | None) -> str:
    if limit is None:
        return ""
    return f"{limit:.2f}" if limit >= 1 else f"1/{1 / limit:.3g}"


def _table(records: Sequence[dict[str, str]]) -> str:
    """Leaves out the columns that are empty throughout."""
    if not records:
        return ""
    heads = [head for head in records[0] if any(record[head] for record in records)]
    lines = [heads, *([_plain(record[head]) for head in heads] for record in records)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _plain(text: str) -> str:
    """Users name the policies, and a name must stay text in Markdown and in a terminal."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"([\\|*<\[`])", r"\\\1", printable)
