"""The ways to run a problem: aiter, Triton and torch."""
