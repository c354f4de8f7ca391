"""The entry point. Each command is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from mixed_mla_cli import bench_command, bundle_command, check_command, tune_command
from mixed_mla_cli.errors import CommandError

COMMANDS = {"check": check_command, "bench": bench_command, "tune": tune_command, "bundle": bundle_command}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check failed, and 2 if the command could not be carried out."""
    parser = argparse.ArgumentParser(prog="mixed-mla", description="MLA decode for bf16, FP8 and MXFP4 caches.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except (CommandError, OSError, torch.OutOfMemoryError) as error:
        print(f"mixed-mla {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
