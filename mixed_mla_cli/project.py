"""Finding and loading the five top-level files, and a submission."""

import sys
import traceback
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mixed_mla_cli.errors import CommandError, describe_error

Input = Any  # task.input_t, which cannot be imported here because task.py is loaded by path

_MODULES = ("task", "utils", "reference", "configs", "submission")  # each imports only earlier ones
PRIVATE_COPY = Path(__file__).resolve().parent / "private_copy"  # exists only in a wheel


class Project(NamedTuple):
    folder: Path
    task: ModuleType
    utils: ModuleType
    reference: ModuleType
    configs: ModuleType
    submission: ModuleType

    @property
    def table_path(self) -> Path:
        return self.folder / "configs.py"

    @property
    def paths(self) -> list[Path]:
        return [(self.folder / f"{name}.py").resolve() for name in _MODULES]


class _UncachedLoader(SourceFileLoader):
    """Bytecode is matched by size and whole seconds, so it would hide a quick edit of one digit."""

    def path_stats(self, path: str) -> dict[str, Any]:
        raise OSError("bytecode is not used")


def load_module(name: str, path: Path) -> ModuleType:
    loader = _UncachedLoader(name, str(path.resolve()))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == loader.path]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise CommandError(f"cannot load {place}: {describe_error(error)}") from error
    return module


def _missing_files(folder: Path) -> list[str]:
    return [f"{name}.py" for name in _MODULES if not (folder / f"{name}.py").is_file()]


def find_project(folder: Path | None) -> Path:
    if folder is not None:
        if missing := _missing_files(folder):
            raise CommandError(f"--dir: expected the project's folder, but {folder} lacks {', '.join(missing)}")
        return folder.resolve()
    if not _missing_files(Path.cwd()):
        return Path.cwd()
    return PRIVATE_COPY if PRIVATE_COPY.is_dir() else PRIVATE_COPY.parents[1]


def load_project(folder: Path | None) -> Project:
    """Load from `folder`, else from the current folder if it has all five files, else from the installed copy."""
    folder = find_project(folder)
    return Project(folder, *(load_module(name, folder / f"{name}.py") for name in _MODULES))


class Submission:
    """Our submission.py, a bundle, or anyone's file with a `custom_kernel`."""

    def __init__(self, project: Project, file: Path | None) -> None:
        if file is not None and not file.is_file():
            raise CommandError(f"FILE: expected a Python file, but {file} is not a file")
        self.module: Any = project.submission if file is None else load_module("submission", file)
        if not callable(getattr(self.module, "custom_kernel", None)):
            raise CommandError(f"FILE: expected a function custom_kernel(data), but {self.module.__file__} has none")
        self.has_rows = hasattr(self.module, "choose_row") and hasattr(self.module, "run_row")
        self.origin = f"Table: {project.table_path}" if file is None else f"Submission: {file}"

    def force(self, backend: str | None, kv_format: str | None) -> None:
        for option, constant, value in (("--backend", "BACKEND", backend), ("--kv-format", "KV_FORMAT", kv_format)):
            if value is None:
                continue
            if not self.has_rows:
                raise CommandError(f"{option}: expected our submission or a bundle, got {self.module.__file__}")
            setattr(self.module, constant, value)

    def row_for(self, data: Input) -> Any:
        """None for a file that has no rows. A bundle's rows are of its own classes."""
        return self.module.choose_row(data) if self.has_rows else None


def accuracy_of(row: Any) -> tuple[Any, ...]:
    """The cache format and error bound to check against, as far as they are known."""
    return () if row is None else (row.kv_format, row.error_bound)
