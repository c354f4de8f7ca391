"""Searching for rows, and writing them into the table."""
