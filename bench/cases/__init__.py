"""The table of benchmarks, gathered from the lists `CASES` and `CALLS` of the modules in this package."""

import pkgutil
from importlib import import_module

from bench.call import SIZES, Call
from bench.case import Case

_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

# Real workloads, each with a speed-up to reach.
WORKLOADS: dict[str, Case] = {case.name: case for module in _MODULES for case in getattr(module, "CASES", [])}
# Every public call, on generated input.
CALLS: dict[str, Call] = {call.name: call for module in _MODULES for call in getattr(module, "CALLS", [])}

_SIZED = [call.case(label, call.fitted_to(setting)) for call in CALLS.values() for label, setting in SIZES.items()]
CASES: dict[str, Case] = WORKLOADS | {case.name: case for case in _SIZED}
