"""Joining submission.py and what it uses of the project into one module, comments and all.

Every module lands in one namespace. So project modules are imported only as `from module import name`, and no two
of them may give one name different meanings.
"""

import ast
import sys
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import mixed_mla
from mixed_mla_cli.errors import CommandError

_PROJECT_ROOTS = ("mixed_mla", "configs", "task")
_UNBUNDLED_ROOTS = ("mixed_mla_cli", "reference", "utils")  # the runner has other files of the last two names

_Import = ast.Import | ast.ImportFrom


@dataclass(eq=False)
class _Statement:
    text: str  # with the comments and blank lines above it
    binds: set[str]
    uses: set[str]
    only_defines: bool  # so it can go if its names are unused


@dataclass
class _Module:
    label: str  # such as mixed_mla/rows.py
    docstring: str
    statements: list[_Statement] = field(default_factory=list)
    outside_imports: list[tuple[str, str, str]] = field(default_factory=list)  # bound name, source module or "", alias
    needs_first: list[str] = field(default_factory=list)  # project modules imported at its top
    needs_later: list[str] = field(default_factory=list)  # and inside its blocks


def _project_source(node: ast.AST, label: str) -> str | None:
    """The project module that `node` imports from, if it is such an import."""
    if not isinstance(node, _Import):
        return None
    sources = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    roots = {source.partition(".")[0] for source in sources}
    is_relative = isinstance(node, ast.ImportFrom) and node.level > 0
    is_starred = node.names[0].name == "*"
    if not (is_relative or is_starred or roots.intersection(_PROJECT_ROOTS + _UNBUNDLED_ROOTS)):
        return None
    is_plain = isinstance(node, ast.ImportFrom) and not any(alias.asname for alias in node.names)
    if is_relative or is_starred or not is_plain or roots.intersection(_UNBUNDLED_ROOTS) or sources == ["mixed_mla"]:
        raise CommandError(
            f"{label}, line {node.lineno}: expected `from MODULE import NAME`, where MODULE is configs, task or "
            f"a module inside mixed_mla, got `{ast.unparse(node)}`"
        )
    return sources[0]


def _bound_names(node: ast.AST) -> Iterator[str]:
    """The module-level names that a statement defines."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _drop_inner_imports(node: ast.stmt, lines: list[str], module: _Module) -> None:
    for parent in ast.walk(node):
        for block in (getattr(parent, part, None) for part in ("body", "orelse", "finalbody")):
            if not isinstance(block, list):
                continue
            imports = [(inner, source) for inner in block if (source := _project_source(inner, module.label))]
            for inner, source in imports:
                module.needs_later.append(source)
                span = slice(inner.lineno - 1, inner.end_lineno)
                lines[span] = [""] * len(lines[span])
                if lines[span.stop : span.stop + 1] == ["\n"] and inner is not block[-1]:
                    lines[span.stop] = ""
            if imports and len(imports) == len(block):
                lines[block[0].lineno - 1] = " " * block[0].col_offset + "pass\n"


def _read_module(label: str, path: Path, constants: Mapping[str, str]) -> _Module:
    with tokenize.open(path) as file:
        lines = [line.rstrip("\n") + "\n" for line in file]
    tree = ast.parse("".join(lines), label)
    module = _Module(label, ast.get_docstring(tree) or "")
    begin = 0
    for node in tree.body:
        if source := _project_source(node, label):
            module.needs_first.append(source)
        elif isinstance(node, _Import):
            origin = node.module or "" if isinstance(node, ast.ImportFrom) else ""
            module.outside_imports += [
                (alias.asname or alias.name.partition(".")[0], origin, ast.unparse(alias)) for alias in node.names
            ]
        elif not (module.docstring and node is tree.body[0]):
            binds = set(_bound_names(node))
            _drop_inner_imports(node, lines, module)
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and (names := binds & constants.keys()):
                line, value = lines[node.value.lineno - 1], node.value
                lines[value.lineno - 1] = (
                    f'{line[: value.col_offset]}"{constants[names.pop()]}"{line[value.end_col_offset :]}'
                )
            uses = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
            only_defines = bool(binds) and isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign)
            module.statements.append(_Statement("".join(lines[begin : node.end_lineno]), binds, uses, only_defines))
        begin = node.end_lineno or begin
    return module


def _read_modules(folder: Path, constants: Mapping[str, str]) -> list[_Module]:
    """In an order that runs, with submission.py last."""
    library_folder = Path(mixed_mla.__file__).parents[1]
    modules: dict[str, _Module] = {}

    def visit(name: str) -> None:
        if name in modules:
            return
        label = name.replace(".", "/") + ".py"
        path = (library_folder if "." in name else folder) / label
        module = _read_module(label, path, constants if name == "submission" else {})
        for needed in module.needs_first:
            visit(needed)
        modules[name] = module

    visit("submission")
    while later := [name for module in modules.values() for name in module.needs_later if name not in modules]:
        visit(later[0])
    submission = modules.pop("submission")
    return [*modules.values(), submission]


def _refuse_clashes(modules: list[_Module]) -> None:
    meanings: dict[str, tuple[str, str]] = {}
    for module in modules:
        named = [(name, module.label) for statement in module.statements for name in statement.binds]
        for name, origin, alias in module.outside_imports:
            target, renamed, _ = alias.partition(" as ")
            named.append((name, f"{origin}.{target}" if origin else target if renamed else name))
        for name, meaning in named:
            first_meaning, first_label = meanings.setdefault(name, (meaning, module.label))
            if meaning != first_meaning:
                raise CommandError(f"expected unique top-level names, got {name} in {first_label} and {module.label}")


def _drop_unused(modules: list[_Module]) -> set[str]:
    """Keep submission.py, statements that run for their effect, and what those need. Returns the names in use."""
    statements = [statement for module in modules for statement in module.statements]
    kept = {statement for statement in statements if not statement.only_defines}.union(modules[-1].statements)
    while True:
        used = {name for statement in kept for name in statement.uses}
        needed = {statement for statement in statements if statement.binds & used}
        if needed <= kept:
            break
        kept |= needed
    for module in modules:
        module.statements = [statement for statement in module.statements if statement in kept]
    return used


def _import_lines(modules: list[_Module], used: set[str]) -> str:
    aliases: dict[str, set[str]] = {}
    for module in modules:
        for name, origin, alias in module.outside_imports:
            if name in used or origin == "__future__":
                aliases.setdefault(origin, set()).add(alias)
    lines = [f"import {alias}" for alias in sorted(aliases.pop("", ()))]
    lines += [f"from {origin} import {', '.join(sorted(names))}" for origin, names in sorted(aliases.items())]
    groups: list[list[str]] = [[], [], []]
    for line in lines:
        root = line.split()[1].partition(".")[0]
        groups[0 if root == "__future__" else 1 if root in sys.stdlib_module_names else 2].append(line)
    return "\n\n".join("\n".join(group) for group in groups if group)


def _section(module: _Module, docstring: str) -> str:
    heading = [f"# ---- {module.label} ".ljust(120, "-"), *(f"# {line}".rstrip() for line in docstring.splitlines())]
    return "\n".join(heading) + "\n\n" + "".join(statement.text for statement in module.statements).strip("\n")


def flatten(folder: Path, constants: Mapping[str, str]) -> str:
    """The source of one module that does what `folder`'s submission.py does, with `constants` set to new strings."""
    modules = _read_modules(folder, constants)
    _refuse_clashes(modules)
    imports = _import_lines(modules, _drop_unused(modules))
    *library, submission = modules
    sections = [_section(module, module.docstring) for module in library if module.statements]
    return "\n\n\n".join([imports, *sections, _section(submission, submission.docstring)]) + "\n"
