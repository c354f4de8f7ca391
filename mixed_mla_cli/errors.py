"""Errors that the command reports in a line, with no traceback."""


class CommandError(Exception):
    """Something that the user can put right."""


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
