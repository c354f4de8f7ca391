"""Kernels that write and read a cache, and join attention states. They give the same bytes as the torch code."""
