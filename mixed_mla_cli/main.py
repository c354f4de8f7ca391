"""The entry point. Each command is a module in `commands` with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mixed_mla_cli.errors import CommandError

COMMANDS = {
    "check": "run a submission against float64 attention, and see that it skips no token",
    "bench": "check and time a submission, beside the read floor and the installed peers",
    "tune": "search for the fastest accurate row of each shape on this machine",
    "bundle": "write the one file that the leaderboard takes",
    "inspect": "compile each Triton row with no GPU, and see that it fits",
}


def _hand_over_to_checkout(argv: Sequence[str]) -> None:
    """A folder's own library is the one meant, so if it has one and another is installed, start again with it."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--dir", nargs="?")
    folder = Path(parser.parse_known_args(argv)[0].dir or ".").resolve()
    library, found = folder / "mixed_mla" / "__init__.py", importlib.util.find_spec("mixed_mla")
    if not library.is_file() or (found and found.origin and library.samefile(found.origin)):
        return
    if os.pathsep in str(folder):
        raise CommandError(f"expected a checkout whose path has no {os.pathsep!r}, got {folder}")
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    command = [sys.executable, "-P", "-m", "mixed_mla_cli", *argv]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": os.pathsep.join(paths)})


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="mixed-mla", description="MLA decode for bf16, FP8 and MXFP4 caches.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # only the chosen one is imported, since some need Triton
            module = importlib.import_module(f"mixed_mla_cli.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return args.run(args)


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check failed, and 2 if the command could not be carried out."""
    try:
        if argv is None:  # this process is ours
            argv = sys.argv[1:]
            _hand_over_to_checkout(argv)
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(errors="backslashreplace")  # a path need not suit the locale
        return _run(argv)
    except ModuleNotFoundError as error:
        if error.name not in ("triton", "libcst"):
            raise
        complaint = f"this command needs {error.name}: pip install {error.name}"
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
        return 141
    except (CommandError, OSError) as error:
        complaint = str(error)
    except RuntimeError as error:
        import torch  # not earlier, since the process may be replaced

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        complaint = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"mixed-mla: error: {complaint}", file=sys.stderr)
    return 2
