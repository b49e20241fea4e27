"""What `torch.save` writes, as a zip archive or in the older format, read without torch."""

import io
from typing import Any

from unifreeze._checkpoint._formats._pickles import Unbuilt, refusal, unpickle
from unifreeze._checkpoint._formats._stored import (
    BYTE,
    MAX_ARRAYS,
    MAX_HEADER,
    Archive,
    CorruptFile,
    Disk,
    Stored,
    UnsupportedFile,
    require_count,
    require_header,
)
from unifreeze._checkpoint._formats._tensors import Tensors
from unifreeze._errors import warn

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_NESTING = 32
# Where training scripts put the weights, the likeliest first.
_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")


def read_torch_archive(
    archive: Archive, pickle_name: str
) -> tuple[dict[str, Stored], dict[str, str]]:
    folder = pickle_name.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.sizes:
        raise UnsupportedFile(
            "is a TorchScript program, not weights", "Save its state_dict() instead."
        )
    data = f"{folder}data/"
    swapped = False
    if f"{folder}byteorder" in archive.sizes:
        with archive.open(f"{folder}byteorder") as file:
            swapped = file.read(3) == b"big"
    contents = Tensors(
        lambda key, start, count: archive.part(data + key, start, count),
        lambda key: archive.is_seekable(data + key),
        swapped,
    )
    require_header(archive.sizes[pickle_name])
    with archive.open(pickle_name) as file:
        saved = _unpickle(contents, io.BytesIO(file.read(MAX_HEADER)))
    for key, storage in contents.storages.items():
        if storage.bytes > archive.sizes.get(data + key, 0):
            raise CorruptFile("claims a size for a tensor that its data does not have")
    return _weights_in(saved), _metadata_in(saved)


def read_torch_legacy(disk: Disk) -> tuple[dict[str, Stored], dict[str, str]]:
    starts: dict[str, int] = {}
    contents = Tensors(
        lambda key, start, count: disk.array_at(starts[key] + start, (count,), BYTE).read()
    )
    head = io.BytesIO(disk.bytes_at(0, min(disk.size, MAX_HEADER)))
    try:
        first = _unpickle(contents, head)
        if first != _LEGACY_MAGIC:
            _weights_in(first)  # which names the code, if there is any
            raise UnsupportedFile(
                "is a pickle that torch.save did not write", "Save it as .npz instead."
            )
        _, _, saved, keys = (_unpickle(contents, head) for _ in range(4))
    except ValueError:
        if head.tell() < disk.size:
            raise
        raise CorruptFile("is truncated: its pickle ends early") from None
    at = head.tell()
    for key in keys:
        if type(key) is not str:
            raise CorruptFile("names its data in a way that torch.save does not")
        starts[key] = at + 8  # after the count of its elements
        at = starts[key] + contents.storages[key].bytes
    disk.require(at)
    if starts.keys() != contents.storages.keys():
        raise CorruptFile("lacks the data of a tensor")
    return _weights_in(saved), _metadata_in(saved)


def _unpickle(contents: Tensors, file: io.BytesIO) -> Any:
    return unpickle(file, contents.stand_ins(), contents.storage)


def _metadata_in(saved: object) -> dict[str, str]:
    """The model's name, which the training scripts of timm and torchvision save with it."""
    name = saved.get("arch") if isinstance(saved, dict) else None
    return {"arch": name} if isinstance(name, str) else {}


def _weights_in(saved: object) -> dict[str, Stored]:
    """The tensors of the state dict in whatever was saved, by their dotted names."""
    for _ in range(_MAX_NESTING):
        if not isinstance(saved, dict) or (key := _nest_in(saved)) is None:
            break
        saved = saved[key]
    found: dict[str, Stored] = {}
    unbuilt = [saved] if isinstance(saved, Unbuilt) else []
    level = [("", saved)] if isinstance(saved, dict) else []
    seen = 0  # bytes that the names take, roughly
    for _ in range(_MAX_NESTING):
        items = []
        for prefix, nest in level:
            seen += sum(len(prefix) + len(key) + 64 for key in nest)
            if seen > MAX_HEADER:
                raise CorruptFile(f"holds more names than the limit of {MAX_ARRAYS:,} arrays needs")
            items += [(prefix + key, value) for key, value in nest.items()]
        found |= {name: value for name, value in items if isinstance(value, Stored)}
        unbuilt += [value for _, value in items if isinstance(value, Unbuilt)]
        level = [(f"{name}.", value) for name, value in items if isinstance(value, dict)]
    if level:
        raise CorruptFile(f"nests deeper than the limit of {_MAX_NESTING} levels")
    require_count(len(found))
    # An object that holds no tensor is no weight. One that does may be, or be the whole model.
    visited: set[int] = set()
    if culprit := next((x for x in unbuilt if not found or _holds_tensors(x, visited)), None):
        raise refusal(culprit.name)
    return found


def _nest_in(saved: dict[str, Any]) -> str | None:
    """The key under which a training script has put the weights, if it has."""
    nests = (key for key in _NESTS if isinstance(saved.get(key), dict))
    keys = [key for key in nests if _holds_tensors(saved[key], set())]  # "model" may be a config
    for other in keys[1:]:
        if any(isinstance(saved[other].get(name), Stored) for name in saved[keys[0]]):
            warn(
                f'The file holds weights under both "{keys[0]}" and "{other}", and the first are '
                "read. For the others, save them in a file of their own."
            )
    return next(iter(keys), None)


def _holds_tensors(whole: object, visited: set[int]) -> bool:
    stack = [whole]
    while stack:
        part = stack.pop()
        if isinstance(part, Stored):
            return True
        if isinstance(part, Unbuilt | dict | list | tuple) and id(part) not in visited:
            visited.add(id(part))
            inner = part.parts if isinstance(part, Unbuilt) else part
            stack += inner.values() if isinstance(inner, dict) else inner
    return False
