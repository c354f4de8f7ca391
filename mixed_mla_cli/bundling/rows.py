"""The rows that a bundle will run on its GPU, which need not be here."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from unittest import mock

from mixed_mla.device import DeviceInfo
from mixed_mla.problem import Shape
from mixed_mla.rows import Row, table_name_for
from mixed_mla.runtime.dispatch import unsupported_reason
from mixed_mla.runtime.meta import competition_row, meta_problem
from mixed_mla_cli.console import Column, Table, progress
from mixed_mla_cli.errors import CommandError
from mixed_mla_cli.tables import format_row, place_of
from mixed_mla_cli.workloads import RANKED_SHAPES, parse_workloads


def _build_fault(row: Row, shape: Shape, device: DeviceInfo) -> str | None:
    """Only the compiler knows how much shared memory a row takes."""
    from mixed_mla.runtime.precompile import variants_of
    from mixed_mla_cli.compiler.machine_code import BuildError, build

    variants = variants_of(meta_problem(shape, row.kv_format, device), row)
    try:
        needed = max(build(variant).shared_bytes for variant in variants)
    except BuildError as error:
        return f"it does not build: {error}"
    if needed <= device.shared_bytes:
        return None
    memory = f"{needed / 1024:.0f} KiB of {'LDS' if device.is_amd else 'shared memory'}"
    return f"it needs {memory}, and there are {device.shared_bytes // 1024}; take a smaller tile or fewer stages"


def _refuse_unfit(configs: ModuleType, gpu: str, device: DeviceInfo) -> None:
    """At run time such a row would fall back or crash, and either wastes an upload."""
    table: dict[tuple[int, int], Row] = configs.TABLES[gpu]

    def refuse(key: tuple[int, int], reason: str | None) -> None:
        if reason:
            row = f"TABLES[{gpu!r}][{key}] = {format_row(table[key])}"
            raise CommandError(f"{place_of(configs, gpu, key)}: {row} cannot run on the {device.name}: {reason}")

    for key, row in table.items():
        refuse(key, unsupported_reason(meta_problem(Shape(*key), row.kv_format, device), row))
    if not (keys := [key for key, row in table.items() if row.backend == "triton"]):
        return
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0"),  # this process may have loaded the kernels to interpret
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker,
        progress("Compiling the table's Triton rows", len(keys)) as advance,
    ):
        for key in keys:
            refuse(key, worker.submit(_build_fault, table[key], Shape(*key), device).result())
            advance()


def check_and_print_rows(configs: ModuleType, device: DeviceInfo, backend: str | None, kv_format: str | None) -> None:
    """For the leaderboard's shapes and any others in the GPU's table, so that a mistyped key shows."""
    tables = configs.TABLES
    if gpu := table_name_for(device, tuple(tables)):
        _refuse_unfit(configs, gpu, device)
        print(f"Rows on the {device.name}, with TABLES[{gpu!r}]:")
    else:
        print(f"Rows on the {device.name}, which has NO TABLE among {list(tables)}:")
    listed, ranked = tables.get(gpu, {}), [workload.shape[:2] for workload in parse_workloads(RANKED_SHAPES)]
    lines = []
    for key in dict.fromkeys([*ranked, *listed]):
        try:
            _, row = competition_row(Shape(*key), device, tables, backend, kv_format)
        except ValueError as error:
            if key in ranked:
                raise CommandError(f"{key} on the {device.name}: {error}") from error
            continue
        source = "table" if row == listed.get(key) else "heuristic" + " in place of the table's row" * (key in listed)
        lines.append((key, format_row(row), source + "; NOT A LEADERBOARD SHAPE" * (key not in ranked)))
    table = Table(Column("", 11), Column("", max(len(text) for _, text, _ in lines)), Column(""))
    for line in lines:
        table.add_row(*line)
