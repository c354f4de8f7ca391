"""`mixed-mla inspect`, and what it must find in the kernels."""

import re

import pytest
import triton
from cli_support import copy_project, run_cli

import reference
import submission
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.problem import Shape
from mixed_mla.rows import AiterSplitRow, TritonRow
from mixed_mla.runtime.meta import meta_problem
from mixed_mla.runtime.precompile import variants_of
from mixed_mla_cli.commands.inspect import choose_rows
from mixed_mla_cli.compiler.executed import instructions_to_combine
from mixed_mla_cli.compiler.loops import innermost_loops
from mixed_mla_cli.compiler.machine_code import build
from mixed_mla_cli.emulator import emulating

GFX950 = KNOWN_DEVICES["gfx950"]
# From 3.8, Triton copies FP8's rope columns straight into LDS, 4 bytes a lane, and upcasts values before it transposes.
FP8_LOADS, FP8_VALUE_READ = {"16 bytes": 8, "4 bytes": 4}, "ds_read_b64_tr_b16"
if triton.__version__.startswith(("3.6.", "3.7.")):
    FP8_LOADS, FP8_VALUE_READ = {"16 bytes": 9}, "ds_read_b64_tr_b8"


def inspect_table(capsys, folder, target, gpu, *rows):
    """With these rows, in turn, for the eight shapes."""
    keys = [(batch, kv_len) for batch in (4, 32, 64, 256) for kv_len in (1024, 8192)]
    table = ", ".join(f"{key}: {rows[i % len(rows)]}" for i, key in enumerate(keys))
    (copy_project(folder) / "configs.py").write_text(f"from mixed_mla.rows import *\nTABLES = {{{gpu!r}: {{{table}}}}}")
    return run_cli(capsys, "inspect", "--target", target, "--dir", folder)


def built(row, target="gfx950"):
    return build(variants_of(meta_problem(Shape(4, 1024), row.kv_format, KNOWN_DEVICES[target]), row)[0])


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("settings", "token_bytes", "conversion", "transposing_read"),
    [
        ({"kv_format": "bf16", "tile": 64}, 1152, None, "ds_read_b64_tr_b16"),
        ({"kv_format": "fp8", "tile": 64}, 576, "v_cvt_scalef32_pk_bf16_fp8", FP8_VALUE_READ),
        ({"math": "fp8", "tile": 64}, 576, None, "ds_read_b64_tr_b8"),
    ],
    ids=["bf16", "fp8", "fp8 math"],
)
def test_the_portable_loop_on_gfx950_reads_and_multiplies_once(settings, token_bytes, conversion, transposing_read):
    row = TritonRow(programs=256, **settings)
    code = built(row)
    [loop] = code.loops
    assert (code.spilled_bytes, code.residents) == (0, 1)
    assert loop.loads == (FP8_LOADS if row.kv_format == "fp8" else {"16 bytes": 18})
    lane_bytes = sum(int(size.split()[0]) * count for size, count in loop.loads.items())
    assert lane_bytes * 64 * code.warps == row.tile * token_bytes
    products = 16 * row.tile * (576 + 512)
    depths = [int(re.match(r"v_mfma_f32_16x16x(\d+)", name)[1]) * count for name, count in loop.matrix.items()]
    assert 16 * 16 * sum(depths) * code.warps == products
    assert transposing_read in loop.transposing_reads and (not conversion or conversion in loop.conversions)
    assert all("f8" in name or "fp8" in name for name in loop.matrix) == (row.math == "fp8")


@pytest.mark.compiled
def test_the_nvidia_word_loads_are_pipelined_and_fit_99_kib():
    code = built(TritonRow(programs=108, tile=64, stages=3), "sm80")
    [loop] = code.loops
    assert (code.spilled_bytes, loop.loads) == (0, {"16 bytes": 18}) and loop.matrix and loop.transposing_reads
    assert 2 * 64 * 576 < code.shared_bytes <= 99 * 1024  # two tiles in flight


@pytest.mark.compiled
def test_on_gfx950_it_prints_the_instructions_listed_and_those_run(capsys, tmp_path):
    run = inspect_table(capsys, tmp_path, "gfx950", "MI355X", "TritonRow(programs=32, tile=64, math='fp8')")
    assert run.status == 0 and "Kernel variants in `bundle`: 1\n" in run.out, run
    a_tile, listed = map(int, re.search(r"tile loop +(\d+) instructions, or (\d+) for 128 tokens", run.out).groups())
    counts = {key: (int(loop), int(combine)) for key, loop, combine in re.findall(r"\n\((.*)\) +(\d+) +(\d+)", run.out)}
    assert listed == 2 * a_tile and len(counts) == 8
    assert all(0.8 * listed < loop <= listed for loop, _ in counts.values())
    assert counts["4, 1024"][1] > 10 * counts["32, 1024"][1]  # eight programs a sequence, and one


@pytest.mark.compiled
def test_shortened_sequences_take_as_many_instructions_to_combine():
    row, data = TritonRow(programs=8, tile=128), reference.generate_ragged_input([1, 1], [4096] * 2, device="cpu")
    with emulating("gfx950") as gpu:
        submission.run_row(data, row)
    assert instructions_to_combine(Shape(2, 4096), row) == gpu.launches[0].instructions(source="combine.py").max() > 100


@pytest.mark.compiled
def test_on_sm90_it_finds_the_loop_of_each_role(capsys, tmp_path):
    run = inspect_table(capsys, tmp_path, "sm90", "H100", "HopperRow(programs=128, block_m=32)")
    assert run.status == 0 and run.out.count("# table [1]") == 8, run
    loops = run.out.split("tile loop")[1:]
    assert any("HGMMA" in loop for loop in loops)
    assert any("cache loads" in loop and "HGMMA" not in loop for loop in loops)


@pytest.mark.compiled
def test_rows_that_cannot_fit_or_run_fail(capsys, tmp_path):
    rows = 'TritonRow(kv_format="bf16", programs=256, tile=64)', "HopperRow(programs=256)"
    run = inspect_table(capsys, tmp_path, "gfx942", "MI300X", *rows)
    assert run.status == 1 and "FAILED: does not fit" in run.out and "FAILED: 4 of 8 rows, and 1 of" in run.out
    assert re.search(r"FAILED: the table's HopperRow\(.*\) cannot run: .*gfx942", run.out)


def test_it_refuses_the_interpreter(capsys, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run = run_cli(capsys, "inspect", "--target", "gfx950")
    assert run.status == 2 and "TRITON_INTERPRET" in run.err


def test_a_loop_includes_its_distant_blocks_and_its_waits_but_not_the_code_between():
    sass = """
.L_outer:
        /*0000*/  MOV R0, RZ ;
.L_tiles:
        /*0010*/  HGMMA.64x16x16 R8, R4 ;
        /*0020*/  @!P0 BRA `(.L_wait) ;
.L_back:
        /*0030*/  @P1 BRA `(.L_tiles) ;
        /*0040*/  STG.E [R2], R8 ;
        /*0050*/  @P2 BRA `(.L_outer) ;
        /*0060*/  EXIT ;
.L_wait:
        /*0070*/  SYNCS.TRYWAIT P0, [R1] ;
        /*0080*/  @!P0 BRA `(.L_wait) ;
        /*0090*/  BRA `(.L_back) ;
"""
    loops = innermost_loops(sass, re.compile("HGMMA"), re.compile("STG"))
    assert loops == [["HGMMA.64x16x16", "BRA", "BRA", "SYNCS.TRYWAIT", "BRA", "BRA"]]


def test_table_rows_count_where_backend_and_format_agree():
    mine, aiter = TritonRow(programs=7), AiterSplitRow(splits=16)
    tables = {"MI355X": {(4, 1024): aiter, (5, 500): mine}}
    choices = {choice.key: choice for choice in choose_rows(tables, None, GFX950)}
    assert len(choices) == 9
    assert [choice.forced for choice in choices.values() if choice.forced is choice.listed] == [mine]
    assert choices[4, 1024].unforced == aiter
    assert all(choice.forced.kv_format == "bf16" for choice in choose_rows(tables, "bf16", GFX950))
