"""Compile each Triton row with no GPU, and see that it fits."""

import argparse
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import triton

from mixed_mla.backends.triton_backend import variants_for
from mixed_mla.device import KNOWN_DEVICES, DeviceInfo
from mixed_mla.formats.registry import COMPETITION_FORMATS
from mixed_mla.heuristics.defaults import default_row, guard_row
from mixed_mla.kernels.common.params import Variant
from mixed_mla.problem import Shape
from mixed_mla.rows import AiterRow, HopperRow, Row, TritonRow, table_name_for
from mixed_mla.runtime.dispatch import preferred_backend
from mixed_mla.runtime.meta import meta_problem
from mixed_mla_cli.compiler.machine_code import SHARED_BYTES, BuildError, MachineCode, build
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.project import load_project
from mixed_mla_cli.workloads import RANKED_SHAPES, parse_workload

_MAX_VARIANTS = 4  # the runner takes 30-60 s to compile each, and ends a run after 900 s
_QUANTISER_KERNELS = 2  # one finds Q's peak, and one rounds Q to FP8 for aiter


class Choice(NamedTuple):
    """What one shape runs."""

    shape: Shape
    row: TritonRow | HopperRow  # when the Triton backend is forced
    is_listed: bool
    unforced: Row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, choices=tuple(SHARED_BYTES), help="the architecture to compile for")
    parser.add_argument("--kv-format", choices=COMPETITION_FORMATS, help="read this cache for every shape")
    parser.add_argument("--dir", type=Path, help="the folder with submission.py and configs.py (default: this one)")


def choose_rows(table: Mapping[tuple[int, int], Row], kv_format: str | None, device_info: DeviceInfo) -> list[Choice]:
    """For the leaderboard's shapes and any others in the table."""
    ranked = {parse_workload(text).shape[:2] for text in RANKED_SHAPES.split(",")}
    choices = []
    for key in sorted(ranked | set(table)):
        shape, listed = Shape(*key), table.get(key)
        backend = listed.backend if listed else preferred_backend(device_info)
        cache = kv_format or (listed.kv_format if listed else "fp8")
        if listed and listed.kv_format != cache:
            listed = None
        problem = meta_problem(shape, cache, device_info)
        row = listed if listed and backend == "triton" else default_row("triton", problem)
        assert isinstance(row, (TritonRow, HopperRow))
        falls_back = backend == "aiter" and cache == "mxfp4"
        unforced = row if falls_back else listed or default_row(backend, problem)
        choices.append(Choice(shape, row, row is listed, unforced))
    return choices


def variants_of(row: Row, shape: Shape, device_info: DeviceInfo) -> tuple[Variant, ...]:
    """An aiter row has one too: the launch that follows it, to redo a batch that was not uniform."""
    if isinstance(row, AiterRow):
        guard = guard_row(meta_problem(shape, row.kv_format, device_info))
        return tuple(replace(variant, unless_uniform=True) for variant in variants_for(guard, shape, device_info))
    return variants_for(row, shape, device_info) if isinstance(row, (TritonRow, HopperRow)) else ()


def _title(variant: Variant) -> str:
    if variant.kernel == "merge":
        return f"second launch, {variant.cache}"
    settings = f"tile {variant.tile}, {variant.warps} warps, {variant.stages} stages, {variant.math} math"
    role = "aiter's guard" if variant.unless_uniform else f"{variant.kernel} loop"
    return f"{role}, {variant.cache}, {settings}, merge {variant.merge}"


def _refusal(variant: Variant) -> str | None:
    """What the backend would refuse to launch, though it may compile."""
    if variant.kernel == "hopper" and variant.arch != "sm90":
        return "a HopperRow needs sm90"
    if variant.merge == "wait" and variant.arch.startswith("gfx"):
        return 'merge="wait" needs an NVIDIA GPU'
    if variant.math == "fp8" and not variant.has_fp8:
        return f'math="fp8" needs hardware that multiplies {variant.cache}'
    return None


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.most_common()) or "none"


def _describe(code: MachineCode, variant: Variant) -> dict[str, object]:
    facts = {
        "registers": code.registers,
        "spills": f"{code.spilled_bytes} bytes a thread, which will be slow" if code.spilled_bytes else "none",
        "shared memory": f"{code.shared_bytes / 1024:.1f} of {SHARED_BYTES[variant.arch] // 1024} KiB",
        "occupancy": f"{code.residents} x {variant.warps} warps a processor",
    }
    if code.loop_length:
        loads = sorted(code.load_bytes.items(), reverse=True)
        facts |= {
            "tile loop": f"{code.loop_length} instructions",
            "matrix": _counted(code.matrix),
            "conversions": _counted(code.conversions),
            "transposing reads": _counted(code.transposing_reads),
            "cache loads": ", ".join(f"{count} x {width} bytes" for width, count in loads),
        }
    return facts


def _report(variant: Variant) -> bool:
    """Whether it builds and fits."""
    try:
        if refusal := _refusal(variant):
            raise BuildError(refusal)
        code = build(variant)
    except BuildError as error:
        print(f"    FAILED: does not build: {error}")
        return False
    for name, value in _describe(code, variant).items():
        print(f"    {name:<18} {value}")
    if not code.residents:
        print("    FAILED: does not fit; take a smaller tile or fewer stages")
    return code.residents > 0


def _print_count(command: str, variants: Iterable[Variant], others: int = 0) -> None:
    count = len(set(variants)) + others
    remark = f", of which {others} quantise Q" if others else ""
    if count > _MAX_VARIANTS:
        remark += f"; more than {_MAX_VARIANTS} may time out on the leaderboard"
    print(f"Kernel variants in `{command}`: {count}{remark}")


def run(args: argparse.Namespace) -> int:
    if triton.knobs.runtime.interpret:
        raise CommandError("expected TRITON_INTERPRET to be unset, since the interpreter compiles nothing; it is set")
    device_info, project = KNOWN_DEVICES[args.target], load_project(args.dir)
    tables = project.configs.TABLES
    choices = choose_rows(tables.get(table_name_for(device_info, tuple(tables)), {}), args.kv_format, device_info)
    forced = [variant for choice in choices for variant in variants_of(choice.row, choice.shape, device_info)]
    unforced = [variant for choice in choices for variant in variants_of(choice.unforced, choice.shape, device_info)]
    numbers = {variant: number for number, variant in enumerate(dict.fromkeys(forced + unforced), 1)}

    print(
        f"Table: {project.table_path}\nTarget: {device_info.arch} ({device_info.name}), Triton {triton.__version__}\n"
    )
    for shape, row, is_listed, _ in choices:
        kernels = " ".join(f"[{numbers[variant]}]" for variant in variants_of(row, shape, device_info))
        print(f"{shape[:2]}: {row},  # {'table' if is_listed else 'rule'} {kernels}")
    failures = 0
    for variant, number in numbers.items():
        print(f"\n[{number}] {_title(variant)}", flush=True)
        failures += not _report(variant)

    print()
    bundle = "bundle" + (f" --kv-format {args.kv_format}" if args.kv_format else "")
    quantises = any(isinstance(row, AiterRow) and row.q_format == "fp8" for *_, row in choices)
    _print_count(bundle, unforced, _QUANTISER_KERNELS * quantises)
    _print_count(f"{bundle} --backend triton", forced)
    print(f"FAILED: {failures} of {len(numbers)} variants" if failures else "Every variant builds and fits.")
    return 1 if failures else 0
