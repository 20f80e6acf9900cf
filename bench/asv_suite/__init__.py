"""The folder that asv imports."""
