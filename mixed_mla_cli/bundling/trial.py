"""Running a bundle as the runner will: in a new process, beside nothing of ours."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from mixed_mla_cli.bundling.flatten import IMPORT_ERRORS
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.project import Project

_SECONDS = 600

_SCRIPT = f"""
import sys
import traceback
import torch

# Not to standard error, where libraries write more as Python exits.
sys.excepthook = lambda *raised: traceback.print_exception(*raised, file=open(sys.argv[2], "w", 1, "utf-8", "replace"))
sys.modules.update(dict.fromkeys(["mixed_mla", "configs", "task", "utils", "reference"]))  # installed or not
sys.path.insert(0, "")
import submission

for error in getattr(submission, "{IMPORT_ERRORS}", {{}}).values():
    if not isinstance(error, ImportError):  # a package may be absent here, but our own code must load
        raise error
data = torch.load(sys.argv[1])
try:
    row = submission.choose_row(data)
except ValueError:  # the forced backend is for another machine
    submission.BACKEND = None
    row = submission.choose_row(data)
tables = {{gpu: {{key: repr(row) for key, row in table.items()}} for gpu, table in submission.TABLES.items()}}
torch.save((tables, submission.custom_kernel(data), row.backend, row.kv_format, row.error_bound), sys.argv[1])
"""


def _run_alone(source: str, data: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as exchange:
        Path(folder, "submission.py").write_text(source, encoding="utf-8")
        torch.save(data, exchange.name)
        raised = Path(folder, "raised.txt")
        command = [sys.executable, "-c", _SCRIPT, exchange.name, str(raised)]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, timeout=_SECONDS, check=True)
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"the bundle did not finish one call in {_SECONDS} seconds") from error
        except subprocess.CalledProcessError as error:
            output = raised.read_bytes() if raised.exists() else error.stderr
            reason = output.decode(errors="replace").strip().rpartition("\n")[2]
            raise CommandError(f"the bundle does not run alone: {reason or f'status {error.returncode}'}") from error
        return torch.load(exchange.name)


def _compare_tables(project: Project, bundled: dict[str, dict[Any, str]]) -> None:
    own = {(gpu, key): repr(row) for gpu, table in project.configs.TABLES.items() for key, row in table.items()}
    theirs = {(gpu, key): row for gpu, table in bundled.items() for key, row in table.items()}
    for gpu, key in own | theirs:
        if (wanted := own.get((gpu, key), "no row")) != (got := theirs.get((gpu, key), "no row")):
            raise CommandError(
                f"expected TABLES[{gpu!r}][{key}] to be {wanted} in the bundle, got {got}; does {project.table_path} "
                "depend on another file, or on where it is?"
            )


def try_alone(project: Project, source: str) -> str:
    """Check the bundle's tables and one answer, and describe the run."""
    data = project.reference.generate_input(4, 1, 1024, seed=0)
    tables, output, backend, *accuracy = _run_alone(source, data)
    _compare_tables(project, tables)
    verdict = project.reference.judge(data, output, *accuracy)
    if not verdict.passed:
        raise CommandError(f"the bundle gives a wrong answer: {verdict.message}")
    return f"It ran alone on this machine's {backend} backend: {verdict.message}."
