"""Guard pages around everything that a kernel is given.

Vector code escapes Numba's bounds check. With ``pytest --guard``, every kernel call runs on copies of its arrays that
end at a page with no access, and again on copies that start after one. A stray read or write then kills the test run.
"""

import ctypes
import mmap

import numpy as np

from fastla._runtime.jit import Kernel

_PAGE = mmap.PAGESIZE
_FENCE = 64 * _PAGE
_call = Kernel.__call__


def fenced_bytes(size, at_end):
    """`size` bytes that touch a fence on one side."""
    room = -(-size // _PAGE) * _PAGE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * _FENCE), np.uint8)
    for start in (0, _FENCE + room):
        address = ctypes.c_void_p(whole.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_FENCE), 0) == 0
    return whole[_FENCE + (room - size if at_end else 0) :][:size]


def _relocated(value, owners, at_end):
    """`value` with each array moved, along with the whole of the array that owns its memory."""
    if isinstance(value, tuple):
        items = [_relocated(item, owners, at_end) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, np.ndarray):
        return value
    if value.size == 0:
        return np.ndarray(value.shape, value.dtype, fenced_bytes(0, at_end))
    owner = value
    while getattr(owner, "base", None) is not None and hasattr(owner.base, "__array_interface__"):
        owner = owner.base
    low, high = np.lib.array_utils.byte_bounds(owner)
    if (low, high) not in owners:
        original = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
        owners[low, high] = original, fenced_bytes(high - low, at_end), owner.flags.writeable
        owners[low, high][1][:] = original
    return np.ndarray(value.shape, value.dtype, owners[low, high][1], value.ctypes.data - low, value.strides)


def guarded_call(kernel, *args):
    if kernel.__module__.startswith("fastla._runtime"):
        return _call(kernel, *args)
    # A team must stay where its helpers see it.
    shared = int(kernel.py_func.__code__.co_varnames[0] == "team")
    for at_end in (False, True):
        owners = {}
        result = _call(kernel, *args[:shared], *_relocated(args[shared:], owners, at_end))
    for original, copy, writeable in owners.values():
        if not np.array_equal(original, copy):
            assert writeable, f"{kernel.__name__} wrote to a read-only array"
            original[:] = copy
    return result
