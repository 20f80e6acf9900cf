"""The one table of vector widths and block sizes."""

import os
from typing import NamedTuple

from llvmlite import binding
from numba.core import codegen, config


class Machine(NamedTuple):
    """What the kernels know of an instruction set."""

    name: str
    vector_bytes: int
    mr: int  # rows of the register tile
    nv: int  # vectors in a row of the register tile; NR is nv times the lanes
    kc: int  # depth of a packed block
    block_bytes: int  # size of a packed block, which is to stay in L2
    masked_store: bool  # whether a masked store is about as fast as a plain one


TABLE = {
    "avx512": Machine("avx512", 64, 6, 4, 256, 512 << 10, True),
    "avx2": Machine("avx2", 32, 6, 2, 512, 512 << 10, False),
    "neon": Machine("neon", 16, 6, 4, 256, 256 << 10, False),
    "sse": Machine("sse", 16, 6, 2, 256, 128 << 10, False),
}


def processor_name() -> str:
    """LLVM's name for Numba's target."""
    return config.CPU_NAME or binding.get_host_cpu_name()


def _select() -> Machine:
    """The row for Numba's target, which need not be the host. Any row gives right answers on any processor."""
    if name := os.environ.get("FASTLA_ISA"):
        if name not in TABLE:
            raise ValueError(f"FASTLA_ISA must be one of {', '.join(TABLE)}; got {name!r}.")
        return TABLE[name]
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return TABLE["neon"]
    features = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
    return TABLE["avx512" if "+avx512f" in features else "avx2" if "+avx2" in features else "sse"]


MACHINE = _select()
VECTOR_BYTES, MR, NV, KC, BLOCK_BYTES = MACHINE[1:6]
LINE_BYTES = 64
MC = 48  # rows in a strip of tiles: a multiple of MR and of every lane count
PANEL_BYTES = 256  # width of a strip of kernel values: a multiple of every tile's width
PANEL_VECTORS = PANEL_BYTES // VECTOR_BYTES
