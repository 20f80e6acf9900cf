"""Benchmarks: one table of cases, run by pytest-benchmark, asv and a side-by-side report."""
