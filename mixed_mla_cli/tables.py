"""configs.py: loading it, spelling a row, and finding the line on which a table or row is given."""

import ast
import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

from mixed_mla.rows import Row, check_tables
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.sources import load_module, parse_source

_UNKNOWN = object()


def format_row(row: Row, *, with_format: bool = True) -> str:
    """As it stands in configs.py: the cache format, and the settings that differ from their defaults."""
    settings = []
    for setting in fields(row):
        value = getattr(row, setting.name)
        if with_format if setting.name == "kv_format" else value != setting.default:
            settings.append(f"{setting.name}={json.dumps(value) if isinstance(value, str) else value}")
    return f"{type(row).__name__}({', '.join(settings)})"


def evaluate_key(expression: str, configs: ModuleType) -> Any:
    """A key's value, so that `(4, 8 * 1024)` is `(4, 8192)`. The file that it comes from has been run already."""
    try:
        return eval(expression, dict(vars(configs)))
    except Exception:  # such as a function's local name
        return _UNKNOWN


def _given_keys(node: ast.AST, configs: ModuleType, outer: tuple[Any, ...] = ()) -> Iterator[tuple[list[Any], int]]:
    """For each dict entry and each assignment to an item: the keys that lead to it, as far as seen, and its line."""
    if isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            keys = (*outer, evaluate_key(ast.unparse(key), configs)) if key else outer
            if key:
                yield list(keys), key.lineno
            yield from _given_keys(value, configs, keys)
        return
    if isinstance(node, ast.Assign):
        for target in node.targets:
            subscripts: list[Any] = []
            while isinstance(target, ast.Subscript):
                subscripts.insert(0, evaluate_key(ast.unparse(target.slice), configs))
                target = target.value
            if subscripts:
                outer = tuple(subscripts)
                yield subscripts, node.lineno
    for child in ast.iter_child_nodes(node):
        yield from _given_keys(child, configs, outer)


def place_of(configs: ModuleType, *keys: object) -> str:
    """The file and, if it shows one, the last line that sets TABLES[gpu] or TABLES[gpu][shape]."""
    path = Path(str(configs.__file__))
    given = list(_given_keys(parse_source(path), configs))
    for wanted in (list(keys), list(keys[1:])):  # the second finds a table that is written under a name of its own
        if lines := [line for found, line in given if found == wanted]:
            return f"{path}, line {lines[-1]}"
    return str(path)


def _refuse_bad_rows(configs: ModuleType) -> None:
    """One row at a time, to learn which line is to blame. Rows set after the file's own check count too."""
    tables = getattr(configs, "TABLES", None)
    for gpu, table in tables.items() if isinstance(tables, Mapping) else ():
        parts = [((gpu, key), {key: row}) for key, row in table.items()] if isinstance(table, Mapping) else []
        for keys, part in [((gpu,), {} if parts else table), *parts]:
            try:
                check_tables({gpu: part})
            except (TypeError, ValueError) as error:
                raise CommandError(f"cannot load {place_of(configs, *keys)}: {error}") from error


def load_table(path: Path) -> ModuleType:
    configs = load_module("configs", path, _refuse_bad_rows)
    if not isinstance(tables := getattr(configs, "TABLES", None), Mapping):
        raise CommandError(f"cannot load {path}: expected a dict named TABLES, got {tables!r}")
    return configs


def refuse_repeated_keys(configs: ModuleType) -> None:
    """Python keeps the last of two equal keys in a dict display, so an edit of the first would do nothing."""
    path = Path(str(configs.__file__))
    for display in (node for node in ast.walk(parse_source(path)) if isinstance(node, ast.Dict)):
        seen: list[tuple[Any, int]] = []
        for key in filter(None, display.keys):
            value = evaluate_key(ast.unparse(key), configs)
            if earlier := [line for other, line in seen if other == value and value is not _UNKNOWN]:
                raise CommandError(
                    f"{path}, line {key.lineno}: expected each key once, got {value!r}, as on line {earlier[0]}"
                )
            seen.append((value, key.lineno))
