"""The routes that a handful of queries take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from fastla import attention, top_k
from fastla._runtime.machine import BLOCK_BYTES


@pytest.mark.parametrize("turned", ["k", "v", "kv"])
@pytest.mark.parametrize("keys", [1, 511, 513])
def test_decoding_from_a_cache_that_is_stored_by_feature(rng, dtype, turned, keys):
    q, k, v = (rng.normal(size=(2, n, 37)).astype(dtype) for n in (3, keys + 1, keys + 1))
    expected = softmax(q.astype(float) @ k[:, 1:].mT / 37**0.5, axis=-1) @ v[:, 1:]
    k[:, 0] = v[:, 0] = np.nan
    k, v = (x.mT.copy().mT if name in turned else x for name, x in {"k": k, "v": v}.items())
    assert_allclose(attention(q, k, v, attn_mask=np.arange(keys + 1) > 0), expected, atol=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize(("size", "order"), [(9, "C"), (401, "C"), (50, "F")])
def test_queries_that_share_a_pass_get_their_own_answers(rng, dtype, metric, size, order):
    corpus = rng.normal(size=(BLOCK_BYTES // (4 * size) + 3, size)).astype(dtype, order=order)
    queries = np.vstack([corpus[[0, -1]], np.zeros((1, size), dtype), 3 * corpus[7:9]])
    alone = [top_k(query[None], corpus, 5, metric=metric) for query in queries]
    for together, apart in zip(top_k(queries, corpus, 5, metric=metric), zip(*alone, strict=True), strict=True):
        assert_array_equal(together, np.vstack(apart))
