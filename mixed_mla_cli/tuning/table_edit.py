"""Changing rows of configs.py, and no other text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import libcst as cst
import libcst.matchers as match

from mixed_mla.rows import Row
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.files import replacing
from mixed_mla_cli.tables import evaluate_key, format_row, load_table

Key = tuple[int, int]  # (batch, kv_len)

_INDENT = "    "
_TABLES = match.Assign([match.AssignTarget(match.Name("TABLES"))]) | match.AnnAssign(match.Name("TABLES"))
_ROWS_IMPORT = match.ImportFrom(match.Attribute(match.Name("mixed_mla"), match.Name("rows")))


def _code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def _line_break(gap: cst.BaseParenthesizableWhitespace, indent: str) -> cst.ParenthesizedWhitespace:
    """`gap`, with its comments, ending in a new line that starts at `indent`."""
    gap = gap if isinstance(gap, cst.ParenthesizedWhitespace) else cst.ParenthesizedWhitespace(indent=True)
    return gap.with_changes(last_line=cst.SimpleWhitespace(indent))


def _gaps(display: cst.Dict) -> list[cst.BaseParenthesizableWhitespace]:
    """What stands before each entry."""
    commas = (cast(cst.Comma, element.comma) for element in display.elements[:-1])
    return [display.lbrace.whitespace_after, *(comma.whitespace_after for comma in commas)]


def _entry_indent(display: cst.Dict, depth: int) -> str:
    breaks = [gap for gap in _gaps(display) if isinstance(gap, cst.ParenthesizedWhitespace) and display.elements]
    return breaks[-1].last_line.value if breaks else _INDENT * depth


def _with_gap(display: cst.Dict, index: int, gap: cst.BaseParenthesizableWhitespace) -> cst.Dict:
    if index == 0:
        return display.with_changes(lbrace=cst.LeftCurlyBrace(gap))
    before = display.elements[index - 1]
    comma = before.comma if isinstance(before.comma, cst.Comma) else cst.Comma()
    return cast(cst.Dict, display.with_deep_changes(before, comma=comma.with_changes(whitespace_after=gap)))


def _appended(display: cst.Dict, key: str, value: cst.BaseExpression, depth: int) -> cst.Dict:
    """On a line of its own, after any comments that end the dict."""
    gap = display.rbrace.whitespace_before if display.elements else display.lbrace.whitespace_after
    closing = gap.last_line.value if isinstance(gap, cst.ParenthesizedWhitespace) else _INDENT * (depth - 1)
    display = _with_gap(display, len(display.elements), _line_break(gap, _entry_indent(display, depth)))
    return display.with_changes(
        elements=[*display.elements, cst.DictElement(cst.parse_expression(key), value, cst.Comma())],
        rbrace=cst.RightCurlyBrace(_line_break(cst.SimpleWhitespace(""), closing)),
    )


def _replaced(display: cst.Dict, index: int, value: cst.BaseExpression) -> cst.Dict:
    """Comments from inside a row of several lines move to just above it."""
    element, indent = display.elements[index], _entry_indent(display, depth=2)
    comments = cast(Sequence[cst.Comment], match.findall(element.value, match.Comment()))
    display = cast(cst.Dict, display.with_deep_changes(element, value=value))
    if not comments:
        return display
    gap = _line_break(_gaps(display)[index], indent)
    lines = [cst.EmptyLine(whitespace=cst.SimpleWhitespace(indent), comment=comment) for comment in comments]
    return _with_gap(display, index, gap.with_changes(empty_lines=[*gap.empty_lines, *lines]))


def _index_of(display: cst.Dict, key: object, configs: ModuleType) -> int | None:
    """Of the last entry with this key, which is the one that counts."""
    keys = {index: entry.key for index, entry in enumerate(display.elements) if isinstance(entry, cst.DictElement)}
    return max((index for index in keys if evaluate_key(_code(keys[index]), configs) == key), default=None)


def _statements(module: cst.Module, pattern: match.BaseMatcherNode) -> list[Any]:
    lines = [line for line in module.body if isinstance(line, cst.SimpleStatementLine)]
    return [statement for line in lines for statement in line.body if match.matches(statement, pattern)]


def _with_import(module: cst.Module, name: str) -> cst.Module:
    statements = [node for node in _statements(module, _ROWS_IMPORT) if not isinstance(node.names, cst.ImportStar)]
    if not statements:
        is_preamble = match.SimpleStatementLine(
            [match.Expr(match.SimpleString()) | match.ImportFrom() | match.Import()]
        )
        at = next(index for index, line in enumerate(module.body) if not match.matches(line, is_preamble))
        line = cst.parse_statement(f"from mixed_mla.rows import {name}\n")
        return module.with_changes(body=[*module.body[:at], line, *module.body[at:]])
    statement, names = statements[0], list(statements[0].names)
    first_gap = statement.lpar.whitespace_after if statement.lpar else None
    gap: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    if isinstance(first_gap, cst.ParenthesizedWhitespace):
        gap = _line_break(gap, first_gap.last_line.value)
    comma, at = cst.Comma(whitespace_after=gap), sum(alias.evaluated_name < name for alias in names)
    if at == len(names):  # the new last name takes over the trailing comma, or the lack of one
        names[-1], comma = names[-1].with_changes(comma=comma), names[-1].comma
    names.insert(at, cst.ImportAlias(cst.Name(name), comma=comma))
    return cast(cst.Module, module.with_deep_changes(statement, names=names))


def _with_rows(module: cst.Module, gpu: str, rows: Mapping[Key, Row], configs: ModuleType) -> cst.Module:
    statement = next(reversed(_statements(module, _TABLES)), None)
    if not (statement and isinstance(tables := statement.value, cst.Dict)):
        raise CommandError(f"--write: expected `TABLES = {{...}}` in {configs.__file__}, written out as a dict")
    if (gpu_index := _index_of(tables, gpu, configs)) is None:
        name = f'"{gpu}"' if repr(gpu) == f"'{gpu}'" and '"' not in gpu else repr(gpu)
        tables, gpu_index = _appended(tables, name, cst.Dict([]), depth=1), -1
    entry = tables.elements[gpu_index]
    if not isinstance(table := entry.value, cst.Dict):
        raise CommandError(f"--write: expected TABLES[{gpu!r}] in {configs.__file__} to be written out as a dict")
    for key, row in rows.items():
        index, value = _index_of(table, key, configs), cst.parse_expression(format_row(row))
        table = _appended(table, str(key), value, depth=2) if index is None else _replaced(table, index, value)
    return cast(cst.Module, module.with_deep_changes(statement, value=tables.with_deep_changes(entry, value=table)))


def write_rows(path: Path, gpu: str, rows: Mapping[Key, Row]) -> None:
    """Set `rows` in `gpu`'s table. The file changes only if the new text loads and holds them."""
    configs = load_table(path)
    module = _with_rows(cst.parse_module(path.read_bytes()), gpu, rows, configs)
    for name in sorted({type(row).__name__ for row in rows.values()} - vars(configs).keys()):
        module = _with_import(module, name)
    with replacing(path) as draft:
        draft.write_bytes(module.bytes)
        if not rows.items() <= load_table(draft).TABLES.get(gpu, {}).items():
            raise CommandError(f"--write: other code in {path} overrides the new rows, so it was left as it was")
