"""The edits that let a module share one file with the others. Comments and layout are kept."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import libcst as cst
import libcst.matchers as match

IMPORT_CHECK = "_raise_if_import_failed"


class _Rewriter(cst.CSTTransformer):
    def __init__(self, is_project: Callable[[str], bool], absent_names: Collection[str]) -> None:
        self.is_project, self.absent_names = is_project, absent_names

    def leave_ImportFrom(self, original: cst.ImportFrom, node: cst.ImportFrom) -> cst.BaseSmallStatement:
        source = _source_of(node)
        if not self.is_project(source):
            return node
        if any(alias.value in self.absent_names for alias in _names_in(node.names)):
            return cst.Pass(node.semicolon)
        return cst.Expr(cst.parse_expression(f'{IMPORT_CHECK}("{source}")'), node.semicolon)

    def _without_absent(self, original: Any, node: Any) -> Any:
        """Judged on the original, so that an element goes whole even if the name is deep inside it."""
        pairs = zip(original.elements, node.elements, strict=True)
        kept = [new for old, new in pairs if not any(name.value in self.absent_names for name in _names_in(old))]
        if len(kept) == len(node.elements):
            return node
        if isinstance(node, cst.Tuple) and not node.lpar:
            node = node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return node.with_changes(elements=kept)

    def leave_Tuple(self, original: cst.Tuple, node: cst.Tuple) -> cst.BaseExpression:
        return self._without_absent(original, node)

    def leave_List(self, original: cst.List, node: cst.List) -> cst.BaseExpression:
        return self._without_absent(original, node)

    def leave_Dict(self, original: cst.Dict, node: cst.Dict) -> cst.BaseExpression:
        return self._without_absent(original, node)


def _names_in(node: Any) -> list[cst.Name]:
    """Those that are looked up or imported: not attributes, nor the keywords of a call."""
    if isinstance(node, cst.Name):
        return [node]
    if isinstance(node, cst.Attribute | cst.Arg):
        return _names_in(node.value)
    return [name for child in (node.children if isinstance(node, cst.CSTNode) else node) for name in _names_in(child)]


def _source_of(node: cst.ImportFrom) -> str:
    return cst.Module([]).code_for_node(node.module) if node.module else ""


def _top_level_line(line: Any, is_project: Callable[[str], bool], constants: Mapping[str, str]) -> Any:
    """Without its project imports, and with new values for `constants`. None if nothing is left."""
    if match.matches(line, match.If(match.Name("TYPE_CHECKING"), orelse=None)):
        return None
    if not isinstance(line, cst.SimpleStatementLine):
        return line
    body = []
    for part in line.body:
        if isinstance(part, cst.ImportFrom) and (is_project(source := _source_of(part)) or source == "__future__"):
            continue
        for name, value in constants.items():
            target = match.Name(name)
            if match.matches(part, match.Assign([match.AssignTarget(target)]) | match.AnnAssign(target)):
                part = part.with_changes(value=cst.SimpleString(f'"{value}"'))
        body.append(part)
    return line.with_changes(body=body) if body else None


def rewrite(
    source: str, is_project: Callable[[str], bool], absent_names: Collection[str], constants: Mapping[str, str]
) -> str:
    """Remove project imports, and the elements of tuples, lists and dicts that mention one of `absent_names`.

    An import inside a block becomes a call that raises what importing the module would have raised.
    """
    module = cst.parse_module(source)
    lines = (_top_level_line(line, is_project, constants) for line in module.body)
    module = module.with_changes(body=[line for line in lines if line is not None])
    return module.visit(_Rewriter(is_project, absent_names)).code
