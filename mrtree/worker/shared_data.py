"""The file that holds the result of a job's `shared`. Every worker maps it, so arrays are in memory once."""

from __future__ import annotations

import mmap
import pickle
import struct
from typing import Any

from mrtree.blocks.codec import PROTOCOL

_ALIGN = 64
_TAIL = struct.Struct("<Q")  # where the index starts


def write(value: Any, path: str) -> None:
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    body = cloudpickle.dumps(value, PROTOCOL, buffer_callback=buffers.append)
    with open(path, "wb") as file:
        extents = []
        for part in (body, *(buffer.raw() for buffer in buffers)):
            file.write(bytes(-file.tell() % _ALIGN))
            extents.append((file.tell(), file.write(part)))
        file.write(pickle.dumps(extents) + _TAIL.pack(file.tell()))


def read(path: str) -> Any:
    with open(path, "rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    [index] = _TAIL.unpack(view[-_TAIL.size :])
    body, *buffers = (view[start : start + length] for start, length in pickle.loads(view[index:]))
    return pickle.loads(body, buffers=buffers)
