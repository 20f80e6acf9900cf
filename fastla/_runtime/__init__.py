"""Compiling, caching, threads and block sizes: what every kernel stands on."""
