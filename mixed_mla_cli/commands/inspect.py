"""Compile each Triton row with no GPU, and see that it fits."""

import argparse
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import triton

from mixed_mla.device import KNOWN_DEVICES, DeviceInfo
from mixed_mla.formats.registry import COMPETITION_FORMATS, KV_FORMATS
from mixed_mla.kernels.common.variant import Variant
from mixed_mla.problem import Problem, Shape
from mixed_mla.rows import AiterRow, Row, table_name_for
from mixed_mla.runtime.dispatch import unsupported_reason
from mixed_mla.runtime.meta import competition_row
from mixed_mla.runtime.precompile import variants_of
from mixed_mla.runtime.tables import Tables
from mixed_mla_cli.bundling.runner import remark_on_triton
from mixed_mla_cli.compiler.executed import TOKENS, instructions_for_tokens, instructions_to_combine
from mixed_mla_cli.compiler.machine_code import BuildError, MachineCode, build_all
from mixed_mla_cli.console import Column, Table, progress
from mixed_mla_cli.emulator import TARGETS as EMULATED_TARGETS
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.project import load_project
from mixed_mla_cli.tables import format_row
from mixed_mla_cli.workloads import RANKED_SHAPES, parse_workloads

_MAX_VARIANTS = 4  # the runner takes 30-60 s to compile each, and ends a run after 900 s
_QUANTISER_KERNELS = 2  # one finds Q's peak, and one rounds Q to FP8 for aiter


class Choice(NamedTuple):
    """What one shape runs."""

    problem: Problem
    listed: Row | None
    forced: Row  # with the Triton backend forced
    unforced: Row

    @property
    def key(self) -> tuple[int, int]:
        return self.problem.shape[:2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, choices=tuple(KNOWN_DEVICES), help="the architecture to compile for")
    parser.add_argument("--kv-format", choices=KV_FORMATS, help="read this cache for every shape")
    parser.add_argument("--dir", type=Path, help="the folder with submission.py and configs.py (default: this one)")


def choose_rows(tables: Tables, kv_format: str | None, device: DeviceInfo) -> list[Choice]:
    """For the leaderboard's shapes and any others in the device's table."""
    table = tables.get(table_name_for(device, tuple(tables)) or "", {})
    choices = []
    for key in sorted({workload.shape[:2] for workload in parse_workloads(RANKED_SHAPES)} | set(table)):
        try:
            problem, forced = competition_row(Shape(*key), device, tables, "triton", kv_format)
        except ValueError as error:
            raise CommandError(f"{key}: {error}") from error
        unforced = competition_row(Shape(*key), device, tables, None, kv_format)[1]
        choices.append(Choice(problem, table.get(key), forced, unforced))
    return choices


def _print_choice(choice: Choice, numbers: dict[Variant, int]) -> bool:
    """Whether the table's row, if it is a Triton one of this format, can run."""
    problem, listed, row, _ = choice
    kernels = " ".join(f"[{numbers[variant]}]" for variant in variants_of(problem, row))
    print(f"{choice.key}: {format_row(row)},  # {'table' if row is listed else 'heuristic'} {kernels}")
    if listed and (listed.backend, listed.kv_format) == ("triton", problem.kv_format) and row is not listed:
        print(f"    FAILED: the table's {format_row(listed)} cannot run: {unsupported_reason(problem, listed)}")
        return False
    return True


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.most_common()) or "none"


def _describe(code: MachineCode, variant: Variant) -> list[tuple[str, object]]:
    facts = [
        ("registers", code.registers),
        ("spills", f"{code.spilled_bytes} bytes a thread, which will be slow" if code.spilled_bytes else "none"),
        ("shared memory", f"{code.shared_bytes / 1024:.1f} of {KNOWN_DEVICES[variant.arch].shared_bytes // 1024} KiB"),
        ("occupancy", f"{code.residents} x {code.warps} warps a processor"),
    ]
    for loop in code.loops:
        length = f"{loop.length} instructions, or {loop.length * TOKENS / variant.block_n:.0f} for {TOKENS} tokens"
        facts.append(("tile loop", length))
        kinds = loop.matrix, loop.conversions, loop.transposing_reads, loop.loads
        names = "  matrix", "  conversions", "  transposing reads", "  cache loads"
        facts += [(name, _counted(counts)) for name, counts in zip(names, kinds, strict=True) if counts]
    return facts


def _print_variant(number: int, variant: Variant, code: MachineCode | BuildError) -> bool:
    """Whether it builds and fits."""
    title = f"{variant.kernel().__name__}, {variant.kv_format}"
    if isinstance(code, BuildError) or code.loops:
        title += f", tile {variant.block_n}, {variant.stages} stages, {variant.math} math, merge {variant.merge}"
    print(f"\n[{number}] {title}")
    if isinstance(code, BuildError):
        print(f"    FAILED: does not build: {code}")
        return False
    for name, value in _describe(code, variant):
        print(f"    {name:<20} {value}")
    if not code.residents:
        print("    FAILED: does not fit; take a smaller tile or fewer stages")
    return code.residents > 0


def _print_executed(choices: list[Choice]) -> None:
    print("\nInstructions that the busiest wave runs, counted in the emulator:")
    table = Table(Column("shape", 12), Column(f"for {TOKENS} tokens", 0, "right"), Column("to combine", 0, "right"))
    in_loop: dict[Variant, int] = {}
    with progress("emulating", len(choices)) as advance:
        for choice in choices:
            variant = variants_of(choice.problem, choice.forced)[0]
            in_loop[variant] = in_loop.get(variant) or instructions_for_tokens(choice.forced)
            table.add_row(choice.key, in_loop[variant], instructions_to_combine(choice.problem.shape, choice.forced))
            advance()


def _print_count(command: str, variants: Iterable[Variant], others: int = 0) -> None:
    count = len(set(variants)) + others
    remark = f", of which {others} quantise Q" if others else ""
    if count > _MAX_VARIANTS:
        remark += f"; more than {_MAX_VARIANTS} may time out on the leaderboard"
    print(f"Kernel variants in `{command}`: {count}{remark}")


def run(args: argparse.Namespace) -> int:
    if triton.knobs.runtime.interpret:
        raise CommandError("expected TRITON_INTERPRET to be unset, since the interpreter compiles nothing; it is set")
    device, project = KNOWN_DEVICES[args.target], load_project(args.dir)
    choices = choose_rows(project.configs.TABLES, args.kv_format, device)
    forced = [variant for choice in choices for variant in variants_of(choice.problem, choice.forced)]
    unforced = [variant for choice in choices for variant in variants_of(choice.problem, choice.unforced)]
    numbers = {variant: number for number, variant in enumerate(dict.fromkeys(forced + unforced), 1)}

    print(f"{project.origin}\nTarget: {device.arch} ({device.name}), Triton {triton.__version__}")
    remark_on_triton(args.target)
    print()
    bad_rows = sum(not _print_choice(choice, numbers) for choice in choices)
    with progress(f"compiling {len(numbers)} variants", None):
        built = build_all(numbers)
    bad_variants = sum(not _print_variant(numbers[variant], variant, code) for variant, code in built.items())
    if args.target in EMULATED_TARGETS and not bad_variants:
        _print_executed(choices)

    print()
    bundle = "bundle" + (f" --kv-format {args.kv_format}" if args.kv_format else "")
    quantises = any(isinstance(choice.unforced, AiterRow) and choice.unforced.q_format == "fp8" for choice in choices)
    if args.kv_format in (None, *COMPETITION_FORMATS):
        _print_count(bundle, unforced, _QUANTISER_KERNELS * quantises)
        _print_count(f"{bundle} --backend triton", forced)
    if bad_rows or bad_variants:
        print(f"FAILED: {bad_rows} of {len(choices)} rows, and {bad_variants} of {len(numbers)} variants")
        return 1
    print("Every variant builds and fits.")
    return 0
