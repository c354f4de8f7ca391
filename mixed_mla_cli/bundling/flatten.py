"""Joining submission.py and what it uses of the project into one module, for one GPU.

Every module lands in one namespace. So project modules are imported only as `from module import name`, and no two
of them may give one name different meanings.

A module whose path names another architecture (kernels/sm90/loop.py in a bundle for gfx950) is left out, with every
element of a tuple, list or dict that mentions a name imported from it.
"""

import ast
import builtins
import itertools
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from mixed_mla_cli.bundling.modules import LIBRARY, Module, Statement
from mixed_mla_cli.bundling.rename import rename_variables
from mixed_mla_cli.bundling.rewrite import IMPORT_CHECK
from mixed_mla_cli.bundling.runner import BANNED_LETTERS
from mixed_mla_cli.bundling.shorten import compact_code
from mixed_mla_cli.errors import CommandError

IMPORT_ERRORS = "_import_errors"
_PRELUDE = f"""\
# A module that only a function imports may fail to load here. Its error is kept, and raised where it is imported.
{IMPORT_ERRORS} = {{}}

def {IMPORT_CHECK}(module):
    if module in {IMPORT_ERRORS}:
        raise {IMPORT_ERRORS}[module]"""


class _Program:
    """The modules that submission.py reaches, and which of their statements it needs."""

    def __init__(self, files: Mapping[str, Path], library: Path, arch: str, constants: Mapping[str, str]) -> None:
        self._files, self._library, self._arch, self._constants = files, library, arch, constants
        self._seen: set[str] = set()
        self._pending: list[tuple[Module, Statement]] = []
        self.modules: dict[str, Module] = {}  # each after those that it imports
        self.entries: set[str] = set()  # the modules that functions import
        self._load("submission")
        while self._pending:
            self._follow(*self._pending.pop())

    def _path(self, name: str) -> Path:
        base = self._library.parent.joinpath(*name.split("."))
        return self._files.get(name) or (base / "__init__.py" if base.is_dir() else base.with_suffix(".py"))

    def _load(self, name: str) -> None:
        if name in self._seen or name == LIBRARY:
            return
        self._seen.add(name)
        module = Module(name, self._path(name), self._arch)
        # The package itself only gathers the public names, and would bring in all that serves them.
        if public := [imported for imported, source in module.source_of.items() if source == LIBRARY]:
            homes = Module(LIBRARY, self._path(LIBRARY), self._arch).source_of
            module.source_of |= {imported: homes[imported] for imported in public if imported in homes}
            module.needs_first += [homes[imported] for imported in public if imported in homes]
        for needed in module.needs_first:
            self._load(needed)
        self.modules[name] = module
        classes = set().union(*(other.classes for other in self.modules.values()))
        module.read_statements(classes, self._constants if name == "submission" else {})
        self._pending += [(module, statement) for statement in module.statements if statement.is_needed]

    def _follow(self, module: Module, statement: Statement) -> None:
        for entry in statement.inner_imports:
            self.entries.add(entry)
            self._load(entry)
        for name in sorted(statement.uses):
            home = module
            while source := home.source_of.get(name):
                if module.leaves_out(source):
                    raise CommandError(
                        f"{module.place_of(name, statement)}: expected {name} only as an element of a tuple, list or "
                        f"dict, since {source} is left out of a bundle for {self._arch}"
                    )
                if source not in self.modules:
                    break
                home = self.modules[source]
            definitions = [other for other in home.statements if name in other.binds]
            if not definitions and name in module.source_of:
                wanted = f"a name that {module.source_of[name]} defines"
                raise CommandError(f"{module.place_of(name)}: expected {wanted}, got {name}")
            self._pending += [(home, other) for other in definitions if not other.is_needed]
            for other in definitions:
                other.is_needed = True

    def imported_with(self, name: str) -> set[str]:
        """The module and all that importing it imports."""
        reached, pending = set(), [name]
        while pending:
            if (name := pending.pop()) not in reached and name in self.modules:
                reached.add(name)
                pending += self.modules[name].needs_first
        return reached


def _needed(module: Module) -> list[Statement]:
    return [statement for statement in module.statements if statement.is_needed]


def _meaning(name: str, statement: Statement, module: Module) -> str:
    """Two modules may import the same thing under one name."""
    match statement.node:
        case ast.Import([alias]):
            return alias.name if alias.asname else name
        case ast.ImportFrom(origin, [alias]):
            return f"{origin}.{alias.name}"
    is_import = any(isinstance(node, ast.alias) for node in ast.walk(statement.node))
    return name if is_import and isinstance(statement.node, ast.Try | ast.If) else f"{name} of {module.name}"


def _refuse_clashes(modules: Iterable[Module]) -> None:
    meanings: dict[str, tuple[str, Module]] = {}
    clashes = []
    for module in modules:
        statements = _needed(module)
        named = [(name, _meaning(name, one, module)) for one in statements for name in one.binds]
        used = {name for statement in statements for name in statement.uses}
        own = {name for name, _ in named} | module.source_of.keys()
        named += [(name, f"builtins.{name}") for name in used - own if hasattr(builtins, name)]
        for name, meaning in sorted(named):
            first_meaning, first = meanings.setdefault(name, (meaning, module))
            if meaning != first_meaning and first is not module:
                clashes.append(
                    f"{module.place_of(name)}: expected a name with one meaning in the whole bundle, got {name}, "
                    f"which has another in {first.place_of(name)}"
                )
    if clashes:
        raise CommandError("\n".join(dict.fromkeys(clashes)))


def _library_code(modules: list[Module]) -> str:
    """Their imports, once each, and then their other statements."""
    aliases: dict[str, set[str]] = {}
    sections = []
    for module in modules:
        code = []
        for node in (statement.node for statement in _needed(module)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
                aliases.setdefault(start, set()).add(ast.unparse(node.names[0]))
            else:
                code.append(compact_code(node))
        if code:
            sections.append("\n".join([f"# {module.name}", *code]))
    imports = [f"{start} {', '.join(sorted(names))}" for start, names in sorted(aliases.items(), reverse=True)]
    return "\n\n".join(filter(None, ["\n".join(imports), *sections]))


def _optional_code(program: _Program, modules: list[Module]) -> list[str]:
    """A `try` block for the modules that each set of entries shares, so that one's failure spares the others."""
    reach = {entry: program.imported_with(entry) for entry in sorted(program.entries)}

    def sharers(module: Module) -> tuple[int, list[str]]:
        entries = [entry for entry, reached in reach.items() if module.name in reached]
        return -len(entries), entries  # what a module imports has at least its entries, and so comes first

    blocks = []
    for (_, entries), group in itertools.groupby(sorted(modules, key=sharers), sharers):
        if code := _library_code(list(group)):
            records = "".join(f"\n {IMPORT_ERRORS}.setdefault({entry!r}, _error)" for entry in entries)
            blocks.append(f"try:\n{textwrap.indent(code, ' ')}\nexcept Exception as _error:{records}")
    return blocks


def flatten(files: Mapping[str, Path], library: Path, arch: str, constants: Mapping[str, str]) -> str:
    """The source of one module that does on `arch` what submission.py does, with `constants` set to new strings.

    `files` has the paths of the top-level modules, and `library` is the folder of the package.
    """
    program = _Program(files, library, arch, constants)
    modules, at_import = list(program.modules.values()), program.imported_with("submission")
    _refuse_clashes(modules)
    # Before any renaming, which must not hide them.
    for module in modules:
        if place := module.place_of_letters(BANNED_LETTERS):
            raise CommandError(f"{place}: the runner refuses the letters {BANNED_LETTERS!r}, even in a comment")
    needed = [(module, statement) for module in modules for statement in _needed(module)]
    rename_variables(
        [statement.node for module, statement in needed if module.text is None],
        [statement.node for _, statement in needed],
        {name for _, statement in needed for name in statement.binds},
    )
    users = sorted((module for module in modules if module.text is not None), key=lambda module: module.name)
    features = sorted(set().union(*(module.future_features for module in modules)))
    parts = [
        f"from __future__ import {', '.join(features)}" if features else "",
        _PRELUDE if program.entries else "",
        _library_code([module for module in modules if module.text is None and module.name in at_import]),
        *_optional_code(
            program, [module for module in modules if module.text is None and module.name not in at_import]
        ),
        *(f"\n# ---- {module.name}.py ".ljust(121, "-") + f"\n{module.text}".rstrip() for module in users),
    ]
    source = "\n\n".join(filter(None, parts)) + "\n"
    if BANNED_LETTERS in source.lower():
        raise CommandError(f"the name of a module: the runner refuses the letters {BANNED_LETTERS!r}")
    return source
