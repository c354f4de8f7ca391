"""Argument types, and the options that several commands share."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from mixed_mla.formats.registry import CACHE_FORMATS, KV_FORMATS
from mixed_mla.problem import Widths
from mixed_mla.rows import BACKENDS

BYTES_PER_TOKEN = {name: each.token_bytes(Widths()) for name, each in CACHE_FORMATS.items()}


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"expected a whole number from {least:,} to {most:,}, got {text!r}")
        return int(text)

    return parse


def one_of(names: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)}, got {text!r}")
        return text

    return parse


def list_of[Item](parse_item: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    """Items are separated by commas, and repeats are dropped."""
    return lambda text: list(dict.fromkeys(parse_item(item.strip()) for item in text.split(",")))


def add_project_options(parser: argparse.ArgumentParser, *, several_formats: bool = False) -> None:
    parser.add_argument("--dir", type=Path, help="the folder with submission.py and configs.py (default: this one)")
    parser.add_argument("--backend", choices=BACKENDS, help="use this backend for every shape")
    if several_formats:
        formats = list_of(one_of(KV_FORMATS))
        parser.add_argument(
            "--kv-format", type=formats, default=[None], help=f"any of {','.join(KV_FORMATS)}: read each in turn"
        )
    else:
        parser.add_argument("--kv-format", choices=KV_FORMATS, help="read this cache for every shape")


def add_file_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="defines custom_kernel (default: submission.py)"
    )
