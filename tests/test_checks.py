import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from fastla._checks import as_sparse
from fastla._estimator import class_labels


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("width", [np.int32, np.int64])
@given(st.lists(st.lists(st.integers(-1, 9), max_size=3), min_size=1, max_size=4))
@example([[0, 8], [], [8], [2, 3]])
@example([[1], [], [4, 4]])
@example([[1, 9, 2]])
def test_compressed_indices_are_mended_or_refused(layout, width, lines):
    matrix, dense = sparse.csr_matrix((len(lines), 9)), np.zeros((len(lines), 10))
    matrix, rows = matrix.T if layout == "csc" else matrix, np.repeat(range(len(lines)), list(map(len, lines)))
    matrix.indices, matrix.indptr = (
        np.array([j for line in lines for j in line], width),
        np.zeros(len(lines) + 1, width),
    )
    matrix.data, matrix.indptr[1:] = np.arange(len(rows)) + 1, np.cumsum(list(map(len, lines)))
    np.add.at(dense, (rows, matrix.indices), matrix.data)
    if dense[:, 9].any():
        with pytest.raises(ValueError, match="X is not a valid sparse matrix"):
            as_sparse(matrix, "X", layout)
        return
    checked = as_sparse(matrix, "X", layout)
    assert isinstance(checked, sparse.sparray)
    assert (checked.dtype, checked.nnz) == (np.float64, np.count_nonzero(dense))
    assert all((np.diff(line) > 0).all() for line in np.split(checked.indices, checked.indptr[1:-1]))
    assert_array_equal((checked.T if layout == "csc" else checked).toarray(), dense[:, :9])


@pytest.mark.parametrize("indptr", [[1, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2, 4], [0, 9, 2, 3], [0, -1, 2, 3], [0, 1, 3]])
def test_broken_row_bounds_are_refused(indptr):
    matrix = sparse.csr_array(np.eye(3))
    matrix.indptr = np.array(indptr, matrix.indices.dtype)
    with pytest.raises(ValueError, match="X is not a valid sparse matrix"):
        as_sparse(matrix, "X")


@pytest.mark.parametrize("n", [1000, 1001])
@pytest.mark.parametrize("labels", [np.int8([127, 0, 5]), np.int64([-1, 1]), np.int32([3, 5000]), np.int64([1, 2])])
def test_class_labels_are_those_of_unique(rng, n, labels):
    y = rng.choice(labels, n)
    for found, expected in zip(class_labels(y), np.unique(y, return_inverse=True), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
