"""The cache formats: one module each, and `registry` to list them."""
