"""How a step's counts differ from a baseline's, and the likeliest cause."""

from collections.abc import Collection
from dataclasses import replace

from unifreeze.bench._counts import FREE, FROZEN, INEXACT, Counts, free_rows, layer_of, named

# The counts that must be 0 are faults already, so they are not among these.
_EXACT = (
    "retained_nodes",
    "gradient_bytes",
    "optimizer_bytes",
    "compilations_per_change",
    "compilations_per_return",
)
# For a count that rose: the count by layer that explains it, and the words for that.
_EXPLANATIONS = {
    "forward_work": ("forward_work", "the forward work rose most in {}"),
    "retained_nodes": (
        "retained_nodes",
        "each step leaves alive the autograd graph behind {}. Sum or log loss.item(), not the loss",
    ),
    "retained_bytes": ("retained_bytes", "each step leaves alive a tensor from {}"),
    "work": ("backward_work", "the backward work rose most in {}"),
    "activation_bytes": ("activation_bytes", "more is kept for the backward pass in {}"),
    "peak_tensor_bytes": ("largest_tensor_bytes", "a larger tensor is made in or after {}"),
}
_FEW_SCALARS = 64  # bytes
_LOG_NUMBERS = ". To log a loss, keep its .item(), or .asscalar() on MXNet"
_MAIN_SHARE = 0.1  # of the greatest rise, below which a layer's own is not worth naming


def regressions(now: Counts, before: Counts, tolerance: float) -> list[str]:
    """All that is wrong with a step, with the likeliest cause first and each figure once."""
    risen = {}
    for name in (*INEXACT, *_EXACT):
        new, old = getattr(now, name), getattr(before, name)
        if None not in (new, old) and new > old * (1 + tolerance if name in INEXACT else 1):
            label = now.unit if name == "work" else name.replace("_", " ")
            risen[name] = f"{label} rose from {old:,} to {new:,}{change(new, old)}"
    faults = now.faults()
    cause = _wider_policy(now, before, costs_more=bool(risen))
    # An array that grows has a new shape at each step, which JAX compiles for.
    grows = "retained_bytes" in risen and not replace(now, compilations_per_step=0).faults()
    if risen and not cause and (grows or not faults):
        cause = _deeper_backward(now, before) or _layers_that_rose(now, before, risen)
    return [*filter(None, [cause]), *faults, *risen.values()]


def with_notes(now: Counts, before: Counts) -> Counts:
    """The counts, with notes on what a baseline cannot judge."""
    lacking = [n for n in INEXACT if getattr(before, n) is None and getattr(now, n) is not None]
    if now.retained_nodes and before.retained_nodes is None:
        lacking.append("retained_nodes")
    if not before.policy:
        lacking.append("policy or counts by layer")
    notes = list(now.notes)
    if lacking:
        listed = ", ".join(name.replace("_", " ") for name in lacking)
        notes.append(f"The baseline has no {listed}. Save it again to have them.")
    frozen = [p for p, s in now.policy.items() if s == FROZEN != before.policy.get(p, FROZEN)]
    if frozen:
        paths = named(dict.fromkeys(frozen, 1), now.policy)
        notes.append(f"Frozen since the baseline: {paths}. Save it again to keep that gain.")
    return replace(now, notes=tuple(notes))


def change(new: int, old: int | None) -> str:
    """The percentage that follows a figure, or nothing if it has not changed or was 0."""
    if not old or new == old:
        return ""
    share = new / old - 1
    return f" ({share:+,.0%})" if abs(share) >= 0.01 else f" ({share:+.2%})"


def _wider_policy(now: Counts, before: Counts, *, costs_more: bool) -> str:
    """Names the values that are freer than they were, and new ones if the step costs more."""
    earlier = before.policy
    unknown = FROZEN if costs_more else FREE  # so a layer may be renamed
    wider = [p for p, s in now.policy.items() if free_rows(s) > free_rows(earlier.get(p, unknown))]
    if not (earlier and wider):
        return ""
    changes = {f"{earlier.get(path, 'absent')} to {now.policy[path]}" for path in wider}
    how = f"from {changes.pop()}" if len(changes) == 1 else "to free more"
    return f"the policy of {named(dict.fromkeys(wider, 1), now.policy)} changed {how}"


def _deeper_backward(now: Counts, before: Counts) -> str:
    """Names the first layer that the backward pass crosses, if it did not cross it before."""
    crossed, earlier = (counts.by_layer.get("backward_work", {}) for counts in (now, before))
    first = next((each for each in now.by_layer.get("forward_work", ()) if each in crossed), None)
    if first is None or first in earlier or first not in map(layer_of, before.policy):
        return ""
    return f'the backward pass now goes down to "{first}"'


def _layers_that_rose(now: Counts, before: Counts, risen: Collection[str]) -> str:
    """Names the layers behind a count that rose. Their forward work may explain any count."""
    if not before.policy:
        return ""
    for total in sorted(_EXPLANATIONS, key=lambda total: total not in risen):
        name, words = _EXPLANATIONS[total]
        new, old = now.by_layer.get(name, {}), before.by_layer.get(name, {})
        rises = {layer: n - old.get(layer, 0) for layer, n in new.items() if n > old.get(layer, 0)}
        if not rises or (total not in risen and total != "forward_work"):
            continue
        least = _MAIN_SHARE * max(rises.values())
        # A layer that is merely small has risen by as large a share as the others.
        rate = max(rise / new[layer] for layer, rise in rises.items() if rise >= least)
        main = {k: rise for k, rise in rises.items() if rise >= least or rise / new[k] >= rate / 2}
        known = set(map(layer_of, before.policy))
        if name == "forward_work" and known >= main.keys() and old.keys().isdisjoint(main):
            words = "{} ran, which the baseline skipped, as it would with a cache"
        if name == "retained_bytes" and sum(rises.values()) <= _FEW_SCALARS:
            words += _LOG_NUMBERS
        return words.format(now.named(main))
    if "optimizer_bytes" in risen or "gradient_bytes" in risen:
        free = {path: 1 for path, state in now.policy.items() if state != FROZEN}
        return f"more is held for the values that train, which are {named(free, now.policy)}"
    return ""
