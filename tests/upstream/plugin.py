"""Puts fastla's classes and functions in the place of scikit-learn's, and keeps the tests that then use one.

Errors and warnings must have the type that a test expects, but may be worded differently.
"""

import functools
import inspect
import re
import sys
from importlib import import_module

import pytest
from sklearn.base import BaseEstimator
from sklearn.utils import all_estimators

import fastla
from tests.upstream.expected import EXPECTED

_HOMES = "decomposition discriminant_analysis linear_model metrics.pairwise neighbors neural_network svm"
_PLACES = [
    (home, name)
    for home in (import_module(f"sklearn.{name}") for name in _HOMES.split())
    for name in fastla.__all__
    if hasattr(home, name)
]
_NAMES = {name for _, name in _PLACES}
_REASONS = {pattern: reason for reason, patterns in EXPECTED.items() for pattern in patterns.split()}
_ran, _failed = set(), set()


def _any_wording(expect):
    return lambda *args, match=None, **kwargs: expect(*args, **kwargs)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    all_estimators()  # imports all of scikit-learn, whose other estimators thus keep their own parts
    pytest.raises, pytest.warns = _any_wording(pytest.raises), _any_wording(pytest.warns)
    with pytest.MonkeyPatch.context() as patch:
        for home, name in _PLACES:
            patch.setattr(sys.modules[getattr(home, name).__module__], name, getattr(fastla, name))
            setattr(home, name, getattr(fastla, name))
        return (yield)


def _uses_fastla(value, seen):
    """Whether a parameter is or holds something of fastla's, or a test or one of its helpers names it."""
    if id(value) in seen:
        return False
    seen[id(value)] = value
    if str(getattr(value, "__module__", "")).startswith("fastla") or (isinstance(value, str) and value in _NAMES):
        return True
    if isinstance(value, functools.partial):
        parts = [value.func]
    elif isinstance(value, BaseEstimator | list | tuple):
        parts = vars(value).values() if isinstance(value, BaseEstimator) else value
    elif inspect.isfunction(value) and ".tests." in value.__module__:
        function = inspect.unwrap(value)
        words = set(re.findall(r"\w+", inspect.getsource(function).partition("def ")[2]))
        parts = [*words, *map(function.__globals__.get, words)]
    else:
        parts = []
    return any(_uses_fastla(part, seen) for part in parts)


def _is_estimator(value):
    return issubclass(value if isinstance(value, type) else type(value), BaseEstimator)


def pytest_collection_modifyitems(config, items):
    uses = functools.cache(lambda function: _uses_fastla(function, {}))
    kept, dropped = [], []
    for item in items:
        parameters = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
        ours = _uses_fastla(parameters, {}) or (uses(item.function) and not any(map(_is_estimator, parameters)))
        (kept if ours and "array_api" not in item.name else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
    for item in kept:
        for pattern in _patterns(item.nodeid):
            item.add_marker(pytest.mark.xfail(reason=_REASONS[pattern], strict=False))


def _patterns(nodeid):
    name = nodeid.partition("::test_")[2].partition("[")[0]
    return [
        pattern
        for pattern in _REASONS
        if pattern.partition("[")[0] == name and re.search(pattern.partition("[")[2].removesuffix("]"), nodeid)
    ]


def pytest_runtest_logreport(report):
    if report.when == "call" and hasattr(report, "wasxfail"):
        _ran.update(patterns := _patterns(report.nodeid))
        _failed.update(patterns if report.skipped else ())


def pytest_terminal_summary(terminalreporter):
    """Not a failure, since whether a result agrees to the last digits depends on the processor."""
    for pattern in sorted(_ran - _failed):
        terminalreporter.write_line(f"Expected to fail, but passed: {pattern}")
