"""``fastla info``."""

import platform
from importlib.metadata import version

import scipy.linalg  # noqa: F401  (it loads a BLAS of its own)
from threadpoolctl import threadpool_info

import fastla
from fastla._runtime.cache import cache_folders
from fastla._runtime.machine import MACHINE, processor_name


def describe() -> dict[str, str]:
    """What decides fastla's speed in this process."""
    blas = [
        f"{lib['internal_api']} {lib['version']} (kernel {lib.get('architecture')}, {lib['num_threads']} threads)"
        for lib in threadpool_info()
        if lib["user_api"] == "blas"
    ]
    libraries = [f"{name} {version(name)}" for name in ("numba", "numpy", "scipy", "scikit-learn")]
    return {
        "fastla": fastla.__version__,
        "libraries": ", ".join([f"Python {platform.python_version()}", *libraries]),
        "processor": f"{processor_name()} ({platform.machine()})",
        "vector width": f"{8 * MACHINE.vector_bytes} bits ({MACHINE.name})",
        "threads": str(fastla.get_num_threads()),
        "BLAS": ", ".join(sorted(set(blas))) or "none that threadpoolctl knows",
        "cache folder": ", or if that is not writable ".join(map(str, cache_folders())),
    }
