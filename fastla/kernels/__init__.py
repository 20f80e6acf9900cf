"""Compiled kernels: arrays and scalars in, a status out. They allocate nothing and check nothing."""
