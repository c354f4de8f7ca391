"""Write the one file that the leaderboard takes."""

import argparse
import shlex
from pathlib import Path

import mixed_mla
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.formats.registry import COMPETITION_FORMATS
from mixed_mla_cli import options
from mixed_mla_cli.bundling.rows import check_and_print_rows
from mixed_mla_cli.bundling.runner import (
    LEADERBOARD,
    MAX_PAYLOAD,
    RUNNER_GPUS,
    check_size,
    payload_size,
    remark_on_triton,
)
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.files import Output
from mixed_mla_cli.project import Project, load_project
from mixed_mla_cli.tables import refuse_repeated_keys

_MARK = "`mixed-mla bundle` wrote it"  # by which a bundle of any release is known
_HEADER = '''\
#!POPCORN leaderboard {leaderboard}
#!POPCORN gpu {gpu}
"""mixed-mla's submission in one file, ready to upload. The library, shortened, comes first, and the table last.

{mark} from submission.py, configs.py and the library. Edit those, and bundle again.
"""

'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_project_options(parser)
    add, default = parser.add_argument, Path("dist/submission.py")
    add("--target", choices=RUNNER_GPUS, default="gfx950", help="the GPU's architecture (default: gfx950, the MI355X)")
    add("--out", type=Path, default=default, metavar="FILE", help=f"default: {default}")


def bundle_source(
    project: Project, target: str = "gfx950", backend: str | None = None, kv_format: str | None = None
) -> str:
    """The bundle's text, which keeps the runner's rules."""
    from mixed_mla_cli.bundling.flatten import flatten  # needs libcst

    constants = {name: value for name, value in (("BACKEND", backend), ("KV_FORMAT", kv_format)) if value}
    task_path = Path(str(project.task.__file__))
    files = {"submission": project.submission_path, "configs": project.table_path, "task": task_path}
    source = _HEADER.format(leaderboard=LEADERBOARD, gpu=RUNNER_GPUS[target].name, mark=_MARK)
    source += flatten(files, Path(mixed_mla.__file__).parent, target, constants)
    check_size(source, RUNNER_GPUS[target])
    return source


def _print_upload(path: Path, gpu: str) -> None:
    file = f"./{path}" if str(path).startswith("-") else str(path)
    upload = ["popcorn", "submit", "--leaderboard", LEADERBOARD, "--gpu", gpu, "--mode", "test", file]
    if gpu != "MI355X":
        print(f"GPU MODE's board has only the MI355X, so this is for eval.py, or a runner of your own with an {gpu}.")
    print(f"Upload it with the command below, then with --mode benchmark or leaderboard.\n{shlex.join(upload)}")


def _checked_bundle(args: argparse.Namespace) -> str:
    project = load_project(args.dir)
    print(project.origin, flush=True)
    refuse_repeated_keys(project.configs)
    backend, kv_format = args.backend or project.submission.BACKEND, args.kv_format or project.submission.KV_FORMAT
    if (backend, kv_format) == ("aiter", "mxfp4"):
        raise CommandError("--kv-format: expected bf16 or fp8 for aiter, got mxfp4, which the triton backend reads")
    if kv_format not in (None, *COMPETITION_FORMATS):
        raise CommandError(f"--kv-format: expected one of the runner's {COMPETITION_FORMATS}, got {kv_format}")
    remark_on_triton(args.target)  # the trial needs Triton, and its absence is explained better from here
    from mixed_mla_cli.bundling.trial import try_alone  # needs libcst

    check_and_print_rows(project.configs, KNOWN_DEVICES[args.target], backend, kv_format)
    source = bundle_source(project, args.target, args.backend, args.kv_format)
    if RUNNER_GPUS[args.target].is_on_github:
        print(f"Payload: {payload_size(source):,} of the {MAX_PAYLOAD:,} characters that the runner's dispatch holds.")
    print(try_alone(project, source))
    return source


def run(args: argparse.Namespace) -> int:
    output = Output("--out", args.out, "an earlier bundle", lambda content: _MARK.encode() in content[:1000])
    with output.reporting():
        content = _checked_bundle(args).encode()
        output.write(content)
        print(f"Wrote {args.out} ({len(content):,} bytes).")
        _print_upload(args.out, RUNNER_GPUS[args.target].name)
    return 0
