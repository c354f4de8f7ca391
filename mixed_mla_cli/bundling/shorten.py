"""Library code without the docstrings, annotations and spaces that nothing needs, to fit the runner's dispatch."""

import ast
import io
import itertools
import tokenize
from collections.abc import Container

# Any other decorator may read annotations, as torch's operators and Triton's aggregates do.
BLIND_DECORATORS = frozenset(
    "abstractmethod cache cached_property classmethod constexpr_function contextmanager dataclass inference_mode jit "
    "lru_cache no_grad property setter staticmethod".split()
)


def last_name(node: ast.expr) -> str:
    """`cache` for `cache`, `functools.cache`, `cache(...)` and `cache[...]`."""
    match node:
        case ast.Call(inner) | ast.Subscript(inner):
            return last_name(inner)
        case ast.Attribute(_, name) | ast.Name(name):
            return name
    return ""


class _Shortener(ast.NodeTransformer):
    def __init__(self, classes: Container[str]) -> None:
        self.classes = classes
        self.scope = "python"  # or "jit", "class", or "inspected" under a decorator that we do not know

    def _is_read(self, annotation: ast.expr) -> bool:
        name = last_name(annotation)
        if self.scope == "jit":  # Triton acts on constexpr and on scalar and pointer types, under any alias
            return name not in ("Any", "tensor", "tuple") and name not in self.classes
        return self.scope == "inspected" or (self.scope == "class" and name != "ClassVar")

    def _definition(self, node: ast.FunctionDef | ast.ClassDef) -> ast.AST | None:
        decorators, outer = set(map(last_name, node.decorator_list)), self.scope
        if "overload" in decorators:
            return None
        self.scope = "class" if isinstance(node, ast.ClassDef) else "jit" if "jit" in decorators else "python"
        if decorators - BLIND_DECORATORS:
            self.scope = "inspected"
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        self.generic_visit(node)
        self.scope = outer
        return node

    visit_FunctionDef = visit_ClassDef = _definition

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return node if node.annotation and self._is_read(node.annotation) else ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if self._is_read(node.annotation):
            return node
        return node.value and ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = [name for name in ("body", "finalbody") if getattr(node, name, None)]
        super().generic_visit(node)
        for name in blocks:
            if not getattr(node, name) and not isinstance(node, ast.Module):
                setattr(node, name, [ast.Pass()])
        return node


def shorten(tree: ast.Module, classes: Container[str]) -> None:
    """`classes` names the project's own, which as annotations mean nothing to Triton."""
    _Shortener(classes).visit(tree)


def compact_code(node: ast.stmt) -> str:
    """With one space a level, and none around operators. That saves a twentieth after compression."""
    lines = ast.unparse(node).split("\n")
    gaps, open_fstrings = [], 0
    for left, right in itertools.pairwise(tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline)):
        open_fstrings += (left.type == tokenize.FSTRING_START) - (left.type == tokenize.FSTRING_END)
        is_spare = tokenize.OP in (left.type, right.type) and right.string != "."  # `1 .real` needs its space
        if is_spare and not open_fstrings and left.string.strip() and left.end[0] == right.start[0]:
            gaps.append((left.end[0] - 1, left.end[1], right.start[1]))
    for row, begin, end in reversed(gaps):
        lines[row] = lines[row][:begin] + lines[row][end:]
    # No string spans lines, since docstrings are gone and unparse escapes the others.
    return "\n".join(" " * ((len(line) - len(code)) // 4) + code for line in lines if (code := line.lstrip(" ")))
