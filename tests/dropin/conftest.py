import pytest

# Faults that are still open: a test's name, with its parameters, and what goes wrong.
KNOWN_FAULTS = {}
# The same, for tests that cannot be run because the fault ends the interpreter.
KNOWN_CRASHES = {}


@pytest.fixture(autouse=True)
def _known_faults(request):
    if reason := KNOWN_CRASHES.get(request.node.name):
        pytest.xfail(reason)
    if reason := KNOWN_FAULTS.get(request.node.name):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
