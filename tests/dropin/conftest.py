import pytest

# Faults that are still open: a test's name, with its parameters, and what goes wrong.
KNOWN_FAULTS = {}
# The same, for tests that cannot be run because the fault ends the interpreter.
KNOWN_CRASHES = {
    f"test_fitted_attributes_that_do_not_agree[{name}]": "user_ids_ or item_ids_ longer than the factors"
    for name in ("ALS", "ImplicitALS")
}


@pytest.fixture(autouse=True)
def _known_faults(request):
    if reason := KNOWN_CRASHES.get(request.node.name):
        pytest.xfail(reason)
    if reason := KNOWN_FAULTS.get(request.node.name):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
