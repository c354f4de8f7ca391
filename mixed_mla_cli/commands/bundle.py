"""Write the one file that the leaderboard takes."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from mixed_mla_cli import options
from mixed_mla_cli.bundling.flatten import flatten
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.files import Output
from mixed_mla_cli.project import Project, load_project

_LEADERBOARD, _GPU = "amd-mixed-mla", "MI355X"
_MAX_BYTES = 1_000_000
_BANNED_WORD = "stream"  # the runner's way of banning work on side streams
_TRIAL_SECONDS = 600

_MARK = "`mixed-mla bundle` wrote it"
_HEADER = f'''\
#!POPCORN leaderboard {_LEADERBOARD}
#!POPCORN gpu {_GPU}
"""mixed-mla's submission in one file, ready to upload.

{_MARK} from submission.py, configs.py and the library. Edit those, and bundle again.
"""

'''

# Runs beside nothing but the bundle.
_TRIAL = """
import sys
import torch

sys.modules.update(dict.fromkeys(["mixed_mla", "configs", "task", "utils", "reference"]))  # installed or not
import submission

data = torch.load(sys.argv[1])
try:
    row = submission.choose_row(data)
except ValueError:  # the forced backend is for another machine
    submission.BACKEND = None
    row = submission.choose_row(data)
torch.save((submission.custom_kernel(data), row.backend, row.kv_format, row.error_bound), sys.argv[1])
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_project_options(parser)
    default = Path("dist/submission.py")
    parser.add_argument("--out", type=Path, default=default, metavar="FILE", help=f"default: {default}")


def bundle_source(folder: Path, backend: str | None = None, kv_format: str | None = None) -> str:
    """The bundle's text, which keeps the runner's rules."""
    constants = {name: value for name, value in (("BACKEND", backend), ("KV_FORMAT", kv_format)) if value}
    source = _HEADER + flatten(folder, constants)
    if (size := len(source.encode())) > _MAX_BYTES:
        raise CommandError(f"the runner takes at most {_MAX_BYTES:,} bytes, and the bundle has {size:,}")
    for line in source.splitlines():
        if _BANNED_WORD in line.lower():
            raise CommandError(f"the runner refuses the letters {_BANNED_WORD!r}, even in a comment: {line.strip()}")
    return source


def _try_alone(project: Project, source: str) -> str:
    """Run the bundle in a new process and an empty folder, check its answer, and describe the run."""
    data = project.reference.generate_input(4, 1, 1024, seed=0)
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as exchange:
        Path(folder, "submission.py").write_text(source, encoding="utf-8")
        torch.save(data, exchange.name)
        command = [sys.executable, "-c", _TRIAL, exchange.name]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_TRIAL_SECONDS, check=True)
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"the bundle did not finish one call in {_TRIAL_SECONDS} seconds") from error
        except subprocess.CalledProcessError as error:
            reason = error.stderr.strip().rpartition("\n")[2] or f"exit status {error.returncode}"
            raise CommandError(f"the bundle does not run alone: {reason}") from error
        output, backend, *accuracy = torch.load(exchange.name)
    verdict = project.reference.judge(data, output, *accuracy)
    if not verdict.passed:
        raise CommandError(f"the bundle gives a wrong answer: {verdict.message}")
    return f"It ran alone on this machine's {backend} backend: {verdict.message}."


def run(args: argparse.Namespace) -> int:
    project = load_project(args.dir)
    print(project.origin, flush=True)
    backend, kv_format = args.backend or project.submission.BACKEND, args.kv_format or project.submission.KV_FORMAT
    if (backend, kv_format) == ("aiter", "mxfp4"):
        raise CommandError("--kv-format: expected bf16 or fp8 for aiter, got mxfp4, which the triton backend reads")
    output = Output("--out", args.out, "an earlier bundle", lambda content: _MARK.encode() in content[:1000])
    import_module("triton")  # the trial needs it, and its absence is explained better from here
    source = bundle_source(project.folder, args.backend, args.kv_format)
    trial = _try_alone(project, source)
    output.write(source.encode())
    print(f"Wrote {args.out} ({len(source.encode()):,} bytes). {trial}")
    file = f"./{args.out}" if str(args.out).startswith("-") else str(args.out)
    upload = ["popcorn", "submit", "--leaderboard", _LEADERBOARD, "--gpu", _GPU, "--mode", "test", file]
    print(f"Upload it with the command below, then with --mode benchmark or leaderboard.\n{shlex.join(upload)}")
    return 0
