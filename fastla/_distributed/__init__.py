"""Running the solvers' passes over the blocks of Dask collections. Imported only when such a collection is passed."""
