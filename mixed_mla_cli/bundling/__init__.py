"""Joining the project into one file."""
