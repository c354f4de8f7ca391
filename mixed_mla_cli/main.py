"""The entry point. Each command is a module in `commands` with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch

from mixed_mla_cli.errors import CommandError

COMMANDS = {
    "check": "run a submission against float64 attention, and see that it skips no token",
    "bench": "check and time a submission, beside the read floor and a peer",
    "tune": "search for the fastest accurate row of each shape on this machine",
    "bundle": "write the one file that the leaderboard takes",
    "inspect": "compile each Triton row with no GPU, and see that it fits",
}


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
        return _run(sys.argv[1:] if argv is None else argv)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        complaint = "this command needs Triton: pip install triton==3.6.0"
    except (CommandError, OSError, torch.OutOfMemoryError) as error:
        complaint = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"mixed-mla: error: {complaint}", file=sys.stderr)
    return 2
