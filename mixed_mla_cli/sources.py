"""Reading and running users' Python files, the same way for every command. Errors name the file and line."""

import ast
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from mixed_mla_cli.errors import CommandError, describe_error


def _cannot_load(path: Path, line: int | None, reason: str) -> CommandError:
    return CommandError(f"cannot load {path}{f', line {line}' if line else ''}: {reason}")


def read_source(path: Path) -> str:
    """Decoded as `python FILE` does it, with plain line ends. An import is laxer: it never decodes comments."""
    data = path.read_bytes()
    if b"\0" in data:  # for which Python gives no line
        line = data.partition(b"\0")[0].count(b"\n") + 1
        raise _cannot_load(path, line, "expected text saved as UTF-8, got a zero byte")
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeDecodeError) as error:
        lines = data.decode(errors="replace").split("\n")
        line = next((number for number, text in enumerate(lines, 1) if "\N{REPLACEMENT CHARACTER}" in text), 1)
        raise _cannot_load(path, line, f"expected text saved as UTF-8, got other bytes ({error})") from error


def parse_source(path: Path) -> ast.Module:
    try:
        return ast.parse(read_source(path), path)
    except SyntaxError as error:
        raise _cannot_load(path, error.lineno, f"{type(error).__name__}: {error.msg}") from error


def imports(path: Path, package: str) -> bool:
    """Whether any statement of the file imports `package` or a module inside it."""
    names = []
    for node in ast.walk(parse_source(path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return any(name.partition(".")[0] == package for name in names)


def load_module(name: str, path: Path, check: Callable[[ModuleType], None] | None = None) -> ModuleType:
    """Run a file as the module `name`. Bytecode is not used: it is matched by size and whole seconds, so it would hide
    a quick edit of one digit.

    `check` sees the module even if the file stopped part of the way, and may know a better place to blame.
    """
    tree, origin = parse_source(path), str(path.resolve())
    spec = spec_from_loader(name, SourceFileLoader(name, origin))
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        try:
            exec(compile(tree, origin, "exec", dont_inherit=True), vars(module))
        finally:
            if check:
                check(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        if isinstance(error, CommandError):
            raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == origin]
        raise _cannot_load(path, lines[-1] if lines else None, describe_error(error)) from error
    return module
