"""Gives the variables of library functions one letter each, which saves a tenth after compression.

Functions, classes, attributes and constants keep their names, so a traceback still reads as one from the library.
"""

import ast
import builtins
import string
from collections.abc import Iterable, Iterator

from mixed_mla_cli.bundling.shorten import BLIND_DECORATORS, last_name


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_order(child)


def _outermost_functions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    if isinstance(node, ast.FunctionDef):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _outermost_functions(child)


def _is_plain(node: ast.AST) -> bool:
    """False for what binds a name in some other way, or may look at names."""
    if isinstance(node, ast.FunctionDef):
        return not node.name.startswith("__") and BLIND_DECORATORS.issuperset(map(last_name, node.decorator_list))
    if isinstance(node, ast.Name):
        return node.id not in ("locals", "vars")
    return not isinstance(node, ast.ClassDef | ast.Global | ast.Nonlocal | ast.Match)


def _rename_in(function: ast.FunctionDef, outer_names: set[str], spelled: set[str]) -> None:
    nodes = list(_in_order(function))
    if not all(map(_is_plain, nodes)):
        return
    parameters = [node.arg for node in nodes if isinstance(node, ast.arg)]
    variables = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    kept = outer_names | spelled.intersection(parameters) | {"self", "cls"}
    # Imports, inner functions and handlers bind names too. Defaults and decorators are read outside the function.
    kept |= {str(getattr(node, "asname", None) or node.name) for node in nodes if hasattr(node, "name")}
    outside = filter(None, [*function.decorator_list, *function.args.defaults, *function.args.kw_defaults])
    kept |= {node.id for part in outside for node in ast.walk(part) if isinstance(node, ast.Name)}
    old = [name for name in dict.fromkeys(parameters + variables) if name not in kept]
    staying = {node.id for node in nodes if isinstance(node, ast.Name)}.union(parameters, kept).difference(old)
    letters = [letter for letter in string.ascii_letters if letter not in staying]
    if len(old) > len(letters):
        return
    new = dict(zip(old, letters, strict=False))
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = new.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = new.get(node.arg, node.arg)


def rename_variables(library: Iterable[ast.stmt], program: Iterable[ast.stmt], global_names: set[str]) -> None:
    """In place. A parameter stays as it is if anything in `program` spells it, as a keyword or as a string."""
    nodes = [node for statement in program for node in ast.walk(statement)]
    spelled = {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    spelled |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for statement in library:
        for function in _outermost_functions(statement):
            _rename_in(function, global_names | vars(builtins).keys(), spelled)
