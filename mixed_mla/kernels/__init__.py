"""Device code, as small jit functions."""
