"""Matrix decompositions, with the interface of `sklearn.decomposition`."""

from fastla.decomposition._kernel_pca import KernelPCA
from fastla.decomposition._nmf import NMF
from fastla.decomposition._pca import PCA
from fastla.decomposition._truncated_svd import TruncatedSVD

__all__ = ["NMF", "PCA", "KernelPCA", "TruncatedSVD"]
