"""Thin adapters to other projects. Each is imported only by those who use it."""
