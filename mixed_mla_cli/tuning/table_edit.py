"""Changing rows of configs.py, and no other text."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from mixed_mla.rows import Row
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.files import replacing
from mixed_mla_cli.project import load_module

Key = tuple[int, int]  # (batch, kv_len)


def format_row(row: Row) -> str:
    """As it stands in configs.py: the cache format, and the settings that differ from their defaults."""
    settings = []
    for setting in fields(row):
        value = getattr(row, setting.name)
        if setting.name == "kv_format" or value != setting.default:
            settings.append(f"{setting.name}={json.dumps(value) if isinstance(value, str) else value}")
    return f"{type(row).__name__}({', '.join(settings)})"


def _span(source: str, node: ast.expr | ast.stmt | ast.alias) -> tuple[int, int]:
    """`node`'s range in characters. The parser counts columns in bytes."""
    lines = io.StringIO(source).readlines()

    def offset(line: int, column: int) -> int:
        return sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())

    assert node.end_lineno is not None and node.end_col_offset is not None
    return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)


def _tables(source: str) -> ast.Dict:
    for node in ast.parse(source).body:
        match node:
            case ast.Assign([ast.Name("TABLES")], ast.Dict() as tables):
                return tables
            case ast.AnnAssign(ast.Name("TABLES"), _, ast.Dict() as tables):
                return tables
    raise CommandError("--write: expected `TABLES = {...}` in configs.py, written out as a dict, and found none")


def _entry(literal: ast.Dict, key: object) -> ast.expr | None:
    entries = {ast.unparse(name): value for name, value in zip(literal.keys, literal.values, strict=True) if name}
    return entries.get(repr(key))


def _append_entry(source: str, literal: ast.Dict, entry: str, depth: int) -> str:
    brace = _span(source, literal)[1] - 1
    before = source[:brace].rstrip()
    if literal.values:
        last = _span(source, literal.values[-1])[1]
        if "," not in re.sub("#.*", "", before[last:]):
            before = f"{before[:last]},{before[last:]}"
    indent = "    " * depth
    return f"{before}\n{indent}    {entry},\n{indent}{source[brace:]}"


def _replace_value(source: str, value: ast.expr, text: str) -> str:
    """Comments from inside a row of several lines move to just above it."""
    begin, end = _span(source, value)
    line_start = source.rfind("\n", 0, begin) + 1
    key = source[line_start:begin]
    indent = key.removesuffix(key.lstrip())
    tokens = tokenize.generate_tokens(io.StringIO(source[begin:end]).readline)
    comments = "".join(f"{indent}{token.string}\n" for token in tokens if token.type == tokenize.COMMENT)
    return source[:line_start] + comments + key + text + source[end:]


def _import_row_class(source: str, name: str) -> str:
    body = ast.parse(source).body
    imports = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "mixed_mla.rows"]
    if any(alias.name == name for node in imports for alias in node.names):
        return source
    if not imports:
        raise CommandError("--write: expected `from mixed_mla.rows import ...` in configs.py, and found none")
    if later := [alias for alias in imports[0].names if alias.name > name]:
        at = _span(source, later[0])[0]
        return f"{source[:at]}{name}, {source[at:]}"
    at = _span(source, imports[0].names[-1])[1]
    return f"{source[:at]}, {name}{source[at:]}"


def with_row(source: str, gpu: str, key: Key, row: Row) -> str:
    source = _import_row_class(source, type(row).__name__)
    if _entry(_tables(source), gpu) is None:
        source = _append_entry(source, _tables(source), f"{json.dumps(gpu)}: {{}}", depth=0)
    table = _entry(_tables(source), gpu)
    if not isinstance(table, ast.Dict):
        raise CommandError(f"--write: expected TABLES[{gpu!r}] to be written out as a dict, and it is not")
    if old := _entry(table, key):
        return _replace_value(source, old, format_row(row))
    return _append_entry(source, table, f"{key}: {format_row(row)}", depth=1)


def write_rows(path: Path, gpu: str, rows: Mapping[Key, Row]) -> None:
    """Set `rows` in `gpu`'s table. The file changes only if the new text loads and holds them."""
    with tokenize.open(path) as file:
        source, encoding, newline = file.read(), file.encoding, "\r\n" if file.newlines == "\r\n" else "\n"
    for key, row in rows.items():
        source = with_row(source, gpu, key, row)
    with replacing(path) as draft:
        draft.write_text(source, encoding=encoding, newline=newline)
        if not rows.items() <= load_module("configs", draft).TABLES[gpu].items():
            raise CommandError(f"--write: other code in {path} overrides the new rows, so it was left as it was")
