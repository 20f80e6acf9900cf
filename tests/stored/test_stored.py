"""What an earlier release stored opens, and gives the same answers. Never regenerate these files."""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*/models.pickle")), ids=lambda path: path.parent.name
)
def test_stored_models_give_their_answers(path):
    for model, method, args, answer in pickle.loads(path.read_bytes()):
        saved = [type(model).load(file) for file in path.parent.glob(f"{type(model).__name__}.*")]
        for opened in (model, *saved):
            assert_allclose(getattr(opened, method)(*args), answer, rtol=1e-5, atol=1e-6, err_msg=repr(model))
