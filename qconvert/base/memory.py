"""Where working memory comes from: buffers that each thread reuses, and one bounded cache."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qconvert.base.dtypes import Bytes

PAGE = 4096
RECENT_BYTES = 64 << 20

Array = TypeVar("Array", bound=NDArray[Any])

_per_thread = threading.local()


def aligned_bytes(size: int) -> Bytes:
    """Uninitialized bytes that start on a page boundary, as direct I/O and whole-line vector loads need."""
    block = np.empty(size + PAGE, np.uint8)
    skip = -block.ctypes.data % PAGE
    return block[skip : skip + size]


def scratch(purpose: str, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """An uninitialized array that lasts until this thread next asks for the same purpose.

    Fresh tile-sized arrays cost a page fault for every 4 kB, which is more than decoding them does.
    """
    buffers = _per_thread.__dict__
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if purpose not in buffers or buffers[purpose].size < size:
        buffers[purpose] = aligned_bytes(size)
    return np.ndarray(shape, dtype, buffers[purpose])


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


_slots: OrderedDict[Hashable, _Slot] = OrderedDict()
_slots_lock = threading.Lock()
_held = 0


def recent(key: Hashable, compute: Callable[[], Array]) -> Array:
    """`compute()`, remembered while tiles of the same tensor keep asking. Threads that ask together compute once."""
    global _held
    with _slots_lock:
        slot = _slots.get(key) or _slots.setdefault(key, _Slot())
        _slots.move_to_end(key)
    with slot.lock:
        if slot.value is None:
            value = compute()
            with _slots_lock:
                slot.value = value
                if _slots.get(key) is slot:
                    _held += value.nbytes
                while _held > RECENT_BYTES and len(_slots) > 4:  # the newest few stay whatever their size
                    oldest = _slots.popitem(last=False)[1].value
                    _held -= 0 if oldest is None else oldest.nbytes
        result: Array = slot.value
    return result


def forget(key: Hashable) -> None:
    """Let go of what is unlikely to be asked for again. Its pages then serve the next tensor without faulting."""
    global _held
    with _slots_lock:
        if (slot := _slots.pop(key, None)) and slot.value is not None:
            _held -= slot.value.nbytes


@contextmanager
def forgetting() -> Iterator[None]:
    """Empty the cache afterwards. Every command runs in this, since the cache's keys hold input files open."""
    global _held
    try:
        yield
    finally:
        with _slots_lock:
            _slots.clear()
            _held = 0
