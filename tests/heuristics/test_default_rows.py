"""The Triton rows for shapes that no table lists are valid, need few kernels, and fit their GPU."""

import pytest

from mixed_mla.device import CPU, KNOWN_DEVICES, DeviceInfo
from mixed_mla.formats.registry import KV_FORMATS
from mixed_mla.heuristics.defaults import candidate_rows, default_row
from mixed_mla.heuristics.portable import portable_row_for
from mixed_mla.kernels.compiling import compile_variant
from mixed_mla.problem import Shape
from mixed_mla.rows import TritonRow, check_row
from mixed_mla.runtime.dispatch import select_row, unsupported_reason
from mixed_mla.runtime.meta import meta_problem
from mixed_mla.runtime.precompile import variants_of

RANKED = [Shape(batch, kv_len) for batch in (4, 32, 64, 256) for kv_len in (1024, 8192)]
ODD = [Shape(0, 0), Shape(1, 1, 1), Shape(1, 131072), Shape(133, 4096, 9, 3), Shape(65536, 7, 128, 8)]
DEVICES = {
    **KNOWN_DEVICES,
    "sm70": DeviceInfo("V100", "sm70", 80, 96 * 1024),
    "sm75": DeviceInfo("T4", "sm75", 40, 64 * 1024),
    "sm86": DeviceInfo("A10", "sm86", 72, 99 * 1024),
    "sm89": DeviceInfo("RTX 4090", "sm89", 128, 99 * 1024),
    "gfx1100": DeviceInfo("Radeon", "gfx1100", 48, 64 * 1024),
}


@pytest.mark.parametrize("device", [*DEVICES.values(), CPU], ids=lambda device: device.arch)
@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_candidates_are_valid_and_run_where_the_default_does(device, kv_format):
    for shape in RANKED + ODD:
        problem = meta_problem(shape, kv_format, device)
        rows = candidate_rows("triton", problem)
        assert rows[0] == default_row("triton", problem) and rows[0].error_bound == 0.005
        for row in rows:
            check_row(row)
            assert row.kv_format == kv_format
            assert unsupported_reason(problem, row) == unsupported_reason(problem, rows[0])


@pytest.mark.parametrize("arch", KNOWN_DEVICES)
@pytest.mark.parametrize(("kv_layout", "most"), [("ragged", 4), ("paged", 3)])
def test_all_sizes_share_a_few_variants(arch, kv_layout, most):
    problems = [meta_problem(shape, "fp8", DEVICES[arch], kv_layout=kv_layout) for shape in RANKED + ODD[:3]]
    assert len({each for problem in problems for each in variants_of(problem, default_row("triton", problem))}) <= most


def test_an_h100_gets_the_portable_row_that_was_timed_fastest():
    rows = {portable_row_for(meta_problem(shape, "fp8", DEVICES["sm90"])) for shape in RANKED}
    assert rows == {TritonRow(programs=132, tile=64, warps=4, stages=3, merge="wait")}


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("arch", "kv_format"),
    [("sm70", "mxfp4"), *((arch, name) for arch in ("sm75", "sm86") for name in ("bf16", "fp8", "fp8_ds_mla"))]
    + [("sm89", "mxfp4"), ("gfx942", "bf16")],
)
def test_the_portable_row_fits_a_small_shared_memory(arch, kv_format):
    problem = meta_problem(Shape(64, 4096, 64), kv_format, DEVICES[arch], kv_layout="paged", page_size=16)
    variant, *_ = variants_of(problem, portable_row_for(problem))
    assert compile_variant(variant).metadata.shared <= problem.device.shared_bytes


def test_mxfp4_falls_back_where_no_row_fits():
    assert select_row(meta_problem(Shape(4, 1024), "mxfp4", DEVICES["sm75"])).backend == "torch"
