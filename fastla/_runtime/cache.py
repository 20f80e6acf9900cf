"""The disk cache of compiled kernels.

Numba's own cache watches only the file that defines a function, ignores compiler options, and shares an unlocked
index between signatures. Here an entry is one file, replaced atomically, which is used only if its checksum matches
its content together with every kernel source. Whatever goes wrong, the kernel is compiled again.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, config, serialize
from numba.misc.appdirs import user_cache_dir

from fastla import __version__
from fastla._runtime.machine import MACHINE

_PACKAGE = Path(__file__).resolve().parents[1]
_SOURCE_FILES = sorted(path for folder in ("_runtime", "kernels") for path in (_PACKAGE / folder).rglob("*.py"))
_SOURCES = hashlib.sha256(b"\0".join(path.read_bytes() for path in _SOURCE_FILES)).digest()
_VERSIONS = repr((__version__, numba.__version__, llvmlite.__version__, np.__version__, sys.version)).encode()

unsaved: list[OSError] = []  # for each entry of this process that no folder took, the reason


def cache_folders() -> list[Path]:
    """Where entries are looked for, in order; a new one goes to the first folder that takes it."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR) / "fastla"]
    folders = _PACKAGE / "__pycache__" / "kernels", Path(user_cache_dir("fastla", False))
    return [folder for folder in folders if folder.is_absolute()]  # "~" stays as it is for a user without a home


def _checksum(payload: bytes) -> bytes:
    return hashlib.sha256(_SOURCES + _VERSIONS + payload).digest()


class KernelCache(caching.NullCache):
    """The entries of one kernel, behind the interface that Numba's dispatcher calls."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _file_name(self, signature: Any, codegen: Any) -> str:
        options = config.OPT, config.LOOP_VECTORIZE, config.SLP_VECTORIZE, config.DEBUGINFO_DEFAULT
        key = signature, codegen.magic_tuple(), options, MACHINE, _PACKAGE, sys.implementation.cache_tag
        return f"{self._name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        for folder in cache_folders():
            try:
                entry = (folder / self._file_name(sig, target_context.codegen())).read_bytes()
            except OSError:
                continue
            if entry[:32] == _checksum(entry[32:]):
                return compiler.CompileResult._rebuild(target_context, *pickle.loads(entry[32:]))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:
            raise TypeError(f"The kernel {self._name} holds an address of this process, so it cannot be cached.")
        payload = serialize.dumps(cres._reduce())
        for folder in cache_folders():
            draft = folder / f"draft-{uuid.uuid4().hex}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(_checksum(payload) + payload)
                os.replace(draft, folder / self._file_name(sig, cres.codegen))
                return
            except OSError as error:
                reason = OSError(error.errno, error.strerror, str(folder))
                with contextlib.suppress(OSError):
                    draft.unlink()
        unsaved.append(reason)
