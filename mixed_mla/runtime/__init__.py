"""Choosing the row that runs a call, and repeating the call cheaply."""
