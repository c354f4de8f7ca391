"""Finding what this Python accepts and the runner's does not, since a trial here would pass."""

import ast
import builtins
from collections.abc import Iterator
from pathlib import Path

from mixed_mla_cli.bundling.runner import RUNNER_PYTHON
from mixed_mla_cli.bundling.shorten import last_name
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.sources import read_source


def _unbound(annotation: ast.expr | None, bound: set[str]) -> list[ast.Name]:
    nodes = ast.walk(annotation) if annotation else ()
    return [node for node in nodes if isinstance(node, ast.Name) and node.id not in bound]


def _forward_references(node: ast.AST, bound: set[str]) -> Iterator[ast.Name]:
    """The names that annotations read at import before anything binds them. `bound` gains what `node` binds."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.alias(name, asname):
            bound.add(asname or name.partition(".")[0])
        case ast.Name(name, ast.Store()) | ast.TypeVar(name) | ast.TypeVarTuple(name) | ast.ParamSpec(name):
            bound.add(name)
        case ast.If(test) if last_name(test) == "TYPE_CHECKING":
            children = [*node.orelse]
        case ast.AnnAssign() | ast.arg():
            yield from _unbound(node.annotation, bound)
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            inside = set(bound)
            for part in (*node.type_params, *(node.body if isinstance(node, ast.ClassDef) else [node.args])):
                yield from _forward_references(part, inside)
            yield from _unbound(getattr(node, "returns", None), inside)
            bound.add(node.name)
            return
    for child in children:
        yield from _forward_references(child, bound)


def _parse_as_runner(path: Path) -> ast.Module:
    tree = ast.parse(read_source(path), path, feature_version=RUNNER_PYTHON)
    for node in ast.walk(tree):
        match node:  # Python 3.15 takes these whatever the feature version
            case ast.Import() | ast.ImportFrom() if getattr(node, "is_lazy", False):
                feature = "Lazy imports are"
            case ast.ListComp(ast.Starred()) | ast.SetComp(ast.Starred()) | ast.GeneratorExp(ast.Starred()):
                feature = "Unpacking in a comprehension is"
            case ast.DictComp() if not node.value:
                feature = "Unpacking in a comprehension is"
            case _:
                continue
        raise SyntaxError(f"{feature} only supported in Python 3.15 and greater", (str(path), node.lineno, 0, ""))
    return tree


def refuse_newer_python(path: Path, postpones_annotations: bool) -> None:
    """Refuse newer syntax, and annotations that work only because Python 3.14 and later evaluate them lazily."""
    runners = "the runner's Python {}.{}".format(*RUNNER_PYTHON)
    try:
        tree = _parse_as_runner(path)
    except SyntaxError as error:
        raise CommandError(f"{path}, line {error.lineno}: expected code for {runners}; {error.msg}") from error
    if not postpones_annotations and (name := next(_forward_references(tree, set(vars(builtins))), None)):
        raise CommandError(
            f"{path}, line {name.lineno}: expected the annotation in quotes, since {runners} evaluates it at once, "
            f"and {name.id} is not defined by then"
        )
