"""From a selector to the values that it picks."""

import fnmatch
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from unifreeze._errors import PolicyError, SelectionError, listing, nearest, warn
from unifreeze._parameter import Parameter
from unifreeze._policy._selectors import Selectable, Selector
from unifreeze._tree._commit import Changes
from unifreeze._tree._place import Place
from unifreeze._tree._scan import REST, Entry, Node, Scope, Use
from unifreeze._tree._stacks import Stack, shared, stacks_in, united, without

# Each picked value, with the use through which it was picked.
Selection = dict[Entry, Use]

_NUMBER_RANGE = re.compile(r"\[(\d+)-(\d\d+)\]")
_NORM = re.compile(r"Norm(\dd)?$")
_WEIGHT = re.compile(r"q?weight(_packed)?|kernel|embedding|W_q|\w+_proj_blocks")
_WHOLE_NUMBERS = re.compile(r"[qu]*int(2|4|8|16|32)")
# The parts of a model that have blocks of their own, as transformers names them.
_PART = re.compile(r"(text|vision|audio)_model|encoder|decoder")
_IN_TURN = "encoder", "decoder", "connector"  # beside these, one part feeds the next
# By "Class.name", what transformers defines after a list of blocks, and runs before them.
_RUNS_EARLY = re.compile(r"\w+\.(rel(ative)?_\w+|layernorm_embedding)|Deberta\w+\.(LayerNorm|conv)")
# Likewise, what it defines before them and runs after them.
_RUNS_LATE = re.compile(r"\w+\.(final_layer_norm|project_out)")
_SEE_PATHS = "\nSee every path with block.summary()."


def match(selector: Selector | None, place: Place, scope: Scope) -> Selection:
    """The values that a selector picks, or all of them for None. Every part must match."""
    return dict(scope.entries) if selector is None else Matcher(place, scope).values(selector)


def find(path: str, scope: Scope) -> Node | Use:
    """The block or value at exactly this path."""
    if path not in scope.paths:
        raise _no_match(f'"{path}"', scope, nearest(path, scope.paths))
    return scope.paths[path]


def require_unquantised(selector: Selector | None, place: Place, scope: Scope) -> None:
    """Refuses a release that covers a quantised weight, which would stay as it is."""
    builder = place.backend.builder
    packed = {n.layer.identity for n in scope.nodes if builder and builder.is_packed(n.layer)}
    if packed:
        scope = place.scope(stored=True)  # which has a value for weights that are no arrays
    stuck = {
        use.entry for use in scope.uses if _is_quantised(use, use.node.layer.identity in packed)
    }
    picked = match(selector, place, scope) if stuck else {}
    layers = [use.node.path or use.name for entry, use in picked.items() if entry in stuck]
    if layers:
        raise PolicyError(
            f"The weights of {listing(list(dict.fromkeys(layers)))} are quantised, and cannot "
            "train. Load those layers in a floating-point type, or release only the others."
        )


def _is_quantised(use: Use, packed: bool) -> bool:
    """Whether a value is a quantised weight, by its layer or by its type and its usual name.

    Whole numbers under any other name count as a buffer.
    """
    if use.entry.learnable:
        # Some kinds are made for training, and come with their flag on.
        return packed and len(use.value.shape or ()) > 1 and not use.entry.record.initial
    if use.name == REST:
        return packed
    return bool(_WEIGHT.fullmatch(use.name) and _WHOLE_NUMBERS.fullmatch(use.value.dtype))


def warn_of_lookalikes(selector: Selector, picked: Collection[Entry], scope: Scope) -> None:
    """Warns if a role or a kind passes over what looks like one, in a layer of an unknown class."""
    asked = set(_roles_and_kinds(selector))
    missed = [
        scope.relative(use.path)
        for entry, use in scope.entries.items()
        if asked and entry not in picked and use.role == "other" and _looks_like(use) & asked
    ]
    if missed:
        warn(
            f"{selector!r} passes over {listing(missed)}, since the kinds of their layers are "
            'unknown. Teach them, as in uf.wrap(model, kinds={MyNorm: "norm"}), or add their paths.'
        )


def _roles_and_kinds(selector: Selector) -> Iterator[str]:
    if selector._form in ("role", "kind"):
        yield from selector._parts
    elif selector._form == "any":
        for part in selector._parts:
            yield from _roles_and_kinds(part)


def _looks_like(use: Use) -> set[str]:
    shift = "bias" in use.name.split("_") and len(use.value.shape or ()) == 1
    if _NORM.search(use.node.layer.type_name):
        return {"norm", "norm_bias" if shift else "norm_weight"}
    return {"bias"} if shift else set()


def warn_of_unplaced(selector: Selector, scope: Scope, changes: Changes) -> None:
    """Warns if only a stack trains, since `last_blocks` could not tell what comes after it."""
    if not _counts_blocks(selector) or not (stacks := stacked_blocks(scope)):
        return
    stack = stacks[0].node
    free = {e for e in scope.entries if e.learnable and e.resolve(changes.get(e) or e.record).free}
    unplaced = [use for use in around(stack, scope)[1] if use.entry.learnable]
    if unplaced and free and free <= {use.entry for use in stack.all_uses()}:
        layers = dict.fromkeys(scope.relative(use.node.path) for use in unplaced)
        warn(
            f"The keys of a pytree are sorted, so last_blocks cannot tell which of "
            f'{listing(list(layers))} come after "{stack.path}", and they all stay frozen. '
            'Name those that should train, as in unfreeze(uf.last_blocks(2), "head").'
        )


def _counts_blocks(selector: Selector) -> bool:
    inner = (part for part in selector._parts if isinstance(part, Selector))
    return selector._form == "last_blocks" or any(map(_counts_blocks, inner))


def require_whole_values(uses: Iterable[Use], what: str) -> None:
    """Refuses a selection of some layers of a stack. `what` takes only whole values."""
    if use := next((use for use in uses if use.rows), None):
        raise SelectionError(
            f'The selector picks some of the layers that are stacked in "{use.path}", and {what} '
            "applies to whole values only. Select the stack by its path."
        )


def require_order(ordered: bool, title: str) -> None:
    if not ordered:
        raise SelectionError(
            f"The definition order in {title} is unknown, because the keys of a pytree are "
            "sorted. Select by path instead of by position."
        )


class Matcher:
    """Resolves selectors in one scope."""

    def __init__(self, place: Place, scope: Scope) -> None:
        self.place = place
        self.scope = scope

    def values(self, selector: Selector) -> Selection:
        picked: Selection = {}
        for use in self.uses(selector):
            picked[use.entry] = united(picked.get(use.entry, use), use)
        if not picked:
            raise _no_match(repr(selector), self.scope)
        return picked

    def uses(self, selector: Selector) -> Iterable[Use]:
        scope = self.scope
        parts = selector._parts
        match selector._form:
            case "path":
                if uses := _below(self.by_path(parts[0])):
                    return uses
                raise SelectionError(f"{selector!r} holds no values in {scope.title}.{_SEE_PATHS}")
            case "regex":
                return (use for use in scope.uses if parts[0].search(scope.relative(use.path)))
            case "role":
                return (use for use in scope.uses if use.role in parts)
            case "kind":
                inside = _below(node for node in scope.nodes if node.kind in parts)
                return inside + [use for use in scope.uses if use.kind in parts]
            case "through":
                return self.through(parts[0])
            case "last_blocks":
                return self.last_blocks(parts[0])
            case "object":
                return self.by_object(parts[0])
            case "any":
                return [use for part in parts for use in self.values(part).values()]
            case "all":
                left, right = (self.values(part) for part in parts)
                return filter(None, (shared(use, right.get(e)) for e, use in left.items()))
            case "not":
                excluded = self.values(parts[0])
                return filter(None, (without(use, excluded.get(use.entry)) for use in scope.uses))

    def by_path(self, pattern: str) -> list[Node | Use]:
        if pattern in self.scope.paths or not any(mark in pattern for mark in "*?["):
            return [find(pattern, self.scope)]
        if found := _NUMBER_RANGE.search(pattern):
            parent = pattern[: found.start()].rstrip(".")
            raise SelectionError(
                f'In "{pattern}", {found[0]} is a set of single characters, not a range of '
                f'numbers. Use a slice: block["{parent}"][{found[1]}:{int(found[2]) + 1}].'
            )
        matches = re.compile(fnmatch.translate(pattern)).match
        if parts := [part for path, part in self.scope.paths.items() if matches(path)]:
            return parts
        raise _no_match(f'"{pattern}"', self.scope, nearest(pattern, self.scope.paths))

    def by_object(self, target: Selectable | Callable[[Parameter], object]) -> Iterable[Use]:
        scope = self.scope
        if isinstance(target, Parameter):
            identity = target._live().value.identity
            return (use for use in scope.uses if use.value.identity == identity)
        if isinstance(target, Selectable):
            place = target._place
            layers = [place.layer()] if place.names is None else place.children().values()
            identities = {layer.identity for layer in layers}
            return _below(node for node in scope.nodes if node.layer.identity in identities)
        if isinstance(target, type):
            inside = _below(n for n in scope.nodes if issubclass(n.layer.layer_class, target))
            return inside + [use for use in scope.uses if isinstance(use.value.native, target)]
        # A native layer is callable too, but it is not a function of a Parameter.
        layer = self.place.backend.view(target)
        if layer is not None:
            return _below(node for node in scope.nodes if node.layer.identity == layer.identity)
        return (use for use in scope.uses if target(Parameter(self.place, use)))

    def through(self, inner: Selector) -> Iterable[Use]:
        scope = self.scope
        require_order(all(node.layer.ordered for node in scope.nodes), scope.title)
        order: list[Node | Use] = []
        for node in scope.nodes:
            order += [node, *node.uses]
        ends: set[Node | Use] = set()
        # A path may name a layer without values, such as a pooling layer, and still end the run.
        is_path = inner._form == "path"
        chosen = self.by_path(inner._parts[0]) if is_path else self.values(inner).values()
        for part in chosen:
            if isinstance(part, Node):
                ends.update([*part.walk(), *part.all_uses()])
                continue
            if part.rows and (part.value.shape or ())[part.rows.axis] - 1 not in part.rows.picked:
                require_whole_values([part], "through")
            ends.update(use for use in part.node.uses if use.name == part.name)
        last = max(index for index, part in enumerate(order) if part in ends)
        return (part for part in order[: last + 1] if isinstance(part, Use))

    def last_blocks(self, count: int) -> Iterable[Use]:
        scope = self.scope
        if stacks := stacked_blocks(scope):
            return self.last_rows(stacks, count)
        require_order(all(node.layer.ordered for node in scope.nodes), scope.title)
        towers = _towers(scope)
        self.require_blocks(min(map(len, towers.values())), count)
        earlier: set[Entry] = set()
        for number, (tower, blocks) in enumerate(towers.items()):
            start = scope.nodes.index(tower) if number else 0
            first = blocks[-count]
            before = set(scope.nodes[start : scope.nodes.index(first)])
            before |= _beside(first, scope, _RUNS_EARLY)
            before -= _beside(first, scope, _RUNS_LATE)
            earlier.update(use.entry for node in before for use in node.uses)
        return (use for use in scope.uses if use.entry not in earlier)

    def last_rows(self, stacks: list[Stack], count: int) -> Iterable[Use]:
        scope = self.scope
        if len(stacks) > 1:
            paths = [scope.relative(stack.node.path) for stack in stacks]
            raise SelectionError(
                f"{scope.title} has several stacks of layers, {listing(paths)}, and they may run "
                f'together or in turn. Choose within one, as in block["{paths[-1]}"].unfreeze('
                f"uf.last_blocks({count})), or pass rows= and axis=."
            )
        (stack,) = stacks
        if stack.is_ambiguous:
            path = scope.relative(stack.node.path)
            selector = f'"{path}", ' if path else ""
            raise SelectionError(
                f"The shapes in {scope.title} fit layers that are stacked along axis 0 or along "
                f"axis 1. Say which, as in unfreeze({selector}rows=range(-{count}, 0), axis=0), "
                'or name that axis "layers" in Flax\'s partition metadata.'
            )
        self.require_blocks(stack.length, count)
        later = around(stack.node, scope)[0]
        placed = {*stack.node.all_uses(), *later}
        earlier = {use.entry for use in scope.uses if use not in placed}
        return (use for use in (*stack.last(count), *later) if use.entry not in earlier)

    def require_blocks(self, found: int, count: int) -> None:
        if found < count:
            raise SelectionError(
                f"{self.scope.title} has {found} repeated blocks, so it has no last {count}. "
                f"Ask for fewer, or select by path.{_SEE_PATHS}"
            )


def _below(parts: Iterable[Node | Use]) -> list[Use]:
    """The uses in these blocks and values. Blocks come parents first, and each is walked once."""
    uses: list[Use] = []
    walked: set[Node] = set()
    for part in parts:
        if isinstance(part, Use):
            uses.append(part)
        elif part not in walked:
            walked.update(part.walk())
            uses += part.all_uses()
    return uses


def _no_match(text: str, scope: Scope, hint: str = "") -> SelectionError:
    return SelectionError(f"{text} matches nothing in {scope.title}.{hint}{_SEE_PATHS}")


def repeated_blocks(scope: Scope) -> list[Node]:
    """A model's repeated blocks, in the order of their definition."""
    return [block for blocks in _towers(scope).values() for block in blocks]


def _towers(scope: Scope) -> dict[Node, list[Node]]:
    """The repeated blocks of each part that runs beside the others. Most models are one part."""
    most = _blocks_among([node for node in scope.nodes if node is not scope.node])
    for node in scope.nodes:
        parts = [child for name, child in node.children.items() if _PART.fullmatch(name)]
        if len(parts) < 2 or 2 * _size(parts) < _size(most):
            continue
        blocks = {part: _blocks_among(list(part.walk())[1:]) for part in parts}
        if not all(blocks.values()):
            continue
        if node.children.keys() & _IN_TURN:
            return {scope.node: [block for part in parts for block in blocks[part]]}
        return blocks
    return {scope.node: most}


def _beside(block: Node, scope: Scope, names: re.Pattern[str]) -> set[Node]:
    """The layers of some names, and all below them, that transformers has beside a block's list."""
    return {
        below
        for node in scope.nodes
        if node.layer.layer_class.__module__.startswith("transformers.")
        if any(block in child.children.values() for child in node.children.values())
        for name, child in node.children.items()
        if names.fullmatch(f"{node.layer.type_name}.{name}")
        for below in child.walk()
    }


def _blocks_among(nodes: Sequence[Node]) -> list[Node]:
    """The most numerous type among the numbered layers that hold the bulk of the model.

    A block has several matrices, unlike a convolution with its norm. Stages are fewer than their
    blocks, and of types that are as numerous the outermost wins.
    """
    for least in (2, 1):
        types: dict[str, list[Node]] = {}
        for node in nodes:
            if node.name[-1:].isdecimal() and _matrices(node) >= least:
                types.setdefault(node.layer.type_name, []).append(node)
        groups = [_innermost(alike) for alike in types.values()]
        groups = [group for group in groups if not _is_whole_model(group)] or groups
        if groups:
            bulk = max(map(_size, groups)) / 2
            return max((group for group in groups if _size(group) >= bulk), key=len)
    return []


def _is_whole_model(group: list[Node]) -> bool:
    """Whether it is one layer that begins with an embedding, as a `SentenceTransformer` has."""
    first = next(use for use in group[0].all_uses() if use.entry.learnable)
    return len(group) == 1 and first.kind == "embedding"


def stacked_blocks(scope: Scope) -> list[Stack]:
    """The stacks whose rows count as the repeated blocks, in place of numbered layers.

    Stacks that recur in numbered blocks are parts of those, as a mixture's experts are.
    """
    if not any(node.layer.stacked_along(0) or node.layer.stacked_along(1) for node in scope.nodes):
        return []
    inside = set(scope.nodes)
    stacks = [stack for stack in stacks_in(scope.node) if stack.node in inside]
    weights = (use for stack in stacks for use in stack.node.all_uses())
    if not any(len(use.value.shape or ()) > 2 for use in weights):
        return []
    stacked = {below for stack in stacks for below in stack.node.walk()}
    blocks = [node for node in repeated_blocks(scope) if node not in stacked]
    apart = [node for node in blocks if stacked.isdisjoint(node.walk())]
    if len(blocks) - len(apart) > 1:
        return []
    return stacks if _size([stack.node for stack in stacks]) >= _size(apart) else []


def count_blocks(scope: Scope) -> int:
    """How many blocks `last_blocks` can choose from."""
    if stacks := stacked_blocks(scope):
        return stacks[0].length if len(stacks) == 1 and not stacks[0].is_ambiguous else 0
    ordered = all(node.layer.ordered for node in scope.nodes)
    return min(map(len, _towers(scope).values())) if ordered else 0


def around(node: Node, scope: Scope) -> tuple[list[Use], list[Use]]:
    """The uses that are known to be defined after a node, and those whose order is unknown."""
    inside = set(scope.uses)
    later: list[Use] = []
    unplaced: list[Use] = []
    parent = scope.node
    for name in filter(None, scope.relative(node.path).split(".")):
        names = list(parent.children)
        if parent.layer.ordered:
            after = names[names.index(name) + 1 :]
            later += (use for other in after for use in parent.children[other].all_uses())
        else:
            others = (child for other, child in parent.children.items() if other != name)
            unplaced += (use for child in others for use in child.all_uses())
        parent = parent.children[name]
    return [use for use in later if use in inside], [use for use in unplaced if use in inside]


def _innermost(nodes: list[Node]) -> list[Node]:
    """Stages and blocks may both be a `Sequential`."""
    alike = set(nodes)
    return [node for node in nodes if sum(below in alike for below in node.walk()) == 1]


def _matrices(node: Node) -> int:
    own = (use for use in node.all_uses() if ".lora_" not in use.path)
    return sum(use.entry.learnable and len(use.value.shape or ()) > 1 for use in own)


def _size(nodes: Sequence[Node]) -> int:
    return sum(math.prod(use.value.shape or ()) for node in nodes for use in node.all_uses())
