"""Reading a pickle as data. It imports nothing, and calls only the functions that it is given."""

import pickletools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from unifreeze._checkpoint._formats._stored import CorruptFile, UnsupportedFile

MAX_STEPS = 2_000_000
_MAX_ARGUMENTS = 16
_CONSTANTS: dict[str, Callable[[], object]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_TUPLE": tuple,
}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}

_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # of items taken

Known = Mapping[str, Callable[..., object]]  # a stand-in for each name that may be called


@dataclass(frozen=True)
class Name:
    """A class or function that the pickle names."""

    name: str


@dataclass(eq=False)
class Unbuilt:
    """An object that only running `name` could make, and the data that it would be given."""

    name: str
    parts: list[object]


def unpickle(file: IO[bytes], known: Known, persistent: Callable[[Any], object]) -> Any:
    """Reads the next pickle of a file in memory. `persistent` resolves its persistent ids.

    `pickle.Unpickler` with its own `find_class` would still let a few bytes ask for a memo of
    gigabytes, or hash a tuple so deep that the interpreter crashes.
    """
    stack: list[Any] = []
    below: list[list[Any]] = []  # the stacks under each mark
    memo: dict[object, object] = {}
    for step, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        op = opcode.name
        if step > MAX_STEPS:
            raise CorruptFile(f"holds a pickle over the limit of {MAX_STEPS:,} operations")
        if op in _LITERALS:
            stack.append(argument)
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op]())
        elif op in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif op == "MARK":
            below.append(stack)
            stack = []
        elif op in ("TUPLE", "FROZENSET", "APPENDS", "ADDITEMS", "SETITEMS"):
            items = stack
            stack = below.pop()
            _gather(op, items, stack)
        elif op in _COUNTS:
            items = [stack.pop() for _ in range(_COUNTS[op])]
            _gather(op, items[::-1], stack)
        elif op == "GLOBAL":
            stack.append(Name(str(argument).replace(" ", ".")))
        elif op == "STACK_GLOBAL":
            name = stack.pop()
            stack.append(Name(str.join(".", (stack.pop(), name))))
        elif op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            arguments = (stack.pop(), stack.pop()) if op == "NEWOBJ_EX" else stack.pop()
            stack.append(call(known, stack.pop(), arguments))
        elif op == "BINPERSID":
            stack.append(persistent(stack.pop()))
        elif op == "BUILD":
            # Other attributes, such as a state dict's _metadata, hold no weights.
            if isinstance(stack[-2], Unbuilt):
                stack[-2].parts.append(stack[-1])
            stack.pop()
        elif op == "POP":  # this and the next undo a tuple that holds itself
            stack.pop()
        elif op == "POP_MARK":
            stack = below.pop()
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise refusal(f"the operation {op}")
    return stack.pop()


def call(known: Known, maker: Any, arguments: Sequence[object]) -> object:
    """Calls the stand-in for `maker`. Without one, gives an `Unbuilt` and runs nothing."""
    if not (isinstance(maker, Name) and maker.name in known):
        return Unbuilt(maker.name, [arguments])
    if len(arguments) > _MAX_ARGUMENTS:
        raise CorruptFile("calls a function with more arguments than any takes")
    return known[maker.name](*arguments)


def _gather(op: str, items: list[object], stack: list[Any]) -> None:
    """Makes a tuple of the items, or puts them into the container on top of the stack."""
    if not op.startswith(("TUPLE", "FROZENSET")) and isinstance(stack[-1], Unbuilt):
        stack[-1].parts.append(items)
    elif op.startswith("SETITEM"):
        pairs = zip(items[::2], items[1::2], strict=True)
        dict.update(stack[-1], text_keys(pairs))
    elif op.startswith(("APPEND", "ADDITEMS")):
        list.extend(stack[-1], items)
    else:
        stack.append(tuple(items))


def text_keys(pairs: Iterable[tuple[object, object]] = ()) -> dict[str, object]:
    """A dict without the keys that could name no weight, so that none of those is hashed."""
    return {str(key): value for key, value in pairs if type(key) in (str, int)}


def refusal(what: str) -> UnsupportedFile:
    return UnsupportedFile(
        f"is a pickle that would run code ({what:.100}), so it is refused",
        "If you trust it, open it with torch and save its weights alone: "
        "torch.save(model.state_dict(), path).",
    )
