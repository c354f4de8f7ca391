"""Finding and loading the five top-level files, and a submission."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.sources import imports, load_module
from mixed_mla_cli.tables import load_table

Input = Any  # task.input_t, which cannot be imported here because task.py is loaded by path

_HARNESS = ("task", "utils", "reference")  # each imports only earlier ones
PRIVATE_COPY = Path(__file__).resolve().parent / "private_copy"  # exists only in a wheel
_INSTALLED = PRIVATE_COPY if PRIVATE_COPY.is_dir() else PRIVATE_COPY.parents[1]


def _is_ours(path: Path) -> bool:
    """The runner, and many a project, has other files of the same names."""
    return path.is_file() and b"mixed_mla" in path.read_bytes()


class Project:
    """A folder's files, and the installed copy of those that it lacks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        has_harness = _is_ours(folder / "reference.py") and all((folder / f"{name}.py").is_file() for name in _HARNESS)
        harness = folder if has_harness else _INSTALLED
        self.task, self.utils, self.reference = (load_module(name, harness / f"{name}.py") for name in _HARNESS)
        self.submission_path = (folder if (folder / "submission.py").is_file() else _INSTALLED) / "submission.py"

    def table_for(self, submission: Path) -> Path | None:
        """The configs.py that a submission reads, if it reads one."""
        if not imports(submission, "configs"):
            return None
        if submission.parent != _INSTALLED and (beside := submission.parent / "configs.py").is_file():
            return beside
        return (self.folder if _is_ours(self.folder / "configs.py") else _INSTALLED) / "configs.py"

    @functools.cached_property
    def table_path(self) -> Path:
        if table := self.table_for(self.submission_path):
            return table
        raise CommandError(
            f"expected a submission.py that takes its rows from configs.py, as ours does, got {self.submission_path}; "
            "run this command in a checkout, or name one with --dir"
        )

    @property
    def origin(self) -> str:
        return _describe_origin(self.submission_path, self.table_path)

    @functools.cached_property
    def configs(self) -> ModuleType:
        return load_table(self.table_path)

    @functools.cached_property
    def submission(self) -> ModuleType:
        if self.table_for(self.submission_path):
            _ = self.configs  # so that its import finds this one
        return load_module("submission", self.submission_path)


def _describe_origin(submission: Path, table: Path | None) -> str:
    return f"Submission: {submission}" + (f", with the table {table}" if table else "")


def load_project(folder: Path | None) -> Project:
    """The project in `folder`, or in the current one."""
    if folder is not None and not any((folder / name).is_file() for name in ("submission.py", "configs.py")):
        raise CommandError(f"--dir: expected a folder with submission.py or configs.py, but {folder} has neither")
    return Project((folder or Path.cwd()).resolve())


class Submission:
    """Our submission.py, a bundle, or anyone's file with a `custom_kernel`."""

    def __init__(self, project: Project, file: Path | None) -> None:
        if file is not None and not file.is_file():
            raise CommandError(f"FILE: expected a Python file, but {file} is not a file")
        self.path = file or project.submission_path
        table = project.table_for(self.path)
        if file and table:
            load_table(table)
        self.module: Any = load_module("submission", file) if file else project.submission
        if not callable(getattr(self.module, "custom_kernel", None)):
            raise CommandError(f"expected a function custom_kernel(data), but {self.path} has none")
        self.has_rows = hasattr(self.module, "choose_row") and hasattr(self.module, "run_row")
        self.origin = _describe_origin(self.path, table)

    def force(self, backend: str | None, kv_format: str | None) -> None:
        for option, constant, value in (("--backend", "BACKEND", backend), ("--kv-format", "KV_FORMAT", kv_format)):
            if value is None:
                continue
            if not self.has_rows:
                raise CommandError(f"{option}: expected our submission or a bundle, got {self.path}")
            setattr(self.module, constant, value)

    def row_for(self, data: Input) -> Any:
        """None for a file that has no rows. A bundle's rows are of its own classes."""
        return self.module.choose_row(data) if self.has_rows else None


def accuracy_of(row: Any) -> tuple[Any, ...]:
    """The cache format and error bound to check against, as far as they are known."""
    return () if row is None else (row.kv_format, row.error_bound)
