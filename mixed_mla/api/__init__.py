"""The public calls, their torch operators and their argument checks."""
