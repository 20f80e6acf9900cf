"""User and item ids. Known ids are a sorted array of integers or of strings, and an id's place there is its row."""

import numbers
from typing import Any

import numpy as np

_TABLE = 8  # integers are looked up in a table if that is at most this many times as long as their list


def as_ids(value: Any, name: str) -> np.ndarray:
    """A flat array of int64 (uint64 where that is too small) or of strings. Whole floats count as integers."""
    ids = np.asarray(value) if hasattr(value, "__array__") else np.array(value, object)
    if ids.ndim != 1:
        raise ValueError(f"{name} must be a flat list of ids; got shape {ids.shape}.")
    if ids.dtype.kind in "OT" and len(ids):
        ids = ids.astype(object, copy=False)
        kinds = set(map(type, ids.tolist()))
        if all(issubclass(kind, str) for kind in kinds):
            return ids
        if bool in kinds or not all(issubclass(kind, numbers.Real) for kind in kinds):
            found = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise ValueError(f"{name} must be all integers or all strings, with none missing; got {found}.")
        whole = all(issubclass(kind, numbers.Integral) for kind in kinds)
        try:
            ids = ids.astype(float if not whole else np.uint64 if ids.max() >= 1 << 63 else np.int64)
        except OverflowError:
            raise ValueError(f"{name} do not fit in 64 bits; convert them to strings.") from None
    if ids.dtype.kind == "U" or (ids.dtype.kind == "u" and ids.max(initial=0) >= 1 << 63):
        return ids
    if ids.dtype.kind == "f":
        exact = (ids == np.rint(ids)) & (np.abs(ids) <= 2.0 ** (np.finfo(ids.dtype).nmant + 1))
        if not exact.all():
            raise ValueError(f"{name} must be integers or strings, with none missing; got {ids[~exact][0]}.")
    elif ids.dtype.kind not in "iu" and len(ids):
        raise ValueError(f"{name} must be integers or strings; got {ids.dtype}.")
    return ids.astype(np.int64, copy=False)


def is_text(ids: np.ndarray) -> bool:
    return ids.dtype.kind in "UO"


def encode(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids of `as_ids` in order, and the int32 place of each id among them."""
    if is_text(ids):
        words = ids.tolist()
        places = {word: place for place, word in enumerate(sorted(set(words)))}
        return np.array(list(places), str), np.fromiter(map(places.__getitem__, words), np.int32, len(words))
    if len(ids) and int(ids.max()) - int(low := ids.min()) < _TABLE * len(ids):
        offsets = (ids - low).astype(np.int64, copy=False)
        present = np.zeros(offsets.max() + 1, bool)
        present[offsets] = True
        return np.flatnonzero(present).astype(ids.dtype) + low, (np.cumsum(present, dtype=np.int32) - 1)[offsets]
    known, codes = np.unique(ids, return_inverse=True)
    return known, codes.astype(np.int32)


def require_same_type(known: np.ndarray, ids: np.ndarray, name: str) -> None:
    if len(ids) and len(known) and is_text(ids) != is_text(known):
        given, wanted = ("strings", "integers") if is_text(ids) else ("integers", "strings")
        raise ValueError(f"{name} are {given}, such as {ids[:1].tolist()[0]!r}, but the model's ids are {wanted}.")


def find(known: np.ndarray, ids: np.ndarray, name: str) -> np.ndarray:
    """The int32 place of each of `ids` among the `known`, or -1."""
    require_same_type(known, ids, name)
    if not (len(ids) and len(known)):
        return np.full(len(ids), -1, np.int32)
    if is_range(known):
        return np.where((ids >= 0) & (ids < len(known)), ids.astype(np.int32), np.int32(-1))
    if len(ids) > 4 * len(known):
        distinct, codes = encode(ids)
        if len(distinct) < len(ids):
            return find(known, distinct, name)[codes]
    # An id that the cast changes is not equal to what it finds.
    places = np.minimum(known.searchsorted(ids.astype(known.dtype, copy=False)), len(known) - 1).astype(np.int32)
    return np.where(known[places] == ids, places, np.int32(-1))


def is_range(known: np.ndarray) -> bool:
    """Whether the ids are 0, 1, 2, ..., as after a fit to a matrix."""
    return known.dtype.kind == "i" and known[0] == 0 and known[-1] == len(known) - 1


def union(known: np.ndarray, ids: np.ndarray, name: str) -> np.ndarray:
    require_same_type(known, ids, name)
    if not (len(known) and len(ids)):
        return known if len(known) else encode(ids)[0]
    if known.dtype != ids.dtype:
        return encode(as_ids(known.tolist() + ids.tolist(), name))[0]
    return encode(np.concatenate([known, ids]))[0]


def decode(known: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The ids at `places`, where -1 gives -1 among int64 ids and otherwise None."""
    if known.dtype.kind == "i":
        return np.where(places < 0, -1, known[places])
    ids = known[places].astype(object)
    ids[places < 0] = None
    return ids
