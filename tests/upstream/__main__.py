"""Run the tests inside the installed scikit-learn on fastla: ``python -m tests.upstream [pytest options]``."""

import os
import sys
from importlib.util import find_spec

import pytest

MODULES = [
    "decomposition.tests.test_kernel_pca",
    "decomposition.tests.test_nmf",
    "decomposition.tests.test_pca",
    "decomposition.tests.test_truncated_svd",
    "linear_model.tests.test_base",
    "linear_model.tests.test_common",
    "linear_model.tests.test_coordinate_descent",
    "linear_model.tests.test_logistic",
    "linear_model.tests.test_ridge",
    "linear_model.tests.test_sparse_coordinate_descent",
    "metrics.tests.test_pairwise",
    "neighbors.tests.test_neighbors",
    "neural_network.tests.test_mlp",
    "svm.tests.test_sparse",
    "svm.tests.test_svm",
    "tests.test_discriminant_analysis",
]

if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.update(SKLEARN_SKIP_NETWORK_TESTS="1", SKLEARN_RUN_FLOAT32_TESTS="1")
    root = os.path.dirname(find_spec("sklearn").origin)
    files = [os.path.join(root, *module.split(".")) + ".py" for module in MODULES]
    options = ["-c", os.devnull, "--rootdir", root, "-p", "no:cacheprovider", "-p", "tests.upstream.plugin"]
    sys.exit(pytest.main([*options, "-q", "--disable-warnings", *files, *sys.argv[1:]]))
