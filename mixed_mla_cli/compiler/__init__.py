"""Compiling with no GPU, and reading the machine code."""
