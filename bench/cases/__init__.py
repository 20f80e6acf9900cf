"""The table of benchmark cases: the list `CASES` of every module in this package."""

import pkgutil
from importlib import import_module

from bench.case import Case

_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
CASES: dict[str, Case] = {case.name: case for module in _MODULES for case in module.CASES}
