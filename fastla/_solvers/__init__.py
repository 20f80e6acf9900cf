"""Python outer loops around the kernels: they plan the work, own the buffers and obey Ctrl-C."""
