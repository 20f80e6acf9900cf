"""Blocks of kernel values, made in cache for whoever consumes them.

`load_panel` lays up to `panel_width` rows of one matrix across the vector lanes. `panel_values` then gives their
kernel values against up to MC rows of another, as a block with `panel_width` elements a row. Both work alike on
`Dense`, `Sparse` and `Stored` sources, and take rows by index, so subsets need no copy.
"""

from fastla._runtime.jit import by_class
from fastla.kernels.panel.dense import Dense, dense_values, load_dense
from fastla.kernels.panel.formula import BLOCK_BYTES, Formula, Panel, Panels, panel_of, panel_width
from fastla.kernels.panel.sparse import Sparse, load_sparse, sparse_values
from fastla.kernels.panel.stored import Stored, load_stored, no_lines, stored_lines, stored_values

Source = Dense | Sparse | Stored

load_panel = by_class({Dense: load_dense, Sparse: load_sparse, Stored: load_stored})
panel_values = by_class({Dense: dense_values, Sparse: sparse_values, Stored: stored_values})

__all__ = [
    "BLOCK_BYTES",
    "Dense",
    "Formula",
    "Panel",
    "Panels",
    "Source",
    "Sparse",
    "Stored",
    "load_panel",
    "panel_of",
    "panel_values",
    "panel_width",
    "whole_lines",
]
# ``whole_lines(source)`` is the kernel matrix if it is stored with contiguous rows, and otherwise has no rows.
whole_lines = by_class({Dense: no_lines, Sparse: no_lines, Stored: stored_lines})
