"""The cache formats."""
