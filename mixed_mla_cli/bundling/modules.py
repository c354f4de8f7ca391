"""One of the project's modules, as statements that define and use names."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mixed_mla_cli.bundling.older_python import refuse_newer_python
from mixed_mla_cli.bundling.rewrite import IMPORT_CHECK, rewrite
from mixed_mla_cli.bundling.shorten import last_name, shorten
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.sources import parse_source, read_source

LIBRARY = "mixed_mla"
_BUNDLED_ROOTS = (LIBRARY, "configs", "task")
_UNBUNDLED_ROOTS = ("mixed_mla_cli", "reference", "utils")  # the runner has other files of the last two names
_USERS_MODULES = ("configs", "submission")  # kept whole and as written
_ARCHITECTURE = re.compile(r"sm\d+|gfx\d[\da-f]+")

_Import = ast.Import | ast.ImportFrom


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    binds: set[str]
    uses: set[str]
    is_needed: bool  # it runs for its effect, or a statement that is needed uses what it binds

    @property
    def inner_imports(self) -> list[str]:
        calls = (node for node in ast.walk(self.node) if isinstance(node, ast.Call))
        return [ast.literal_eval(call.args[0]) for call in calls if last_name(call) == IMPORT_CHECK]


def is_project_module(name: str) -> bool:
    return name.partition(".")[0] in _BUNDLED_ROOTS


def _walk(node: ast.AST, *, skipping: type | tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """In the order of the text, apart from what only a type checker sees."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (
            isinstance(child, skipping) or (isinstance(child, ast.If) and last_name(child.test) == "TYPE_CHECKING")
        ):
            yield from _walk(child, skipping=skipping)


def _bound_names(node: ast.AST) -> Iterator[str]:
    """The names that a statement defines in its own scope."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _global_uses(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[str]:
    """The names that a statement reads, less its functions' parameters and variables."""
    if isinstance(node, ast.Name) and node.id not in local:
        yield node.id
    inside, body = local, getattr(node, "body", None)
    if isinstance(node, ast.FunctionDef):
        parameters = {inner.arg for inner in ast.walk(node.args) if isinstance(inner, ast.arg)}
        declared = {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
        inside = local.union(parameters, *map(_bound_names, node.body)) - declared
    for child in ast.iter_child_nodes(node):
        yield from _global_uses(child, inside if isinstance(body, list) and child in body else local)


def _one_name_each(node: ast.stmt) -> list[ast.stmt]:
    """An import of several names as several imports, since some may go unused."""
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], 0) for alias in node.names]
    return [ast.Import([alias]) for alias in node.names] if isinstance(node, ast.Import) else [node]


@dataclass
class Module:
    name: str
    path: Path
    arch: str  # of the GPU that the bundle is for
    source_of: dict[str, str] = field(default_factory=dict)  # for each name imported from the project, its module
    needs_first: list[str] = field(default_factory=list)  # the project modules that importing this one imports
    statements: list[Statement] = field(default_factory=list)
    text: str | None = None  # of a user's module, which is bundled as it stands

    def __post_init__(self) -> None:
        self._tree = parse_source(self.path)
        refuse_newer_python(self.path, "annotations" in self.future_features)
        at_import = set(_walk(self._tree, skipping=ast.FunctionDef))
        for node in _walk(self._tree):
            if isinstance(node, _Import) and (source := self._project_source(node)):
                self.source_of |= dict.fromkeys(_bound_names(node), source)
                if node in at_import and not self.leaves_out(source):
                    self.needs_first.append(source)

    def leaves_out(self, module: str) -> bool:
        return any(_ARCHITECTURE.fullmatch(part) and part != self.arch for part in module.split("."))

    def _project_source(self, node: _Import) -> str | None:
        sources = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        roots = {source.partition(".")[0] for source in sources}
        is_never_bundled = getattr(node, "level", 0) or node.names[0].name == "*" or roots & set(_UNBUNDLED_ROOTS)
        if not (is_never_bundled or roots & set(_BUNDLED_ROOTS)):
            return None
        if is_never_bundled or isinstance(node, ast.Import) or any(alias.asname for alias in node.names):
            raise CommandError(
                f"{self.path}, line {node.lineno}: expected `from MODULE import NAME`, where MODULE is configs, task "
                f"or part of {LIBRARY}, got `{ast.unparse(node)}`"
            )
        return sources[0]

    @property
    def classes(self) -> set[str]:
        return {node.name for node in self._tree.body if isinstance(node, ast.ClassDef)}

    @property
    def future_features(self) -> set[str]:
        imports = (node for node in self._tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__")
        return {name for node in imports for name in _bound_names(node)}

    def read_statements(self, classes: set[str], constants: Mapping[str, str]) -> None:
        absent = {name for name, source in self.source_of.items() if self.leaves_out(source)}
        text = rewrite(read_source(self.path), is_project_module, absent, constants)
        tree = ast.parse(text)
        if self.name in _USERS_MODULES:
            self.text = text
        else:
            shorten(tree, classes)
        for node in (part for whole in tree.body for part in _one_name_each(whole)):
            is_needed = self.text is not None or self._has_effect(node, tree)
            self.statements.append(Statement(node, set(_bound_names(node)), set(_global_uses(node)), is_needed))
        self._refuse_rebound_imports()

    def _has_effect(self, node: ast.stmt, tree: ast.Module) -> bool:
        """Beyond binding names. One of the project's own decorators may register what it is given."""
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own = {inner.name for inner in tree.body if isinstance(inner, ast.FunctionDef)} | self.source_of.keys()
            return any(last_name(decorator) in own | {"register"} for decorator in node.decorator_list)
        if isinstance(node, ast.Assign):
            parts = (part for target in node.targets for part in ast.walk(target))
            return any(isinstance(part, ast.Subscript | ast.Attribute) for part in parts)
        return not isinstance(node, _Import)

    def _refuse_rebound_imports(self) -> None:
        """With its import gone, such a name would be the function's own variable, and unset."""
        for function in (node for node in ast.walk(self._tree) if isinstance(node, ast.FunctionDef)):
            inner = list(_walk(function, skipping=(ast.FunctionDef, ast.comprehension)))
            imported = {name for node in inner if isinstance(node, _Import) for name in _bound_names(node)}
            for node in inner:
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    if node.id in imported and node.id in self.source_of:
                        place = f"{self.path}, line {node.lineno}"
                        raise CommandError(f"{place}: expected another name, got {node.id}, which is imported too")

    def place_of(self, name: str, statement: Statement | None = None) -> str:
        """The first line that has `name` outside a tuple, list or dict: in `statement`, if that defines something."""
        tops = [top for top in self._tree.body if statement and statement.binds.intersection(_bound_names(top))]
        for top in tops or self._tree.body:
            for node in _walk(top, skipping=(ast.Tuple, ast.List, ast.Dict)):
                if getattr(node, "id", None) == name or (not statement and getattr(node, "name", None) == name):
                    return f"{self.path}, line {getattr(node, 'lineno', top.lineno)}"
        return str(self.path)

    def place_of_letters(self, letters: str) -> str | None:
        """The first line that has them, in any case, in what is bundled of this module."""
        if self.text is not None:
            first = self.text.lower().count(letters) and 1
        else:
            needed = (one for one in self.statements if one.is_needed and letters in ast.unparse(one.node).lower())
            tops = (top for one in needed for top in self._tree.body if one.binds <= set(_bound_names(top)))
            first = next((top.lineno for top in tops), 0)
        for number, line in enumerate(read_source(self.path).split("\n"), 1) if first else ():
            if number >= first and letters in line.lower():
                return f"{self.path}, line {number}"
        return None
