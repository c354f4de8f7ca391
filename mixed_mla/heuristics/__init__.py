"""Rows for shapes that no table lists: one module a target."""
